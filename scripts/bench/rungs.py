"""Measure how well a rung's score predicts a trial's final score, with raw weights and with averaged weights.

    python scripts/bench/rungs.py EXPERIMENT [--data DIRECTORY] [--points N]

Trains Sobol points of the experiment's space in full, on one thread, and prints Spearman's correlation per rung.
"""

import argparse
from contextlib import suppress
from typing import Any

import numpy as np
from prepared_task import prepare_task
from scipy.stats import spearmanr

from raysweep.config.discovery import find_experiment
from raysweep.search.schedule import get_search_rungs
from raysweep.search.searchers.designs import sample_sobol_points
from raysweep.training.device import configure_device
from raysweep.training.resources import TrialResources
from raysweep.training.trainer import DivergenceError, Trainer, predict_split

SortKey = tuple[float, float]


def score_rungs(trainer: Trainer[Any], epochs: float) -> list[tuple[SortKey, SortKey]]:
    """Return each rung's best raw and averaged scores so far. The last pair is the final score, twice."""
    task, get_sort_key, rung_scores = trainer.module, trainer.objective.get_sort_key, []
    rungs = [trainer.get_step_at_epoch(rung * epochs) for rung in get_search_rungs(epochs, trainer.train_size)]
    raw_scores, averaged_scores = [], []
    for step in sorted({*rungs, *range(trainer.steps_per_epoch, trainer.total_steps, trainer.steps_per_epoch)}):
        trainer.train_until(step, average_weights=True)
        outputs = predict_split(task, trainer.config, trainer.model, "validation", trainer.device)
        raw_scores.append(get_sort_key(task.target_spec.compute_metrics(*outputs)))
        averaged_scores.append(get_sort_key(trainer.evaluate_model()[1]))
        if step in rungs[:-1]:
            rung_scores.append((min(raw_scores), min(averaged_scores)))
    return [*rung_scores, (raw_scores[-1], raw_scores[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment")
    parser.add_argument("--data")
    parser.add_argument("--points", type=int, default=16)
    arguments = parser.parse_args()
    device = configure_device(TrialResources(cpus=1))
    experiment, task = prepare_task(find_experiment(arguments.experiment), arguments.data, device)
    space, epochs, objective = experiment.search_space, experiment.epochs, experiment.objective
    trials = []
    for point in sample_sobol_points(len(space.domains), arguments.points, seed=5)[: arguments.points]:
        config = space.build_config(space.from_unit(point))
        with suppress(DivergenceError):
            trainer = Trainer(task, config, objective=objective, epochs=epochs, seed=0, device=device)
            trials.append(score_rungs(trainer, epochs))
    *rungs, final_scores = (np.array(trials) @ [1, 1e-6]).transpose(1, 2, 0)  # The loss only breaks ties.
    for number, (raw_scores, averaged_scores) in enumerate(rungs, 1):
        raw, averaged = (spearmanr(scores, final_scores[0]).statistic for scores in (raw_scores, averaged_scores))
        print(f"Rung {number}: {raw:.2f} raw, {averaged:.2f} averaged ({len(trials)} points)")


if __name__ == "__main__":
    main()
