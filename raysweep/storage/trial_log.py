"""A trial's stdout, stderr and traceback, in the run directory."""

import mmap
import os
import sys
import tempfile
import threading
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from raysweep.storage.store import Store

LOG_DIRECTORY = "logs"
MAX_LOG_BYTES = 2**20
HEAD_BYTES, TAIL_BYTES = 2**17, 2**19
OMISSION_MARKER = b"\n[... output omitted ...]\n"
TRUNCATION_INTERVAL_SECONDS = 0.5
UPLOAD_INTERVAL_COUNT = 20
"""A remote log is uploaded once per this many truncation intervals."""


def get_log_name(trial_id: int) -> str:
    return f"{LOG_DIRECTORY}/{trial_id}.log"


def append_log_location(error: str, store: Store, trial_id: int) -> str:
    return f"{error.rstrip('.')}. See {store.location.rstrip('/')}/{get_log_name(trial_id)}"


class TrialLog:
    """Redirects the file descriptors 1 and 2, which includes the output of C libraries and of child processes.

    A local log is written in place, so it survives a crash of the worker. An empty log is deleted.
    """

    def __init__(self, store: Store, trial_id: int) -> None:
        self.store, self.name = store, get_log_name(trial_id)
        self._cleanup = ExitStack()
        self._earlier_content: bytes | None = None
        """The remote log as the trial's earlier segments left it."""
        self._uploaded_content = b""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self.store.is_local:
                (path := Path(self.store.get_path(self.name))).parent.mkdir(exist_ok=True)
            else:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raysweep-")), "log")
            self._file = stack.enter_context(path.open("a+b", buffering=0))
            stack.callback(self._delete_if_empty, path)
            stack.callback(self._update_log, should_upload=True)
            _flush_streams()
            for descriptor in (1, 2):
                stack.callback(os.close, original := os.dup(descriptor))
                stack.callback(os.dup2, original, descriptor)
                os.dup2(self._file.fileno(), descriptor)
            stack.callback(_flush_streams)
            is_closed = threading.Event()
            thread = threading.Thread(target=self._maintain_log, args=[is_closed], daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(is_closed.set)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, exception_type: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self.write_traceback(error)
        self._cleanup.close()

    def write_traceback(self, error: BaseException) -> None:
        _flush_streams()
        with suppress(OSError):
            self._file.write("".join(traceback.format_exception(error)).encode(errors="backslashreplace"))

    def _get_size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _delete_if_empty(self, path: Path) -> None:
        if not self._get_size():
            path.unlink(missing_ok=True)

    def _maintain_log(self, is_closed: threading.Event) -> None:
        interval_count = 0
        while not is_closed.wait(TRUNCATION_INTERVAL_SECONDS):
            interval_count += 1
            self._update_log(should_upload=interval_count % UPLOAD_INTERVAL_COUNT == 1)

    def _update_log(self, *, should_upload: bool) -> None:
        with suppress(OSError):  # A log that cannot be written must not fail its trial.
            if self._get_size() > MAX_LOG_BYTES:
                with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    content = _shorten_log(mapped)
                self._file.truncate(0)
                self._file.write(content)
            if should_upload and not self.store.is_local:
                self._upload_log(os.pread(self._file.fileno(), self._get_size(), 0))

    def _upload_log(self, content: bytes) -> None:
        if content == self._uploaded_content:
            return
        if self._earlier_content is None:
            self._earlier_content = self.store.read_bytes(self.name) if self.store.has_entry(self.name) else b""
        self.store.write_bytes(self.name, _shorten_log(self._earlier_content + content))
        self._uploaded_content = content


def _shorten_log(content: bytes | mmap.mmap) -> bytes:
    """Keep the start and the end of a log that exceeds MAX_LOG_BYTES."""
    if len(content) <= MAX_LOG_BYTES:
        return content[:]
    return content[:HEAD_BYTES] + OMISSION_MARKER + content[-TAIL_BYTES:]


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # The user's code may have closed or replaced it.
            stream.flush()
