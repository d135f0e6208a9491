"""The report during a run, and a run in a notebook."""

import threading

import pytest
from fault_machine import wait_until
from report_runs import DEFAULTS, SCRIPT, VERDICT, add_confirmation, add_trial, create_run, finalize_run, save_run

import raysweep
from raysweep.report.html import refresh, write_report
from raysweep.storage.store import Store


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run without trials, whose report is refreshed without a delay."""
    monkeypatch.setattr(refresh, "compute_interval_seconds", lambda **durations: 0.01)
    return create_run(tmp_path, 0)


def read_report(run):
    return run.store.read_bytes("report.html").decode() if run.store.has_entry("report.html") else ""


def test_the_report_follows_the_records_and_reloads_only_during_the_run(run):
    with refresh.refresh_report(run):
        assert wait_until(lambda: "This run is in progress: no trial has reported" in read_report(run), 60)
        add_trial(run, DEFAULTS)
        assert wait_until(lambda: "Best so far: trial 0" in read_report(run), 60)
    assert "RELOAD_DELAY_MS" in read_report(run)
    assert "report-refresh" not in [thread.name for thread in threading.enumerate()]
    write_report(run)
    assert "RELOAD_DELAY_MS" not in read_report(run)


def test_a_failed_write_is_retried_and_an_unchanged_report_is_not_rewritten(run, monkeypatch):
    written_names, poll_durations = [], []

    def fail_first_write(store, name, content):
        written_names.append(name)
        if len(written_names) == 1:
            raise OSError("unreachable")

    monkeypatch.setattr(Store, "write_bytes", fail_first_write)
    monkeypatch.setattr(
        refresh, "compute_interval_seconds", lambda **durations: poll_durations.append(durations) or 0.01
    )
    with refresh.refresh_report(run):
        assert wait_until(lambda: len(poll_durations) > 5, 60)
    assert written_names == ["report.html"] * 2


@pytest.mark.parametrize(
    ("elapsed_seconds", "cpu_seconds", "expected"), [(0, 0, 3), (600, 0.1, 30), (9000, 0.1, 60), (10, 4, 200)]
)
def test_the_interval_grows_with_the_run_and_bounds_the_cpu_time(elapsed_seconds, cpu_seconds, expected):
    assert refresh.compute_interval_seconds(elapsed_seconds=elapsed_seconds, cpu_seconds=cpu_seconds) == expected


def test_a_notebook_shows_the_verdict_and_the_best_trials_without_scripts(tmp_path):
    save_run(finalize_run(add_confirmation(create_run(tmp_path))))
    fragment = raysweep.load(tmp_path)._repr_html_()
    assert all(text in fragment for text in (VERDICT, "92.00%", "Winner: trial 0", "&lt;script&gt;"))
    assert fragment.count("<tr class=") == 5
    assert SCRIPT not in fragment and "<script" not in fragment


def test_a_notebook_shows_a_run_without_trials(run):
    assert "no trial has reported a score" in raysweep.load(save_run(run).location)._repr_html_()
