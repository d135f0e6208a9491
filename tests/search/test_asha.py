import copy
import json
from collections import Counter
from dataclasses import dataclass

import pytest
from synthetic import MAXIMIZE, MINIMIZE, make_schedule, make_stage_scheduler, simulate_stage

from raysweep import uniform
from raysweep.config.domains import Range
from raysweep.config.space import parse_space
from raysweep.search.asha import Asha
from raysweep.search.refinement import describe_refinement
from raysweep.search.schedule import NO_PRUNING, build_search_schedule, get_search_rungs
from raysweep.storage.records import Evaluation, TrialRecord, rank_completed, rank_trials
from raysweep.storage.serialization import dump_dataclass, parse_dataclass
from raysweep.sweep.planning.durations import DurationModel, count_asha_epochs
from raysweep.training.cost import REPORT_SECONDS, TrialCost

ORDERS = {
    "improving": lambda record, epoch: record.trial,
    "worsening": lambda record, epoch: -record.trial,
    "equal": lambda record, epoch: 0.5,
    "random": lambda record, epoch: record.config["x"],
}


@pytest.mark.parametrize("workers", [1, 2, 4, 32])
@pytest.mark.parametrize("order", ORDERS)
def test_the_compute_is_the_same_in_any_order_of_arrival(order, workers):
    records = simulate_stage(ORDERS[order], trials=20, workers=workers)
    assert Counter(record.epochs for record in records) == {1: 13, 3: 4, 9: 3}
    assert Counter(record.status for record in records) == {"pruned": 17, "completed": 3}


@pytest.mark.parametrize(
    ("epochs", "expected_counts"),
    [
        (18, {1: 24, 3: 8, 18: 4}),
        (27, {1: 18, 3: 12, 9: 4, 27: 2}),
        (50, {1: 18, 3: 12, 9: 4, 50: 2}),
        (108, {2: 18, 6: 12, 18: 4, 108: 2}),
    ],
)
def test_long_trials_are_compared_early_and_the_earliest_rung_promotes_half(epochs, expected_counts):
    assert (
        Counter(record.epochs for record in simulate_stage(ORDERS["random"], trials=36, workers=2, epochs=epochs))
        == expected_counts
    )


@pytest.mark.parametrize(
    ("examples", "epochs", "rungs"),
    [
        (5000, 6, [2 / 3, 2, 6]),
        (1024, 3, [0.5, 1, 3]),
        (200, 6, [1, 2, 6]),
        (200, 3, [1, 3]),
        (200, 1, [1 / 3, 1]),
        (200, 45, [1, 3, 9, 45]),
    ],
)
def test_a_rung_inside_the_first_epoch_waits_for_enough_examples(examples, epochs, rungs):
    assert [rung * epochs for rung in get_search_rungs(epochs, examples)] == pytest.approx(rungs)


@pytest.mark.parametrize("objective", [MAXIMIZE, MINIMIZE])
@pytest.mark.parametrize("trials", [1, 2, 5, 9, 18, 20, 40])
@pytest.mark.parametrize("order", ["improving", "worsening", "random"])
def test_the_best_trial_always_completes(order, trials, objective):
    records = simulate_stage(ORDERS[order], trials=trials, workers=2, objective=objective)
    best = max(records, key=lambda record: objective.sign * ORDERS[order](record, 1))
    assert len(records) == trials
    assert rank_completed(records, objective)[0] is best


def test_the_defaults_are_trial_zero_and_pause_until_the_first_rung_has_enough_trials():
    records = simulate_stage(ORDERS["worsening"], trials=20, reports=8)
    assert (records[0].origin, records[0].config) == ("defaults", {"x": 0.1, "rate": 0.01})
    assert [record.epochs for record in records] == [1] * 8
    assert records[0].status == "paused"


def test_a_trial_that_cannot_be_promoted_is_pruned_without_a_pause():
    records = simulate_stage(ORDERS["worsening"], trials=20, reports=8)
    assert [record.status for record in records] == ["paused"] * 7 + ["pruned"]


def test_a_trial_that_diverges_late_is_not_selected():
    records = simulate_stage(
        lambda record, epoch: "diverged" if (record.trial, epoch) == (0, 8) else -record.trial, trials=20
    )
    assert records[0].status == "diverged"
    assert rank_completed(records, MAXIMIZE)[0].trial == 1


