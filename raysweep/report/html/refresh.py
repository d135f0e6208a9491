"""Rewriting report.html in a background thread while the run trains."""

import copy
import threading
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial

from raysweep.report.html import render_report
from raysweep.storage.background import run_in_background
from raysweep.storage.reader import REPORT_FILE, StoredRun

MAX_CPU_FRACTION = 0.02
"""The limit on the thread's CPU time, as a fraction of the elapsed time."""
MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 3.0, 60.0
INTERVAL_FRACTION = 0.05
"""The interval as a fraction of the elapsed time. Each write has several megabytes, so long runs write less often."""


def compute_interval_seconds(*, elapsed_seconds: float, cpu_seconds: float) -> float:
    """Return the delay after an update that took `cpu_seconds`."""
    interval_seconds = min(max(INTERVAL_FRACTION * elapsed_seconds, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)
    return max(interval_seconds, cpu_seconds / MAX_CPU_FRACTION)


def refresh_report(run: StoredRun) -> AbstractContextManager[None]:
    """Write the report at the start of the block, and again after the records have changed."""
    return run_in_background(partial(_run_refresh_loop, run), "report-refresh")


def _run_refresh_loop(run: StoredRun, stop: threading.Event) -> None:
    start_time, written_state, interval_seconds = time.monotonic(), None, 0.0
    while not stop.wait(interval_seconds):
        start_cpu_seconds = time.thread_time()
        state = [(record.status, record.epochs) for record in run.records], len(run.metadata.progress.notes)
        if state != written_state:
            with suppress(OSError):  # The sweep's own writes report storage errors.
                page, _ = render_report(_copy_run(run), is_live=True)
                if not stop.is_set():  # A signal can interrupt the join, and the final report must not be replaced.
                    run.store.write_bytes(REPORT_FILE, page)
                    written_state = state
        interval_seconds = compute_interval_seconds(
            elapsed_seconds=time.monotonic() - start_time, cpu_seconds=time.thread_time() - start_cpu_seconds
        )


def _copy_run(run: StoredRun) -> StoredRun:
    """Copy the parts of `run` that the scheduler modifies, so that all sections of a page show the same trials."""
    # The scheduler appends an evaluation before it sets the status, so the status is copied first.
    records = [replace(r, history=list(r.history), segments=list(r.segments)) for r in map(copy.copy, run.records[:])]
    metadata = replace(run.metadata, progress=copy.copy(run.metadata.progress))
    return StoredRun(store=run.store, metadata=metadata, records=records)
