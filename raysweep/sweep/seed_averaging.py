"""Averaging the weights of the winner's seeds, and deciding on validation whether that model is exported."""

from dataclasses import replace
from statistics import fmean

from raysweep.config.objective import Objective
from raysweep.report.confirmation import CandidateResult
from raysweep.storage.checkpoints import get_average_key, get_weights_name
from raysweep.storage.metadata import SeedAverage
from raysweep.sweep.finalize import has_model_files
from raysweep.sweep.selection import Selection
from raysweep.sweep.stage_runner import StageRunner
from raysweep.tasks.interface import SavedTrial
from raysweep.training.workers import Workers

MAX_LOSS_RATIO = 1.1
"""Averaging shrinks the logits, so the uncalibrated loss of a more accurate average can be slightly higher."""


def select_seed_average(runner: StageRunner, selection: Selection, workers: Workers) -> Selection:
    """Return `selection` with the average of the winner's weights, if validation prefers it to the first seed."""
    writer, winner = runner.writer, selection.winner
    if winner is None or winner.is_deterministic:
        return selection
    store, progress = writer.store, writer.metadata.progress
    # A run that is extended has deleted the weights of some earlier seeds.
    records = [record for record in winner.tested_records if has_model_files(runner.task, store, record)]
    trials, average = [record.trial for record in records], progress.seed_average
    is_current = (
        average is not None
        and set(trials) <= set(average.trials) <= {record.trial for record in winner.tested_records}
        and (
            store.has_entry(get_weights_name(average.checkpoint_key))
            or not is_average_preferred(average, winner, writer.objective)
        )
    )
    if not is_current:
        config, key = runner.experiment.search_space.build_config(selection.best.config), get_average_key(records)
        saved_trials = [SavedTrial(config, store, record.checkpoint_key) for record in records]
        metrics = runner.task.average_trials(saved_trials, key, writer.objective, workers) if len(records) > 1 else None
        average = progress.seed_average = (
            SeedAverage(trials=trials, checkpoint_key=key, validation=metrics) if metrics else None
        )
        writer.save_metadata()
    if average is None or not is_average_preferred(average, winner, writer.objective):
        return selection
    return replace(selection, average=average)


def is_average_preferred(average: SeedAverage, winner: CandidateResult, objective: Objective) -> bool:
    """Return whether `average` scores better than the first seed, with a loss near or below the seeds' mean.

    The second condition fails for seeds that end in different basins of the loss, as most do from a random
    initialization. On a small validation split, such an average could meet the first by chance.
    """
    seed_metrics = [record.get_best_metrics(objective) for record in winner.records]
    loss_name = "loss" if "loss" in average.validation else "mse"
    mean_loss = fmean(metrics[loss_name] for metrics in seed_metrics)
    has_loss_barrier = average.validation[loss_name] > MAX_LOSS_RATIO * mean_loss
    return objective.get_sort_key(average.validation) < objective.get_sort_key(seed_metrics[0]) and not has_loss_barrier
