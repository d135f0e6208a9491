"""Replay recorded learning curves through raysweep's search policy and through its peers'. Nothing is trained.

    python scripts/bench/replay.py CURVES_DIR [--json FILE] [--seeds 30] [--workers 1 4] [--leave-out]

Needs `pip install -e '.[peers]'`. Each directory below CURVES_DIR with a space.json is a family of tasks, one per
Parquet file. Every suggestion is replaced by the nearest unused recorded configuration. Cost is counted in epochs.

A speed-up is a budget divided by the compute at which raysweep's mean regret reaches a peer's at that budget, as a
geometric mean over tasks. At each budget, the best peer is the one against which the speed-up is lowest.

--leave-out also replays variants of raysweep's policy, and scores each family with the best variant on the others.
--syne-tune needs `pip install syne-tune`.
"""

import argparse
import json
import math
import sys
from collections.abc import Hashable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, get_args

import numpy as np
from simulation.curves import CurveTask, read_tasks
from simulation.peer_policies import PEER_POLICIES, PeerPolicies
from simulation.raysweep_policy import DEFAULT_VARIANT, VARIANTS, RaysweepPolicy
from simulation.simulator import Policy, simulate_search
from threadpoolctl import threadpool_limits

from raysweep import Experiment
from raysweep.config.experiment import SearcherName

BUDGETS = (3, 5, 10)
MAX_COMPUTE = 40
"""The limit of raysweep's compute, in full trainings. A regret not reached within it counts as reached at it."""

Speedups = dict[str, dict[int, float]]
"""By peer and budget."""


def iter_best_losses(task: CurveTask, policy: Policy, workers: int) -> Iterator[float]:
    """Yield the best loss after each multiple of `task.first_epoch` epochs, indefinitely."""
    steps, best_loss = 1, math.inf
    for total_epochs, loss in simulate_search(task, policy, workers):
        while total_epochs > steps * task.first_epoch + 1e-9:
            yield best_loss
            steps += 1
        best_loss = loss
    while True:
        yield best_loss


def iter_mean_regrets(task: CurveTask, policies: list[Policy], workers: int) -> Iterator[tuple[float, float]]:
    """Yield the compute in full trainings and the mean regret at it. The policies advance lazily, in lockstep."""
    curves = [iter_best_losses(task, policy, workers) for policy in policies]
    for steps, losses in enumerate(zip(*curves, strict=True), start=1):
        yield steps * task.first_epoch / task.full_epochs, float(task.compute_regret(np.array(losses)).mean())


def get_regrets_at_budgets(curve: Iterator[tuple[float, float]]) -> dict[int, float]:
    regrets: dict[int, float] = {}
    for compute, regret in curve:
        if compute > max(BUDGETS) + 1e-9:
            break
        regrets |= {budget: regret for budget in BUDGETS if compute <= budget + 1e-9}
    return regrets


def compute_peer_regrets(
    task: CurveTask, workers: int, seeds: range, peers: PeerPolicies
) -> dict[tuple[str, int], float]:
    """Return the mean regret by peer and budget."""
    return {
        (name, budget): regret
        for name, peer in peers.items()
        for budget, regret in get_regrets_at_budgets(
            iter_mean_regrets(task, [peer(task, seed) for seed in seeds], workers)
        ).items()
    }


def compute_speedups(
    task: CurveTask, workers: int, policies: list[Policy], peer_regrets: dict[tuple[str, int], float]
) -> Speedups:
    required_compute: dict[tuple[str, int], float] = {}
    for compute, regret in iter_mean_regrets(task, policies, workers):
        required_compute = {key: compute for key, target in peer_regrets.items() if regret <= target} | required_compute
        if len(required_compute) == len(peer_regrets) or compute >= MAX_COMPUTE:
            break
    return {
        name: {budget: budget / required_compute.get((name, budget), MAX_COMPUTE) for budget in BUDGETS}
        for name, _ in peer_regrets
    }


def replay_task(
    seeds: range, searcher: SearcherName, variant_names: list[str], peers: PeerPolicies, job: tuple[CurveTask, int]
) -> dict[str, Speedups]:
    """Return the speed-ups of each variant of raysweep's policy on one task."""
    task, workers = job
    results: dict[str, Speedups] = {}
    results_by_settings: dict[Hashable, Speedups] = {}
    with threadpool_limits(1):
        peer_regrets = compute_peer_regrets(task, workers, seeds, peers)
        for name in variant_names:
            policies = [RaysweepPolicy(task, seed, searcher=searcher, variant=VARIANTS[name]) for seed in seeds]
            if (settings := policies[0].settings) not in results_by_settings:
                results_by_settings[settings] = compute_speedups(task, workers, list(policies), peer_regrets)
            results[name] = results_by_settings[settings]
    print(f"{task.family}/{task.name}, workers={workers}: done.", file=sys.stderr, flush=True)
    return results


