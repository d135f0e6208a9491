"""Standard streams that outlive their reader, so that a closed terminal or pipe cannot prevent saving a run."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


class _DetachableStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._detach_if_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._detach_if_closed():
            self._stream.flush()

    @contextmanager
    def _detach_if_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            # The interpreter flushes the descriptor again at exit, and exits with 120 if that fails.
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, self._stream.fileno())
            os.close(null_descriptor)


@contextmanager
def tolerate_closed_streams() -> Iterator[None]:
    """Discard writes to stdout or stderr once its terminal has hung up or its pipe has no reader."""
    stdout, stderr = (stream and cast(TextIO, _DetachableStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield
