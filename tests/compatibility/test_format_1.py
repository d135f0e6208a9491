"""Runs and models in format 1, as raysweep 0.1.0 wrote them, must stay usable.

write_fixtures.py describes the archives. These tests use only the public API and the documented files of a run, and
assert on no message, so they do not change when the implementation does.
"""

import json
import runpy
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import raysweep
from raysweep.cli import main

FIXTURES_DIRECTORY = Path(__file__).parent / "format_1"
FINISHED_WITH_BUILT_IN_MODEL = ["resnet_finished", "vit_finished", "vit_all_blocks_finished", "tabular_finished"]
FINISHED_WITH_MODEL = [*FINISHED_WITH_BUILT_IN_MODEL, "pytorch_finished"]
FINISHED = [*FINISHED_WITH_MODEL, "loop_finished"]
INTERRUPTED_WITH_CHECKPOINT = [
    "vit_interrupted_search",
    "vit_interrupted_narrowed",
    "vit_all_blocks_interrupted_search",
    "tabular_interrupted_search",
    "pytorch_interrupted_refine",
]
INTERRUPTED = [*INTERRUPTED_WITH_CHECKPOINT, "pytorch_interrupted_confirm"]
INTERRUPTED_WITH_MODEL = ["vit_interrupted_narrowed", "pytorch_interrupted_refine", "pytorch_interrupted_confirm"]
# Every fixture computes in float32, but CPUs round differently, and the ViT stores activations as float16.
TOLERANCE = 2e-3


@dataclass(frozen=True, kw_only=True)
class ExtractedFixture:
    name: str
    arguments: list[str]
    """The command that wrote the run. It has no --out."""
    run_directory: Path
    prediction_input: str | None


