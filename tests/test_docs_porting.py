"""The code of docs/from-ray-tune.md. The Trainer's script runs on Ray, and the others run one trial in this process."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from loop_runs import list_scores, make_experiment, run_trial
from PIL import Image

import raysweep

PAGE = (Path(__file__).parents[1] / "docs/from-ray-tune.md").read_text()
REPORT_DIFF, CHECKPOINT_DIFF, TRAINER_DIFF, OPTUNA_DIFF = re.findall("```diff\n(.*?)```", PAGE, re.DOTALL)
MLFLOW_SOURCE, WANDB_SOURCE = re.findall("```python\n(.*?)```", PAGE, re.DOTALL)
KILLING_OPTIONS_SOURCE = """
import os, signal
from ray import tune

class KillingCallback(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result.get("epochs") == 2:
            os.kill(os.getpid(), signal.SIGKILL)

options = {"callbacks": [KillingCallback()]}
"""


def apply_diff(diff):
    return "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))


@pytest.fixture
def run_one_trial(tmp_path, monkeypatch):
    """Return a function that runs a script's central configuration, with a pause at `pause_epoch`."""
    monkeypatch.chdir(tmp_path)

    def run_script(source, pause_epoch=None):
        reports = []

        def run_function(function, *, trials=None, **options):
            experiment = make_experiment(function, **options)
            if pause_epoch:
                reports.extend(run_trial(experiment, tmp_path, pause_epoch=pause_epoch))
            reports.extend(run_trial(experiment, tmp_path))
            return type("Run", (), {"summary": {"best": {"config": None}}})

        monkeypatch.setattr(raysweep, "run", run_function)
        exec(source, {"__name__": "__main__"})
        assert reports[-1]["outcome"] == "completed"
        return reports

    return run_script


@pytest.mark.parametrize("diff", [REPORT_DIFF, CHECKPOINT_DIFF, TRAINER_DIFF], ids=["report", "checkpoint", "trainer"])
def test_a_ray_tune_script_changes_in_at_most_three_lines(diff):
    signs = "".join(line[:1] or " " for line in diff.splitlines())
    assert sum(max(hunk.count("-"), hunk.count("+")) for hunk in signs.split()) <= 3


@pytest.mark.parametrize(
    ("diff", "metric", "pause_epoch"),
    [(REPORT_DIFF, "loss", None), (CHECKPOINT_DIFF, "accuracy", 3), (OPTUNA_DIFF, "accuracy", None)],
    ids=["report", "checkpoint", "optuna"],
)
def test_a_ported_script_reports_each_epoch_once(run_one_trial, diff, metric, pause_epoch):
    reports = run_one_trial(apply_diff(diff), pause_epoch)
    result_epochs = [9] * (diff is OPTUNA_DIFF)  # An objective's result replaces its last report.
    assert [epoch for epoch, _ in list_scores(reports, metric)] == [*range(1, 10), *result_epochs]


def test_the_trainer_script_pauses_survives_a_killed_driver_and_exports_a_model(private_ray, tmp_path, monkeypatch):
    source = apply_diff(TRAINER_DIFF).replace("trials=9,", "trials=3, seeds=0, max_concurrent_trials=1, **options,")
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(KILLING_OPTIONS_SOURCE + source)
    killed = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=600)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert [record.epochs for record in raysweep.load("runs/digits").records if record.status == "running"] == [2]
    exec(source, {"__name__": "__main__", "options": {}})
    records = raysweep.load("runs/digits").records
    assert sorted((record.status, record.epochs) for record in records) == [("completed", 3), *[("pruned", 1)] * 2]
    (winner,) = (record for record in records if record.status == "completed")
    assert len({segment.pid for segment in winner.segments}) == 2
    log = Path(f"runs/digits/logs/{winner.trial}.log").read_text()
    assert len(re.findall(r"'eval_loss'.*'epoch': '?1(\.0)?'?}", log)) == 1
    classify = transformers.pipeline("image-classification", "runs/digits/model")
    assert len(classify(Image.new("RGB", (8, 8)), top_k=10)) == 10


def test_the_mlflow_snippet_logs_each_epoch(run_one_trial, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    run_one_trial(MLFLOW_SOURCE)
    (metric_file,) = tmp_path.glob("mlruns/*/*/metrics/loss")
    assert len(metric_file.read_text().splitlines()) == 5


def test_the_wandb_snippet_writes_an_offline_run(run_one_trial, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    import wandb

    try:
        run_one_trial(WANDB_SOURCE)
    finally:
        wandb.teardown()
    (run_file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"trial-7" in run_file.read_bytes()
