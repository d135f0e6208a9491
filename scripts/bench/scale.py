"""Compare a sweep of 1,000 tiny trials with one of 100, in time per trial and in the driver's memory.

    python scripts/bench/scale.py [--keep DIRECTORY] [OPTIONS FOR raysweep run]

The larger sweep amortizes start-up better, so the search stage is also measured alone, from its first report to its
last. The driver's CPU time reveals work that grows with the trial count even if it overlaps with the workers' time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from browser import start_browser

from raysweep.storage.reader import load_run

EXPERIMENT_FILE = Path(__file__).parents[1] / "tiny_experiment.py"
TRIAL_COUNTS = (100, 1000)
MAX_RATIO = 1.5
MAX_REPORT_SECONDS = 3
POLL_SECONDS = 0.05


def measure_sweep(trial_count: int, run_directory: Path, options: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "raysweep", "run", str(EXPERIMENT_FILE), "--out", str(run_directory)]
    command += ["--trials", str(trial_count), "--refine-trials", "0", "--seeds", "1", *options]
    samples = []
    start_time = time.time()
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.NoSuchProcess):
                samples.append((time.time(), driver.memory_info().rss, sum(driver.cpu_times()[:2])))
            time.sleep(POLL_SECONDS)
    if driver.returncode:
        sys.exit(driver.returncode)
    run = load_run(run_directory)
    search = [record for record in run.records if record.stage == "search"]
    assert len(search) == trial_count
    run_start = run.metadata.progress.start_time
    search_start = run_start + min(record.segments[0].end for record in search)
    search_end = run_start + max(record.segments[-1].end for record in search)
    search_samples = [sample for sample in samples if search_start <= sample[0] <= search_end]
    return {
        "search: ms per trial": 1000 * (search_end - search_start) / trial_count,
        "search: driver CPU ms per trial": 1000 * (search_samples[-1][2] - search_samples[0][2]) / trial_count,
        "search: driver MB": max(memory for _, memory, _ in search_samples) / 1e6,
        "whole run: ms per trial": 1000 * (samples[-1][0] - start_time) / trial_count,
        "whole run: driver MB": max(memory for _, memory, _ in samples) / 1e6,
    }


def time_report_loading(run_directory: Path) -> float:
    """Return the seconds from requesting report.html in a browser until its first chart is drawn."""
    with start_browser() or sys.exit("Timing the report needs chromium and chromedriver.") as browser:
        start_time = time.perf_counter()
        browser.get((run_directory / "report.html").absolute().as_uri())
        browser.execute_script("document.querySelector('.chart').scrollIntoView()")
        while not browser.execute_script("return document.querySelector('.chart.drawn')"):
            time.sleep(POLL_SECONDS)
        return time.perf_counter() - start_time


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the two runs")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        small, large = (
            measure_sweep(count, Path(arguments.keep or temp_directory, str(count)), options) for count in TRIAL_COUNTS
        )
        report_seconds = time_report_loading(Path(arguments.keep or temp_directory, str(TRIAL_COUNTS[1])))
    ratios = {name: large[name] / small[name] for name in small}
    print(f"{'trials':32}{TRIAL_COUNTS[0]:>8}{TRIAL_COUNTS[1]:>8}{'ratio':>8}")
    for name, ratio in ratios.items():
        print(f"{name:32}{small[name]:8.1f}{large[name]:8.1f}{ratio:8.2f}")
    print(f"The larger report opens in {report_seconds:.1f} s.")
    passed = max(ratios.values()) <= MAX_RATIO and report_seconds <= MAX_REPORT_SECONDS
    print("PASS" if passed else f"FAIL: a ratio exceeds {MAX_RATIO}, or loading exceeds {MAX_REPORT_SECONDS} s.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
