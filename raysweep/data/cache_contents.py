"""Listing and clearing of the cache. Its directory may contain unrelated files, and sweeps may be running."""

import fcntl
import re
from contextlib import suppress
from datetime import date
from pathlib import Path

from filelock import FileLock, Timeout

from raysweep.data.cache import get_cache_directory
from raysweep.report.formatting import format_bytes, format_count

CACHE_FILE_PATTERN = re.compile(r"[a-z]+-[0-9a-f]{24}(-[0-9]+(x[0-9]+)?)?\.(array|partial|sparse|rows|lock|checksum)")
"""The kind of array, a `compute_digest` result and, for trunk activations and features, the depth and the width."""
DATA_SUFFIXES = (".array", ".partial", ".sparse")


def list_cache() -> list[str]:
    """Return one line per array, in descending order of size, and one line for the total."""
    entries = []
    for file in _list_cache_files():
        with suppress(FileNotFoundError):  # A running sweep renames a partial file when it is complete.
            if file.suffix in DATA_SUFFIXES:
                name = file.stem + " (unfinished)" * (file.suffix != ".array")
                entries.append((_get_used_bytes(file), date.fromtimestamp(file.stat().st_mtime), name))
    if not entries:
        return [f"The cache in {get_cache_directory()} is empty."]
    entries.sort(key=lambda entry: -entry[0])
    total_bytes = sum(size for size, _, _ in entries)
    return [
        *(f"{format_bytes(size):>8}  {modified}  {name}" for size, modified, name in entries),
        f"{format_bytes(total_bytes):>8}  in {get_cache_directory()}",
    ]


def clear_cache() -> str:
    """Remove every array that no running process is using or filling, and return a summary message."""
    removed_sizes: list[int] = []
    kept_sizes: list[int] = []
    for array_path in {file.with_suffix(".array") for file in _list_cache_files()}:
        size = sum(_get_used_bytes(array_path.with_suffix(suffix)) for suffix in DATA_SUFFIXES)
        sizes = removed_sizes if _remove_if_unused(array_path) else kept_sizes
        if size:
            sizes.append(size)
    message = f"Removed {_describe_arrays(removed_sizes)} from {get_cache_directory()}."
    return f"{message} Kept {_describe_arrays(kept_sizes)} in use by a running process." if kept_sizes else message


def _get_used_bytes(path: Path) -> int:
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0
    return min(status.st_size, 512 * status.st_blocks) if path.suffix == ".sparse" else status.st_size


def _describe_arrays(sizes: list[int]) -> str:
    return f"{format_count(len(sizes), 'array')} ({format_bytes(sum(sizes))})"


def _list_cache_files() -> list[Path]:
    files = get_cache_directory().iterdir()
    return sorted(file for file in files if CACHE_FILE_PATTERN.fullmatch(file.name) and file.is_file())


def _remove_if_unused(array_path: Path) -> bool:
    """Remove the array's files unless a process has locked one of them. Return whether they were removed."""
    lock_path = array_path.with_suffix(".lock")
    try:
        with FileLock(lock_path, blocking=False):
            with suppress(FileNotFoundError), array_path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                array_path.unlink()
            for suffix in (".partial", ".rows", ".sparse", ".checksum"):
                array_path.with_suffix(suffix).unlink(missing_ok=True)
            lock_path.unlink()  # In a process that is waiting on this file, filelock retries with a new file.
    except (Timeout, BlockingIOError):
        return False
    return True