def test_another_trial_completes_when_every_promoted_one_fails():
    records = simulate_stage(
        lambda record, epoch: "failed" if (record.trial, epoch) == (0, 5) else -record.trial, trials=3
    )
    assert [record.status for record in records] == ["failed", "completed", "pruned"]


def test_a_trial_is_scored_by_its_best_evaluation():
    (record,) = simulate_stage(lambda record, epoch: -abs(epoch - 4), trials=1)
    assert record.get_best_evaluation(MAXIMIZE).epochs == 4
    assert record.get_best_metrics(MAXIMIZE, 1 / 3) == {"score": -1}


def test_loss_breaks_a_tie():
    def make_record(trial, loss):
        evaluation = Evaluation(
            epochs=1, examples=1, seconds=0, clock=0, train_loss=0, metrics={"score": 0.9, "loss": loss}
        )
        (record,) = simulate_stage(ORDERS["equal"], trials=1)
        record.trial, record.history = trial, [evaluation]
        return record

    assert [record.trial for record in rank_completed([make_record(0, 0.4), make_record(1, 0.3)], MAXIMIZE)] == [1, 0]


@pytest.mark.parametrize("searcher", ["random", "hyperopt", "kriging", "grid"])
@pytest.mark.parametrize("reports", [3, 14, 30])
def test_a_stage_resumed_from_its_records_gives_the_same_trials(searcher, reports):
    options = {"trials": 14, "searcher": searcher}
    saved = json.dumps(
        [dump_dataclass(record) for record in simulate_stage(ORDERS["random"], reports=reports, **options)]
    )
    resumed = simulate_stage(
        ORDERS["random"], records=[parse_dataclass(TrialRecord, item) for item in json.loads(saved)], **options
    )
    uninterrupted = simulate_stage(ORDERS["random"], **options)
    assert [(r.config, r.status, r.epochs) for r in resumed] == [(r.config, r.status, r.epochs) for r in uninterrupted]


def test_extending_a_stage_does_not_change_its_finished_trials():
    records = simulate_stage(ORDERS["random"], trials=10)
    before = copy.deepcopy(records)
    simulate_stage(ORDERS["random"], records=records, trials=30)
    assert records[:10] == before
    assert len(records) == 30
    assert all(record.is_finished for record in records)


def test_trials_that_cannot_pause_are_pruned_or_run_to_completion():
    order = []
    records = simulate_stage(
        lambda record, epoch: order.append(record.trial) or -record.trial, trials=9, can_pause=False
    )
    assert order == sorted(order)
    assert [record.epochs for record in records] == [9] + [1] * 8


def test_a_loop_that_first_reports_at_its_end_is_not_pruned():
    stage_scheduler = make_stage_scheduler([], trials=5, can_pause=False)
    for score in (5, 4, 3):
        record, report = stage_scheduler.select_next_trial(), {"epochs": 9, "metrics": {"score": score}}
        assert stage_scheduler.process_report(record, report, clock=0) == "continue"


def test_an_early_stopped_trial_does_not_outrank_better_ones_that_were_pruned():
    records = simulate_stage(ORDERS["improving"], trials=4)
    records[0].status = "completed"
    assert [record.trial for record in rank_trials(records, MAXIMIZE)] == [3, 2, 1, 0]


@pytest.mark.parametrize("can_pause", [True, False])
@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("trials", [2, 3, 4, 20])
def test_a_carried_trial_completes_despite_low_early_scores_and_uses_no_promotion(trials, workers, can_pause):
    def score_slow_start(record, epoch):
        return (2 if epoch == 9 else -1) if record.origin == "carried" else record.config["x"]

    carried, *others = records = simulate_stage(
        score_slow_start, trials=trials, workers=workers, can_pause=can_pause, first="carried"
    )
    best = max(others, key=lambda record: record.config["x"])
    assert (carried.status, carried.epochs, best.status) == ("completed", 9, "completed")
    assert describe_refinement(records, carried.config, MAXIMIZE) == (
        "At 9 epochs, validation score is 2 with the search's best configuration (trial 0) "
        f"and {best.config['x']:.5g} with the best refined one (trial {best.trial})."
    )


@pytest.mark.parametrize("searcher", ["kriging", "hyperopt"])
def test_the_surrogate_is_not_misled_by_the_completion_of_a_carried_trial(searcher):
    runs = [
        simulate_stage(ORDERS["random"], trials=10, searcher=searcher, seed=seed, first="carried") for seed in range(5)
    ]
    proposed = [record.config["x"] for run in runs for record in run if record.origin == "model"]
    assert len(proposed) == 10 and sum(x > 0.5 for x in proposed) >= 7


