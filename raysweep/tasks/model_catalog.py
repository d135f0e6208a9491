"""The interface through which the pipeline selects among a task's pretrained models, and fits their linear probes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raysweep.config.progress import ProgressCallback
from raysweep.config.space import Values
from raysweep.models.serialization import Weights
from raysweep.storage.model_selection import CrossValidation, ModelEntry
from raysweep.training.workers import Workers

if TYPE_CHECKING:
    from raysweep.tasks.interface import LoadedTask

ExampleCounts = Mapping[str, int]
"""A number of examples per split. The samples are nested: a larger one contains each smaller one."""


@dataclass(frozen=True, kw_only=True)
class FeatureSpeed:
    """One worker's seconds per example."""

    latency_seconds: float
    """For the whole model."""
    feature_seconds: float
    """For the layers whose outputs are not cached."""


@dataclass(frozen=True, kw_only=True)
class FittedProbe:
    values: Values
    """The configuration by which the task recognizes the probe in `predict_trials` and `export_trial`."""
    metrics: dict[str, float]
    """The scores on validation."""
    weights: Weights
    temperature: float = 1.0
    """The temperature that calibrates `weights` on validation."""


class PretrainedModel(ABC):
    """A frozen model whose features are computed on demand and cached."""

    @abstractmethod
    def build_entry(self) -> ModelEntry: ...

    @abstractmethod
    def measure_speed(self, workers: Workers, worker_count: int) -> FeatureSpeed:
        """Time a batch on `worker_count` concurrent workers."""

    @abstractmethod
    def count_cached_examples(self) -> ExampleCounts:
        """Return the size of each split's largest sample whose features are cached."""

    @abstractmethod
    def compute_features(
        self, counts: ExampleCounts, configs: Sequence[Any], workers: Workers, progress: ProgressCallback
    ) -> int:
        """Compute the missing features and return their count. The same pass caches what trials of `configs` share.

        Raise `ComputationError` if the model fails, or if a feature is not finite.
        """

    @abstractmethod
    def cross_validate(self, train_count: int, metric_name: str) -> CrossValidation:
        """The squared errors weight the classes as the objective `metric_name` does."""

    @abstractmethod
    def fit_probe(self, counts: ExampleCounts) -> FittedProbe: ...

    @abstractmethod
    def refit_probe(self, config: Any) -> Weights:
        """Fit the probe that `config` describes on the whole training split, whose features must be cached."""

    @abstractmethod
    def build_task(self, counts: ExampleCounts) -> "LoadedTask[Any]":
        """Return the task with this model and these samples. It can score and export a probe."""

    @abstractmethod
    def prepare_training(self, progress: ProgressCallback) -> None:
        """Do the rest of the loading that a task from `build_task` needs in order to run trials."""


class ModelCatalog(ABC):
    field_name: str
    """The hyperparameter whose values are `names`."""
    names: Sequence[str]
    """In order of preference."""
    is_searched: bool
    """False for a single model that is a task setting."""
    reference_name: str | None = None
    """The model of the published protocol, if it is among `names`."""

    @abstractmethod
    def load_model(self, name: str) -> PretrainedModel:
        """Raise `SweepError` if the model can't be fetched or used."""

    @abstractmethod
    def list_names_by_size(self) -> list[str]:
        """Return `names`, smallest first as far as that is known without loading them."""
