"""Training a finished run's winning configuration on all labeled data, in the calling process."""

import os
from statistics import median_high
from typing import Any

import torch

from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment
from raysweep.data.host_limits import count_usable_cpus
from raysweep.inference.export import export_refit_model, read_exported_temperature
from raysweep.inference.model_card import RefitDetails
from raysweep.inference.predictor import select_device
from raysweep.models.serialization import Weights
from raysweep.report.confirmation import get_candidate_results
from raysweep.storage.checkpoints import get_weights_name
from raysweep.storage.lock import lock_run
from raysweep.storage.reader import REFIT_DIRECTORY, StoredRun
from raysweep.storage.records import TrialRecord
from raysweep.sweep.reporter import Reporter
from raysweep.sweep.task_reloading import reload_task
from raysweep.tasks.interface import LoadedTask
from raysweep.training.device import limit_torch_threads
from raysweep.training.refit import train_without_validation
from raysweep.training.state import deserialize_weights
from raysweep.training.trainer import DivergenceError, Trainer
from raysweep.training.workers import InProcessWorkers


def refit_run(
    run: StoredRun,
    reporter: Reporter,
    *,
    data: str | os.PathLike[str] | None = None,
    experiment: Experiment[Any] | str | os.PathLike[str] | None = None,
) -> str:
    """Write the model to the run's refit directory, and return that directory's location."""
    summary = run.read_summary()
    if summary is None or not summary.finished:
        raise SweepError(f"{run.location} is not finished, so it has no winner. Rerun its command to resume it.")
    best = next(record for record in run.records if record.trial == summary.best.trial)
    device = select_device(None)
    with lock_run(run.store), limit_torch_threads(count_usable_cpus()):
        loaded_task, config = reload_task(run, best.config, reporter, data=data, source=experiment)
        task = loaded_task.merge_splits()
        details = RefitDetails(
            example_count=task.summary.sizes["train"],
            stop_epochs=select_stop_epochs(run, best),
            temperature=_read_temperature(run, best, is_averaged=bool(summary.best.averaged_trials)),
        )
        if best.is_probe:
            reporter.print_line(f"Fitting the linear probe on all {details.example_count:,} labeled examples.")
            weights = _refit_probe(task, config, best, device, reporter)
        else:
            reporter.print_line(
                f"Training the configuration of trial {best.trial} on all {details.example_count:,} labeled examples, "
                f"for {details.stop_epochs:.3g} of its {best.max_epochs:g} epochs."
            )
            for note in task.prepare_shared_data([config], InProcessWorkers(device), reporter.update_progress):
                reporter.print_line(note)
            trainer = Trainer(
                task, config, objective=run.objective, epochs=best.max_epochs, seed=best.seed, device=device
            )
            try:
                weights = train_without_validation(trainer, details.stop_epochs, reporter.update_progress)
            except DivergenceError as error:
                raise SweepError(
                    f"The refit diverged ({error}), so nothing was written. Use the run's model."
                ) from error
        export_refit_model(task, config, weights, run, summary, details)
    location = f"{run.location.rstrip('/')}/{REFIT_DIRECTORY}"
    reporter.print_line(f"Wrote {location}. No data is left to score it on: its estimate is the sweep's result.")
    return location


def _read_temperature(run: StoredRun, best: TrialRecord, *, is_averaged: bool) -> float:
    """A refit is a single training, so it takes the temperature of one seed. That of an average of seeds differs."""
    weights_name = get_weights_name(best.checkpoint_key)
    if is_averaged and run.store.has_entry(weights_name):
        return deserialize_weights(run.store.read_bytes(weights_name))[1]
    return read_exported_temperature(run.store)


def _refit_probe(
    task: LoadedTask[Any], config: Any, probe: TrialRecord, device: torch.device, reporter: Reporter
) -> Weights:
    catalog = task.build_model_catalog(probe.seed)
    assert catalog is not None
    model = catalog.load_model(catalog.names[0])
    counts = {"train": task.summary.sizes["train"]}
    model.compute_features(counts, [], InProcessWorkers(device), reporter.update_progress)
    return model.refit_probe(config)


def select_stop_epochs(run: StoredRun, best: TrialRecord) -> float:
    """Return the median epoch of the best evaluation over the winner's seeds. It replaces early stopping."""
    records = next((result.records for result in get_candidate_results(run) if best in result.records), [best])
    evaluations = filter(None, (record.get_best_evaluation(run.objective) for record in records))
    return median_high(evaluation.epochs for evaluation in evaluations)
