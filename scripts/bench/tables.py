"""Time the table reader against `pandas.read_csv`, and against a tenth of the rows. Prints ratios of one run.

python scripts/bench/tables.py [--rows 200000] [--repeats 3]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raysweep.data.tables.dataset import load_tables, parse_rows

COLUMN_COUNT = 20


def make_numeric_frame(row_count: int) -> pd.DataFrame:
    values = np.random.default_rng(0).normal(size=(row_count, COLUMN_COUNT)).round(4)
    return pd.DataFrame(values, columns=[*(f"x{index}" for index in range(COLUMN_COUNT - 1)), "target"])


def make_mixed_frame(row_count: int) -> pd.DataFrame:
    """Return numbers, empty cells, integers, quoted categories, an ID and timestamps."""
    generator = np.random.default_rng(1)
    frame = make_numeric_frame(row_count)
    for name in ("x0", "x1", "x2"):
        frame[name] = frame[name].mask(generator.random(row_count) < 0.05)
    for name in ("x3", "x4", "x5"):
        frame[name] = generator.integers(0, 1000, row_count)
    for name in ("x6", "x7", "x8", "x9"):
        frame[name] = generator.choice(["Köln", "Oslo", "New York, NY", *(f"town {n}" for n in range(50))], row_count)
    frame["x10"] = [f"order-{row}" for row in range(row_count)]
    frame["x11"] = pd.to_datetime(generator.integers(16 * 10**8, 17 * 10**8, row_count), unit="s")
    return frame


TABLES: dict[str, tuple[Callable[[int], pd.DataFrame], dict[str, Any]]] = {
    "numbers": (make_numeric_frame, {}),
    "decimal commas": (make_numeric_frame, {"sep": ";", "decimal": ","}),
    "mixed": (make_mixed_frame, {}),
}


def measure_seconds(function: Callable[[], object], repeats: int) -> np.ndarray:
    """Return the lowest CPU time and the lowest wall time of `repeats` calls."""
    durations = []
    for _ in range(repeats):
        start = np.array([time.process_time(), time.perf_counter()])
        function()
        durations.append(np.array([time.process_time(), time.perf_counter()]) - start)
    return np.asarray(np.min(durations, axis=0))


def format_ratios(ratios: np.ndarray) -> str:
    return f"{ratios[0]:.1f}x CPU, {ratios[1]:.1f}x wall"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    steps: dict[str, Callable[[str], object]] = {
        "read": partial(parse_rows, target="target"),
        "read, split and encode": partial(load_tables, target="target", seed=0),
    }
    with tempfile.TemporaryDirectory() as directory:
        large_file, small_file = (str(Path(directory, name)) for name in ("large.csv", "small.csv"))
        for name, (make_frame, csv_options) in TABLES.items():
            make_frame(arguments.rows).to_csv(large_file, index=False, **csv_options)
            make_frame(arguments.rows // 10).to_csv(small_file, index=False, **csv_options)
            pandas_seconds = measure_seconds(partial(pd.read_csv, large_file, **csv_options), arguments.repeats)
            print(f"{name}, {arguments.rows:,} x {COLUMN_COUNT}: pandas.read_csv takes {pandas_seconds[0]:.2f} CPU s")
            for step, load in steps.items():
                large_seconds = measure_seconds(partial(load, large_file), arguments.repeats)
                small_seconds = measure_seconds(partial(load, small_file), arguments.repeats)
                print(
                    f"  {step}: {large_seconds[0]:.2f} CPU s; {format_ratios(large_seconds / pandas_seconds)} of "
                    f"pandas; {format_ratios(large_seconds / small_seconds)} of a tenth of the rows"
                )


if __name__ == "__main__":
    main()
