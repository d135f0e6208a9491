"""The `Trial` that a user's loop receives: it validates the loop's metrics and turns them into reports."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from raysweep.config.errors import SweepError
from raysweep.config.objective import Objective
from raysweep.storage.records import TrialReport
from raysweep.tasks.loop.workspace import TrialWorkspace
from raysweep.training.early_stopping import should_stop_early


class TrialStopped(SystemExit):
    """Unwinds a loop whose trial has ended or is paused. As in Ray Tune, `except Exception` does not catch it."""


@dataclass(kw_only=True)
class LoopProgress:
    """The part of a trial's state that is saved with each of its checkpoints."""

    epoch: float = 0.0
    scores: list[float] = field(default_factory=list)
    best_key: list[float] | None = None
    best_epoch: float = 0.0
    best_checkpoint_key: list[float] | None = None
    """The sort key of the best report that had a checkpoint."""
    uses_tune_reports: bool = False
    """If so, the best checkpoint is exported even if the loop has other files, because Tune keeps both."""
    uses_optuna_reports: bool = False


@dataclass(kw_only=True, repr=False)
class TrialHandle:
    """Implements the `Trial` protocol, and the methods of Optuna's trial that do not sample."""

    current: ClassVar["TrialHandle | None"] = None
    """The trial whose loop this process is running."""

    id: int
    params: Any
    seed: int
    device: str
    data: str | None
    max_epochs: int
    is_length_known: bool
    """Whether the user set `max_epochs`. Otherwise it says nothing about a loop that does not read `epochs`."""
    report_limit: int | None
    """Tune's `max_t`. A searched length does not lower it, because a loop may report several times per epoch."""
    objective: Objective
    patience: int | None
    reserved_names: set[str]
    workspace: TrialWorkspace
    send: Callable[[TrialReport, Path | None], None]
    """Delivers a report and its checkpoint. Raises TrialStopped unless the trial continues."""
    progress: LoopProgress = field(default_factory=LoopProgress)
    final_report: TrialReport | None = None
    """Set if the trial ends inside `report`. It is delivered once the loop has unwound and its files are stored."""
    has_read_epochs: bool = False
    can_resume: bool = False

    @property
    def epochs(self) -> int:
        self.has_read_epochs = True
        return self.max_epochs

    @property
    def output_directory(self) -> Path:
        self.workspace.output_directory.mkdir(parents=True, exist_ok=True)
        return self.workspace.output_directory

    def get_checkpoint(self) -> Path | None:
        self.can_resume = True
        return self.workspace.checkpoint_directory if self.workspace.checkpoint_directory.is_dir() else None

    def report(
        self,
        value: Any = None,
        step: int | None = None,
        /,
        *,
        epoch: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        **metrics: Any,
    ) -> None:
        if self.final_report is not None:
            raise TrialStopped
        directory = None if checkpoint is None else self.workspace.lock_checkpoint(checkpoint)
        if value is None and metrics.keys() == {"value", "step"}:  # Optuna's arguments, passed by name.
            value = metrics.pop("value")
        if value is not None and not isinstance(value, Mapping) and (step is not None or metrics.keys() == {"step"}):
            self.progress.uses_optuna_reports = True
        report = self.build_report(self.convert_metrics(value) | metrics, epoch)
        if report is None:
            return
        if directory and "metrics" in report:
            self._keep_checkpoint_if_best(directory, list(self.objective.get_sort_key(report["metrics"])))
        if "outcome" in report:
            self.final_report = report
            raise TrialStopped
        report["can_prune"] = self.is_length_known or self.has_read_epochs
        report["can_pause"] = self.can_resume and directory is not None
        self.send(report, directory if self.can_resume else None)

    def report_iteration(self, metrics: Any, checkpoint: str | None = None) -> None:
        """Report as `tune.report` does: `report_limit` ends an endless loop."""
        self.progress.uses_tune_reports = True
        # The loop is stopped only if it reports once more, so that the code after a finite loop runs.
        if self.report_limit and self.progress.epoch >= self.report_limit and self.final_report is None:
            if checkpoint is not None:  # A loop may save its only model in a report after its last epoch.
                self._keep_checkpoint_if_best(self.workspace.lock_checkpoint(checkpoint), [math.inf])
            self.final_report = {"outcome": "completed"}
        self.report(metrics, checkpoint=checkpoint)

    def _keep_checkpoint_if_best(self, directory: Path, key: list[float]) -> None:
        progress = self.progress
        if progress.best_checkpoint_key is None or key < progress.best_checkpoint_key:
            progress.best_checkpoint_key = key
            self.workspace.keep_best_checkpoint(directory, is_required=progress.uses_tune_reports)

    def build_result_report(self, result: Any) -> TrialReport | None:
        """Return the report for the value that the loop returned, or None if that is not a score."""
        progress, metric = self.progress, self.objective.metric
        is_final_score = progress.uses_optuna_reports and isinstance(self.params, dict)
        if is_final_score:  # It replaces the last report.
            progress.epoch, progress.scores = progress.epoch - 1, progress.scores[:-1]
        elif progress.scores:
            # As in Tune, a dict is one more result. Any other value may be a test score or a status.
            is_result = isinstance(self.params, dict) and isinstance(result, Mapping) and metric in result
            if not is_result or convert_to_numbers(result, metric)[metric] in progress.scores:
                return None
        report = self.build_report(self.convert_metrics(result))
        assert report is not None
        report.setdefault("outcome", "completed")
        report["is_final_score"] = is_final_score and "metrics" in report
        return report

    def convert_metrics(self, value: Any) -> dict[str, Any]:
        return {} if value is None else dict(value) if isinstance(value, Mapping) else {self.objective.metric: value}

    def build_report(self, metrics: Mapping[str, Any], epoch: float | None = None) -> TrialReport | None:
        """Advance `progress` and return the report, or None if it repeats an earlier one."""
        metric, progress = self.objective.metric, self.progress
        values = convert_to_numbers(metrics, metric)
        is_done = bool(values.pop("done", False))
        values = {f"metric/{name}" if name in self.reserved_names else name: value for name, value in values.items()}
        epoch = progress.epoch + 1 if epoch is None else float(epoch)
        if progress.scores and epoch <= progress.epoch:
            if epoch == progress.epoch and values[metric] in progress.scores:  # A final evaluation of an earlier model.
                return None
            raise SweepError(
                f"trial.report() got epoch={epoch:g}, but epoch={progress.epoch:g} was already reported. Epochs must "
                "increase. With cross-validation, report the mean over the folds once per epoch."
            )
        progress.epoch = epoch
        progress.scores.append(values[metric])
        for name in (metric, "loss"):
            if not math.isfinite(values.get(name, 0)):
                return {"epochs": epoch, "outcome": "diverged", "error": f"{name} is {values[name]}"}
        values = {name: value for name, value in values.items() if math.isfinite(value)}
        if self.is_improvement(values):
            progress.best_key, progress.best_epoch = list(self.objective.get_sort_key(values)), epoch
        report: TrialReport = {"epochs": epoch, "metrics": values}
        if is_done or should_stop_early(self.patience, steps_since_best=epoch - progress.best_epoch, steps_per_epoch=1):
            report["outcome"] = "completed"
        return report

    def is_improvement(self, metrics: Mapping[str, Any]) -> bool:
        """Return whether `metrics` are better than those of every earlier report."""
        key = list(self.objective.get_sort_key(convert_to_numbers(metrics, self.objective.metric)))
        return self.progress.best_key is None or key < self.progress.best_key

    def save_state(self, checkpoint: Path) -> None:
        self.workspace.save_state(checkpoint, asdict(self.progress))

    def __getitem__(self, name: str) -> Any:
        return self.params[name]

    def __getattr__(self, name: str) -> Any:
        hint = " Declare the hyperparameter in space, and read trial.params[name]." * name.startswith("suggest_")
        raise AttributeError(f"A raysweep trial has no attribute {name!r}.{hint}")

    @property
    def number(self) -> int:
        return self.id

    def should_prune(self) -> bool:
        """Return False, because `report` does not return in a pruned trial."""
        return False

    def set_user_attr(self, key: str, value: object) -> None:
        print(f"{key}: {value}")


def convert_to_numbers(metrics: Mapping[str, Any], required_name: str) -> dict[str, float]:
    """Flatten nested dicts to "parent/child" names, and omit values that are not numbers, such as text."""
    flat, numbers = dict(_iter_leaves(metrics, "")), {}
    for name, value in flat.items():
        if not isinstance(value, str):
            with suppress(TypeError, ValueError, RuntimeError):
                numbers[name] = float(value.item() if hasattr(value, "item") else value)
    if required_name not in flat:
        raise SweepError(f"The loop gave {', '.join(flat) or 'no metrics'}, but the task's metric is {required_name}.")
    if required_name not in numbers:
        raise SweepError(f"The metric {required_name} must be a number, not {flat[required_name]!r:.80}.")
    return numbers


def _iter_leaves(metrics: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _iter_leaves(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value
