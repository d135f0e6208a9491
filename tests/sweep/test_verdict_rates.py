"""How often the summary claims a gain, in simulations of a search, the sequential confirmation and the test split."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import ndtri
from simulated_confirmation import SimulatedSweep

from raysweep.storage.checkpoints import SplitOutputs
from raysweep.sweep.selection import select_model
from raysweep.sweep.summary import build_summary
from raysweep.targets.metrics import METRICS


def make_output_sampler(generator, metric, mean_scores, sizes, *, seed_deviation):
    """Return a function from a split, a configuration's index and a seed to outputs for targets of 0.

    An example's latent difficulty has a global, a per-configuration and a per-seed component. At an accuracy of 92%,
    two configurations disagree on about 5% of examples. A seed also shifts the true score, equally on both splits.
    """
    variances = (0.85, 0.08, 0.07) if seed_deviation else (0.85, 0.15, 0.0)

    @cache
    def sample_component(split, *key):
        return variances[len(key)] ** 0.5 * generator.standard_normal(sizes[split], dtype=np.float32)

    @cache
    def sample_true_score(index, seed):
        return generator.normal(mean_scores[index], seed_deviation)

    def sample_outputs(split, index, seed):
        difficulty = sample_component(split) + sample_component(split, index) + sample_component(split, index, seed)
        if metric == "mse":
            return difficulty * sample_true_score(index, seed) ** 0.5
        is_correct = difficulty < ndtri(sample_true_score(index, seed))
        return np.stack([is_correct, ~is_correct], axis=-1).astype(np.float32)

    return sample_outputs


def simulate_summaries(
    directory,
    mean_scores,
    test_count,
    case_count,
    *,
    is_deterministic=False,
    metric="accuracy",
    group_size=1,
    validation_count=200,
    seed_deviation=0.003,
    **options,
):
    """Yield the summaries of runs whose completed trials have the expected scores `mean_scores`, the defaults first.

    Each of the `test_count` independent test examples is repeated `group_size` times.
    """
    generator, sizes = np.random.default_rng(0), {"validation": validation_count, "test": test_count}
    compute_score = METRICS["regression" if metric == "mse" else "classification"][metric]

    def get_validation_score(index, seed):
        return float(compute_score(sample_outputs("validation", index, seed), np.zeros(validation_count)))

    groups = np.arange(test_count).repeat(group_size)
    sweep = SimulatedSweep(
        directory, get_validation_score, sizes=sizes | {"test": len(groups)}, metric=metric, **options
    )
    task = sweep.task
    task.summary = replace(task.summary, test_groups=groups.tolist() if group_size > 1 else None)
    task.target_spec = SimpleNamespace(
        get_metric=lambda _: compute_score, compute_metrics=lambda *arrays: {metric: float(compute_score(*arrays))}
    )
    for _ in range(case_count):
        deviation = 0 if is_deterministic else seed_deviation
        sample_outputs = make_output_sampler(generator, metric, mean_scores, sizes, seed_deviation=deviation)
        sweep.run_search(range(len(mean_scores)))
        sweep.run_confirmation()
        selection = select_model(sweep.writer)
        test_outputs = {
            r.checkpoint_key: SplitOutputs(sample_outputs("test", r.config["index"], r.seed)[groups], 0.0 * groups)
            for r in selection.tested_records
            if test_count
        }
        yield build_summary(sweep.writer, task, selection, test_outputs, is_finished=True)


def measure_gain_rate(summaries):
    return np.mean([summary.verdict.startswith("Tuning beat") for summary in summaries])


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize(
    ("metric", "score", "test_count"),
    [("accuracy", 0.5, 20), *(("accuracy", 0.92, count) for count in (20, 100, 1000, 10_000)), ("mse", 1.0, 20)],
)
def test_false_gain_rate_is_at_most_5_percent(tmp_path, metric, score, test_count, is_deterministic):
    rate = measure_gain_rate(
        simulate_summaries(tmp_path, [score] * 4, test_count, 300, is_deterministic=is_deterministic, metric=metric)
    )
    print(f"false gain rate, {metric} {score}, {test_count} examples, {is_deterministic=}: {rate:.3f}")
    assert rate <= 0.05


@pytest.mark.parametrize("fixed_fields", [(), ("seeds",)])
def test_selecting_lucky_seeds_keeps_the_false_gain_rate(tmp_path, fixed_fields):
    """The worst case for reusing a search trial: seeds differ far more than samples of examples do."""
    options = {"validation_count": 2000, "seed_deviation": 0.08, "fixed_fields": fixed_fields}
    rate = measure_gain_rate(simulate_summaries(tmp_path, [0.5] * 13, 2000, 700, **options))
    print(f"false gain rate, seeds that differ by 8 points, {fixed_fields=}: {rate:.3f}")
    assert rate <= 0.05


def test_the_sequential_rule_selects_about_as_well_as_retraining_every_finalist(tmp_path):
    mean_scores, results = [0.955, 0.963, 0.960, 0.957], []
    for options in ({}, {"slot_count": 9, "fixed_fields": {"seeds"}}):
        summaries = list(simulate_summaries(tmp_path, mean_scores, 20, 300, validation_count=1000, **options))
        true_score = np.mean([mean_scores[summary.best.config["index"]] for summary in summaries])
        trial_count = np.mean([sum(len(row.trials) for row in summary.confirmation) for summary in summaries])
        print(f"{options}: true accuracy of the winner {true_score:.2%}, {trial_count:.2f} trainings")
        results.append((true_score, trial_count))
    (sequential_score, sequential_count), (full_score, full_count) = results
    assert sequential_count < 0.55 * full_count
    assert sequential_score > full_score - 0.001


def test_correlated_examples_of_one_group_count_once(tmp_path):
    summaries = list(simulate_summaries(tmp_path, [0.7] * 3, 20, 200, is_deterministic=True, group_size=25))
    print(f"false gain rate, 20 groups of 25 examples: {measure_gain_rate(summaries):.3f}")
    assert measure_gain_rate(summaries) <= 0.05
    assert np.mean([summary.headline.low <= 0.7 <= summary.headline.high for summary in summaries]) >= 0.95
    assert summaries[0].headline.example_count == 500


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_no_verdict_without_test_split(tmp_path, is_deterministic):
    for summary in simulate_summaries(tmp_path, [0.92] * 3, 0, 100, is_deterministic=is_deterministic):
        assert summary.gain is None
        assert summary.verdict.startswith("No verdict without a test split")


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_power_for_gain_of_3_points_is_at_least_80_percent(tmp_path, is_deterministic):
    rate = measure_gain_rate(
        simulate_summaries(tmp_path, [0.92, 0.95, 0.94], 1000, 300, is_deterministic=is_deterministic)
    )
    print(f"power, 1000 examples, {is_deterministic=}: {rate:.3f}")
    assert rate >= 0.8


def test_headline_interval_covers_true_score_of_deterministic_model(tmp_path):
    headlines = [
        summary.headline for summary in simulate_summaries(tmp_path, [0.78] * 3, 18, 200, is_deterministic=True)
    ]
    assert {(headline.spread, headline.example_count) for headline in headlines} == {(0, 18)}
    assert np.mean([headline.low <= 0.78 <= headline.high for headline in headlines]) >= 0.95
