"""A user-defined training loop, which reports metrics and may write files and checkpoints."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar

from raysweep.config.imports import pause_garbage_collection
from raysweep.config.objective import Objective
from raysweep.config.ray_tune import unwrap_trainable
from raysweep.config.settings import optional_field, require_value
from raysweep.config.task import Task

if TYPE_CHECKING:
    from raysweep.config.progress import ProgressCallback
    from raysweep.tasks.loop.loaded import LoadedLoopTask

C = TypeVar("C")


class Trial(Protocol):
    """The current trial's settings and files, and the method through which a training loop reports metrics."""

    @property
    def id(self) -> int:
        """The trial's number in the run's tables, and the name of its log."""

    @property
    def epochs(self) -> int:
        """The number of epochs to train."""

    @property
    def seed(self) -> int:
        """The trial's seed. Python, NumPy and torch are already seeded from it."""

    @property
    def device(self) -> str:
        """Either "cuda" or "cpu"."""

    @property
    def data(self) -> str | None:
        """`--data`, made absolute if it is a path."""

    @property
    def params(self) -> Any:
        """The trial's configuration."""

    @property
    def output_directory(self) -> Path:
        """A local directory for the trial's files. Those of the winner become the run's model/."""

    def get_checkpoint(self) -> Path | None:
        """Return the checkpoint directory to resume from, if any. Only a loop that calls this is paused."""

    def report(
        self,
        value: float | Mapping[str, Any] | None = None,
        step: int | None = None,
        /,
        *,
        epoch: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        **metrics: Any,
    ) -> None:
        """Report validation metrics after `epoch` epochs (default: the previous `epoch` plus 1).

        `value` is the task's metric, or a dict of metrics. `step` is Optuna's argument: with it, the value that the
        function returns is the trial's score. `checkpoint` is a directory with the loop's state after this epoch. If
        the trial is stopped or paused, this call raises SystemExit.
        """


@dataclass(frozen=True, kw_only=True)
class LoopTask(Task[C]):
    train: Callable[[C, Trial], object] | Callable[[C], object]
    metric: str
    mode: Literal["min", "max"]
    test: Callable[[C, Path], object] | None = optional_field()
    """Scores a trial's files on test data. It is called only for the winner and the defaults."""
    accepts_dict_space: ClassVar[bool] = True
    loaded_module_name: ClassVar[str | None] = "raysweep.tasks.loop.loaded"

    def __post_init__(self) -> None:
        require_value(self.mode in ("min", "max"), "mode", self.mode, "'min' or 'max'")
        require_value(callable(self.train), "train", self.train, "a function")
        require_value(self.test is None or callable(self.test), "test", self.test, "a function")
        object.__setattr__(self, "train", unwrap_trainable(self.train))

    def get_metric_names(self) -> tuple[str, ...]:
        return (self.metric,)

    def get_objective(self, metric: str | None) -> Objective:
        require_value(metric in (None, self.metric), "The experiment's metric", metric, "omitted with a LoopTask")
        return Objective(metric=self.metric, mode=self.mode)

    def load(self, data: str | None, *, defaults: C, seed: int, progress: "ProgressCallback") -> "LoadedLoopTask[C]":
        with pause_garbage_collection():
            from raysweep.tasks.loop.loaded import LoadedLoopTask

        return LoadedLoopTask(self, data, defaults=defaults, progress=progress)


def get_function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def list_train_arguments(train: Callable[..., Any]) -> tuple[str, ...]:
    """Return which of "config" and "trial" the function takes, in order."""
    parameters = [
        parameter
        for parameter in inspect.signature(train).parameters.values()
        if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
    ]
    require_value(bool(parameters), "train", train, "a function of (config) or (config, trial)")
    # A parameter with a default, as in Tune's `train(config, data_dir=None)`, is the function's own.
    names = [parameters[0].name, *(p.name for p in parameters[1:] if p.default is p.empty or p.name == "trial")]
    if names in (["trial"], ["trial", "config"]):
        return tuple(names)
    is_variadic = parameters[0].kind == parameters[0].VAR_POSITIONAL
    return ("config", "trial") if len(names) > 1 or is_variadic else ("config",)
