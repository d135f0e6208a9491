"""Compare the time of many trials of a trivial function in raysweep, stock Ray Tune and Optuna.

    python scripts/bench/overhead.py [--trials 1000] [--only NAME...]

Each sweep runs in a new process, and its time includes imports, start-up and writing the results. Ray Tune reuses its
actors and otherwise has its defaults: random search and the CSV, JSON and TensorBoard loggers. So the ratio is that of
raysweep's random search. The rows with each library's default model-based searcher are for information.

Stock Ray listens on every interface, so run this in a network namespace that has only loopback.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

MAX_RATIO = 0.5


def compute_loss(config: dict[str, float]) -> dict[str, float]:
    return {"loss": (config["x"] - 2) ** 2 + config["y"] ** 2}


def run_raysweep(searcher: Any, trial_count: int, directory: str) -> int:
    import raysweep

    space = {"x": raysweep.uniform(-10, 10), "y": raysweep.uniform(-10, 10)}
    run = raysweep.run(
        compute_loss, space=space, metric="loss", mode="min", trials=trial_count, searcher=searcher, out=directory
    )
    return sum(record.status == "completed" and record.stage == "search" for record in run.records)


def run_ray_tune(trial_count: int, directory: str) -> int:
    import ray
    from ray import tune

    ray.init(address="local", include_dashboard=False)
    results = tune.Tuner(
        compute_loss,
        param_space={"x": tune.uniform(-10, 10), "y": tune.uniform(-10, 10)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=trial_count, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=directory, verbose=0),
    ).fit()
    return int(results.num_terminated)


def run_optuna(sampler_name: str, is_stored: bool, trial_count: int, directory: str) -> int:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = f"sqlite:///{directory}/study.db" if is_stored else None
    study = optuna.create_study(storage=storage, sampler=getattr(optuna.samplers, sampler_name)())
    study.optimize(lambda trial: compute_loss({n: trial.suggest_float(n, -10, 10) for n in "xy"})["loss"], trial_count)
    return len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE]))


SWEEPS: dict[str, Callable[[int, str], int]] = {
    "ray-tune": run_ray_tune,
    "raysweep-random": partial(run_raysweep, "random"),
    "raysweep-kriging": partial(run_raysweep, "kriging"),
    "optuna-random": partial(run_optuna, "RandomSampler", False),
    "optuna-random-sqlite": partial(run_optuna, "RandomSampler", True),
    "optuna-tpe": partial(run_optuna, "TPESampler", False),
}


def time_sweep(name: str, trial_count: int) -> float:
    """Print the sweep's row, and return its seconds."""
    start_time = time.perf_counter()
    command = [sys.executable, __file__, "--trials", str(trial_count), "--child", name]
    result = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if result.returncode:
        sys.exit(f"{name} failed:\n{result.stderr}")
    print(f"{name:24}{seconds:10.1f}", flush=True)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=SWEEPS, default=list(SWEEPS), metavar="NAME")
    parser.add_argument("--child", choices=SWEEPS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        with tempfile.TemporaryDirectory() as directory:
            completed_count = SWEEPS[arguments.child](arguments.trials, directory)
        assert completed_count == arguments.trials, f"Only {completed_count} trials completed."
        return 0
    print(f"{f'{arguments.trials} trials':24}{'seconds':>10}")
    seconds = {name: time_sweep(name, arguments.trials) for name in arguments.only}
    if not {"ray-tune", "raysweep-random"} <= seconds.keys():
        return 0
    ratio = seconds["raysweep-random"] / seconds["ray-tune"]
    print(f"{'PASS' if ratio <= MAX_RATIO else 'FAIL'}: raysweep takes {ratio:.2f} of Ray Tune's time.")
    return int(ratio > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
