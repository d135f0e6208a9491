import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from raysweep.config.errors import SweepError
from raysweep.config.progress import ignore_progress
from raysweep.data.cache import RESERVED_DISK_BYTES, CachedArray, fill_arrays

VALUES = np.arange(30, dtype=np.float32).reshape(10, 3)
ARRAY = CachedArray(name="values", shape=(10, 3), dtype="float32")
SUMS = CachedArray(name="sums", shape=(10,), dtype="int64")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path))


def fill_test_arrays(*, interrupt_at_row=None):
    """Fill both arrays, and return the first row of each chunk that was computed."""
    starts = []

    def compute_chunks(chunks):
        for chunk in chunks:
            if chunk.start == interrupt_at_row:
                raise KeyboardInterrupt
            starts.append(chunk.start)
            yield VALUES[chunk], VALUES[chunk].sum(axis=1)

    fill_arrays([ARRAY, SUMS], compute_chunks, chunk_rows=4, label="Filling", progress=ignore_progress)
    return starts


def assert_arrays_complete():
    np.testing.assert_array_equal(ARRAY.open_memmap(), VALUES)
    np.testing.assert_array_equal(SUMS.open_memmap(), VALUES.sum(axis=1))


def test_rows_are_computed_once():
    assert fill_test_arrays() == [0, 4, 8]
    assert fill_test_arrays() == []
    assert_arrays_complete()


def test_interrupted_fill_cannot_be_opened_and_resumes():
    with pytest.raises(KeyboardInterrupt):
        fill_test_arrays(interrupt_at_row=8)
    assert not ARRAY.is_ready
    with pytest.raises(FileNotFoundError):
        ARRAY.open_memmap()
    assert fill_test_arrays() == [8]
    assert_arrays_complete()


def test_chunk_truncated_in_one_array_is_recomputed_for_all():
    with pytest.raises(KeyboardInterrupt):
        fill_test_arrays(interrupt_at_row=8)
    SUMS.partial_path.write_bytes(SUMS.partial_path.read_bytes()[:-11])
    assert fill_test_arrays() == [4, 8]
    assert_arrays_complete()


@pytest.mark.parametrize("content", [VALUES.tobytes()[:50], bytes(VALUES.nbytes)], ids=["truncated", "zeroed"])
def test_damaged_array_is_named_and_recomputed(content):
    fill_test_arrays()
    status = ARRAY.path.stat()
    ARRAY.path.write_bytes(content)
    os.utime(ARRAY.path, ns=(status.st_atime_ns, status.st_mtime_ns + 1))  # File times have a coarse resolution.
    assert not ARRAY.is_ready
    with pytest.warns(UserWarning, match=r"values\.array is damaged"):
        assert fill_test_arrays() == [0, 4, 8]
    assert_arrays_complete()


def test_array_without_checksum_stays_valid():
    fill_test_arrays()
    ARRAY.checksum_path.unlink()
    assert fill_test_arrays() == []
    assert ARRAY.checksum_path.exists()


def test_writing_to_mapped_array_does_not_modify_its_file():
    fill_test_arrays()
    ARRAY.open_memmap()[:] = 0
    assert ARRAY.path.read_bytes() == VALUES.tobytes()


@pytest.mark.parametrize(("free_bytes", "is_sufficient"), [(199, False), (200, True)])
def test_disk_space_is_checked_before_computing(monkeypatch, free_bytes, is_sufficient):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=RESERVED_DISK_BYTES + free_bytes))
    if is_sufficient:
        assert fill_test_arrays() == [0, 4, 8]
    else:
        with pytest.raises(SweepError, match=r"Filling needs 1\.1 GB free.*RAYSWEEP_CACHE"):
            fill_test_arrays(interrupt_at_row=0)
