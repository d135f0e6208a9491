"""Executing stages on the worker pool, and recording them in the run's metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raysweep.config.experiment import Experiment
from raysweep.config.space import Values
from raysweep.report.dataframes import write_trials_csv
from raysweep.search.schedule import build_search_schedule
from raysweep.search.stage import Stage
from raysweep.storage.metadata import StageMetadata
from raysweep.storage.records import SEARCH_GROUP, TrialRecord
from raysweep.storage.writer import RunWriter
from raysweep.sweep.reporter import Reporter
from raysweep.tasks.interface import LoadedTask
from raysweep.training.trial_runner import TrialSettings
from raysweep.tuning.trainable import TrialContext
from raysweep.tuning.tuner import run_stage
from raysweep.tuning.workers import WorkerPool


@dataclass(frozen=True, kw_only=True)
class StageRunner:
    experiment: Experiment[Any]
    task: LoadedTask[Any]
    pool: WorkerPool
    writer: RunWriter
    reporter: Reporter

    def prepare_configs(self, configs: Sequence[Values]) -> None:
        """Precompute the data that trials of `configs` share."""
        instances = [self.experiment.search_space.build_config(values) for values in configs]
        for note in self.task.prepare_shared_data(instances, self.pool, self.reporter.update_progress):
            self.add_note(note)

    def add_note(self, note: str) -> None:
        """Print `note` and store it for the report, unless an earlier invocation did."""
        if note not in (notes := self.writer.metadata.progress.notes):
            notes.append(note)
            self.reporter.print_line(note)

    def run_stage(self, stage: Stage) -> None:
        """Run the trials of `stage` that the records show as unfinished or not started."""
        progress, request = self.writer.metadata.progress, self.writer.metadata.request
        entry = StageMetadata(group=stage.group, rungs=stage.rungs, epochs=stage.epochs, space=stage.space.domains)
        stored = progress.find_stage(stage.group) or entry
        if stored.completed_request == request:  # Resuming must not add trials to a completed stage.
            stage = replace(stage, searcher=None)
        progress.set_stage(stored)
        self._run_trials(stage)
        progress.set_stage(replace(entry, completed_request=request))
        self.writer.save_metadata()

    def retrain_trials(self, records: Sequence[TrialRecord]) -> None:
        """Reset the completed `records` and rerun those in the group of the first."""
        for record in records:
            record.status, record.seconds = "running", 0.0
        entry = self.writer.metadata.progress.find_stage(records[0].group)
        assert entry is not None
        # The evaluations, and therefore the best weights, depend on where the rungs are.
        schedule = build_search_schedule(entry.rungs, entry.space if entry.group == SEARCH_GROUP else {})
        space = self.experiment.search_space
        self._run_trials(Stage(group=entry.group, space=space, schedule=schedule, epochs=entry.epochs))

    def _run_trials(self, stage: Stage) -> None:
        experiment, writer = self.experiment, self.writer
        writer.save_metadata()
        settings = TrialSettings(
            objective=writer.objective,
            rungs=stage.rungs,
            patience=experiment.patience,
            store=writer.store,
            is_length_explicit=experiment.is_length_explicit,
            overridden_epochs=experiment.epochs if experiment.search_space.epochs_field else None,
        )
        context = TrialContext(
            loaded_task=self.task,
            space=experiment.search_space,
            settings=settings,
            schedule=stage.schedule,
            resources=self.pool.resources,
            node_cache=self.pool.node_cache,
        )
        with self.reporter.display_trials(stage.group, writer, list(experiment.search_space.domains)) as on_change:
            run_stage(
                stage,
                context,
                self.pool,
                writer,
                callbacks=experiment.callbacks,
                on_change=on_change,
                log_message=self.reporter.print_line,
            )
        write_trials_csv(writer)