def select_variant(tasks: list[CurveTask], results: list[dict[str, Speedups]], left_out_family: str) -> str:
    """Return the variant with the highest speed-up on the other families, each of which has the same weight."""
    kept = [(task, result) for task, result in zip(tasks, results, strict=True) if task.family != left_out_family]

    def average_speedup(name: str) -> float:
        summary = summarize_results([task for task, _ in kept], [result[name] for _, result in kept])
        return geometric_mean(speedup for speedups in summary["families"].values() for speedup in speedups.values())

    return max(results[0], key=average_speedup)


def summarize_variants(tasks: list[CurveTask], results: list[dict[str, Speedups]]) -> dict[str, Any]:
    """Summarize raysweep's policy and, if there are others, each variant and the left-out selection among them."""
    summaries = {name: summarize_results(tasks, [result[name] for result in results]) for name in results[0]}
    if len(summaries) == 1:
        return summaries[DEFAULT_VARIANT]
    selected = {family: select_variant(tasks, results, family) for family in summaries[DEFAULT_VARIANT]["families"]}
    left_out = [result[selected[task.family]] for task, result in zip(tasks, results, strict=True)]
    return summaries[DEFAULT_VARIANT] | {
        "variants": summaries,
        "left_out": summarize_results(tasks, left_out) | {"selected_variants": selected},
    }


def summarize_results(tasks: list[CurveTask], results: list[Speedups]) -> dict[str, Any]:
    def average_speedup(peer: str, budget: int, family: str | None = None) -> float:
        pairs = zip(tasks, results, strict=True)
        return geometric_mean(result[peer][budget] for task, result in pairs if family in (None, task.family))

    families, peers = dict.fromkeys(task.family for task in tasks), list(results[0])
    best_peers = {budget: min(peers, key=partial(average_speedup, budget=budget)) for budget in BUDGETS}
    return {
        "speedup": {budget: average_speedup(peer, budget) for budget, peer in best_peers.items()},
        "best_peer": best_peers,
        "families": {
            family: {budget: average_speedup(peer, budget, family) for budget, peer in best_peers.items()}
            for family in families
        },
        "families_against_their_own_best_peer": {
            family: {budget: min(average_speedup(peer, budget, family) for peer in peers) for budget in BUDGETS}
            for family in families
        },
        "peers": {peer: {budget: average_speedup(peer, budget) for budget in BUDGETS} for peer in peers},
        "tasks": {f"{task.family}/{task.name}": result for task, result in zip(tasks, results, strict=True)},
    }


def print_summary(title: str, summary: dict[str, Any]) -> None:
    print(f"\n{title}\n{'Full trainings:':40}", *(f"{budget:7}" for budget in BUDGETS))
    rows = summary["peers"] | {"The best peer": summary["speedup"]}
    for family, speedups in summary["families"].items():
        rows[f"  {family}"] = speedups
        rows[f"  {family}, its own best peer"] = summary["families_against_their_own_best_peer"][family]
    for name, speedups in rows.items():
        print(f"{name:40}", *(f"{speedup:6.2f}x" for speedup in speedups.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("curves", type=Path, metavar="CURVES_DIR")
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="also write the results; the top level is for the first --workers value",
    )
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4], help="simulated workers")
    parser.add_argument(
        "--searcher", choices=get_args(SearcherName), default=Experiment.searcher, help="raysweep's searcher"
    )
    parser.add_argument("--leave-out", action="store_true", help="select the policy without each family in turn")
    parser.add_argument("--syne-tune", action="store_true", help="add a peer that needs about a second per trial")
    arguments = parser.parse_args()
    tasks = read_tasks(arguments.curves)
    for task in tasks:
        if not task.regret_scale:
            print(f"Skipped {task.name}: its median loss equals its best loss, so regret is undefined.")
    if not (tasks := [task for task in tasks if task.regret_scale]):
        parser.error(f"{arguments.curves} has no directory with a space.json and Parquet files")
    if arguments.leave_out and len({task.family for task in tasks}) < 2:
        parser.error("--leave-out needs at least two families")
    variant_names = list(VARIANTS) if arguments.leave_out else [DEFAULT_VARIANT]
    peers = dict(PEER_POLICIES)
    if arguments.syne_tune:
        from simulation.syne_tune_policy import SyneTunePolicy

        peers["Syne Tune ASHA + CQR"] = SyneTunePolicy
    with ProcessPoolExecutor() as pool:
        run_job = partial(replay_task, range(arguments.seeds), arguments.searcher, variant_names, peers)
        results = {workers: pool.map(run_job, [(task, workers) for task in tasks]) for workers in arguments.workers}
        summaries = {workers: summarize_variants(tasks, list(result)) for workers, result in results.items()}
    for workers, summary in summaries.items():
        for name, variant_summary in summary.get("variants", {DEFAULT_VARIANT: summary}).items():
            print_summary(f"workers={workers}: {name}", variant_summary)
        if left_out := summary.get("left_out"):
            print_summary(f"workers={workers}: left out, with {left_out['selected_variants']}", left_out)
    if arguments.json:
        content = summaries[arguments.workers[0]] | {"seeds": arguments.seeds, "workers": summaries}
        arguments.json.write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    main()
