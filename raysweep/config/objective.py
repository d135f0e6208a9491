"""The optimized metric and its direction, and the names of the built-in metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from raysweep.config.columns import RESERVED_COLUMNS

Mode = Literal["min", "max"]
ProblemType = Literal["classification", "multilabel", "regression"]
MetricFunction = Callable[[Any, Any], float]
"""Maps a split's targets and the model's probabilities, or its predicted values, to a score. Both are NumPy arrays."""

CLASS_AVERAGED_METRICS = ("balanced_accuracy", "macro_f1", "roc_auc", "average_precision", "matthews_corrcoef")
"""A rare class has as much weight in these as a frequent one, so it determines their sampling error."""
FRACTION_METRICS = (
    *("accuracy", "precision", "recall", "f1", "micro_f1"),
    *("balanced_accuracy", "macro_f1", "roc_auc", "average_precision"),
)
MINIMIZED_METRICS = ("loss", "mse", "rmse", "mae")
BUILT_IN_METRICS = (*FRACTION_METRICS, "matthews_corrcoef", *MINIMIZED_METRICS, "r2")


@dataclass(frozen=True, kw_only=True)
class Objective:
    metric: str
    mode: Mode

    @property
    def sign(self) -> int:
        """The factor that makes a higher score better."""
        return 1 if self.mode == "max" else -1

    @property
    def is_fraction(self) -> bool:
        return self.metric in FRACTION_METRICS

    def get_sort_key(self, metrics: Mapping[str, float]) -> tuple[float, float]:
        """Return a key that sorts best first. Loss breaks ties, which are frequent on small validation splits."""
        return -self.sign * metrics[self.metric], metrics.get("loss", 0.0)

    def format_score(self, score: float) -> str:
        return f"{score:.2%}" if self.is_fraction and 0 <= score <= 1 else f"{score:.5g}"


def get_function_metric_name(function: MetricFunction) -> str:
    """Return the column name of a user's metric. A built-in name would imply that metric's range and direction."""
    name = getattr(getattr(function, "func", function), "__name__", "")  # `func` unwraps a partial.
    if not name.isidentifier():
        return "score"
    return f"custom_{name}" if name in (*BUILT_IN_METRICS, *RESERVED_COLUMNS) else name
