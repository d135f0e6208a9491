"""Tables of recorded learning curves, as tasks for a simulated search."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Point = Mapping[str, float]
"""A coordinate in [0, 1] per ordered hyperparameter, and a choice index per unordered one."""


@dataclass(frozen=True, kw_only=True)
class CurveTask:
    family: str
    name: str
    choice_counts: dict[str, int | None]
    """The number of unordered choices per hyperparameter. None if the hyperparameter is ordered."""
    linear_ranges: dict[str, tuple[float, float]]
    """The bounds of each numeric hyperparameter that is not logarithmic."""
    defaults: Point
    """Every policy starts here. Unless the table defines a default, it is the center of the space."""
    points: np.ndarray
    epochs: list[list[float]]
    losses: list[list[float]]
    """Each configuration's best value so far, signed so that lower is better. NaN ends a diverged curve."""
    planned_epochs: list[float]
    """Each configuration's length. For a diverged curve it is unknown, and taken to be `full_epochs` or longer."""
    full_epochs: float
    """The cost of one full training: the mean over the curves that didn't diverge."""

    @cached_property
    def max_epochs(self) -> float:
        return max(epochs[-1] for epochs in self.epochs)

    @cached_property
    def first_epoch(self) -> float:
        return min(epochs[0] for epochs in self.epochs)

    @cached_property
    def best_losses(self) -> np.ndarray:
        return np.array([np.fmin.reduce(losses, initial=np.inf) for losses in self.losses])

    @cached_property
    def worst_loss(self) -> float:
        return float(np.nanmax([losses[0] for losses in self.losses]))

    @cached_property
    def regret_scale(self) -> float:
        """The median loss minus the best loss. A configuration without a finite loss counts as `worst_loss`."""
        return float(np.median(np.minimum(self.best_losses, self.worst_loss)) - self.best_losses.min())

    def compute_regret(self, losses: np.ndarray) -> np.ndarray:
        regrets: np.ndarray = (np.minimum(losses, self.worst_loss) - self.best_losses.min()) / self.regret_scale
        return regrets

    def find_nearest_config(self, point: Point, is_used: np.ndarray) -> int:
        """Return the row of the nearest unused configuration. Two different choices have distance 1."""
        distances = np.minimum(np.abs(self.points - [point[name] for name in self.choice_counts]), 1)
        return int(np.where(is_used, np.inf, np.square(distances).sum(axis=1)).argmin())


def read_tasks(directory: Path) -> list[CurveTask]:
    """Read one task per Parquet file. Each directory with a space.json is a family of tasks."""
    spaces = sorted(directory.rglob("space.json"))
    return [_read_task(file, space) for space in spaces for file in sorted(space.parent.glob("*.parquet"))]


def _read_task(file: Path, space_file: Path) -> CurveTask:
    space = json.loads(space_file.read_text())
    table = pd.read_parquet(file).query("epoch > 0").sort_values(["config_id", "epoch"])
    sign = -1 if space["mode"] == "max" else 1
    epochs, losses, is_complete = [], [], []
    for _, curve in table.groupby("config_id"):
        values = sign * curve[space["metric"]].to_numpy(float)
        best = np.minimum.accumulate(np.where(np.isfinite(values), values, np.nan))
        length = int(np.isfinite(best).sum()) + 1
        epochs.append(curve["epoch"].to_numpy(float)[:length].tolist())
        losses.append(best[:length].tolist())
        is_complete.append(np.isfinite(best[-1]) and not np.any(curve.get("diverged", False)))
    last_epochs = np.array([curve_epochs[-1] for curve_epochs in epochs])
    full_epochs = float(last_epochs[is_complete].mean())
    configs, ranges = table.drop_duplicates("config_id"), space["hyperparameters"]
    return CurveTask(
        family=space_file.parent.name,
        name=file.stem,
        choice_counts={name: len(entry["choices"]) if _is_unordered(entry) else None for name, entry in ranges.items()},
        linear_ranges={name: (e["low"], e["high"]) for name, e in ranges.items() if "low" in e and not e.get("log")},
        defaults={name: _compute_default(entry) for name, entry in ranges.items()},
        points=np.stack([_compute_coordinates(configs[name], entry) for name, entry in ranges.items()], axis=1),
        epochs=epochs,
        losses=losses,
        planned_epochs=np.where(is_complete, last_epochs, np.maximum(last_epochs + 1, full_epochs)).tolist(),
        full_epochs=full_epochs,
    )


def _is_unordered(entry: Mapping[str, Any]) -> bool:
    return "choices" in entry and entry["type"] != "ordinal"


def _compute_default(entry: Mapping[str, Any]) -> float:
    if "default" not in entry:
        return 0 if _is_unordered(entry) else 0.5
    coordinate: float = _compute_coordinates(pd.Series([entry["default"]]), entry)[0].item()
    return coordinate


def _compute_coordinates(values: pd.Series, entry: Mapping[str, Any]) -> np.ndarray:
    if "choices" in entry:
        choices = entry["choices"]
        if pd.api.types.is_float_dtype(values):  # float32 values don't compare equal to JSON's float64.
            indices = np.abs(np.subtract.outer(values.to_numpy(float), choices)).argmin(axis=1)
        else:
            indices = pd.Index(choices).get_indexer(values)
        return indices if _is_unordered(entry) else indices / max(len(choices) - 1, 1)
    scale = np.log if entry.get("log") else np.asarray
    low, high = scale([entry["low"], entry["high"]])
    return np.nan_to_num((scale(values.to_numpy(float)) - low) / ((high - low) or 1), nan=0.5)
