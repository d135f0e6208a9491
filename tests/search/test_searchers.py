import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from synthetic import MAXIMIZE, MINIMIZE, SPACE, simulate_stage

from raysweep import choice, only_if, ordered, uniform
from raysweep.config.space import parse_space
from raysweep.search.searchers.gaussian_process import NOISE_VARIANCE, GaussianProcess
from raysweep.storage.records import rank_completed


def compute_distance(config):
    return math.hypot(config["x"] - 0.8, (math.log10(config["rate"]) + 1) / 4)


@pytest.mark.parametrize("objective", [MAXIMIZE, MINIMIZE])
@pytest.mark.parametrize("searcher", ["hyperopt", "kriging"])
def test_the_surrogate_improves_on_the_initial_design_within_twenty_trials(searcher, objective):
    def score_trial(record, epoch):
        return -objective.sign * compute_distance(record.config)

    runs = [
        simulate_stage(score_trial, trials=20, searcher=searcher, objective=objective, seed=seed) for seed in range(4)
    ]
    assert [record.origin for record in runs[0]] == ["defaults"] + ["initial"] * 7 + ["model"] * 12
    initial, proposed = (
        fmean(compute_distance(r.config) for run in runs for r in run if r.origin == origin)
        for origin in ("initial", "model")
    )
    assert proposed < 0.7 * initial


@pytest.mark.parametrize("outcome", ["diverged", "failed"])
@pytest.mark.parametrize("searcher", ["hyperopt", "kriging"])
def test_the_surrogate_avoids_regions_where_trials_fail(searcher, outcome):
    def score_trial(record, epoch):
        return outcome if record.config["x"] > 0.5 else -abs(record.config["x"] - 0.3)

    proposed = [
        r
        for seed in range(3)
        for r in simulate_stage(score_trial, trials=24, searcher=searcher, seed=seed)
        if r.origin == "model"
    ]
    assert fmean(record.has_error for record in proposed) < 0.25


def test_trials_that_all_start_before_any_result_reach_the_bounds_of_a_range():
    records = simulate_stage(lambda record, epoch: 0, trials=20, workers=20, searcher="kriging")
    positions = [record.config["x"] for record in records]
    assert {record.origin for record in records[1:]} == {"initial"}
    assert min(positions[1:]) < 0.125 and max(positions) > 0.875


@dataclass(frozen=True, kw_only=True)
class Discrete:
    optimizer: str = "adam"
    momentum: float = 0.9
    batch_size: int = 8


DISCRETE = parse_space(
    Discrete(
        optimizer=choice("adam", "sgd"),
        momentum=only_if(uniform(0.5, 0.9, step=0.2), optimizer="sgd"),
        batch_size=ordered(8, 16, 32),
    ),
    Discrete(),
    lambda config: (config.optimizer, config.batch_size) != ("adam", 32),
)


@pytest.mark.parametrize("searcher", ["hyperopt", "kriging", "random", "grid"])
def test_a_small_space_is_tried_once_and_the_search_then_ends(searcher):
    records = simulate_stage(
        lambda record, epoch: record.config["batch_size"], trials=50, searcher=searcher, space=DISCRETE
    )
    expected = [("adam", None, 8), ("adam", None, 16)] + [("sgd", m, b) for m in (0.5, 0.7, 0.9) for b in (8, 16, 32)]
    assert sorted(tuple(record.display_config.values()) for record in records) == expected
    assert rank_completed(records, MAXIMIZE)[0].config["batch_size"] == 32


@pytest.mark.parametrize(("sign", "expected_count"), [(-1, 4), (1, 1)])
def test_initial_trials_are_near_the_defaults_only_while_those_rank_well(sign, expected_count):
    def compute_offset(record):
        return np.abs(np.subtract(SPACE.to_unit(record.config), SPACE.to_unit(SPACE.base))).max()

    near, plain = (
        simulate_stage(lambda record, epoch: sign * compute_offset(record), trials=8, searcher="kriging", defaults=d)
        for d in (SPACE.base, None)
    )
    local_records = [record for record in near if record.config not in [other.config for other in plain]]
    assert len(local_records) == expected_count
    assert all(compute_offset(record) < 0.18 for record in local_records)


def test_defaults_outside_the_space_get_no_trials_near_them():
    space = parse_space(Discrete(momentum=uniform(0, 1), batch_size=ordered(16, 32)), Discrete(), None)
    near, plain = (
        simulate_stage(lambda record, epoch: 0, trials=8, searcher="kriging", space=space, defaults=defaults)
        for defaults in (space.base, None)
    )
    assert near == plain


def test_the_gaussian_process_equals_scikit_learns():
    generator = np.random.default_rng(0)
    features, targets, scales = generator.random((30, 3)), generator.normal(size=30), np.array([0.3, 0.6, 2])
    process, queries = GaussianProcess(features, targets, scales), generator.random((5, 3))
    expected = GaussianProcessRegressor(Matern(scales, nu=2.5), alpha=NOISE_VARIANCE, optimizer=None)
    expected.fit(features, targets)
    np.testing.assert_allclose(process.predict(queries), expected.predict(queries, return_std=True))
    value, gradient = process.compute_negative_log_likelihood()
    expected_value, expected_gradient = expected.log_marginal_likelihood(np.log(scales), eval_gradient=True)
    np.testing.assert_allclose([value + 15 * math.log(2 * math.pi), *gradient], [-expected_value, *-expected_gradient])
