"""The selection of an earlier run's configurations, and their conversion to a changed space."""

import dataclasses
import math

import pytest
from report_runs import DEFAULTS, add_trial, create_run, mark_failed
from synthetic import MAXIMIZE, SPACE, simulate_stage

from raysweep import choice, integer, loguniform, only_if, ordered, uniform
from raysweep.config.space import parse_space
from raysweep.search.warm_start import convert_configs, list_best_configs
from raysweep.storage.records import CONFIRM_GROUP, TrialGroup

EARLIER = [
    {"rate": 0.012345, "batch": 64, "optimizer": "sgd", "momentum": 0.9, "dropout": 0.25},
    {"rate": 0.0125, "batch": 64, "optimizer": "sgd", "momentum": 0.9, "dropout": 0.25},
    {"rate": 0.001, "batch": 16, "optimizer": "adam", "dropout": 0.25},
    {"rate": 0.5, "batch": 8, "optimizer": "sgd", "momentum": 0.5, "dropout": 0.25},
]
SEARCHED_NAMES = ["rate", "batch", "optimizer", "momentum"]
DEFAULT_VALUES = {"rate": 0.1, "batch": 32, "optimizer": "adam", "momentum": 0.7, "dropout": 0.0, "layers": 3}


def convert_to(constraint=None, **fields):
    config_class = dataclasses.make_dataclass("Config", [(name, type(DEFAULT_VALUES[name])) for name in fields])
    space = parse_space(config_class(**fields), config_class(*map(DEFAULT_VALUES.get, fields)), constraint)
    configs = convert_configs(space, EARLIER, SEARCHED_NAMES, seed=0)
    assert all(config in space and list(config) == list(fields) for config in configs)
    return [tuple(config.values()) for config in configs]


def test_values_in_range_are_exact_and_near_duplicates_are_skipped():
    assert convert_to(rate=loguniform(1e-4, 1)) == [(0.012345,), (0.001,), (0.5,)]


def test_values_outside_a_changed_domain_take_the_nearest_value():
    assert convert_to(rate=loguniform(0.01, 0.1), batch=ordered(10, 20, 40)) == [(0.012345, 40), (0.01, 20), (0.1, 10)]
    assert convert_to(batch=integer(4, 128)) == [(64,), (16,)]


@pytest.mark.parametrize(
    ("name", "domain", "first_value"), [("layers", integer(1, 99), 3), ("dropout", uniform(0, 1), 0.25)]
)
def test_a_newly_searched_hyperparameter_keeps_its_value_once_and_is_then_sampled(name, domain, first_value):
    rates, values = zip(*convert_to(rate=loguniform(1e-4, 1), **{name: domain}), strict=True)
    assert rates == (0.012345, 0.001, 0.5)
    assert values[0] == first_value and len(set(values)) == 3


@pytest.mark.parametrize("optimizer", ["adam", choice("adam", "lion")])
def test_configurations_with_an_excluded_category_come_last(optimizer):
    first, second, *_ = convert_to(rate=loguniform(1e-4, 1), optimizer=optimizer)
    assert (first, second[0]) == ((0.001, "adam"), 0.012345)


def test_an_inactive_hyperparameter_has_its_default():
    configs = convert_to(optimizer=choice("adam", "sgd"), momentum=only_if(uniform(0, 1), optimizer="sgd"))
    assert configs == [("sgd", 0.9), ("adam", 0.7), ("sgd", 0.5)]


def test_a_constraint_excludes_configurations():
    assert convert_to(lambda config: config.rate > 0.1, rate=loguniform(1e-4, 1)) == [(0.5,)]


def test_a_run_without_a_shared_searched_hyperparameter_gives_no_configuration():
    assert convert_to(rate=0.1, layers=integer(1, 9)) == []


def test_the_winner_precedes_the_best_third_of_each_group(tmp_path):
    run = create_run(tmp_path, 0)
    for rate, epochs in [(1e-5, 9), (1e-3, 1), (2e-3, 3), (0.1, 1), (0.05, 1), (0.02, 1)]:
        add_trial(run, DEFAULTS | {"learning_rate": rate, "kind": None}, epochs=epochs)
    add_trial(run, DEFAULTS | {"learning_rate": 3e-3}, group=TrialGroup(kind="refine", epochs=9))
    mark_failed(add_trial(run, DEFAULTS, group=TrialGroup(kind="refine", epochs=27)))
    winner = add_trial(run, DEFAULTS | {"learning_rate": 7e-3}, group=CONFIRM_GROUP)
    configs = list_best_configs(run.records, run.objective, winner.trial)
    assert [config["learning_rate"] for config in configs] == [7e-3, 3e-3, 1e-5, 2e-3]
    assert ["momentum" in config for config in configs] == [True, True, False, False]


@pytest.mark.parametrize("searcher", ["kriging", "hyperopt", "random"])
def test_a_short_warm_search_beats_a_cold_one_on_a_related_objective(searcher):
    def search_optimum(optimum, **options):
        def score_trial(record, epoch):
            return -math.hypot(record.config["x"] - optimum, (math.log10(record.config["rate"]) + 3.5) / 4)

        return simulate_stage(score_trial, **options)

    earlier_configs = list_best_configs(search_optimum(0.95, trials=24, searcher="kriging", seed=9), MAXIMIZE)
    configs, gains = convert_configs(SPACE, earlier_configs, SPACE.domains, seed=0), []
    for seed in range(5):
        cold, warm = (
            search_optimum(0.9, trials=9, searcher=searcher, seed=seed, warm_start_configs=start)
            for start in ([], configs)
        )
        assert [record.config for record in warm if record.origin == "warm_start"] == configs
        gains.append(max(r.get_score(MAXIMIZE) for r in warm) - max(r.get_score(MAXIMIZE) for r in cold))
    assert sum(gains) > 0
