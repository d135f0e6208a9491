"""A user-defined PyTorch model and datasets, trained by raysweep's trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from raysweep.config.imports import pause_garbage_collection
from raysweep.config.objective import ProblemType
from raysweep.config.settings import optional_field, require_value
from raysweep.config.task import REPORTED_METRICS, Precision, Task

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.utils.data import Dataset

    from raysweep.config.progress import ProgressCallback
    from raysweep.tasks.torch.loaded import LoadedTorchTask

C = TypeVar("C")


@dataclass(frozen=True, kw_only=True)
class Splits:
    """Datasets with a length, of `(*inputs, target)` tuples or of dicts. A missing split is sampled from `train`."""

    train: "Dataset[Any]"
    validation: "Dataset[Any] | None" = None
    test: "Dataset[Any] | None" = None
    classes: Sequence[str] | None = None
    """Class names in label order. None uses the label indices as names."""


@dataclass(frozen=True, kw_only=True)
class TorchTask(Task[C]):
    """The configuration needs a `batch_size`. Its `warmup` and `max_grad_norm` fields are used if present."""

    data: Callable[[], Splits] | Callable[[str], Splits]
    """Called once, on the driver, with `--data` if there is one."""
    model: Callable[[C], "nn.Module"]
    """Builds a model that outputs logits or predicted values, as a tensor or as the `logits` of an object or dict."""
    optimizer: Callable[["nn.Module", C], "Optimizer"] | None = None
    """None: AdamW with the configuration's `learning_rate`, and its `weight_decay` if it has one."""
    loss: Callable[["Tensor", "Tensor", C], "Tensor"] | None = None
    """None: cross-entropy, binary cross-entropy or the mean squared error, by problem type."""
    problem_type: ProblemType | None = optional_field()
    """None infers it from the targets."""
    regression: bool = False
    """True is short for `problem_type="regression"`."""
    precision: Precision = "mixed"

    def __post_init__(self) -> None:
        is_valid = self.problem_type in (None, *get_args(ProblemType))
        require_value(is_valid, "problem_type", self.problem_type, f"one of {', '.join(get_args(ProblemType))}")
        is_consistent = not self.regression or self.problem_type in (None, "regression")
        require_value(is_consistent, "problem_type", self.problem_type, "omitted with regression=True")

    @property
    def declared_problem_type(self) -> ProblemType | None:
        return "regression" if self.regression else self.problem_type

    def get_metric_names(self) -> tuple[str, ...]:
        return REPORTED_METRICS[self.declared_problem_type or "classification"]

    def load(self, data: str | None, *, defaults: C, seed: int, progress: "ProgressCallback") -> "LoadedTorchTask[C]":
        with pause_garbage_collection():
            from raysweep.tasks.torch.loaded import LoadedTorchTask

        return LoadedTorchTask(self, data, defaults=defaults, seed=seed, progress=progress)
