"""The replay benchmark's regret and cost calculations, on synthetic curves."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import record_curves
from replay import BUDGETS, summarize_variants
from simulation.curves import read_tasks
from simulation.peer_policies import PEER_POLICIES
from simulation.raysweep_policy import RaysweepPolicy
from simulation.simulator import simulate_search

from raysweep.data.device_cache import CPU


@pytest.fixture
def task(tmp_path):
    """Thirty configurations of 9 epochs. The score increases with `rate`, and the highest `rate` diverges."""
    rows = [
        {
            "config_id": index,
            "rate": 10 ** (index / 29 - 1),
            "kind": "ab"[index % 2],
            "epoch": epoch,
            "score": index * epoch / 9,
        }
        for index in range(30)
        for epoch in range(10)
    ]
    table = pd.DataFrame(rows)
    table.loc[(table.config_id == 29) & (table.epoch > 2), "score"] = math.nan
    table.to_parquet(tmp_path / "toy.parquet")
    ranges = {
        "rate": {"type": "float", "low": 0.1, "high": 1, "log": True},
        "kind": {"type": "categorical", "choices": ["a", "b"]},
    }
    (tmp_path / "space.json").write_text(json.dumps({"metric": "score", "mode": "max", "hyperparameters": ranges}))
    (task,) = read_tasks(tmp_path)
    return task


def test_regret_is_0_for_the_best_configuration_and_1_for_the_median(task):
    assert (task.first_epoch, task.full_epochs, task.epochs[29]) == (1, 9, [1, 2, 3])
    assert task.compute_regret(np.array([-28, -13.5])).tolist() == [0, 1]


def test_a_suggestion_maps_to_the_nearest_unused_configuration(task):
    point, is_used = {"rate": 0.35, "kind": 1}, np.arange(30) == 11
    assert (task.find_nearest_config(point, is_used & False), task.find_nearest_config(point, is_used)) == (11, 9)


@pytest.mark.parametrize("worker_count", [1, 4])
def test_total_cost_includes_every_trained_epoch(task, worker_count):
    policy = RaysweepPolicy(task, seed=0)
    total_epochs, best_losses = zip(*simulate_search(task, policy, worker_count), strict=True)
    assert len(total_epochs) == sum(record.epochs for record in policy.records) <= total_epochs[-1]
    assert best_losses[-1] == min(
        evaluation.metrics["value"] for record in policy.records for evaluation in record.history
    )


def test_a_family_is_scored_with_the_variant_that_is_best_on_the_others(task):
    def make_result(default_speedup, other_speedup):
        speedups = {"raysweep": default_speedup, "other": other_speedup}
        return {
            name: {peer: dict.fromkeys(BUDGETS, value) for peer in PEER_POLICIES} for name, value in speedups.items()
        }

    tasks = [replace(task, family="a"), replace(task, family="b")]
    left_out = summarize_variants(tasks, [make_result(4, 1), make_result(2, 3)])["left_out"]
    assert left_out["selected_variants"] == {"a": "other", "b": "raysweep"}
    assert [speedups[3] for speedups in left_out["families"].values()] == pytest.approx([1, 2])


def test_recorded_curves_start_with_the_defaults_and_vary_in_length(tmp_path, monkeypatch):
    monkeypatch.setattr(record_curves, "configure_device", lambda resources: CPU)  # It would change this process.
    record_curves.main(["transformer_diabetes", str(tmp_path), "--points", "4", "--epochs", "1"])
    (task,) = read_tasks(tmp_path)
    assert (task.family, task.planned_epochs[0], len(task.points)) == ("raysweep", 9, 4)
    assert list(task.defaults.values()) == pytest.approx(task.points[0].tolist())
    assert len(set(task.planned_epochs)) > 1 and np.isfinite(task.best_losses).all()