def test_a_fallback_trial_completes_beside_the_carried_one_if_the_promoted_one_diverges():
    def score_or_diverge(record, epoch):
        if epoch > 1 and record.origin != "carried" and diverged.setdefault("trial", record.trial) == record.trial:
            return "diverged"
        return record.config["x"]

    diverged = {}
    records = simulate_stage(score_or_diverge, trials=4, first="carried")
    assert Counter(record.status for record in records) == {"completed": 2, "diverged": 1, "pruned": 1}


@dataclass(frozen=True, kw_only=True)
class WarmupConfig:
    x: float = 0.5
    warmup_ratio: float = 0.1


WARMUP_SPACE = parse_space(WarmupConfig(x=uniform(0, 1), warmup_ratio=uniform(0, 0.1)), WarmupConfig(), None)


@pytest.mark.parametrize("workers", [1, 4, 32])
@pytest.mark.parametrize("order", ORDERS)
def test_a_searched_warmup_promotes_half_and_completes_the_defaults(order, workers):
    records = simulate_stage(ORDERS[order], trials=21, workers=workers, space=WARMUP_SPACE)
    assert Counter(record.epochs for record in records) == {1: 10, 3: 5, 9: 6}
    assert make_schedule(9, space=WARMUP_SPACE).count_trials(21) == [21, 11, 6]
    best = max(records, key=lambda record: (ORDERS[order](record, 1), -record.trial))
    assert (records[0].status, best.status) == ("completed", "completed")


@pytest.mark.parametrize(
    ("name", "is_trusted"),
    [("epochs", False), ("num_train_epochs", False), ("warm_up", False), ("max_steps", False), ("step_size", True)],
)
def test_rungs_are_trusted_unless_the_length_or_the_warmup_is_searched(name, is_trusted):
    assert (
        not build_search_schedule(get_search_rungs(9), {"rate": Range(0, 1), name: Range(1, 9)}).untrusted_rungs
    ) == is_trusted


@pytest.mark.parametrize(("warmup", "expected_counts"), [(0, [36, 12, 4, 2]), (0.2, [36, 18, 9, 3])])
def test_a_rung_in_the_first_half_of_the_warmup_promotes_half(warmup, expected_counts):
    assert make_schedule(50, warmup=warmup).count_trials(36) == expected_counts


def score_reversing_order(record, epoch):
    return record.config["x"] if epoch == 1 else 2 - record.config["x"]


@pytest.mark.parametrize(
    ("curve", "has_budget", "expected_count"),
    [(score_reversing_order, True, 30), (score_reversing_order, False, 20), (ORDERS["random"], True, 20)],
)
def test_under_a_budget_a_misleading_rung_promotes_half(curve, has_budget, expected_count):
    records = simulate_stage(curve, trials=60, estimate_trial_count=(lambda *_: 60) if has_budget else None)
    assert sum(record.epochs > 1 for record in records) == expected_count


def test_a_budget_pays_for_additional_promotions_with_fewer_trials():
    durations = DurationModel(slot_count=1, startup_seconds=0)
    cost = TrialCost(epoch_seconds=1, evaluation_seconds=-REPORT_SECONDS)

    def estimate_trial_count(records, schedule):
        return durations.find_max_trial_count(200 - sum(r.epochs for r in records), 9, schedule, cost, records)

    consistent, reversing = (
        simulate_stage(curve, trials=0, estimate_trial_count=estimate_trial_count)
        for curve in (ORDERS["random"], score_reversing_order)
    )
    assert len(reversing) < 0.9 * len(consistent)
    for records in (consistent, reversing):
        assert 190 <= sum(record.epochs for record in records) <= 200


def test_a_promotion_does_not_raise_a_trial_above_a_better_one_that_arrived_later():
    records = simulate_stage(ORDERS["improving"], trials=20, reports=22)
    assert records[-1].rung == 0 and max(record.epochs for record in records) > 1
    ranking = Asha(objective=MAXIMIZE, schedule=make_schedule(9)).rank_trials(records)
    assert ranking == records[::-1]


def test_later_scores_reorder_only_the_trials_that_have_them():
    records = simulate_stage(score_reversing_order, trials=9)
    order = sorted(records, key=lambda record: -record.config["x"])
    assert Asha(objective=MAXIMIZE, schedule=make_schedule(9)).rank_trials(records) == order[2::-1] + order[3:]


