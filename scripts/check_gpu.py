"""Check raysweep on this machine's GPU, then print its training throughput against the standard loops.

    python scripts/check_gpu.py [--cpu] [--tiny]

It downloads nothing, and needs `pip install -e '.[peers]'`. The exit code is 1 if a check fails. A missed throughput
target is not a failure, because the ratios depend on the GPU and the CPU.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from gpu_checks.cases import iter_cases
from gpu_checks.sweeps import check_memory_cap, check_packed_sweep
from gpu_checks.training import check_memory_recovery, check_training

from raysweep.config.errors import describe_exception
from raysweep.data.device_cache import CPU

sys.path.append(str(Path(__file__).with_name("bench")))
from gpu_checks.throughput import iter_comparisons

Check = tuple[str, Callable[[], str]]
"""A name, and a function that returns a description of its result or raises an exception."""


def iter_checks(directory: Path, device: torch.device, *, tiny: bool) -> Iterator[Check]:
    cases = list(iter_cases(directory))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for case in cases:
            yield case.name, partial(check_training, case, device)
        yield "Recovery from out-of-memory", partial(check_memory_recovery, cases[0], device)
    yield "Memory cap", partial(check_memory_cap, directory, device)
    trial_count, epochs = (2, 2) if tiny else (12, 12)
    yield "Packed sweep", partial(check_packed_sweep, directory, device, trial_count=trial_count, epochs=epochs)
    yield from iter_comparisons(directory, device, tiny=tiny)


def run_checks(checks: Iterable[Check]) -> int:
    """Print a line for each check, and return the number of failures."""
    failure_count = 0
    for name, run_check in checks:
        try:
            print(f"ok      {name}: {run_check()}", flush=True)
        except Exception as error:
            print(f"FAILED  {name}: {describe_exception(error)}", flush=True)
            failure_count += 1
    return failure_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, which tests only this script")
    parser.add_argument("--tiny", action="store_true", help="shrink the sweep and the timed models")
    arguments = parser.parse_args()
    if not (arguments.cpu or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no CUDA device. Check the driver with nvidia-smi.")
    device = CPU if arguments.cpu else torch.device("cuda")
    print(f"{'CPU' if arguments.cpu else torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    torch.set_num_threads(1)  # As in a trial.
    with tempfile.TemporaryDirectory(prefix="raysweep-check-") as directory:
        os.environ["RAYSWEEP_CACHE"] = f"{directory}/cache"
        failure_count = run_checks(iter_checks(Path(directory), device, tiny=arguments.tiny))
    sys.exit(f"{failure_count} checks failed." if failure_count else 0)


if __name__ == "__main__":
    main()
