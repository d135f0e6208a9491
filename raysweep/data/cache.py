"""The content-addressed array cache on disk. Trials on a node memory-map its arrays instead of copying them."""

import fcntl
import hashlib
import json
import math
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from raysweep.config.errors import SweepError
from raysweep.config.progress import ProgressCallback

ComputeChunks = Callable[[list[slice]], Iterable[Sequence[np.ndarray]]]
"""Receives row ranges. For each range, in order, yields those rows of every array being filled."""

RESERVED_DISK_BYTES = 2**30
ROW_INDEX_DTYPE = np.dtype("<i8")

_locked_descriptors: dict[Path, int] = {}
"""An open descriptor per array that this process uses. Its shared lock prevents removal by `clear_cache`."""


def get_cache_directory() -> Path:
    directory = Path(os.environ.get("RAYSWEEP_CACHE") or user_cache_path("raysweep")).expanduser().absolute()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def compute_digest(*parts: object) -> str:
    """Return a 24-character hexadecimal digest of JSON-serializable values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def hash_bytes(chunks: Iterable[bytes]) -> str:
    """Return the hexadecimal SHA-256 digest of the concatenated `chunks`."""
    return hashlib.sha256(b"".join(chunks)).hexdigest()


@dataclass(frozen=True, kw_only=True)
class CachedArray:
    """A node-independent reference to a cached array. `name` must be unique to the content."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def path(self) -> Path:
        return get_cache_directory() / f"{self.name}.array"

    @property
    def partial_path(self) -> Path:
        return self.path.with_suffix(".partial")

    @property
    def sparse_path(self) -> Path:
        """The file in which `sparse_cache` fills arbitrary rows."""
        return self.path.with_suffix(".sparse")

    @property
    def row_log_path(self) -> Path:
        """The indices of the filled rows of `sparse_path`."""
        return self.path.with_suffix(".rows")

    @property
    def lock_path(self) -> Path:
        """The file that is locked while the array is being filled."""
        return self.path.with_suffix(".lock")

    @property
    def checksum_path(self) -> Path:
        return self.path.with_suffix(".checksum")

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def rows_written(self) -> int:
        return max(get_file_size(self.path), get_file_size(self.partial_path)) // self.row_bytes

    @property
    def filled_row_count(self) -> int:
        return max(self.rows_written, get_file_size(self.row_log_path) // ROW_INDEX_DTYPE.itemsize)

    @property
    def is_ready(self) -> bool:
        """Whether the array is complete and undamaged. Also protects it from `clear_cache` until this process exits."""
        _acquire_shared_lock(self.path)
        return get_file_size(self.path) == self.shape[0] * self.row_bytes and _verify_checksum(self)

    @property
    def missing_bytes(self) -> int:
        return (self.shape[0] - self.filled_row_count) * self.row_bytes

    def open_memmap(self) -> np.ndarray:
        """Return the mapped array, which all callers in this process share. Copy a slice before modifying it."""
        return _map_array(self, os.environ.get("RAYSWEEP_CACHE"))


@lru_cache(maxsize=4)
def _map_array(array: CachedArray, cache_setting: str | None) -> np.ndarray:
    """Memoized, because a new mapping incurs every page fault again. `cache_setting` is part of the memo key."""
    # Copy-on-write, because torch.from_numpy warns about read-only memory. Pages stay shared.
    return np.asarray(np.memmap(array.path, dtype=array.dtype, mode="c", shape=array.shape))


def _verify_checksum(array: CachedArray) -> bool:
    """Return whether the array matches its recorded checksum, and record one if it has none.

    Arrays take gigabytes, so the checksum is recomputed only if the file has changed since its last verification.
    """
    status = array.path.stat()
    change_stamp = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    recorded_checksum = recorded_stamp = None
    with suppress(OSError, ValueError):
        recorded_checksum, recorded_stamp = array.checksum_path.read_text().split()
    if change_stamp == recorded_stamp:
        return True
    checksum = 0
    with array.path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    if recorded_checksum not in (None, str(checksum)):
        return False
    with suppress(OSError):  # The cache may belong to another user.
        array.checksum_path.write_text(f"{checksum} {change_stamp}\n")
    return True


def _acquire_shared_lock(path: Path) -> None:
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if path in _locked_descriptors:
            os.close(_locked_descriptors[path])
        _locked_descriptors[path] = descriptor


def get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _count_required_bytes(arrays: Iterable[CachedArray], row_count: int | None) -> int:
    return sum(min(array.missing_bytes, (row_count or array.shape[0]) * array.row_bytes) for array in arrays)


def has_disk_space(arrays: Iterable[CachedArray], row_count: int | None = None) -> bool:
    """Return whether `row_count` more rows of each array fit. None stands for all missing rows."""
    required_bytes = _count_required_bytes(arrays, row_count)
    return required_bytes == 0 or required_bytes + RESERVED_DISK_BYTES <= shutil.disk_usage(get_cache_directory()).free


def fill_arrays(
    arrays: Sequence[CachedArray], compute: ComputeChunks, *, chunk_rows: int, label: str, progress: ProgressCallback
) -> None:
    """Compute the missing rows of `arrays`, which must have equal row counts.

    Rows are appended to a partial file that is renamed when it is complete. An interrupted fill therefore
    resumes from its last chunk, and an incomplete array is never opened.
    """
    with ExitStack() as stack:
        row_count = arrays[0].shape[0]
        incomplete_arrays = stack.enter_context(lock_incomplete_arrays(arrays, label, progress, row_count))
        if not incomplete_arrays:
            return
        start_row = min(array.rows_written for array in incomplete_arrays.values()) // chunk_rows * chunk_rows
        files = {
            index: stack.enter_context(array.partial_path.open("ab")) for index, array in incomplete_arrays.items()
        }
        for index, file in files.items():
            file.truncate(start_row * arrays[index].row_bytes)
        chunks = [slice(start, min(start + chunk_rows, row_count)) for start in range(start_row, row_count, chunk_rows)]
        progress(label, start_row, row_count)
        for chunk, values in zip(chunks, compute(chunks), strict=True):
            for index, file in files.items():
                array = arrays[index]
                block = np.ascontiguousarray(values[index], dtype=array.dtype)
                file.write(block.reshape(chunk.stop - chunk.start, *array.shape[1:]).data)
                file.flush()
            progress(label, chunk.stop, row_count)
        for index, file in files.items():
            os.fsync(file.fileno())
            publish_array(arrays[index], arrays[index].partial_path)


@contextmanager
def lock_incomplete_arrays(
    arrays: Sequence[CachedArray], label: str, progress: ProgressCallback, row_count: int
) -> Iterator[dict[int, CachedArray]]:
    """Hold the fill locks, and yield by index the arrays that are not ready. Each needs space for `row_count` rows."""
    with ExitStack() as stack:
        for array in sorted(arrays, key=lambda array: array.name):
            stack.callback(_acquire_fill_lock(array, label, progress).release)
        incomplete_arrays = {index: array for index, array in enumerate(arrays) if not array.is_ready}
        for array in incomplete_arrays.values():
            if array.path.exists():
                warnings.warn(f"The cache entry {array.path} is damaged, so it is being recomputed.", stacklevel=2)
                array.path.unlink()
                _map_array.cache_clear()
            array.checksum_path.unlink(missing_ok=True)
        if not has_disk_space(incomplete_arrays.values(), row_count):
            gigabytes = (_count_required_bytes(incomplete_arrays.values(), row_count) + RESERVED_DISK_BYTES) / 1e9
            raise SweepError(
                f"{label} needs {gigabytes:.1f} GB free in {get_cache_directory()}. "
                "Free some space, or set RAYSWEEP_CACHE to a directory on a larger disk."
            )
        yield incomplete_arrays


def publish_array(array: CachedArray, complete_path: Path) -> None:
    complete_path.replace(array.path)
    _acquire_shared_lock(array.path)
    _verify_checksum(array)


def _acquire_fill_lock(array: CachedArray, label: str, progress: ProgressCallback) -> FileLock:
    """Acquire the fill lock of `array`. While another process has the lock, report that process's progress."""
    lock, row_count, has_waited = FileLock(array.lock_path), array.shape[0], False
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            has_waited = True
            progress(f"{label} (in another process)", min(array.filled_row_count, row_count - 1), row_count)
    if has_waited:
        progress(f"{label} (in another process)", row_count, row_count)
    return lock
