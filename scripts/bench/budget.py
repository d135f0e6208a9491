"""Compare the test errors of `raysweep run vit --budget` and of AutoGluon MultiModal, at equal time on all cores.

    python -m venv autogluon && autogluon/bin/pip install autogluon.multimodal
    python scripts/bench/budget.py DATA OUTPUT_DIRECTORY --autogluon-python autogluon/bin/python [--minutes 10]

DATA has train, validation and test directories, each with one directory per class. Download both tools' weights first.
raysweep starts with an empty cache, and its time is that of its whole process, which also scores the test split.
AutoGluon's time is that of `fit`. A rerun computes only the results that OUTPUT_DIRECTORY lacks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import raysweep

RESULT_NAME = "result.json"


def run_raysweep(data: Path, directory: Path, minutes: int) -> None:
    run_directory = directory / "run"
    command = ["raysweep", "run", "vit", "--data", str(data), "--budget", f"{minutes}m", "--out", str(run_directory)]
    with tempfile.TemporaryDirectory() as cache_directory:
        start_time = time.time()
        subprocess.run(
            [sys.executable, "-m", *command], env=os.environ | {"RAYSWEEP_CACHE": cache_directory}, check=True
        )
        seconds = time.time() - start_time
    files = sorted(data.glob("test/*/*.jpg"))
    labels = raysweep.Predictor(run_directory).predict(files)["label"]
    result = {
        "seconds": seconds,
        "backbone": json.loads((run_directory / "summary.json").read_text())["best"]["config"]["checkpoint"],
        "correct": [label == file.parent.name for label, file in zip(labels, files, strict=True)],
    }
    (directory / RESULT_NAME).write_text(json.dumps(result))


def run_autogluon(data: Path, directory: Path, minutes: int, *, python: Path, preset: str) -> None:
    command = [str(python.absolute()), "-m", "peers.automl", str(data), str(directory), preset, str(60 * minutes)]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)


def print_result(directory: Path) -> int:
    """Print the result in `directory`, and return its number of test errors."""
    result = json.loads((directory / RESULT_NAME).read_text())
    image_count, error_count = len(result["correct"]), int(result["correct"].count(False))
    print(
        f"{directory.name}, {result['backbone']}: {result['seconds']:.0f} s, {error_count} errors on {image_count} "
        f"test images, accuracy {1 - error_count / image_count:.2%}"
    )
    return error_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--autogluon-python", type=Path, required=True)
    parser.add_argument("--preset", default="best_quality", choices=("medium_quality", "high_quality", "best_quality"))
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    data, minutes, preset = arguments.data.resolve(), arguments.minutes, arguments.preset
    own_directory, peer_directory = (
        arguments.output_directory.resolve() / f"{name}-{minutes}m" for name in ("raysweep", f"autogluon-{preset}")
    )
    if not (own_directory / RESULT_NAME).exists():
        run_raysweep(data, own_directory, minutes)
    if not (peer_directory / RESULT_NAME).exists():
        run_autogluon(data, peer_directory, minutes, python=arguments.autogluon_python, preset=preset)
    own_errors, peer_errors = print_result(own_directory), print_result(peer_directory)
    if peer_errors:
        print(f"raysweep makes {own_errors / peer_errors:.2f} of AutoGluon's test errors.")


if __name__ == "__main__":
    main()
