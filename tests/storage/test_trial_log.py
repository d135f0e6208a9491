import os
import subprocess

import pytest
from pyarrow import fs

from raysweep.storage.store import Store
from raysweep.storage.trial_log import MAX_LOG_BYTES, TrialLog


@pytest.fixture(params=["local", "remote"])
def store(request, tmp_path):
    if request.param == "local":
        return Store.from_location(tmp_path)
    (tmp_path / "run/logs").mkdir(parents=True)
    return Store(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "run", "remote://run")


def test_a_log_holds_both_streams_of_each_segment_and_the_traceback(store):
    with TrialLog(store, 3):
        os.write(1, b"first\n")
    with pytest.raises(ZeroDivisionError), TrialLog(store, 3):
        subprocess.run(["sh", "-c", "echo second >&2"], check=True)
        _ = 1 / 0
    content = store.read_bytes("logs/3.log").decode()
    assert content.startswith("first\nsecond\nTraceback")
    assert "_ = 1 / 0" in content


def test_a_long_log_keeps_its_start_and_its_end(store):
    for _ in range(2):
        with TrialLog(store, 0):
            os.write(1, b"start" + b"x" * 3 * MAX_LOG_BYTES + b"end")
    content = store.read_bytes("logs/0.log")
    assert len(content) <= MAX_LOG_BYTES
    assert (content[:5], content[-3:]) == (b"start", b"end")


def test_a_trial_without_output_has_no_log(store):
    with TrialLog(store, 0):
        pass
    assert store.list_names("logs") == []
