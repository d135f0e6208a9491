"""Measure the latency of raysweep's commands and of their Python equivalents, each in a new process.

    python scripts/bench/latency.py RUN... [--predict INPUT...] [--start "EXPERIMENT OPTIONS"...]

`--start` times a dry run, and a real run until its first trial has reported.
`--predict` uses the first run's model, once for each input. `report` rewrites each run's report.html.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time


def time_command(label: str, *arguments: str) -> None:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    print(f"{time.perf_counter() - start_time:6.2f} s  {label}", flush=True)


def time_first_trial(sweep: str, run_directory: str) -> None:
    command = [sys.executable, "-m", "raysweep", "run", *shlex.split(sweep), "--out", run_directory]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        next(line for line in process.stdout or [] if line.startswith("search: trial"))
        print(f"{time.perf_counter() - start_time:6.2f} s  the first trial of {sweep}", flush=True)
        process.terminate()
        process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--predict", nargs="+", default=[], metavar="INPUT")
    parser.add_argument("--start", nargs="+", default=[], metavar="SWEEP")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        commands, calls = [["--help"]], []
        for run in arguments.runs:
            commands += [["export", run, f"{temp_directory}/history.csv", "--history"], ["report", run]]
            calls.append(f"load({run!r}).trials")
        for input_path in arguments.predict:
            commands.append(["predict", arguments.runs[0], input_path])
            calls.append(f"predict({arguments.runs[0]!r}, {input_path!r})")
        for index, sweep in enumerate(arguments.start):
            time_first_trial(sweep, f"{temp_directory}/{index}")
            commands.append(["run", *shlex.split(sweep), "--dry-run"])
        for command in commands:
            time_command(" ".join(["raysweep", *command]), "-m", "raysweep", *command)
        for call in calls:
            time_command(f"raysweep.{call}", "-c", f"import raysweep; raysweep.{call}")


if __name__ == "__main__":
    main()
