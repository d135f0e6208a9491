"""Running a user's loop in a thread, from one report to the next."""

import asyncio
import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from unittest.mock import patch

import torch

from raysweep.config.columns import RESERVED_COLUMNS
from raysweep.config.dict_config import get_user_config
from raysweep.config.settings import get_derived_values, get_field_values
from raysweep.storage.records import TrialReport
from raysweep.tasks.loop.loaded import LoadedLoopTask
from raysweep.tasks.loop.trial import LoopProgress, TrialHandle, TrialStopped
from raysweep.tasks.loop.workspace import TrialWorkspace
from raysweep.training.trainer import seed_generators
from raysweep.training.trial_runner import TrialSettings, wrap_storage_errors

STOP_TIMEOUT_SECONDS = 30.0
MAX_CHECKPOINT_OVERHEAD = 0.1
"""Between pauses, checkpoints are stored as often as takes at most this fraction of the time."""


class LoopRunner:
    """The loop runs only during `run_until_report`. It resumes from the state stored under `key`, if there is one."""

    def __init__(
        self,
        task: LoadedLoopTask[Any],
        config: Any,
        settings: TrialSettings,
        *,
        trial_id: int,
        key: str,
        epochs: float,
        seed: int,
        device: torch.device,
        directory: Path,
    ) -> None:
        """`directory` receives the trial's local files, and is deleted by `stop_loop`."""
        self.task, self.settings, self.device = task, settings, device
        self.workspace = TrialWorkspace(directory, settings.store, key)
        with wrap_storage_errors(settings.store):
            progress = LoopProgress(**self.workspace.restore_state() or {})
        self.trial = TrialHandle(
            id=trial_id,
            params=get_user_config(config),
            seed=seed,
            device=device.type,
            data=task.data,
            max_epochs=math.ceil(epochs),
            is_length_known=settings.is_length_explicit or settings.overridden_epochs is not None,
            report_limit=math.ceil(max(epochs, settings.overridden_epochs or 0))
            if settings.is_length_explicit
            else None,
            objective=settings.objective,
            patience=settings.patience,
            reserved_names={*RESERVED_COLUMNS, *get_field_values(config), *get_derived_values(config)}
            - {"train_loss", settings.objective.metric},
            workspace=self.workspace,
            send=self._send_report,
            progress=progress,
        )
        self._thread = threading.Thread(target=self._run_loop, name=f"trial-{trial_id}", daemon=True)
        self._messages: SimpleQueue[TrialReport | BaseException | Callable[[], None]] = SimpleQueue()
        self._resume_permits = threading.Semaphore(0)
        self._is_stopping = False
        self._unsaved_checkpoint: Path | None = None
        self._next_save_time = 0.0
        self._cleanup = ExitStack()

    def run_until_report(self) -> TrialReport:
        """Return the loop's next report, or raise its exception."""
        if self._thread.ident is None:
            TrialHandle.current = self.trial
            self._forward_signal_calls()
            self._thread.start()
        else:
            # The scheduler has recorded the last report by now, so a checkpoint is never ahead of the record.
            if time.monotonic() >= self._next_save_time:
                self.save_state()
            self._resume_permits.release()
        while callable(message := self._messages.get()):
            message()
        if isinstance(message, BaseException):
            raise message
        if message.get("outcome") == "completed":
            if self.settings.overridden_epochs is not None and len(self.trial.progress.scores) == 1:
                message["epochs"] = self.trial.max_epochs  # A single score is that of the configuration's length.
            with wrap_storage_errors(self.settings.store):
                message["has_files"] = self.workspace.save_files(includes_best=self.trial.progress.uses_tune_reports)
        return message

    def save_state(self) -> None:
        """Store the checkpoint of the last report, if it had one."""
        if self._unsaved_checkpoint is None:
            return
        start_time = time.monotonic()
        with wrap_storage_errors(self.settings.store):
            self.trial.save_state(self._unsaved_checkpoint)
        self._unsaved_checkpoint, end_time = None, time.monotonic()
        interval_seconds = min((end_time - start_time) / MAX_CHECKPOINT_OVERHEAD, self.settings.checkpoint_seconds)
        self._next_save_time = end_time + interval_seconds

    def stop_loop(self) -> bool:
        """Unwind the loop, and return whether its thread has ended."""
        self._is_stopping = True
        self._resume_permits.release()
        if self._thread.ident is not None:
            self._thread.join(STOP_TIMEOUT_SECONDS)
        self._cleanup.close()
        self.workspace.unlock_checkpoint()
        self.workspace.delete_files()
        TrialHandle.current = None
        return not self._thread.is_alive()

    def _run_loop(self) -> None:
        trial = self.trial
        # Without the epoch, a resumed loop would repeat the shuffles of its first epochs.
        seed_generators(self.device, trial.seed, *[round(1000 * trial.progress.epoch)] * (trial.progress.epoch > 0))
        asyncio.set_event_loop(event_loop := asyncio.new_event_loop())  # Python does this only for the main thread.
        try:
            self._messages.put(self.task.run_loop(trial))
        except BaseException as error:
            self._messages.put(error)
        finally:
            event_loop.close()

    def _send_report(self, report: TrialReport, checkpoint: Path | None) -> None:
        if not self._is_stopping:
            self._unsaved_checkpoint = checkpoint
            self._messages.put(report)
            self._resume_permits.acquire()
        if self._is_stopping:
            raise TrialStopped

    def _forward_signal_calls(self) -> None:
        """Let the loop install signal handlers, which Python allows only in the main thread, for this trial."""
        install_handler = signal.signal

        def install_temporarily(number: int, handler: Any, result: Future[Any]) -> None:
            try:
                result.set_result(previous := install_handler(number, handler))
            except Exception as error:
                result.set_exception(error)
            else:
                self._cleanup.callback(install_handler, number, signal.SIG_DFL if previous is None else previous)

        def forward_call(number: int, handler: Any) -> Any:
            # A forked child's only thread is its main thread.
            if threading.current_thread() is threading.main_thread():
                return install_handler(number, handler)
            if self._is_stopping:  # The original handlers are about to be restored.
                return signal.getsignal(number)
            result: Future[Any] = Future()
            self._messages.put(lambda: install_temporarily(number, handler, result))
            return result.result()

        # Forked children would inherit Ray's handler, with which `multiprocessing.Pool.terminate` can wait forever.
        install_temporarily(signal.SIGTERM, signal.SIG_DFL, Future())
        self._cleanup.enter_context(patch.object(signal, "signal", forward_call))