@pytest.mark.parametrize("workers", [1, 4])
def test_an_extension_promotes_its_share_after_a_schedule_that_promoted_more(workers):
    options = {"epochs": 27, "workers": workers}
    records = simulate_stage(ORDERS["improving"], trials=18, warmup=0.5, **options)
    assert Counter(record.epochs for record in records) == {1: 9, 3: 4, 9: 3, 27: 2}
    simulate_stage(ORDERS["improving"], records=records, trials=36, warmup=0, **options)
    assert Counter(record.epochs for record in records[18:]) == {1: 12, 3: 4, 9: 1, 27: 1}
    assert rank_completed(records, MAXIMIZE)[0] is records[-1]


@pytest.mark.parametrize("reports", [10, 40, 70])
def test_resuming_adds_no_promotion_after_a_rung_that_is_not_trusted(reports):
    options = {"trials": 36, "epochs": 27}
    records = simulate_stage(ORDERS["improving"], reports=reports, **options)
    simulate_stage(ORDERS["improving"], records=records, **options)
    assert [r.epochs for r in records] == [r.epochs for r in simulate_stage(ORDERS["improving"], **options)]


def test_defaults_that_paused_under_a_schedule_without_an_exemption_complete():
    records = simulate_stage(ORDERS["worsening"], trials=1, reports=1, space=WARMUP_SPACE)
    records[0].status, records[0].rung = "paused", 0
    simulate_stage(ORDERS["worsening"], records=records, trials=5, space=WARMUP_SPACE)
    assert (records[0].status, records[0].epochs) == ("completed", 9)


def test_without_pruning_the_searcher_gets_the_scores_of_running_trials():
    records = simulate_stage(ORDERS["improving"], trials=3, workers=3, reports=3, epochs=108)
    assert [record.status for record in records] == ["running"] * 3
    assert Asha(objective=MAXIMIZE, schedule=NO_PRUNING).rank_trials(records) == records[::-1]


@pytest.mark.parametrize(
    ("name", "high", "warmup", "expected_rungs"),
    [
        ("warmup", 1, 0.0, [1 / 9, 1 / 3, 1]),
        ("warmup_ratio", 1, 0.25, [1 / 6, 1 / 3, 1]),
        ("optimizer/warmup_frac", 1, 0.75, [12**-0.5, 1 / 2, 1]),
        ("warmup_momentum", 1, 0.75, [1 / 9, 1 / 3, 1]),
        ("warmup", 500, 1, [1 / 9, 1 / 3, 1]),
    ],
)
def test_a_searched_warmup_fraction_delays_the_rungs_within_it(name, high, warmup, expected_rungs):
    schedule = build_search_schedule(get_search_rungs(9), {name: Range(0, high)})
    assert schedule.get_trial_rungs({name: warmup}) == pytest.approx(expected_rungs)


@pytest.mark.parametrize("workers", [1, 4, 32])
@pytest.mark.parametrize("order", ORDERS)
def test_delayed_rungs_promote_the_planned_number_of_trials(order, workers):
    space = parse_space(WarmupConfig(x=uniform(0, 1), warmup_ratio=uniform(0, 0.6)), WarmupConfig(), None)
    records = simulate_stage(ORDERS[order], trials=21, workers=workers, space=space)
    assert Counter(record.rung for record in records) == {0: 10, 1: 5, 2: 6}
    best = max(records, key=lambda record: (ORDERS[order](record, 1), -record.trial))
    assert (records[0].status, best.status) == ("completed", "completed")


def test_a_long_warmup_is_compared_after_the_same_summed_learning_rate():
    def score_progress(record, epoch):
        position, warmup = epoch / 54, record.config["warmup_ratio"]
        progress = position**2 / warmup if position < warmup else 1 - (1 - position) ** 2 / (1 - warmup)
        return progress * (1 + 2 * warmup)

    space = parse_space(WarmupConfig(warmup_ratio=uniform(0.02, 0.8)), WarmupConfig(), None)
    records = simulate_stage(score_progress, trials=12, space=space, epochs=54)
    best = rank_completed(records, MAXIMIZE)[0]
    assert best.config["warmup_ratio"] > 0.6
    expected_epochs = count_asha_epochs(12, 54, make_schedule(54, space=space))
    assert sum(record.epochs for record in records) == pytest.approx(expected_epochs, rel=0.2)
