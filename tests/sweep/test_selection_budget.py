"""The select step's decisions, on a simulated clock with the speeds of two CPU cores on a dataset like snacks."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from raysweep.config.discovery import find_experiment
from raysweep.config.errors import ComputationError, SweepError
from raysweep.config.options import Options
from raysweep.config.progress import ignore_progress
from raysweep.data.sampling import order_examples
from raysweep.search.halving import build_rung, list_rung_sizes, select_winner
from raysweep.storage import writer as writer_module
from raysweep.storage.data_summary import DataSummary
from raysweep.storage.model_selection import ModelEntry
from raysweep.storage.reader import load_run
from raysweep.storage.store import Store
from raysweep.sweep import probe_fitter, reference_run
from raysweep.sweep.model_selector import ModelSelector
from raysweep.sweep.planning.planner import BudgetTooSmallError
from raysweep.sweep.planning.sampling import SampleCosts
from raysweep.sweep.run_metadata import build_metadata
from raysweep.targets.spec import TargetSpec
from raysweep.tasks.interface import LoadedTask
from raysweep.tasks.model_catalog import FeatureSpeed, FittedProbe

SIZES = {"train": 4838, "validation": 955, "test": 952}
IMAGE_SECONDS = {"siglip": 0.4, "dino-base": 0.48, "dino-small": 0.16, "vit": 0.4}
"""One worker's time per image."""
STARTUP_SECONDS = 90
POOL = SimpleNamespace(slot_count=2, resources=SimpleNamespace(cpus=1), wait_for_workers=lambda max_count: None)


class SimulatedModel:
    def __init__(self, name, simulation):
        self.name, self.simulation = name, simulation
        self.cached_counts, self.squared_error = dict.fromkeys(SIZES, 0), 0.1 if name == "siglip" else 0.12
        self.error, self.error_count = None, 0

    def raise_error_at(self, example_count):
        """Timing is at count 0."""
        if self.error and example_count >= self.error_count:
            raise self.error

    def build_entry(self):
        return ModelEntry(name=self.name, digest=self.name)

    def measure_speed(self, workers, worker_count):
        self.raise_error_at(0)
        self.simulation.now += 5 * IMAGE_SECONDS[self.name]
        return FeatureSpeed(latency_seconds=IMAGE_SECONDS[self.name], feature_seconds=IMAGE_SECONDS[self.name])

    def count_cached_examples(self):
        return dict(self.cached_counts)

    def compute_features(self, counts, configs, workers, progress):
        self.raise_error_at(counts["train"])
        missing_count = sum(max(count - self.cached_counts[split], 0) for split, count in counts.items())
        self.cached_counts |= {split: max(count, self.cached_counts[split]) for split, count in counts.items()}
        seconds = missing_count * IMAGE_SECONDS[self.name] * self.simulation.slowdown / POOL.slot_count
        self.simulation.now += seconds + 2 * bool(missing_count)
        return missing_count

    def cross_validate(self, train_count, metric_name):
        assert metric_name == "accuracy"
        assert train_count <= self.cached_counts["train"]
        self.simulation.now += 3
        return {"accuracy": 1 - self.squared_error}, np.full(train_count, self.squared_error)

    def fit_probe(self, counts):
        assert all(count <= self.cached_counts[split] for split, count in counts.items())
        self.simulation.now += 1 + counts["train"] / 500
        self.simulation.fit_times.append(self.simulation.now)
        return FittedProbe(values={"trainable_blocks": 0}, metrics={"accuracy": 0.9}, weights={})

    def build_task(self, counts):
        return self.simulation

    def prepare_training(self, progress):
        pass


