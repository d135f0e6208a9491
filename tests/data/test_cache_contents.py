import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from raysweep.config.progress import ignore_progress
from raysweep.data.cache import CachedArray, compute_digest, fill_arrays
from raysweep.data.cache_contents import clear_cache, list_cache

VALUES = np.arange(2_000_000, dtype=np.int32).reshape(4, -1)
USED_ARRAY = CachedArray(name=f"pixels-{compute_digest(1)}", shape=VALUES.shape, dtype="int32")
UNUSED_ARRAY = CachedArray(name=f"trunk-{compute_digest(2)}-11", shape=VALUES.shape, dtype="int32")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path))


def fill_rows(array, *, before_chunk=lambda chunk: None, progress=ignore_progress):
    def compute_chunks(chunks):
        for chunk in chunks:
            before_chunk(chunk)
            yield [VALUES[chunk]]

    fill_arrays([array], compute_chunks, chunk_rows=1, label="Filling", progress=progress)


def test_list_cache_reports_each_array_and_the_total(tmp_path):
    assert list_cache() == [f"The cache in {tmp_path} is empty."]
    fill_rows(USED_ARRAY)
    UNUSED_ARRAY.partial_path.write_bytes(VALUES[:1].tobytes())
    first, second, total = (line.split() for line in list_cache())
    assert (first[:2], first[3:]) == (["8", "MB"], [USED_ARRAY.name])
    assert second[3:] == [UNUSED_ARRAY.name, "(unfinished)"]
    assert total == ["10", "MB", "in", str(tmp_path)]


def test_clear_cache_keeps_unrelated_files_and_arrays_in_use(tmp_path):
    unrelated_files = {"uv.lock", "notes.array", "download.partial"}
    for name in unrelated_files:
        (tmp_path / name).write_text("unrelated")
    for array in (USED_ARRAY, UNUSED_ARRAY):
        array.path.write_bytes(VALUES.tobytes())
    assert USED_ARRAY.is_ready
    assert clear_cache() == f"Removed 1 array (8 MB) from {tmp_path}. Kept 1 array (8 MB) in use by a running process."
    assert {file.name for file in tmp_path.iterdir()} - {USED_ARRAY.lock_path.name} == unrelated_files | {
        USED_ARRAY.path.name,
        USED_ARRAY.checksum_path.name,
    }


def test_array_is_protected_from_start_of_fill_until_process_exit(tmp_path):
    fill_rows(USED_ARRAY, before_chunk=lambda chunk: clear_cache())
    process = multiprocessing.get_context("spawn").Process(target=fill_rows, args=[UNUSED_ARRAY])
    process.start()
    process.join()
    assert UNUSED_ARRAY.path.exists()
    clear_cache()
    assert not UNUSED_ARRAY.path.exists()
    np.testing.assert_array_equal(USED_ARRAY.open_memmap(), VALUES)


def test_concurrent_fill_waits_and_computes_nothing():
    started, waiting, labels = Event(), Event(), []

    def record_progress(label, completed_count, total):
        labels.append(label)
        waiting.set()

    with ThreadPoolExecutor() as threads:
        first = threads.submit(fill_rows, USED_ARRAY, before_chunk=lambda chunk: (started.set(), waiting.wait(60)))
        started.wait(60)
        fill_rows(USED_ARRAY, before_chunk=pytest.fail, progress=record_progress)
        first.result()
    assert set(labels) == {"Filling (in another process)"}
    np.testing.assert_array_equal(USED_ARRAY.open_memmap(), VALUES)
