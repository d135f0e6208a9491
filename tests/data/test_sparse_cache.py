import numpy as np
import pytest

from raysweep.config.progress import ignore_progress
from raysweep.data.cache import CachedArray
from raysweep.data.cache_contents import clear_cache, list_cache
from raysweep.data.sparse_cache import fill_rows, list_missing_rows, read_rows

VALUES = np.arange(1, 31, dtype=np.float32).reshape(10, 3)
ARRAY = CachedArray(name=f"features-{'0' * 24}-2x3", shape=VALUES.shape, dtype="float32")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path))


def fill_and_list_computed_rows(rows):
    computed_rows = []

    def compute_chunks(chunks):
        for chunk in chunks:
            computed_rows.extend(chunk)
            yield [VALUES[chunk]]

    fill_rows([ARRAY], np.array(rows), compute_chunks, chunk_rows=2, label="Test", progress=ignore_progress)
    return computed_rows


def test_each_row_is_computed_once_and_the_last_one_completes_the_array():
    assert fill_and_list_computed_rows([7, 2, 4]) == [7, 2, 4]
    assert fill_and_list_computed_rows([2, 9, 7]) == [9]
    assert (read_rows(ARRAY, np.array([9, 2])) == VALUES[[9, 2]]).all()
    assert (ARRAY.is_ready, ARRAY.missing_bytes) == (False, 6 * 12)
    assert fill_and_list_computed_rows(range(10)) == [0, 1, 3, 5, 6, 8]
    assert ARRAY.is_ready
    assert (ARRAY.open_memmap() == VALUES).all()
    assert fill_and_list_computed_rows([3]) == []


def test_a_torn_log_entry_and_a_truncated_data_file_are_recomputed():
    fill_and_list_computed_rows([7, 2])
    ARRAY.row_log_path.write_bytes(ARRAY.row_log_path.read_bytes()[:-3])
    assert fill_and_list_computed_rows([7, 2]) == [2]
    assert list_missing_rows(ARRAY, np.array([7, 2, 1])).tolist() == [1]
    ARRAY.sparse_path.write_bytes(b"")
    assert fill_and_list_computed_rows([7, 2]) == [7, 2]


def test_a_partly_filled_array_is_listed_and_cleared(tmp_path):
    fill_and_list_computed_rows([7])
    assert list_cache()[0].endswith("(unfinished)")
    assert clear_cache().startswith("Removed 1 array")
    assert not list(tmp_path.iterdir())
