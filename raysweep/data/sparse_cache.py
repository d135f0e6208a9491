"""Filling arbitrary rows of a cached array.

Rows are written at their offsets in a sparse file, and their indices are appended to a log once they are on disk. When
every row is present, the file is renamed and becomes an ordinary `CachedArray`.
"""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np

from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import ROW_INDEX_DTYPE, CachedArray, lock_incomplete_arrays, publish_array

ComputeRows = Callable[[list[np.ndarray]], Iterable[Sequence[np.ndarray]]]
"""Receives chunks of row indices. For each chunk, in order, yields those rows of every array being filled."""

COMMIT_INTERVAL_SECONDS = 5.0


def list_missing_rows(array: CachedArray, rows: np.ndarray) -> np.ndarray:
    return rows[:0] if array.is_ready else rows[~np.isin(rows, _read_row_log(array))]


def read_rows(array: CachedArray, rows: np.ndarray) -> np.ndarray:
    """Return a copy of `rows`, which must have been filled."""
    if not array.is_ready:
        with suppress(FileNotFoundError):  # Another process has just completed the array.
            return np.asarray(np.memmap(array.sparse_path, dtype=array.dtype, mode="r", shape=array.shape)[rows])
    return np.asarray(array.open_memmap()[rows])


def fill_rows(
    arrays: Sequence[CachedArray],
    rows: np.ndarray,
    compute: ComputeRows,
    *,
    chunk_rows: int,
    label: str,
    progress: ProgressCallback,
) -> None:
    """Compute those of `rows` that any of `arrays` lacks. An interrupted fill resumes with the remaining rows."""
    with ExitStack() as stack:
        incomplete_arrays = stack.enter_context(lock_incomplete_arrays(arrays, label, progress, len(rows)))
        writers = {index: stack.enter_context(closing(_RowWriter(array))) for index, array in incomplete_arrays.items()}
        missing_rows = rows[np.any([~writer.is_filled[rows] for writer in writers.values()] or [rows < 0], axis=0)]
        if not len(missing_rows):
            return
        chunks = np.split(missing_rows, range(chunk_rows, len(missing_rows), chunk_rows))
        completed_count = len(rows) - len(missing_rows)
        progress(label, completed_count, len(rows))
        for chunk, values in zip(chunks, compute(chunks), strict=True):
            for index, writer in writers.items():
                writer.write_rows(chunk, values[index])
            completed_count += len(chunk)
            progress(label, completed_count, len(rows))


def _read_row_log(array: CachedArray) -> np.ndarray:
    content = b""
    with suppress(FileNotFoundError):
        if array.sparse_path.stat().st_size == array.shape[0] * array.row_bytes:
            content = array.row_log_path.read_bytes()
    return np.frombuffer(content, ROW_INDEX_DTYPE, count=len(content) // ROW_INDEX_DTYPE.itemsize)


class _RowWriter:
    """Requires the array's fill lock."""

    def __init__(self, array: CachedArray) -> None:
        self.array = array
        logged_rows = _read_row_log(array)
        self.is_filled = np.isin(np.arange(array.shape[0]), logged_rows)
        array.partial_path.unlink(missing_ok=True)
        self._log = array.row_log_path.open("ab", buffering=0)
        self._log.truncate(logged_rows.nbytes)
        array.sparse_path.touch()
        self._file = array.sparse_path.open("r+b")
        self._file.truncate(array.shape[0] * array.row_bytes)
        self._uncommitted_rows: list[int] = []
        self._commit_time = time.monotonic()

    def write_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        for row, value in zip(rows.tolist(), np.ascontiguousarray(values, dtype=self.array.dtype), strict=True):
            if not self.is_filled[row]:
                self._file.seek(row * self.array.row_bytes)
                self._file.write(value.data)
                self._uncommitted_rows.append(row)
                self.is_filled[row] = True
        if time.monotonic() - self._commit_time > COMMIT_INTERVAL_SECONDS:
            self._commit_rows()

    def _commit_rows(self) -> None:
        """Sync the data first: after a power loss, an unsynced row reads as zeros."""
        self._file.flush()
        os.fsync(self._file.fileno())
        rows, self._uncommitted_rows, self._commit_time = self._uncommitted_rows, [], time.monotonic()
        self._log.write(np.array(rows, ROW_INDEX_DTYPE).tobytes())

    def close(self) -> None:
        with self._log, self._file:
            self._commit_rows()
        if self.is_filled.all():
            publish_array(self.array, self.array.sparse_path)
            self.array.row_log_path.unlink()
