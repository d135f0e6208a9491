import re
import shlex
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from loop_runs import run_trial
from tiny import CLASSES

import raysweep
from raysweep import cli
from raysweep.cli.commands import build_parser
from raysweep.config.discovery import find_experiment

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def extract_commands(pages):
    lines = [line for block in extract_code_blocks("sh", pages) for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("raysweep ") and "[" not in line]


@pytest.fixture
def run_page(private_ray, tiny_vit, shapes, tmp_path, monkeypatch):
    """Return a function that runs the commands of a page at a tiny size, with the files that they name."""
    monkeypatch.chdir(tmp_path)
    for name, target in {"photos": shapes, "new_photos": shapes / "test", "experiments": ROOT / "experiments"}.items():
        Path(name).symlink_to(target)
    homes = pd.DataFrame({"area": range(40, 100), "town": ["Ely", "Rye", "Wye"] * 20, "price": range(80, 200, 2)})
    homes.to_csv("homes.csv", index=False)
    homes[["town", "area"]].head(4).to_csv("new_homes.csv", index=False)

    def run_commands(name):
        for command in extract_commands([ROOT / name]):
            if command[0] == "run":
                trials = int(command[command.index("--trials") + 1]) // 10 if "--trials" in command else 2
                command += ["--trials", str(trials), "--epochs", "1", "--seeds", "0"]
                command += ["--set", f"checkpoint={tiny_vit}", "trainable_blocks=1"] * (command[1] == "vit")
            assert cli.main(command) == 0, command

    return run_commands


def test_the_readmes_commands_run_and_the_results_and_models_pages_use_their_run(run_page):
    run_page("README.md")
    assert (len(pd.read_csv("labels.csv")), len(pd.read_csv("trials.csv"))) == (24, 2)
    run_page("docs/models.md")
    names = {}
    for source in extract_code_blocks("python", [ROOT / "docs/results.md", ROOT / "docs/models.md"]):
        exec(source, names)
    assert len(names["run"].trials) == 2
    file, label = names["labels"].loc[0, ["input", "label"]]
    assert names["classify"](file)[0]["label"] == label
    assert names["classify_file"](file) == raysweep.predict("runs/photos/refit", file)["label"][0]
    assert names["probabilities"].columns.tolist() == CLASSES


def test_the_tables_page_runs(run_page, capsys):
    run_page("docs/tables.md")
    assert capsys.readouterr().out.splitlines()[-5] == "input,value"
    summary = raysweep.load("runs/homes").summary
    assert list(summary["baselines"]) == ["mean predictor", "ridge regression", "gradient boosting"]
    assert "ridge regression" in summary["verdict"].lower()


def test_the_iterating_page_runs(run_page):
    run_page("docs/iterating.md")
    assert raysweep.load("runs/second").metadata.progress.warm_start.location == "runs/first"
    assert "label_smoothing" in Path("comparison.html").read_text()


def test_the_resuming_page_runs(run_page):
    run_page("docs/resuming.md")
    (run,) = Path("runs").iterdir()
    assert len(raysweep.load(run).trials) == 5


@pytest.mark.parametrize(
    "source", [block for block in extract_code_blocks("python") if "LoopTask(" in block], ids=lambda _: "loop"
)
def test_the_manuals_loops_run(source, tmp_path):
    (tmp_path / "example.py").write_text(source)
    reports = run_trial(replace(find_experiment(str(tmp_path / "example.py")), epochs=1), tmp_path)
    assert [("metrics" in report, report.get("outcome")) for report in reports] == [(True, None), (False, "completed")]


def test_the_commands_shown_are_accepted():
    commands = extract_commands(PAGES)
    assert len(commands) > 2
    for command in commands:
        assert build_parser().parse_args(command).action


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
