"""The base class of task declarations. A declaration holds only settings, and imports torch no earlier than `load`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

from raysweep.config.errors import SweepError, make_unknown_name_error
from raysweep.config.objective import BUILT_IN_METRICS, MINIMIZED_METRICS, Objective, ProblemType
from raysweep.config.progress import ProgressCallback
from raysweep.config.ray_tune import is_tune_domain
from raysweep.config.space import is_searched

C = TypeVar("C")
Precision = Literal["mixed", "float32"]
"""With "mixed", matrix products use 16 bits on a GPU and on a CPU with bfloat16 instructions."""

REPORTED_METRICS: dict[ProblemType, tuple[str, ...]] = {
    "classification": ("accuracy", "loss", "precision", "recall", "f1"),
    "multilabel": ("macro_f1", "loss", "micro_f1", "average_precision", "accuracy"),
    "regression": ("mse", "mae", "r2"),
}
"""The metrics that every trial reports, besides the objective. The first is the default objective."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC, Generic[C]):
    accepts_dict_space: ClassVar[bool] = False
    searchable_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that may hold a domain."""
    model_field: ClassVar[str | None] = None
    """A field of both the task and its configuration that names a pretrained model. The select step resolves it."""
    loaded_module_name: ClassVar[str | None] = None
    """The module of `load`'s result, which workers import during `load`. None if `load` runs the user's code."""
    runs_user_code: ClassVar[bool] = True
    """Whether trials run a model or a loop that the user wrote."""

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        """Reject domains here, because a subclass's `__post_init__` would compare them with numbers."""
        for name, value in settings.items():
            if (is_searched(value) or is_tune_domain(value)) and name not in cls.searchable_settings:
                raise SweepError(
                    f"{name} is a setting of {cls.__name__}, which all trials share, so it cannot be searched. "
                    "Give it one value, and run one sweep per value."
                )
        return super().__new__(cls)

    def describe_downloads(self) -> str | None:
        """Return one line with the sizes of the files that `load` and the select step may download."""
        return None

    @abstractmethod
    def load(self, data: str | None, *, defaults: C, seed: int, progress: ProgressCallback) -> Any:
        """Read and validate `data` on the driver, and return a `raysweep.tasks.interface.LoadedTask`."""

    def get_metric_names(self) -> tuple[str, ...]:
        """Return the metrics that trials report, as far as that is known before `load`. The first is the default."""
        return REPORTED_METRICS["classification"]

    def get_objective(self, metric: str | None) -> Objective:
        metric = metric or self.get_metric_names()[0]
        if metric not in BUILT_IN_METRICS:
            raise make_unknown_name_error("metric", metric, BUILT_IN_METRICS)
        return Objective(metric=metric, mode="min" if metric in MINIMIZED_METRICS else "max")


def require_image_source(data: str | None) -> str:
    if data is None:
        raise SweepError("This experiment needs images. Give --data a directory, a zip, Parquet files or a Hub id.")
    return data
