"""The one interface through which the pipeline, the planner and the workers use a task."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch

from raysweep.config.depth import DepthPolicy
from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment
from raysweep.config.objective import Objective
from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import CachedArray
from raysweep.report.intervals import ScoreSample, build_score_sample
from raysweep.storage.checkpoints import SplitOutputs
from raysweep.storage.data_summary import DataSummary
from raysweep.storage.store import Store
from raysweep.storage.summary import BaselineScores
from raysweep.targets.spec import TargetSpec
from raysweep.tasks.model_catalog import ModelCatalog
from raysweep.tasks.script_context import ScriptContext
from raysweep.training.cost import TrialCost
from raysweep.training.workers import Workers

C = TypeVar("C")


@dataclass(frozen=True, kw_only=True)
class PreparationCost:
    seconds: float = 0.0
    """The duration on a single worker."""
    disk_bytes: int = 0


class SavedTrial(NamedTuple):
    """A completed trial's configuration and the location of its checkpoint."""

    config: Any
    store: Store
    checkpoint_key: str


class LoadedTask(Generic[C]):
    """A task with its data loaded and validated. The defaults describe a task that only reports metrics."""

    summary: DataSummary
    model_name: str
    """Identifies the model. Trials of different models never share a run."""
    input_digests: Mapping[str, str] = MappingProxyType({})
    """Digests, by name, of the user's code and of the files that it reads. A change starts a new run."""
    target_spec: TargetSpec
    """Scores the outputs of `predict_trials`. A task that yields none doesn't have it."""
    can_pause = False
    """Whether a trial can save its state at a rung and resume from it."""
    can_profile = False
    """Whether `profile_configs` and `run_memory_probe` can train a few steps of a trial."""
    depth_policy = DepthPolicy()
    worker_data_path: Path | None = None
    """A path that trials read directly, and that must therefore exist on every node."""
    script_context: ScriptContext | None = None
    """Set before a task with user code is sent to the workers."""
    scoring_digest: str | None = None
    """A digest of the user's code that computes test scores. A change discards only those scores."""

    @property
    def has_test_split(self) -> bool:
        return "test" in self.summary.sizes

    def adapt_experiment(self, experiment: Experiment[C]) -> Experiment[C]:
        """Return `experiment` with the choices that depend on the data, and set up this task for its metric."""
        if callable(experiment.metric):
            raise SweepError("A metric function needs a model's outputs. Compute it in your loop, and report it.")
        return experiment

    def build_format_1_task(self) -> Self | None:
        """Return the task as runs of format 1 train it, or None if that is this task. It has another `model_name`."""
        return None

    def build_model_catalog(self, seed: int) -> ModelCatalog | None:
        """Return the pretrained models among which the select step chooses, if the task has any."""
        return None

    def describe_training(self, config: C) -> str | None:
        """Return one line for the terminal that states how `config` is trained."""
        return None

    def get_warmup(self, config: C) -> float:
        """Return the fraction of a trial during which the learning rate warms up, or 0 if it is unknown."""
        return 0.0

    def get_cached_arrays(self, config: C) -> list[CachedArray]:
        """Return the cache entries that a worker needs to train `config`."""
        return []

    def profile_configs(
        self, objective: Objective, configs: Sequence[C], device: torch.device
    ) -> list[TrialCost | None]:
        """Return the costs of as many leading `configs` as fit in the profiling time. None marks a failure."""
        return []

    def run_memory_probe(self, objective: Objective, config: C, device: torch.device) -> None:
        """Run enough of a trial of `config` to reach its peak memory on `device`."""

    def estimate_preparation(self, config: C, workers: Workers) -> PreparationCost:
        """Return the remaining cost of `prepare_shared_data` for `config`."""
        return PreparationCost()

    def prepare_shared_data(self, configs: Sequence[C], workers: Workers, progress: ProgressCallback) -> list[str]:
        """Precompute the data that trials of `configs` share, and return any notes for the user."""
        return []

    def needs_retraining(self, store: Store, checkpoint_key: str) -> bool:
        """Return whether a completed trial lacks the files that `predict_trials` and `export_trial` read."""
        return False

    def predict_trials(self, trials: Sequence[SavedTrial], split: str, workers: Workers) -> Iterable[SplitOutputs]:
        """Yield each trial's outputs on `split`, in order, or nothing if the task has no model to evaluate."""
        return []

    def average_trials(
        self, trials: Sequence[SavedTrial], checkpoint_key: str, objective: Objective, workers: Workers
    ) -> dict[str, float] | None:
        """Store the mean weights of `trials` under `checkpoint_key`, and return their validation metrics.

        Return None if the task has no weights, or if their mean is not a valid model.
        """
        return None

    def compute_metrics(self, outputs: SplitOutputs) -> dict[str, float]:
        """Score one result of `predict_trials`."""
        return self.target_spec.compute_metrics(*outputs)

    def build_score_sample(
        self, seed_outputs: Sequence[SplitOutputs], objective: Objective, groups: list[int] | None = None
    ) -> ScoreSample:
        """Return the scores, by seed and by example, of one configuration's results of `predict_trials`."""
        outputs, metric = [entry.outputs for entry in seed_outputs], self.target_spec.get_metric(objective.metric)
        return build_score_sample(outputs, seed_outputs[0].targets, objective.metric, metric, groups)

    def analyze_errors(self, split: str, outputs: SplitOutputs) -> dict[str, Any]:
        """Return the JSON content that the report shows about one result of `predict_trials`."""
        return {}

    def score_baselines(self) -> BaselineScores:
        return {}

    def predict_compared_baselines(self, split: str) -> dict[str, np.ndarray]:
        """Return the outputs on `split` of each model of `score_baselines` that the verdict compares with."""
        return {}

    def export_trial(self, trial: SavedTrial, directory: Path) -> None:
        """Write the trial's model to `directory`. If nothing is written, the run has no exported model."""
