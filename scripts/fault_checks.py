"""The invariants of a run of tiny_experiment.py, which hold after any sequence of faults."""

import csv
import json
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

import raysweep
from raysweep.config.discovery import find_experiment
from raysweep.config.progress import ignore_progress
from raysweep.data.device_cache import CPU
from raysweep.report.confirmation import get_candidate_results
from raysweep.storage.records import TrialRecord
from raysweep.storage.serialization import parse_dataclass
from raysweep.storage.store import Store
from raysweep.tasks.trainable import TrainableTask
from raysweep.training.trainer import predict_split
from raysweep.training.trial_runner import TrialRunner, TrialSettings

EXPERIMENT_FILE = Path(__file__).with_name("tiny_experiment.py")


class RunMonitor:
    """Polls a run directory, and keeps each trial's record as it was when the trial finished."""

    def __init__(self, directory: Path, start_log: Path) -> None:
        self.directory, self.start_log = directory, start_log
        start_log.touch()
        self.records: dict[str, TrialRecord] = {}
        self.start_counts_at_finish: dict[int, int] = {}
        self.experiment = experiment = find_experiment(str(EXPERIMENT_FILE))
        defaults = experiment.search_space.build_config(experiment.default_values)
        task = experiment.task.load(None, defaults=defaults, seed=0, progress=ignore_progress)
        assert isinstance(task, TrainableTask)
        self.task = task

    def count_trial_starts(self) -> Counter[int]:
        return Counter(map(int, self.start_log.read_text().split()))

    def poll_records(self) -> None:
        for file in self.directory.glob("trials/*.json"):
            if file.name not in self.records or not self.records[file.name].is_finished:
                with suppress(ValueError):  # A fault has truncated the file.
                    record = self.records[file.name] = parse_dataclass(TrialRecord, json.loads(file.read_bytes()))
                    if record.is_finished:
                        self.start_counts_at_finish[record.trial] = self.count_trial_starts()[record.trial]

    def check_stopped_run(self) -> None:
        """Check that summary.json, if it exists, describes the exported model. This holds after any exit."""
        self.poll_records()
        if (self.directory / "summary.json").exists():
            self._check_exported_model()

    def check_saved_tables(self) -> None:
        run = raysweep.load(self.directory)
        with (self.directory / "trials.csv").open() as file:
            statuses = [row["status"] for row in csv.DictReader(file)]
        assert statuses == run.trials.status.tolist(), "trials.csv differs from the records"
        assert (self.directory / "report.html").exists(), "report.html is missing"

    def check_interrupted_run(self) -> None:
        """Check that trials.csv matches the records, and that a model is exported if any trial completed."""
        self.check_saved_tables()
        if any(record.status == "completed" for record in raysweep.load(self.directory).records):
            self._check_exported_model()

    def check_finished_run(self, *, search_trials: int, refine_trials: int) -> None:
        self.poll_records()
        run, start_counts = raysweep.load(self.directory), self.count_trial_starts()
        progress = run.metadata.progress
        assert run.summary is not None and run.summary["finished"], "summary.json is missing or has finished=false"
        final_records = {record.trial: record for record in run.records}
        for record in self.records.values():
            if record.is_finished:
                trial = record.trial
                assert final_records.get(trial) == record, f"trial {trial} was lost or modified after it finished"
                assert start_counts[trial] == self.start_counts_at_finish[trial], f"finished trial {trial} restarted"
        assert {record.status for record in run.records} <= {"completed", "pruned"}, "a trial failed or is unfinished"
        distinct_trials = {(record.stage, record.checkpoint_key.partition("-")[2]) for record in run.records}
        assert len(distinct_trials) == len(final_records), "a stage has duplicate trials"
        counts = Counter(record.stage for record in run.records)
        assert (counts["search"], counts["refine"]) == (search_trials, refine_trials), f"wrong trial counts: {counts}"
        for result in get_candidate_results(run):
            assert progress.confirmation is not None
            assert len(result.records) == len(progress.confirmation.seeds), f"{result.candidate.label} lacks a seed"
        rungs_by_group = {stage.group: stage.rungs for stage in progress.stages}
        for record in run.records:
            expected = self._train_uninterrupted(record, rungs_by_group[record.group])
            actual = [evaluation.metrics for evaluation in record.history]
            assert actual == expected, f"trial {record.trial} differs from an uninterrupted trial"
        self.check_interrupted_run()
        stale_files = [*self.directory.glob("checkpoints/*.state.*"), *self.directory.rglob("*.partial")]
        assert not stale_files, f"stale files: {stale_files}"

    def check_confirmation_count(self) -> None:
        """Check that there is exactly one trial per candidate and seed. An extended run may have more."""
        plan = raysweep.load(self.directory).metadata.progress.confirmation
        assert plan is not None, "run.json has no confirmation plan"
        trial_count = sum(record.stage == "confirm" for record in self.records.values())
        assert trial_count == len(plan.candidates) * len(plan.seeds), f"{trial_count} confirmation trials"

    def _check_exported_model(self) -> None:
        best = json.loads((self.directory / "summary.json").read_text())["best"]
        config = self.experiment.search_space.build_config(best["config"])
        model = self.task.build_model(config)
        model.load_state_dict(load_file(self.directory / "model" / "model.safetensors"))
        metrics = self.task.target_spec.compute_metrics(*predict_split(self.task, config, model, "validation", CPU))
        assert metrics == best["validation"], f"model/ scores {metrics}, but summary.json has {best['validation']}"

    def _train_uninterrupted(self, record: TrialRecord, rungs: tuple[float, ...]) -> list[dict[str, Any]]:
        """Train the trial of `record` in this process without pausing, and return each evaluation's metrics."""
        config = self.experiment.search_space.build_config(record.config)
        with tempfile.TemporaryDirectory() as empty_directory:
            store = Store.from_location(empty_directory)
            settings = TrialSettings(objective=self.experiment.objective, rungs=rungs, patience=None, store=store)
            runner = TrialRunner(
                self.task, config, settings, key="", epochs=record.max_epochs, seed=record.seed, device=CPU
            )
        history, epochs = [], 0.0
        while epochs < record.epochs:
            report = runner.run_until_report()
            history.append(report["metrics"])
            epochs = report["epochs"]
        return history
