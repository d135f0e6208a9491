"""The text of exported tables, and the status of unfinished trials."""

import csv
import time

import pandas as pd
import pytest
from pyarrow import fs
from report_runs import create_run

import raysweep
from raysweep.cli import main
from raysweep.report.dataframes import build_trials_frame, format_csv, write_table
from raysweep.storage.lock import LOCK_NAME, STALE_SECONDS, is_run_locked, lock_run
from raysweep.storage.store import Store
from raysweep.storage.writer import RunWriter

READERS = {"csv": pd.read_csv, "json": pd.read_json, "parquet": pd.read_parquet}


def test_csv_preserves_numbers_and_line_breaks_and_escapes_formulas(tmp_path):
    unchanged = ["-1", "+1", "-0.5", "-1e-3", "-5%", "+", "--", "x\r=2+2", "a\r\nb", 'a"\r\n"b', "a,b\n"]
    formulas = ["=1+1", "-1+1", "+A1", "@SUM(1)", "\t=1", "-1\n=1"]
    write_table(pd.DataFrame({"label": unchanged + formulas, "value": -1}), tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    assert rows == [[label, "-1"] for label in unchanged + [f"'{formula}" for formula in formulas]]
    assert format_csv(pd.DataFrame({"a": ["x", "y"]})) == "a\nx\ny\n"


@pytest.mark.parametrize("suffix", READERS)
def test_surrogates_are_escaped(tmp_path, suffix):
    run = create_run(tmp_path, 8)
    run.records[7].error = "caf\udce9.png"
    tables = [build_trials_frame(run.records, run.objective), pd.DataFrame({"error": ["caf\udce9.png"]}, dtype=object)]
    for table in tables:
        write_table(table, tmp_path / f"table.{suffix}")
        assert READERS[suffix](tmp_path / f"table.{suffix}").error.iloc[-1] == r"caf\udce9.png"


def test_unfinished_trials_are_interrupted_only_when_no_process_runs_them(tmp_path):
    writer = RunWriter(**vars(create_run(tmp_path, 3)))
    writer.records[1].status, writer.records[2].status = "running", "paused"
    writer.save_metadata()
    for record in writer.records:
        writer.save_record(record)
    with lock_run(writer.store):
        assert list(raysweep.load(tmp_path).trials.status) == ["completed", "running", "paused"]
        assert main(["report", str(tmp_path)]) == 0
        assert "<td>paused</td>" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert list(raysweep.load(tmp_path).trials.status) == ["completed", "interrupted", "interrupted"]


def test_remote_run_is_live_while_its_heartbeat_is_recent(tmp_path):
    store = Store(fs.SubTreeFileSystem("/", fs.LocalFileSystem()), str(tmp_path).lstrip("/"), "s3://bucket/run")
    with lock_run(store):
        assert is_run_locked(store)
    assert not is_run_locked(store)
    store.write_json(LOCK_NAME, {"host": "other", "pid": 1, "time": time.time() - STALE_SECONDS})
    assert not is_run_locked(store)
