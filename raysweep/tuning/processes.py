"""The import path, temporary directory and termination of a sweep's child processes."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

EXIT_TIMEOUT_SECONDS = 10

# macOS limits a Unix socket's path to 103 bytes. The private directory's name takes 18, and Ray appends 68.
MAX_TMPDIR_BYTES = 17


def get_import_environment() -> dict[str, str]:
    """Return the environment variables that give a child interpreter this process's `sys.path`."""
    return {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


@contextmanager
def create_private_directory() -> Iterator[Path]:
    """Create a temporary directory with mode 700 that is removed even if this process is killed."""
    is_tmpdir_short = len(os.fsencode(tempfile.gettempdir())) <= MAX_TMPDIR_BYTES
    directory = tempfile.mkdtemp(prefix="raysweep-", dir=None if is_tmpdir_short else "/tmp")
    # The shell's stdin closes if this process is killed. Ray's workers write logs for another second after that.
    cleanup_command = ["sh", "-c", 'read _; sleep 2; rm -rf "$0"', directory]
    with subprocess.Popen(
        cleanup_command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as cleanup_process:
        try:
            yield Path(directory)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            cleanup_process.kill()


def measure_worker_memory_bytes() -> int:
    """Return the unshared memory of the `SweepWorker` actors that descend from this process."""
    total_bytes = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::SweepWorker"):
                memory = process.memory_info()
                total_bytes += memory.rss - getattr(memory, "shared", 0)
    return total_bytes


def kill_process_trees(roots: list[subprocess.Popen[bytes]]) -> None:
    descendants: list[psutil.Process] = []
    for root in reversed(roots):
        if root.poll() is None:
            # SIGSTOP prevents the raylet from starting a worker after its children are listed.
            root.send_signal(signal.SIGSTOP)
            descendants += psutil.Process(root.pid).children(recursive=True)
            root.kill()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for root in roots:
        root.wait()
    # psutil.wait_procs would also wait for init to reap them, which a container's init may never do.
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
