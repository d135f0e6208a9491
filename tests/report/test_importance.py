"""Importance on synthetic sweeps with a known score function."""

import math

import numpy as np
import pytest

from raysweep.config.domains import Choice, Range
from raysweep.config.objective import Objective
from raysweep.report.importance import build_rung_sample, compute_importance
from raysweep.storage.records import SEARCH_GROUP, Evaluation, TrialRecord

ACCURACY, MSE = Objective(metric="accuracy", mode="max"), Objective(metric="mse", mode="min")
RUNGS = (1 / 9, 1 / 3, 1.0)
SPACE = {
    "noise": Range(0, 1),
    "learning_rate": Range(1e-12, 1e-8, log=True),
    "batch_size": Choice((8, 16, 32, 64), ordered=True),
    "optimizer": Choice(("sgd", "adam", "rmsprop")),
    "momentum": Range(0, 1),
}


def simulate_sweep(score_function, *, trial_count=45, objective=ACCURACY, seed=0):
    """Return records of which two thirds are pruned at each rung. Epochs affect the score more than any value does."""
    generator, records = np.random.default_rng(seed), []
    for trial in range(trial_count):
        config = {
            "noise": generator.random(),
            "learning_rate": 10 ** generator.uniform(-12, -8),
            "batch_size": int(generator.choice(SPACE["batch_size"].values)),
            "optimizer": str(generator.choice(SPACE["optimizer"].values)),
            "momentum": generator.random(),
        }
        base_score = score_function(config) + generator.normal(0, 0.1)
        history = [
            Evaluation(
                epochs=epochs,
                examples=None,
                seconds=epochs,
                clock=epochs,
                train_loss=None,
                metrics={objective.metric: objective.sign * (base_score + 5 * epochs)},
            )
            for epochs in (1, 3, 9)
        ]
        records.append(
            TrialRecord(
                trial=trial,
                group=SEARCH_GROUP,
                origin="initial",
                config=config,
                display_config=config | ({} if config["optimizer"] == "sgd" else {"momentum": None}),
                seed=0,
                max_epochs=9,
                history=history,
            )
        )
    ranking = sorted(records, key=lambda record: objective.get_sort_key(record.history[0].metrics))
    for rank, record in enumerate(ranking):
        record.rung = (rank < trial_count / 3) + (rank < trial_count / 9)
        record.history = record.history[: record.rung + 1]
        record.status, record.epochs = "completed" if record.rung == 2 else "pruned", record.history[-1].epochs
    return records


def estimate_importance(records, objective=ACCURACY):
    return compute_importance(build_rung_sample(records, objective, RUNGS), SPACE, objective)


@pytest.mark.parametrize("seed", range(3))
def test_only_effective_hyperparameter_ranks_first_despite_pruning(seed):
    records = simulate_sweep(lambda config: -abs(math.log10(config["learning_rate"]) + 10), seed=seed)
    result = estimate_importance(records)
    assert result.effects[0].name == "learning_rate"
    assert result.effects[0].importance > 0.7
    assert sum(effect.importance for effect in result.effects) == pytest.approx(1)
    assert result.warning is None


@pytest.mark.parametrize("objective", [ACCURACY, MSE])
def test_correlation_is_positive_if_larger_values_score_better(objective):
    records = simulate_sweep(
        lambda config: math.log10(config["learning_rate"]) / 2 - math.log2(config["batch_size"]) / 2,
        objective=objective,
    )
    effects = {effect.name: effect for effect in estimate_importance(records, objective).effects}
    assert effects["learning_rate"].correlation > 0.4 and effects["learning_rate"].is_significant
    assert effects["batch_size"].correlation < -0.4 and effects["batch_size"].is_significant
    assert effects["optimizer"].correlation is None


def test_importance_of_condition_is_not_attributed_to_conditional_hyperparameter():
    first, *others = estimate_importance(simulate_sweep(lambda config: config["optimizer"] == "sgd")).effects
    assert (first.name, first.best_value) == ("optimizer", "sgd")
    assert all(effect.importance < 0.1 for effect in others)


def test_failed_trials_rank_last():
    records = simulate_sweep(lambda config: 0)
    for record in records:
        if record.config["batch_size"] == 64:
            record.status, record.history = "failed", []
    first = estimate_importance(records).effects[0]
    assert first.name == "batch_size" and first.correlation < 0


def test_sample_uses_last_rung_that_every_pruned_trial_reached():
    records = simulate_sweep(lambda config: config["noise"])
    sample = build_rung_sample(records, ACCURACY, RUNGS)
    assert sample.fraction == 1 / 9
    assert sample.metrics == [record.history[0].metrics for record in records]
    assert build_rung_sample([record for record in records if record.rung], ACCURACY, RUNGS).fraction == 1 / 3
    early_stopped, running, full_length = [record for record in records if record.rung == 2][:3]
    early_stopped.epochs = running.epochs = 3
    running.status = "running"
    sample = build_rung_sample([early_stopped, running, full_length], ACCURACY, RUNGS)
    assert (sample.fraction, sample.records) == (1, [early_stopped, full_length])


def test_insufficient_data_gives_no_result_or_a_warning():
    assert estimate_importance([]) is None
    assert estimate_importance(simulate_sweep(lambda config: config["noise"], trial_count=4)) is None
    assert "too few" in estimate_importance(simulate_sweep(lambda config: config["noise"], trial_count=10)).warning
    assert "noise" in estimate_importance(simulate_sweep(lambda config: 0)).warning