class Simulation(LoadedTask):
    """A task, its model catalog and the clock."""

    summary, model_name = DataSummary(fingerprint="", sizes=SIZES), "auto"
    target_spec = TargetSpec(problem_type="classification", classes=tuple("abcdefghijklmnopqrst"))
    field_name, names, is_searched, reference_name = "checkpoint", tuple(IMAGE_SECONDS), True, "vit"

    def __init__(self, directory):
        self.directory, self.now, self.slowdown, self.fit_times, self.loaded_names = directory, 0.0, 1.0, [], []
        self.models = {name: SimulatedModel(name, self) for name in self.names}

    def build_model_catalog(self, seed):
        return self

    def load_model(self, name):
        self.loaded_names.append(name)
        self.now += 5 * (name != "siglip")
        return self.models[name]

    def list_names_by_size(self):
        return sorted(self.names, key=IMAGE_SECONDS.get)

    def run_selection(self, budget, *, dry_run=False):
        """Return the selector or, with `dry_run`, its forecast."""
        experiment, options = find_experiment("vit"), Options(budget=budget)
        metadata = build_metadata(experiment, options, self, target="vit", start_time=self.now)
        self.now += STARTUP_SECONDS
        reporter = SimpleNamespace(print_line=print, update_progress=ignore_progress)
        with writer_module.open_run_writer(Store.from_location(self.directory), metadata, dry_run=False) as writer:
            deadline = SimpleNamespace(limit_training=lambda time_origin: None)
            selector = ModelSelector(experiment, self, options, writer, reporter, deadline)
            if dry_run:
                return selector.extend_forecast(None, POOL)
            selector.run(POOL)
        return selector


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    simulation = Simulation(tmp_path)
    for module in (probe_fitter, writer_module):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: simulation.now))
    return simulation


@pytest.mark.parametrize(("slowdown", "min_train_count"), [(0.7, 1900), (1.0, 1050), (1.3, 600)])
def test_ten_minutes_go_to_the_preferred_model_even_if_its_timed_batch_misleads(simulation, slowdown, min_train_count):
    simulation.slowdown = slowdown
    selector = simulation.run_selection("10m")
    counts = selector.state.example_counts
    assert simulation.loaded_names == ["siglip"]
    assert counts["train"] >= min_train_count
    assert counts["test"] == SIZES["test"]
    assert not selector.allows_sweep
    assert simulation.fit_times[0] < 200
    assert 540 < simulation.now < 575


def test_a_smaller_model_is_used_if_the_preferred_one_would_get_too_few_examples(simulation):
    state = simulation.run_selection("150s").state
    assert state.winner == "dino-small"
    assert "too slow" in state.get_entry("siglip").skip_reason
    assert state.example_counts["test"] < SIZES["test"]
    assert simulation.now < 140


def test_the_budget_named_in_the_error_is_accepted(simulation):
    with pytest.raises(BudgetTooSmallError) as error:
        simulation.run_selection("60s")
    assert simulation.run_selection(str(error.value).split()[-1].rstrip(".")).state.example_counts["train"] >= 20


def test_the_comparison_adds_at_most_30_percent_to_the_winners_pass(simulation):
    selector = simulation.run_selection(None)
    assert [(rung.example_count, len(rung.scores)) for rung in selector.state.rungs] == [(256, 4), (1024, 2)]
    assert (selector.state.example_counts, selector.allows_sweep) == (SIZES, True)
    assert simulation.now - STARTUP_SECONDS <= 1.3 * sum(SIZES.values()) * IMAGE_SECONDS["siglip"] / POOL.slot_count


def test_raising_the_budget_compares_the_models_and_replaces_the_probe(simulation):
    simulation.models["dino-base"].squared_error = 0.05
    assert simulation.run_selection("10m").state.winner == "siglip"
    selector = simulation.run_selection("2h")
    (probe,) = selector.writer.records
    assert (probe.config["checkpoint"], probe.history[0].examples) == ("dino-base", SIZES["train"])
    simulation.loaded_names.clear()
    assert simulation.run_selection("3h").state.rungs == selector.state.rungs
    assert simulation.loaded_names == ["dino-base"]


@pytest.mark.parametrize("error_count", [0, 256, 1024, 2000], ids=["timing", "first rung", "last rung", "probe"])
@pytest.mark.parametrize(("failing", "expected"), [("siglip", "vit"), ("vit", "siglip")])
def test_a_model_that_fails_after_loading_is_skipped_and_named(simulation, failing, expected, error_count, capsys):
    model = simulation.models[failing]
    simulation.models["vit"].squared_error, model.squared_error = 0.11, 0.05
    model.error, model.error_count = ComputationError("RuntimeError: no kernel"), error_count
    simulation.run_selection(None)
    run, reason = load_run(simulation.directory), "Computing its features failed: RuntimeError: no kernel."
    state, (probe,) = run.metadata.progress.selection, run.records
    assert (state.winner, probe.config["checkpoint"], state.example_counts) == (expected, expected, SIZES)
    assert [entry.skip_reason for entry in state.models] == [reason if n == failing else None for n in IMAGE_SECONDS]
    assert [score.name for score in state.rungs[0].scores] == [name for name in IMAGE_SECONDS if name != failing]
    assert capsys.readouterr().out.count(f"Skipped {failing}. {reason}") == 1