@pytest.fixture
def fixture(request, tmp_path, monkeypatch):
    """Extract the fixture named by the test's parameter, and its inputs, into the working directory."""
    for name in ("inputs", request.param):
        with tarfile.open(FIXTURES_DIRECTORY / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    manifest = read_json("expected/manifest.json")
    return ExtractedFixture(name=request.param, **manifest | {"run_directory": Path(manifest["run_directory"])})


def parametrize_fixture(names):
    return pytest.mark.parametrize("fixture", names, indirect=True)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_finished_output(fixture, file_name):
    """Read a JSON file in expected/ of the same sweep's uninterrupted run."""
    sweep_name = fixture.name.partition("_interrupted")[0]
    with tarfile.open(FIXTURES_DIRECTORY / f"{sweep_name}_finished.tar.xz") as archive:
        return json.load(archive.extractfile(f"expected/{file_name}"))


def convert_to_rows(table):
    """Convert a DataFrame as the JSON export does, so that its rows compare exactly with the recorded ones."""
    return json.loads(table.to_json(orient="records", double_precision=15))


def select_rows(rows, **values):
    return [row for row in rows if all(row[column] == value for column, value in values.items())]


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


def rerun_sweep(fixture, *extra_arguments):
    """Run the fixture's command again. It must find a built-in task's run by the default directory's name.

    The default name for user code includes a digest of that code, which format 1 lacks, so those runs need --out.
    """
    output_arguments = ["--out", fixture.run_directory] if fixture.name.startswith(("pytorch", "loop")) else []
    run_command(*fixture.arguments, *output_arguments, *extra_arguments)
    assert list(Path("runs").iterdir()) == [fixture.run_directory]
    return raysweep.load(fixture.run_directory)


def compute_predictions(fixture, model_directory):
    if compute_logits := runpy.run_path(fixture.arguments[1]).get("compute_logits"):
        return compute_logits(model_directory, fixture.prediction_input)
    return raysweep.predict(model_directory, fixture.prediction_input)


def assert_expected_predictions(predictions):
    expected = pd.read_csv("expected/predictions.csv")
    assert_frame_equal(predictions, expected, check_dtype=False, rtol=0, atol=TOLERANCE)


def assert_expected_tables(run):
    for table, file_name in ((run.trials, "trials.json"), (run.history, "history.json")):
        expected_rows = read_json(f"expected/{file_name}")
        assert list(table.columns) == list(expected_rows[0])
        assert convert_to_rows(table) == expected_rows


def assert_trials_not_retrained(run, expected_trials):
    """Training a trial again would change `seconds` in its row and in each row of its history."""
    trials, history = convert_to_rows(run.trials), convert_to_rows(run.history)
    expected_history = read_json("expected/history.json")
    assert expected_trials
    for expected in expected_trials:
        assert select_rows(trials, trial=expected["trial"]) == [expected]
        assert select_rows(history, trial=expected["trial"]) == select_rows(expected_history, trial=expected["trial"])


def assert_no_repeated_trials(run, previous_trial_count):
    """A stage that ran twice would add trials with the configuration, seed and origin of earlier ones."""
    columns = ["stage", "seed", "origin", "max_epochs", *run.summary["best"]["config"]]
    is_repeated = run.trials[columns].astype(str).duplicated()
    assert not is_repeated.iloc[previous_trial_count:].any()


def flatten_summary(value, path=""):
    """Map the path of each value in a summary to that value, leaving out times and sentences."""
    if not isinstance(value, dict | list):
        return {path: value}
    return {
        leaf_path: leaf
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
        if key not in ("seconds", "verdict", "sentence")
        for leaf_path, leaf in flatten_summary(item, f"{path}/{key}").items()
    }


def list_revised_summary_paths(summary):
    """Return the paths of the statistics that 0.1.0 overstated, and that a rebuilt summary therefore changes.

    Its intervals of accuracy were too narrow when few test examples differed, and it reported a gain and intervals
    without a test split.
    """
    has_test_split = summary["headline"]["split"] == "test"
    if has_test_split and summary["metric"] != "accuracy":
        return []
    paths = {f"/{name}/{bound}" for name in ("gain", "scaling_gain") if summary[name] for bound in ("low", "high")}
    if summary["gain"] and not has_test_split:
        paths |= set(flatten_summary(summary["gain"], "/gain"))
    return paths


@parametrize_fixture(FINISHED + INTERRUPTED)
def test_load_returns_recorded_tables_and_summary(fixture):
    run = raysweep.load(fixture.run_directory)
    assert_expected_tables(run)
    assert run.summary == read_json("expected/summary.json")


@parametrize_fixture(FINISHED + INTERRUPTED)
def test_export_writes_recorded_tables(fixture):
    for table_name, options in (("trials", []), ("history", ["--history"])):
        for suffix, read_file in (("csv", Path.read_text), ("json", read_json)):
            path = Path(f"{table_name}.{suffix}")
            run_command("export", fixture.run_directory, path, *options)
            assert read_file(path) == read_file("expected" / path)
        path = Path(f"{table_name}.parquet")
        run_command("export", fixture.run_directory, path, *options)
        assert_frame_equal(pd.read_parquet(path), pd.read_parquet("expected" / path), check_exact=True)


@parametrize_fixture(FINISHED + INTERRUPTED)
def test_report_is_rebuilt_from_records(fixture):
    report_path = fixture.run_directory / "report.html"
    assert not report_path.exists()
    run_command("report", fixture.run_directory)
    report = report_path.read_text(encoding="utf-8")
    assert "</html>" in report
    assert "learning_rate" in report
    assert_expected_tables(raysweep.load(fixture.run_directory))


@parametrize_fixture(FINISHED_WITH_MODEL + INTERRUPTED_WITH_MODEL)
def test_copied_model_directory_gives_recorded_predictions(fixture):
    model_directory = shutil.move(fixture.run_directory / "model", Path("copied_model"))
    shutil.rmtree("runs")
    shutil.rmtree("checkpoint")
    assert_expected_predictions(compute_predictions(fixture, Path(model_directory)))


@parametrize_fixture(FINISHED_WITH_BUILT_IN_MODEL)
def test_predict_command_writes_recorded_predictions(fixture):
    run_command("predict", fixture.run_directory, fixture.prediction_input, "--out", "predictions.csv")
    assert_expected_predictions(pd.read_csv("predictions.csv"))


@pytest.mark.usefixtures("private_ray")
@parametrize_fixture(FINISHED)
def test_same_command_recognizes_finished_run(fixture):
    run = rerun_sweep(fixture)
    assert_expected_tables(run)
    # With another request hash the run would be finalized again, which changes the summary's `seconds`.
    assert run.summary == read_json("expected/summary.json")


@pytest.mark.usefixtures("private_ray")
@parametrize_fixture(FINISHED)
def test_summary_and_model_are_rebuilt_from_records_and_stored_weights(fixture):
    """This is the state of a run that was killed after its last trial."""
    (fixture.run_directory / "summary.json").unlink()
    shutil.rmtree(fixture.run_directory / "model", ignore_errors=True)
    run = rerun_sweep(fixture)
    assert_expected_tables(run)
    expected_summary = {
        path: pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        for path, value in flatten_summary(read_json("expected/summary.json")).items()
    }
    for path in list_revised_summary_paths(read_json("expected/summary.json")):
        del expected_summary[path]
    summary = flatten_summary(run.summary)  # A later format may add keys.
    assert {path: summary[path] for path in expected_summary} == expected_summary
    if fixture.name in FINISHED_WITH_MODEL:
        assert_expected_predictions(compute_predictions(fixture, fixture.run_directory / "model"))


@pytest.mark.usefixtures("private_ray")
@parametrize_fixture(INTERRUPTED)
def test_interrupted_run_resumes(fixture):
    previous_trials = read_json("expected/trials.json")
    run = rerun_sweep(fixture)

    assert run.summary["finished"]
    assert run.summary["request"] == read_finished_output(fixture, "summary.json")["request"]
    assert set(run.trials["status"]) <= {"completed", "pruned"}
    assert (fixture.run_directory / "model/model.safetensors").exists()
    assert_trials_not_retrained(run, [row for row in previous_trials if row["status"] != "interrupted"])
    assert_no_repeated_trials(run, len(previous_trials))

    # Stages after the interrupted one depend on the order of results, and so on the number of workers.
    trials, finished_trials = convert_to_rows(run.trials), read_finished_output(fixture, "trials.json")
    for stage in {row["stage"] for row in previous_trials}:
        assert len(select_rows(trials, stage=stage)) == len(select_rows(finished_trials, stage=stage))
    if fixture.name in INTERRUPTED_WITH_CHECKPOINT:
        assert_checkpoints_were_loaded(fixture, run)


def assert_checkpoints_were_loaded(fixture, run):
    history, previous_history = convert_to_rows(run.history), read_json("expected/history.json")
    finished_history = read_finished_output(fixture, "history.json")
    loss_column = "mse" if run.summary["metric"] == "mse" else "loss"
    compared_row_count = 0
    for trial in select_rows(read_json("expected/trials.json"), status="interrupted"):
        rows, previous_rows, finished_rows = (
            select_rows(table, trial=trial["trial"]) for table in (history, previous_history, finished_history)
        )
        # A trial that ignored its checkpoint would repeat these evaluations, with other values of `seconds`.
        assert rows[: len(previous_rows)] == previous_rows
        # The losses that follow match the uninterrupted run's only if weights and optimizer state were restored.
        for row, expected in list(zip(rows, finished_rows, strict=False))[len(previous_rows) :]:
            for column in ("epochs", "train_loss", loss_column):
                assert row[column] == pytest.approx(expected[column], rel=TOLERANCE)
            compared_row_count += 1
    assert compared_row_count > 0


@pytest.mark.usefixtures("private_ray")
@parametrize_fixture(FINISHED)
def test_higher_trial_count_extends_finished_run(fixture):
    previous_trials = read_json("expected/trials.json")
    search_trial_count = len(select_rows(previous_trials, stage="search")) + 1
    run = rerun_sweep(fixture, "--trials", search_trial_count)

    assert run.summary["finished"]
    assert run.summary["request"] != read_json("expected/summary.json")["request"]
    assert (run.trials["stage"] == "search").sum() == search_trial_count
    # A confirmation trial whose weights were deleted trains again if it becomes the winner.
    assert_trials_not_retrained(run, [row for row in previous_trials if row["stage"] != "confirm"])
    assert_no_repeated_trials(run, len(previous_trials))
    if fixture.name in FINISHED_WITH_MODEL:
        predictions = compute_predictions(fixture, fixture.run_directory / "model")
        assert predictions.shape == pd.read_csv("expected/predictions.csv").shape
