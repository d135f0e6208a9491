"""A hyperparameter named `epochs`."""

from dataclasses import dataclass, replace

import pytest

from raysweep import (
    Experiment,
    LoopTask,
    ResNetConfig,
    SweepError,
    TabularConfig,
    ViTConfig,
    choice,
    integer,
    only_if,
    ordered,
    uniform,
)
from raysweep.config.depth import DepthPolicy
from raysweep.config.discovery import find_experiment
from raysweep.config.options import Options
from raysweep.config.size import SweepSize
from raysweep.report.dataframes import build_history_frame, build_trials_frame
from raysweep.search.candidates import select_candidates
from raysweep.search.searchers import Searcher
from raysweep.search.stage import Stage, StageScheduler
from raysweep.storage.records import SEARCH_GROUP

TASK = LoopTask(train=print, metric="loss", mode="min")


@dataclass(frozen=True, kw_only=True)
class Config:
    x: float = 0.5
    epochs: int = 4


def get_lengths(experiment, **options):
    """Return the distinct lengths of the search's trials, and that of the defaults."""
    experiment = Options(**options).apply_to(experiment)
    space = experiment.search_space
    return sorted(set(space.list_epochs(experiment.epochs))), space.get_epochs(
        experiment.default_values, experiment.epochs
    )


@pytest.mark.parametrize(
    ("name", "config_class", "default_epochs"),
    [("vit_snacks", ViTConfig, 6), ("resnet_digits", ResNetConfig, 12), ("table", TabularConfig, 45)],
)
def test_built_in_configurations_have_epochs_only_if_it_is_given(name, config_class, default_epochs):
    experiment = find_experiment(name)
    assert "epochs" not in experiment.default_values
    assert get_lengths(replace(experiment, space=config_class(epochs=ordered(2, 50)))) == ([2, 50], default_epochs)
    assert get_lengths(replace(experiment, space=config_class(epochs=3))) == ([3], 3)
    assert get_lengths(experiment, set={"epochs": "1.5"}) == ([1.5], 1.5)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize(
    ("domain", "options", "expected"),
    [
        (integer(2, 6), {}, ([2, 3, 4, 5, 6], 4)),
        (integer(2, 6), {"epochs": 3.0}, ([2, 3], 3)),
        (integer(2, 6), {"epochs": 0.5}, ([1], 1)),
        (integer(2, 6), {"epochs": 20}, ([2, 3, 4, 5, 6], 4)),
        (ordered(2, 8, 16), {"epochs": 5}, ([2, 5], 4)),
        (only_if(ordered(2, 8), x=0.5), {"epochs": 5}, ([2, 5], 4)),
        (ordered(2, 8), {"set": {"epochs": "7"}}, ([7], 7)),
    ],
)
def test_options_limit_or_fix_a_searched_length(as_dict, domain, options, expected):
    spaces = {"space": {"x": 0.5, "epochs": domain}, "defaults": {"epochs": 4}} if as_dict else {}
    lengths, default = get_lengths(Experiment(task=TASK, **spaces or {"space": Config(epochs=domain)}), **options)
    assert (lengths, default) == expected
    assert {type(length) for length in [*lengths, default]} == {int}


def test_the_epochs_option_replaces_a_fixed_length_and_the_refine_stage_exceeds_the_longest():
    assert get_lengths(Experiment(task=TASK, space=Config()), epochs=20) == ([20], 20)
    experiment = Experiment(task=TASK, space=Config(epochs=integer(2, 30)))
    assert Options(refine_trials=2).apply_to(experiment).refine.epochs == 90


@pytest.mark.parametrize("value", [7, choice("auto", 3), integer(0, 3)])
def test_other_values_in_a_dict_are_only_the_loops_own_setting(value):
    assert get_lengths(Experiment(task=TASK, space={"epochs": value}), epochs=9) == ([9], 9)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"space": Config(epochs=integer(0, 3))}, "epochs must be above 0, not 0"),
        ({"space": Config(), "epochs": integer(1, 3)}, "put the range in space"),
        ({"space": ViTConfig(), "defaults": ViTConfig(epochs=3)}, "defaults has epochs=3, but space has none"),
    ],
)
def test_an_invalid_length_is_named(fields, message):
    with pytest.raises(SweepError, match=message):
        Experiment(task=TASK, **fields)


@pytest.fixture
def searched():
    """An experiment, and the records of a search in which the shortest trials are best."""
    experiment, records = Experiment(task=TASK, space=Config(x=uniform(0, 1), epochs=integer(1, 20))), []
    space, objective = experiment.search_space, experiment.objective
    searcher = Searcher(name="random", space=space, seed=0)
    stage = Stage(group=SEARCH_GROUP, space=space, epochs=5, searcher=searcher, trial_count=4)
    scheduler = StageScheduler(stage, records, objective, can_pause=False, on_change=lambda record: None)
    while record := scheduler.select_next_trial():
        report = {"epochs": record.max_epochs / 2, "metrics": {"loss": record.max_epochs}, "outcome": "completed"}
        scheduler.process_report(record, report, clock=0)
    return experiment, records


def test_tables_separate_the_configured_length_from_the_epochs_trained(searched):
    experiment, records = searched
    trials = build_trials_frame(records, experiment.objective)
    assert trials["max_epochs"].nunique() > 1
    for table in (trials, build_history_frame(records)):
        assert table["config/epochs"].tolist() == trials["max_epochs"].tolist() == (2 * table["epochs"]).tolist()


def test_candidates_keep_their_searched_lengths_unless_the_refine_stage_set_it(searched):
    experiment, records = searched
    size, (first, second, *_) = SweepSize.from_experiment(experiment), sorted(r.max_epochs for r in records)
    assert first < second

    def list_lengths(size):
        candidates = select_candidates(experiment, DepthPolicy(), records, size)
        assert all(candidate.values["epochs"] == candidate.epochs for candidate in candidates)
        return [(candidate.kind, candidate.epochs) for candidate in candidates]

    assert list_lengths(size) == [("finalist", first), ("finalist", second), ("defaults", 4)]
    refined_size = replace(size, refine_trials=1, refine_epochs=first - 0.5)
    assert list_lengths(refined_size) == [("finalist", first), ("defaults", first), ("initial_defaults", 4)]
