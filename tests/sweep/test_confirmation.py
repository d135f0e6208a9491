"""The seeds that the confirmation trains. Configuration 0 is the defaults, and 1 and 2 are the finalists."""

from collections import Counter

import pytest
from simulated_confirmation import SimulatedSweep

from raysweep.report.confirmation import get_candidate_results
from raysweep.sweep.selection import select_model

SEARCH_SCORES = [0.90, 0.95, 0.94]
SIZES = {"validation": 1000, "test": 1000}


def create_sweep(directory, mean_scores, *, searched=(0, 1, 2), spread=0.001, sizes=SIZES, **options):
    def get_score(index, seed):
        if seed == 0:
            return SEARCH_SCORES[index]
        return mean_scores[index] and mean_scores[index] + spread * (-1) ** seed

    sweep = SimulatedSweep(directory, get_score, sizes=sizes, **options)
    sweep.run_search(searched)
    return sweep


def count_new_seeds(sweep):
    """Run the confirmation, and check that running it again adds no trial."""
    sweep.run_confirmation()
    records, plan = list(sweep.writer.records), sweep.writer.metadata.progress.confirmation
    sweep.run_confirmation()
    assert (sweep.writer.records, sweep.writer.metadata.progress.confirmation) == (records, plan)
    counts = Counter(record.config["index"] for record in sweep.list_confirmation_records())
    return [counts[index] for index in range(3)]


def get_winner_index(sweep):
    return select_model(sweep.writer).best.config["index"]


def test_the_search_trial_is_one_of_three_tested_seeds_but_does_not_select_the_winner(tmp_path):
    sweep = create_sweep(tmp_path, [0.90, 0.945, 0.94])
    assert count_new_seeds(sweep) == [2, 2, 0]
    selection = select_model(sweep.writer)
    assert [record.seed for record in selection.tested_records] == [1000, 1001, 0] * 2
    assert selection.winner.compute_mean_metrics(sweep.writer.objective) == {"accuracy": pytest.approx(0.945)}
    assert [result.candidate.label for result in selection.results] == ["trial 1", "defaults"]
    assert sweep.notes[0].startswith("Skipping new seeds for trial 2")


@pytest.mark.parametrize(
    ("options", "expected_counts"),
    [
        ({"searched": (1, 2)}, [3, 2, 0]),
        ({"fixed_fields": {"seeds"}}, [3, 3, 0]),
        ({"sizes": SIZES | {"test": 0}}, [3, 3, 0]),
        ({"seeds": 2}, [2, 2, 0]),
        ({"seeds": 1}, [1, 1, 0]),
        ({"seeds": 5}, [4, 4, 0]),
        ({"slot_count": 6}, [2, 2, 2]),
        ({"budget_seconds": 1100}, [5, 5, 0]),
    ],
    ids=["pruned defaults", "--seeds", "no test split", "2 seeds", "1 seed", "5 seeds", "idle workers", "spare budget"],
)
def test_new_seed_counts(tmp_path, options, expected_counts):
    sweep = create_sweep(tmp_path, [0.90, 0.945, 0.94], **options)
    sweep.run_confirmation()
    counts = Counter(record.config["index"] for record in sweep.list_confirmation_records())
    assert [counts[index] for index in range(3)] == expected_counts


def test_a_search_trial_without_weights_is_replaced_by_a_new_seed(tmp_path):
    sweep = create_sweep(tmp_path, [0.90, 0.945, 0.94])
    sweep.task.needs_retraining = lambda store, key: key == sweep.writer.records[0].checkpoint_key
    assert count_new_seeds(sweep) == [3, 2, 0]


@pytest.mark.parametrize(
    ("first_score", "expected_count", "expected_winner"), [(0.938, 0, 1), (0.93, 2, 2), (None, 2, 2)]
)
def test_the_runner_up_is_retrained_only_if_it_leads_by_a_meaningful_margin(
    tmp_path, first_score, expected_count, expected_winner
):
    """Half a standard error of the validation accuracy is 0.0038."""
    sweep = create_sweep(tmp_path, [0.90, first_score, 0.94])
    assert count_new_seeds(sweep) == [2, 2, expected_count]
    assert get_winner_index(sweep) == expected_winner


def test_the_runner_up_is_not_retrained_after_the_budget(tmp_path):
    sweep = create_sweep(tmp_path, [0.90, 0.93, 0.94], budget_seconds=420)
    sweep.run_confirmation()
    assert len(sweep.list_confirmation_records()) == 4
    assert sweep.notes == ["The time limit does not allow retraining trial 2. Raise --budget to confirm it."]


@pytest.mark.parametrize(("spread", "expected_counts"), [(0.001, [6, 2, 6]), (0.02, [6, 6, 6])])
def test_a_finalist_is_dropped_once_it_is_clearly_behind(tmp_path, spread, expected_counts):
    sweep = create_sweep(tmp_path, [0.85, 0.92, 0.93], spread=spread, seeds=6, fixed_fields={"seeds"})
    assert count_new_seeds(sweep) == expected_counts
    assert get_winner_index(sweep) == 2


def test_finalists_behind_the_defaults_get_no_further_seeds(tmp_path):
    sweep = create_sweep(tmp_path, [0.96, 0.945, 0.94], seeds=5, fixed_fields={"seeds"})
    assert count_new_seeds(sweep) == [5, 2, 0]
    assert get_winner_index(sweep) == 0


def test_no_further_seeds_after_two_identical_results(tmp_path):
    sweep = create_sweep(tmp_path, [0.90, 0.945, 0.94], spread=0, seeds=5, budget_seconds=10_000)
    assert count_new_seeds(sweep) == [2, 2, 0]
    assert "Skipping further seeds for defaults: two gave identical results." in sweep.notes


@pytest.mark.parametrize(("slot_count", "expected_rounds"), [(2, [5, 1]), (6, [6])])
def test_a_round_fills_the_workers(tmp_path, slot_count, expected_rounds):
    sweep = create_sweep(tmp_path, [0.90, 0.945, 0.94], slot_count=slot_count, fixed_fields={"seeds"})
    sweep.task.can_pause = True
    sweep.run_confirmation()
    assert sweep.rounds == expected_rounds


def test_an_interruption_after_any_trial_gives_the_same_trials(tmp_path):
    sweep = create_sweep(tmp_path, [0.85, 0.92, 0.93], seeds=4)
    sweep.run_confirmation()
    expected = [(record.config, record.seed) for record in sweep.writer.records]
    add_trial = sweep.add_trial

    def add_trial_and_interrupt(*arguments):
        add_trial(*arguments)
        raise KeyboardInterrupt

    sweep.run_search(range(3))
    sweep.add_trial = add_trial_and_interrupt
    for _ in expected[3:]:
        with pytest.raises(KeyboardInterrupt):
            sweep.run_confirmation()
    sweep.run_confirmation()
    assert sorted(map(str, expected)) == sorted(str((record.config, record.seed)) for record in sweep.writer.records)


def test_an_extension_to_explicit_seeds_replaces_the_search_trials(tmp_path):
    sweep = create_sweep(tmp_path, [0.90, 0.945, 0.94])
    sweep.run_confirmation()
    for are_seeds_fixed in (True, False):  # Once the last seed exists, the search's trial is never needed again.
        sweep.planner.estimator.are_seeds_fixed = are_seeds_fixed
        assert count_new_seeds(sweep) == [3, 3, 0]
        assert not any(result.reused_record for result in get_candidate_results(sweep.writer))
