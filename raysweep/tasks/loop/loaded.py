"""Calling a user-defined training loop, and exporting the files that it wrote."""

import inspect
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from raysweep.config.dict_config import DictConfig, get_user_config
from raysweep.config.errors import SweepError, describe_exception
from raysweep.config.objective import Objective
from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import compute_digest
from raysweep.data.content_digest import compute_content_digest
from raysweep.report.intervals import ScoreSample
from raysweep.storage.archives import extract_archive
from raysweep.storage.checkpoints import SplitOutputs, get_files_name, get_trial_id
from raysweep.storage.data_summary import DataSummary
from raysweep.storage.records import TrialReport
from raysweep.storage.trial_log import TrialLog, append_log_location
from raysweep.tasks.code_digests import compute_code_digests
from raysweep.tasks.interface import LoadedTask, SavedTrial
from raysweep.tasks.loop import LoopTask, get_function_name, list_train_arguments
from raysweep.tasks.loop.held_out_scores import build_test_sample, decode_test_metrics, encode_test_result
from raysweep.tasks.loop.trial import TrialHandle, TrialStopped
from raysweep.training.trainer import seed_generators
from raysweep.training.workers import Workers

C = TypeVar("C")


class LoadedLoopTask(LoadedTask[C]):
    def __init__(self, task: LoopTask[C], data: str | None, *, defaults: C, progress: ProgressCallback) -> None:
        self.task, self.argument_names = task, list_train_arguments(task.train)
        self.worker_data_path = Path(data).absolute() if data is not None and Path(data).exists() else None
        self.data = str(self.worker_data_path) if self.worker_data_path else data
        self.summary = DataSummary(fingerprint=compute_digest(self.data), sizes={})
        self.model_name = getattr(task.train, "__name__", type(task.train).__name__)
        space = defaults.__objects__ if isinstance(defaults, DictConfig) else type(defaults)
        digests = compute_code_digests({"train": task.train, "space": space})
        if self.worker_data_path:
            digests["--data"] = compute_content_digest(self.worker_data_path, progress)
        self.input_digests = digests
        if task.test is not None:
            self.scoring_digest = compute_digest(compute_code_digests({"test": task.test}))

    @property
    def has_test_split(self) -> bool:
        return self.task.test is not None

    def run_loop(self, trial: TrialHandle) -> TrialReport:
        """Call the user's function, and return the trial's last report."""
        metric, result = trial.objective.metric, None
        try:
            arguments: list[Any] = [trial if name == "trial" else trial.params for name in self.argument_names]
            result = self.task.train(*arguments)
            if inspect.isgenerator(result):
                generator, result = result, None
                for metrics in generator:
                    trial.report_iteration(metrics)
        except SystemExit as request:
            if request.code and not isinstance(request, TrialStopped):
                raise
        if trial.final_report is not None:
            return trial.final_report
        if result is not None and (report := trial.build_result_report(result)):
            return report
        if not trial.progress.scores:
            raise SweepError(
                f"{get_function_name(self.task.train)}() returned no score, and did not call "
                f"trial.report({metric}=...) or tune.report."
            )
        return {"outcome": "completed"}

    def predict_trials(self, trials: Sequence[SavedTrial], split: str, workers: Workers) -> Iterable[SplitOutputs]:
        if split != "test" or not trials:
            return []
        results = list(workers.map_items(self._run_test_function, trials, []))
        if len(counts := sorted({len(result.outputs) for result in results})) > 1:
            raise SweepError(
                f"The test function returned {counts[0]} scores for one trial and {counts[-1]} for another. It must "
                "score the same examples in the same order."
            )
        return results

    def _run_test_function(self, trial: SavedTrial, device: torch.device) -> SplitOutputs:
        assert self.task.test is not None
        trial_id = get_trial_id(trial.checkpoint_key)
        if self.script_context:
            self.script_context.apply_to_process()
        seed_generators(device, 0)  # Randomly drawn test data is then the same for every trial.
        try:
            with tempfile.TemporaryDirectory(prefix="raysweep-") as directory, TrialLog(trial.store, trial_id):
                self.export_trial(trial, Path(directory))
                result = self.task.test(get_user_config(trial.config), Path(directory))
                return encode_test_result(result, self.task.metric)
        except (Exception, SystemExit) as error:
            message = f"The test function failed, and a rerun repeats only the test: {describe_exception(error)}"
            raise SweepError(append_log_location(message, trial.store, trial_id)) from error

    def compute_metrics(self, outputs: SplitOutputs) -> dict[str, float]:
        return decode_test_metrics(outputs)

    def build_score_sample(
        self, seed_outputs: Sequence[SplitOutputs], objective: Objective, groups: list[int] | None = None
    ) -> ScoreSample:
        return build_test_sample(seed_outputs)

    def export_trial(self, trial: SavedTrial, directory: Path) -> None:
        extract_archive(trial.store, get_files_name(trial.checkpoint_key), directory)
