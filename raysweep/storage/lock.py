"""The lock that gives one process exclusive write access to a run."""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from raysweep.config.errors import SweepError
from raysweep.storage.background import run_in_background
from raysweep.storage.store import Store

if sys.platform != "win32":
    import fcntl

LOCK_NAME = ".lock"
HEARTBEAT_SECONDS = 10
STALE_SECONDS = 60
ACQUIRE_TIMEOUT_SECONDS = 0.5
"""`is_run_locked` holds the lock briefly, which must not fail a run that starts at that moment."""


def is_run_locked(store: Store) -> bool:
    """Return whether a process is running the sweep in `store`. This needs no write access."""
    if not store.is_local:
        return _find_live_owner(store) is not None
    if sys.platform == "win32":  # It has no flock to probe without taking the lock.
        return False
    try:
        with Path(store.get_path(LOCK_NAME)).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def lock_run(store: Store) -> Iterator[None]:
    if not store.is_local:
        with _lock_with_heartbeat(store):
            yield
        return
    is_new = not store.has_entry("")
    lock = FileLock(store.get_path(LOCK_NAME), timeout=ACQUIRE_TIMEOUT_SECONDS)
    try:
        lock.acquire()
    except Timeout:
        raise SweepError(
            f"Another process is running {store.location}. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        if is_new and store.list_names() == [LOCK_NAME]:  # Remove the directory of a run that failed validation.
            store.filesystem.delete_dir(store.root)
        lock.release()


def _find_live_owner(store: Store) -> dict[str, Any] | None:
    """Return the content of the heartbeat file, unless it is missing or stale or its process has exited."""
    owner: dict[str, Any] | None = store.read_json(LOCK_NAME)
    if not owner or time.time() - owner["time"] >= STALE_SECONDS:
        return None
    return owner if owner["host"] != socket.gethostname() or psutil.pid_exists(owner["pid"]) else None


@contextmanager
def _lock_with_heartbeat(store: Store) -> Iterator[None]:
    """Object stores have no locks, so the owner rewrites a lock file periodically and other processes check its age."""
    host = socket.gethostname()
    if owner := _find_live_owner(store):
        raise SweepError(
            f"Process {owner['pid']} on {owner['host']} is running {store.location}. "
            f"If it has exited, retry in {STALE_SECONDS} seconds."
        )

    def write_heartbeat() -> None:
        store.write_json(LOCK_NAME, {"host": host, "pid": os.getpid(), "time": time.time()})

    def run_heartbeat_loop(stop: threading.Event) -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # The sweep's own writes report storage errors.
                write_heartbeat()

    write_heartbeat()
    try:
        with run_in_background(run_heartbeat_loop, "lock-heartbeat"):
            yield
    finally:
        store.delete_file(LOCK_NAME)
