"""The `compare` command."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from report_runs import SCRIPT, VERDICT, add_confirmation, create_run, finalize_run, mark_failed, save_run

from raysweep.cli import main


@pytest.fixture(autouse=True)
def finished_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_run(finalize_run(add_confirmation(create_run("first"))))


def save_variant(directory, *, fingerprint="", input_digests=None, scoring_digest=None, **options):
    run = create_run(directory, 3, **options)
    data = replace(run.metadata.data, fingerprint=fingerprint)
    run.metadata = replace(run.metadata, data=data, input_digests=input_digests, scoring_digest=scoring_digest)
    return save_run(run)


def get_output(capsys, *arguments):
    assert main(["compare", *arguments]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_table_has_finished_unfinished_and_failed_runs(capsys):
    save_variant("[red]second")
    failed = create_run("failed", 1)
    mark_failed(failed.records[0])
    save_run(failed)
    header, _, *rows = get_output(capsys, "first", "[red]second", "failed", "--out", "page.html")
    assert header == "run status metric validation test 95% interval seeds trials time best configuration"
    assert rows[0].startswith("first finished accuracy 93.69% 92.00% 85.00% to 97.00% 3 20 5.0 min learning_rate=0.001")
    assert rows[1].startswith("[red]second unfinished accuracy 91.89% 3 21 s learning_rate=0 ")
    assert rows[2:] == ["failed unfinished accuracy 1 9.0 s", "Wrote page.html."]


def test_a_narrow_terminal_gets_a_column_per_run(capsys, monkeypatch):
    for name, value in {"COLUMNS": "80", "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    save_variant("second")
    save_variant("third")
    lines = [re.sub(r"\x1b\[\d+m", "", line).split() for line in get_output(capsys, "first", "second", "third")]
    assert [line[1:] for line in lines if line[:1] == ["run"]] == [["first", "second"], ["third"]]
    assert ["validation", "93.69%", "91.89%"] in lines


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ({"metric": "f1"}, "the metric differs: accuracy (max) in first; f1 (max) in second."),
        ({"mode": "min"}, "the metric differs: accuracy (max) in first; accuracy (min) in second."),
        ({"fingerprint": "other"}, "the data or its splits differ: dataset 1 in first; dataset 2 in second."),
    ],
)
def test_a_different_metric_or_dataset_is_reported(variant, reason, capsys):
    save_variant("second", **variant)
    expected = f"The scores are not comparable, because {reason}"
    assert expected in get_output(capsys, "first", "second", "--out", "page.html")
    assert expected in Path("page.html").read_text()


def test_own_loops_are_compared_by_the_content_of_their_data_and_code(capsys):
    for name, data, code in [("base", "1", "1"), ("moved", "1", "1"), ("new_data", "2", "1"), ("new_code", "1", "2")]:
        save_variant(name, classes=[], fingerprint=name, input_digests={"--data": data, "train": code})
    assert get_output(capsys, "base", "moved")[-1].startswith("moved")
    assert "the data or its splits differ" in get_output(capsys, "base", "new_data")[-1]
    assert "code differs" in get_output(capsys, "base", "new_code")[-1]
    save_variant("new_test", classes=[], input_digests={"--data": "1", "train": "1"}, scoring_digest="2")
    assert "code differs" in get_output(capsys, "base", "new_test")[-1]


def test_the_page_is_escaped_and_needs_neither_torch_nor_ray():
    save_variant(SCRIPT, space={})
    arguments = ["compare", "first", SCRIPT, "--out", "page.html"]
    code = f"import sys, raysweep.cli; raysweep.cli.main({arguments}); print({{'ray', 'torch'}} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.endswith("set()\n"), result.stderr
    page = Path("page.html").read_text()
    assert SCRIPT not in page
    assert all(text in page for text in (VERDICT, "1e-05 to 0.1 (log)", "Best accuracy so far"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("first missing --out page.html", "missing is not a raysweep run"),
        ("first --out page.csv", "extension .html"),
        ("first --out first/report.html", "belongs to a run"),
    ],
)
def test_invalid_arguments_write_no_file(arguments, message, capsys):
    assert main(["compare", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not Path(arguments.split()[-1]).exists()
