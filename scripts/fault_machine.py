"""The disk, processes and cluster that scripts/faults.py injects faults into, all inside its own namespaces."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

UNSHARE_COMMAND = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
WORKER_NAME_PREFIX = "ray::SweepWorke"
"""The process name of the pool's workers, which Linux truncates to 15 characters."""


def configure_namespace(home: Path) -> None:
    """Enable the loopback interface, and configure Ray to use no other address."""
    if os.getpid() != 1:
        sys.exit("This script modifies the network and mounts and kills processes, so it must run as PID 1.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Ray queries cloud metadata addresses unless the home directory has a cluster config.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "ray").mkdir()  # A cluster writes its address here, and a later ray.init() would connect to it.
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAYSWEEP_CACHE=str(home / "cache"),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )


def wait_until(condition: Callable[[], object], timeout_seconds: float) -> bool:
    """Return whether `condition` became true within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def list_processes() -> list[psutil.Process]:
    """Return the live processes of the PID namespace, all of which this script started."""
    processes = psutil.process_iter(["status", "name"])
    return [process for process in processes if process.pid != 1 and process.info["status"] != psutil.STATUS_ZOMBIE]


def list_workers() -> list[psutil.Process]:
    return [process for process in list_processes() if process.info["name"].startswith(WORKER_NAME_PREFIX)]


def signal_processes(processes: list[psutil.Process], number: int = signal.SIGKILL) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def create_small_disk() -> Iterator[Path]:
    """Mount a 128 MB tmpfs. The path is short because Ray's socket paths below it have a length limit."""
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as directory:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "none", directory], check=True)
        try:
            yield Path(directory)
        finally:
            subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def fill_disk(disk: Path, free_bytes: int) -> Iterator[Callable[[], None]]:
    """Fill `disk` up to `free_bytes`. Yield a function that refills it, as exiting processes free temporary files."""
    with tempfile.TemporaryFile(dir=disk) as padding_file:

        def allocate_free_space() -> None:
            if (excess_bytes := shutil.disk_usage(disk).free - free_bytes) > 0:
                with suppress(OSError):  # The sweep allocated part of the space concurrently.
                    os.posix_fallocate(padding_file.fileno(), os.fstat(padding_file.fileno()).st_size, excess_bytes)

        allocate_free_space()
        yield allocate_free_space


class TwoNodeCluster:
    """A head node and a worker node, each a real raylet with one CPU. They share this machine's disk."""

    def __init__(self, directory: str, environment: dict[str, str]) -> None:
        """`environment` is added to that of the workers."""
        from ray import cluster_utils  # Ray reads its environment at import, which must follow `configure_namespace`.

        self.environment = environment
        self.ray_cluster = cluster_utils.Cluster(shutdown_at_exit=False)
        # Ray's default niceness of 15 starves the workers on a busy machine.
        self._add_node(include_dashboard=False, temp_dir=directory, _system_config={"worker_niceness": 0})
        self.address: str = self.ray_cluster.address
        self.raylet = self._add_node()

    def replace_worker_node(self) -> None:
        """Kill the worker node's raylet, object store, agents and workers, and add a new node."""
        signal_processes([self.raylet, *self.raylet.children(recursive=True)])
        self.raylet = self._add_node()

    def is_worker_node_busy(self) -> bool:
        return not set(self.raylet.children(recursive=True)).isdisjoint(list_workers())

    def _add_node(self, **options: object) -> psutil.Process:
        with patch.dict(os.environ, self.environment):
            node = self.ray_cluster.add_node(num_cpus=1, **options)
        return psutil.Process(node.all_processes["raylet"][0].process.pid)


@contextmanager
def start_cluster(environment: dict[str, str]) -> Iterator[TwoNodeCluster]:
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp", ignore_cleanup_errors=True) as directory:
        try:
            yield TwoNodeCluster(directory, environment)
        finally:
            while remaining := list_processes():
                signal_processes(remaining)