def test_the_error_names_every_model_if_all_fail(simulation):
    for name, model in simulation.models.items():
        model.error, model.error_count = ComputationError(f"error in {name}"), 1
    with pytest.raises(SweepError, match=".*".join(f"Skipped {name}. .*error in {name}" for name in IMAGE_SECONDS)):
        simulation.run_selection(None)


def test_a_lost_worker_after_the_comparison_stops_the_run_and_keeps_the_winner(simulation):
    model = simulation.models["siglip"]
    model.error, model.error_count = SweepError("A Ray worker was lost"), 2000
    with pytest.raises(SweepError, match=r"^A Ray worker was lost"):
        simulation.run_selection(None)
    model.error = None
    state = simulation.run_selection(None).state
    assert (state.winner, state.example_counts) == ("siglip", SIZES)


def test_a_reference_whose_trunk_pass_fails_is_skipped_and_named(simulation, monkeypatch):
    selector = simulation.run_selection(None)
    runner = Mock(writer=selector.writer)
    monkeypatch.setattr(reference_run, "_is_affordable", lambda *_: True)
    monkeypatch.setattr(reference_run, "_make_reference_runner", Mock(side_effect=ComputationError("no kernel")))
    reference_run.train_reference(selector, runner, Mock())
    reason = "Its trunk pass for the reference trials failed: no kernel"
    runner.reporter.print_line.assert_called_once_with(f"Skipped vit. {reason}")
    assert load_run(simulation.directory).metadata.progress.selection.get_entry("vit").skip_reason == reason


def test_a_probe_whose_record_was_saved_without_its_counts_is_fitted_again(simulation, monkeypatch):
    simulation.run_selection("10m")
    save_record = writer_module.RunWriter.save_record

    def save_and_interrupt(writer, record):
        save_record(writer, record)
        raise KeyboardInterrupt

    simulation.models["dino-base"].squared_error = 0.05
    with monkeypatch.context() as patch:
        patch.setattr(writer_module.RunWriter, "save_record", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            simulation.run_selection("2h")
    assert load_run(simulation.directory).metadata.progress.selection.example_counts == {}
    (probe,) = simulation.run_selection("2h").writer.records
    assert (probe.config["checkpoint"], probe.history[0].examples) == ("dino-base", SIZES["train"])


@pytest.mark.parametrize(("budget", "expected"), [("10m", "fit a"), ("18m", "compare 2"), ("1h", "compare 4")])
def test_a_dry_run_lists_only_the_comparison_that_the_budget_allows(simulation, budget, expected):
    assert simulation.run_selection(budget, dry_run=True).stages[0].description.startswith(expected)


@pytest.mark.parametrize("seed", range(5))
def test_planned_counts_keep_cached_examples_and_spend_the_time(seed):
    generator = np.random.default_rng(seed)
    for _ in range(200):
        sizes = {split: int(generator.integers(1, 300)) for split in list(SIZES)[: generator.integers(2, 4)]}
        cached = {split: int(generator.integers(0, size + 1) * generator.integers(2)) for split, size in sizes.items()}
        costs, seconds = SampleCosts(sizes=sizes, cached_counts=cached, example_seconds=1), generator.integers(600)
        counts = costs.plan_counts(seconds)
        assert all(cached[split] <= counts[split] <= sizes[split] for split in sizes)
        assert costs.count_missing(counts) == min(seconds, costs.count_missing(sizes))


def test_another_model_wins_only_by_more_than_a_standard_error():
    noise = np.random.default_rng(0).normal(size=400)
    noise -= noise.mean()
    for margin, expected in ((0.03, "preferred"), (0.07, "other")):
        rung = build_rung(400, {"preferred": ({}, np.ones(400)), "other": ({}, 1 - margin + noise)})
        assert select_winner(rung) == expected


def test_rungs_grow_with_the_classes_and_end_at_the_training_split():
    assert list_rung_sizes(2, 5000, 20) == [1024]
    assert list_rung_sizes(8, 50_000, 100) == [400, 800, 1600]
    assert list_rung_sizes(4, 200, 3) == [200]


def test_every_prefix_of_the_sample_order_is_stratified():
    strata = np.repeat([0, 1, 2], [900, 98, 2])
    ordered = strata[order := order_examples(1000, strata, seed=0)]
    assert sorted(order) == list(range(1000))
    assert sorted(ordered[:3]) == [0, 1, 2]
    assert all(abs((ordered[:count] == 1).sum() - 0.098 * count) < 2 for count in range(1, 1000))
