"""Replay warm starts across pairs of tasks in recorded learning curves. Nothing is trained.

    python scripts/bench/warm_start.py CURVES_DIR [--tasks NAME...] [--seeds 30] [--json FILE]

See replay.py for the curves and the regret. The target is the mean regret of a cold search after 5 full trainings,
and each figure is the compute at which a search first reaches it. The earlier run is a cold search of 5 trainings,
with another seed, on another task of the same family. For an unrelated run, its hyperparameters are permuted and
their ranges are reflected at random, so that they have the same names but another meaning.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from replay import MAX_COMPUTE, iter_mean_regrets
from simulation.curves import CurveTask, read_tasks
from simulation.raysweep_policy import OBJECTIVE, RaysweepPolicy
from simulation.simulator import Policy
from threadpoolctl import threadpool_limits

from raysweep.config.space import Values
from raysweep.search.warm_start import list_best_configs

BUDGET = 5


def list_trained_configs(task: CurveTask, policy: RaysweepPolicy) -> list[Values]:
    """Return the best configurations of a search. Each is the recorded one that replaced its suggestion."""
    is_used, records = np.zeros(len(task.points), dtype=bool), []
    for record in policy.records:
        row = task.find_nearest_config(policy.get_point(record), is_used)
        is_used[row] = True
        records.append(replace(record, config=dict(zip(record.config, task.points[row].tolist(), strict=True))))
    return list_best_configs(records, OBJECTIVE)


def scramble_configs(configs: Sequence[Values], seed: int) -> list[Values]:
    generator, names = np.random.default_rng(seed), list(configs[0])
    points = np.array([list(config.values()) for config in configs])[:, generator.permutation(len(names))]
    points = np.abs(points - generator.integers(2, size=len(names)))
    return [dict(zip(names, point, strict=True)) for point in points.tolist()]


def replay_cold_search(task: CurveTask, seed_count: int, workers: int) -> tuple[float, float, list[list[Values]]]:
    """Return the mean regret at `BUDGET`, the compute that first reaches it, and each seed's best configurations."""
    policies, curve = [RaysweepPolicy(task, seed) for seed in range(seed_count)], []
    for compute, regret in iter_mean_regrets(task, list[Policy](policies), workers):
        if compute > BUDGET + 1e-9:
            break
        curve.append((compute, regret))
    target = curve[-1][1]
    first_compute = next(compute for compute, regret in curve if regret <= target)
    return target, first_compute, [list_trained_configs(task, policy) for policy in policies]


def find_required_compute(task: CurveTask, earlier_runs: Sequence[list[Values]], target: float, workers: int) -> float:
    policies: list[Policy] = [
        RaysweepPolicy(task, seed, earlier_configs=configs) for seed, configs in enumerate(earlier_runs)
    ]
    curve = iter_mean_regrets(task, policies, workers)
    return next(compute for compute, regret in curve if regret <= target or compute >= MAX_COMPUTE)


def replay_family(tasks: Sequence[CurveTask], seed_count: int, workers: int) -> dict[str, dict[str, float]]:
    """Return the required compute by task and kind of start. The seeds cycle through the other tasks."""
    cold_searches = {task.name: replay_cold_search(task, seed_count, workers) for task in tasks}
    results = {}
    for task in tasks:
        target, cold_compute, _ = cold_searches[task.name]
        sources = [best_configs for name, (_, _, best_configs) in cold_searches.items() if name != task.name]
        related = [sources[seed % len(sources)][(seed + 1) % seed_count] for seed in range(seed_count)]
        unrelated = [scramble_configs(configs, seed) for seed, configs in enumerate(related)]
        results[task.name] = {
            "cold": cold_compute,
            "related": find_required_compute(task, related, target, workers),
            "unrelated": find_required_compute(task, unrelated, target, workers),
        }
        print_row(task.name, results[task.name])
    return results


def print_row(name: str, computes: dict[str, float]) -> None:
    print(f"{name:40}", *(f"{kind} {compute:5.2f}" for kind, compute in computes.items()), sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("curves", type=Path, metavar="CURVES_DIR")
    parser.add_argument("--tasks", nargs="+", metavar="NAME", help="the names of the Parquet files (default: all)")
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--workers", type=int, default=1, help="simulated workers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results")
    arguments = parser.parse_args()
    families: dict[str, list[CurveTask]] = {}
    for task in read_tasks(arguments.curves):
        is_selected = arguments.tasks is None or task.name in arguments.tasks
        if is_selected and task.regret_scale and not any(task.choice_counts.values()):  # Only ranges can be reflected.
            families.setdefault(task.family, []).append(task)
    results: dict[str, dict[str, float]] = {}
    with threadpool_limits(1):
        for tasks in families.values():
            if len(tasks) > 1:
                results |= replay_family(tasks, arguments.seeds, arguments.workers)
    if not results:
        parser.error(f"{arguments.curves} has no family with two selected tasks and only ordered hyperparameters")
    means = {kind: geometric_mean(row[kind] for row in results.values()) for kind in ("cold", "related", "unrelated")}
    print_row("Geometric mean", means)
    if arguments.json:
        arguments.json.write_text(json.dumps({"seeds": arguments.seeds, "mean": means, "tasks": results}, indent=1))


if __name__ == "__main__":
    main()
