"""Start a Ray instance that listens only on loopback and makes no external connection.

Ray has no settings for most of this, so `compat` patches it while a session is open. If a patch does not apply,
nothing starts. `scripts/check_private.py` verifies the result from outside.
"""

import ipaddress
import logging
import os
import secrets
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray

from raysweep.config.errors import SweepError, get_first_line
from raysweep.data.host_limits import count_usable_cpus
from raysweep.training.allocator import MALLOC_ENVIRONMENT
from raysweep.tuning import compat
from raysweep.tuning.processes import create_private_directory, get_import_environment, kill_process_trees

OBJECT_STORE_BYTES = 512 * 2**20

# Each of these makes Ray connect to, or read its settings from, something outside this session.
_CLUSTER_VARIABLES = (
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_ENABLE_K8S_TOKEN_AUTH",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_OVERRIDE_RESOURCES",
    "RAY_REDIS_ADDRESS",
    "RAY_RUNTIME_ENV_HOOK",
    "RAY_USE_TLS",
    "RAY_gcs_storage",
    "RAY_grpc_enable_http_proxy",
)

HIDE_GPUS_VARIABLE = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"
"""Unless this is 1, Ray leaves every GPU visible to a worker with num_gpus=0."""

WORKER_ENVIRONMENT = {**MALLOC_ENVIRONMENT, HIDE_GPUS_VARIABLE: "1"}

_PRIVATE_WORKER_ENVIRONMENT = {
    # Skips Ray's TPU code in workers, which queries Google's metadata server.
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def start_private_ray(stack: ExitStack, cpus: int | None, gpus: int | None, *, allows_runtime_env: bool) -> None:
    """Start Ray and connect to it. Closing `stack` kills its processes and removes its files."""
    _enable_token_authentication(stack)
    compat.bind_to_loopback(stack)
    if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        raise compat.make_unsupported_error("it selects a non-loopback address")
    compat.disable_metadata_requests(stack)
    directory = stack.enter_context(create_private_directory())
    processes: list[subprocess.Popen[bytes]] = []
    compat.limit_node_processes(
        stack, processes, patch_raylet_environment=_patch_worker_environment, allows_runtime_env=allows_runtime_env
    )
    stack.callback(kill_process_trees, processes)
    stack.callback(ray.shutdown)
    # Ray starts workers that have a runtime environment through a shell without quoting this path, and then waits
    # for them indefinitely.
    python_command = shlex.quote(sys.executable)
    needs_quoting = allows_runtime_env and python_command != sys.executable
    try:
        ray.init(
            address="local",
            runtime_env={"py_executable": python_command} if needs_quoting else None,
            num_cpus=count_usable_cpus() if cpus is None else cpus,
            num_gpus=gpus,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            # Ray makes its temporary directory world-writable, so that one is nested in the private directory.
            **compat.make_private_init_options(
                temporary_directory=directory / "ray", preload_module="raysweep.tuning.worker_start"
            ),
        )
    except SweepError:
        raise
    except Exception as error:
        raise SweepError(f"Ray failed to start: {get_first_line(error)}") from error


def _enable_token_authentication(stack: ExitStack) -> None:
    """Generate a token for this session. It is never written to disk."""
    reload_authentication = compat.make_authentication_reloader()
    stack.callback(reload_authentication)
    stack.enter_context(patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)))
    for name in _CLUSTER_VARIABLES:
        os.environ.pop(name, None)
    reload_authentication()
    if not compat.is_token_authentication_enabled():
        raise compat.make_unsupported_error("token authentication cannot be enabled")


@contextmanager
def _patch_worker_environment() -> Iterator[None]:
    with patch.dict(os.environ, WORKER_ENVIRONMENT | _PRIVATE_WORKER_ENVIRONMENT | get_import_environment()):
        for name in compat.get_thread_count_variables():
            os.environ.pop(name, None)
        yield
