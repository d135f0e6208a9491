"""A transformer that predicts one column of a table from the others."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

from raysweep.config.errors import SweepError
from raysweep.config.imports import pause_garbage_collection
from raysweep.config.objective import ProblemType
from raysweep.config.settings import optional_field, require_value
from raysweep.config.task import REPORTED_METRICS, Task

if TYPE_CHECKING:
    from raysweep.config.progress import ProgressCallback
    from raysweep.tasks.tabular.loaded import LoadedTabularTask

BASE_LEARNING_RATES = {"adadelta": 1.0, "adagrad": 1e-2, "adam": 1e-3, "adamax": 2e-3}
"""PyTorch's defaults. They span three orders of magnitude, so no single search range suits all optimizers."""


@dataclass(frozen=True, kw_only=True)
class TabularConfig:
    nhead: int = 8
    layers: int = 2
    d_model_mult: int = 4
    """The width of one head. Searching it instead of `d_model` keeps `d_model` divisible by `nhead`."""
    dim_feedforward_mult: int = 2
    dropout: float = 0.05
    batch_size: int = 32
    optimizer: Literal["adadelta", "adagrad", "adam", "adamax"] = "adam"
    learning_rate_mult: float = 1.0
    """Multiplies the optimizer's base learning rate."""
    logit_adjustment: float | None = optional_field()
    """How much of the class imbalance the loss compensates for, from 0 to about 1. None selects it by the metric."""
    epochs: float | None = optional_field()
    """The length of the trial. None: the experiment's `epochs`."""

    @property
    def d_model(self) -> int:
        return self.nhead * self.d_model_mult

    @property
    def dim_feedforward(self) -> int:
        return self.d_model * self.dim_feedforward_mult

    @property
    def learning_rate(self) -> float:
        return float(f"{BASE_LEARNING_RATES[self.optimizer] * self.learning_rate_mult:.12g}")

    def check(self) -> None:
        for name in ("nhead", "layers", "d_model_mult", "dim_feedforward_mult", "batch_size"):
            require_value(getattr(self, name) >= 1, name, getattr(self, name), "1 or more")
        require_value(0 <= self.dropout < 1, "dropout", self.dropout, "from 0 to below 1")
        require_value(self.learning_rate_mult > 0, "learning_rate_mult", self.learning_rate_mult, "above 0")


@dataclass(frozen=True, kw_only=True)
class TabularTask(Task[TabularConfig]):
    loaded_module_name: ClassVar[str | None] = "raysweep.tasks.tabular.loaded"
    runs_user_code: ClassVar[bool] = False

    target: str = "target"
    """The column to predict, or several one-hot columns, separated by commas."""
    problem_type: ProblemType | None = "regression"
    """None infers it from the target."""
    ignore: str = ""
    """Columns to exclude, separated by commas."""
    categorical: str = ""
    """Columns to treat as categorical regardless of their values, separated by commas."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file in which values such as 1,234 are ambiguous."""
    group: str | None = None
    """A column whose groups, such as patients, each stay in one split. None detects one by name; "" disables it."""
    compare_baselines: bool = False
    """Whether to fit gradient boosting too, and to say in the verdict if it or the linear model is better."""

    def get_metric_names(self) -> tuple[str, ...]:
        return REPORTED_METRICS[self.problem_type or "classification"]

    def load(
        self, data: str | None, *, defaults: TabularConfig, seed: int, progress: "ProgressCallback"
    ) -> "LoadedTabularTask":
        if data is None:
            raise SweepError(
                "This experiment needs a table. Give --data a CSV, .xlsx or Parquet file, or a directory of them."
            )
        with pause_garbage_collection():
            from raysweep.data.tables.dataset import load_tables
            from raysweep.tasks.tabular.loaded import LoadedTabularTask

        load_data = partial(
            load_tables,
            data,
            target=self.target,
            ignore=self.ignore,
            categorical=self.categorical,
            decimal=self.decimal,
            group=self.group,
            problem_type=self.problem_type,
            seed=seed,
        )
        return LoadedTabularTask(load_data, compare_baselines=self.compare_baselines)
