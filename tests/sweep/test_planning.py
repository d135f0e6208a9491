from dataclasses import replace
from types import SimpleNamespace

import pytest
from synthetic import MAXIMIZE, SPACE, make_schedule, simulate_stage

from raysweep import SweepError
from raysweep.config.discovery import find_experiment
from raysweep.config.size import SweepSize
from raysweep.storage.data_summary import DataSummary
from raysweep.sweep.planning.durations import DurationModel
from raysweep.sweep.planning.planner import BudgetPlanner
from raysweep.sweep.planning.scaling import iter_smaller_sizes
from raysweep.tasks.interface import LoadedTask, PreparationCost
from raysweep.training.cost import REPORT_SECONDS, TrialCost

CIFAR = find_experiment("resnet_cifar")
ONE_WORKER = DurationModel(slot_count=1, startup_seconds=0)
ONE_SECOND_PER_EPOCH = TrialCost(epoch_seconds=1, evaluation_seconds=-REPORT_SECONDS)


def make_planner(epoch_seconds, *, budget=None, fixed=(), preparation=0, experiment=CIFAR):
    cost = TrialCost(epoch_seconds=epoch_seconds)
    loaded_task = LoadedTask()
    loaded_task.summary = DataSummary(fingerprint="", sizes={"train": 45_000})
    costs = SimpleNamespace(
        durations=DurationModel(slot_count=2, startup_seconds=5),
        task=loaded_task,
        has_profiles=True,
        mean_cost=cost,
        get_profiled_cost=lambda _: cost,
        estimate_cost=lambda *_: cost,
        estimate_preparation=lambda _: PreparationCost(seconds=2 * preparation),
    )
    planner = BudgetPlanner(experiment, costs, [], budget_seconds=budget, fixed_fields=fixed, clock=lambda: 10)
    planner.fit_size(SweepSize.from_experiment(experiment))
    return planner


def fit_size(epoch_seconds, **options):
    planner = make_planner(epoch_seconds, **options)
    return planner.size, 10 + planner.estimator.estimate_stages(planner.size).total


@pytest.mark.parametrize("first", ["defaults", "carried"])
@pytest.mark.parametrize("trials", [1, 7, 20, 50])
def test_the_forecast_counts_the_epochs_that_asha_runs(trials, first):
    records = simulate_stage(lambda record, epoch: record.config["x"], trials=trials, first=first)
    expected = ONE_WORKER.estimate_asha_seconds(trials, 9, make_schedule(9, first), ONE_SECOND_PER_EPOCH)
    assert expected == pytest.approx(sum(record.epochs for record in records))


def test_the_trial_count_of_a_running_stage_follows_its_remaining_work():
    records = simulate_stage(lambda record, epoch: record.config["x"], trials=20, reports=25)
    remaining = 52 - 25
    assert ONE_WORKER.find_max_trial_count(remaining + 0.01, 9, make_schedule(9), ONE_SECOND_PER_EPOCH, records) == 20
    assert ONE_WORKER.find_max_trial_count(remaining - 0.01, 9, make_schedule(9), ONE_SECOND_PER_EPOCH, records) == 19


def test_unpruned_trials_go_to_the_first_free_worker():
    assert DurationModel(slot_count=2, startup_seconds=1).estimate_makespan([30, 10, 10, 10, 5]) == 36


def test_a_run_that_fits_the_hour_keeps_its_default_size():
    assert fit_size(1)[0] == SweepSize.from_experiment(CIFAR)


def test_a_long_run_is_shrunk_to_the_hour_starting_with_its_refine_stage():
    size, seconds = fit_size(60)
    assert 0.8 * 3600 < seconds <= 3600
    assert (size.trials, size.epochs, size.seeds) == (20, 2, 3)
    assert "refine epochs from 100 to" in size.describe_changes(SweepSize.from_experiment(CIFAR))


def test_a_long_preparation_still_leaves_time_to_search():
    assert fit_size(60, preparation=7200)[0].trials == 20


@pytest.mark.parametrize("budget", [120, 600, 3600, 6 * 3600, 48 * 3600])
def test_a_plan_uses_most_of_its_budget(budget):
    assert 0.7 * budget < fit_size(30, budget=budget)[1] <= budget


def test_sizes_that_the_user_chose_are_never_shrunk():
    sizes = list(iter_smaller_sizes(SweepSize.from_experiment(CIFAR), {"trials", "epochs", "refine_epochs"}))
    assert {(size.trials, size.epochs, size.refine_epochs) for size in sizes} == {(20, 2, 100)}
    assert (sizes[-1].refine_trials, sizes[-1].seeds) == (3, 0)


def test_the_budget_named_in_the_error_is_accepted():
    with pytest.raises(SweepError, match="--budget 90s"):
        fit_size(230, budget=30)
    assert fit_size(230, budget=90)[1] <= 90


def test_one_long_explicit_size_does_not_reduce_the_search_below_a_useful_size():
    size, _ = fit_size(100, fixed={"refine_trials", "refine_epochs"})
    assert (size.trials, size.epochs, size.refine_epochs, size.seeds) == (9, 1, 100, 3)


def test_a_budget_adds_no_more_trials_than_the_grid_has():
    assert fit_size(1, budget=48 * 3600, experiment=replace(CIFAR, searcher="grid", trials=5))[0].trials == 15


@pytest.mark.parametrize("epoch_seconds", [0, 1])
def test_a_budget_adds_no_trials_while_all_of_them_fail(epoch_seconds):
    estimate_trial_count = make_planner(epoch_seconds, budget=48 * 3600).make_trial_count_estimator("trials", 2)
    assert estimate_trial_count(simulate_stage(lambda record, epoch: "failed", trials=20), make_schedule(9)) == 20


def test_budget_remaining_after_the_confirmation_adds_seeds():
    planner = make_planner(10, budget=400)
    planner.size = size = replace(planner.size, epochs=9, finalists=1, seeds=2)
    planner.records = simulate_stage(lambda record, epoch: record.config["x"], trials=20)
    planner.experiment = SimpleNamespace(
        objective=MAXIMIZE, has_defaults=True, default_values=SPACE.base, baseline_values=SPACE.base, search_space=SPACE
    )
    # Two workers have time for eight trials of 90 seconds: a finalist and the defaults, four times.
    assert planner.extend_confirmation(size) == replace(size, seeds=4)
    planner.fixed_fields = {"seeds"}
    assert planner.extend_confirmation(size) is None
