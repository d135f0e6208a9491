"""Connect the driver to Ray: a private instance or an existing cluster."""

import faulthandler
import logging
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

import ray

from raysweep.config.errors import PACKAGE_DIRECTORY, SweepError, get_first_line
from raysweep.tuning import compat
from raysweep.tuning.private_ray import WORKER_ENVIRONMENT, start_private_ray

CONNECT_TIMEOUT_SECONDS = 5


@contextmanager
def ray_session(
    address: str | None = None, *, cpus: int | None = None, gpus: int | None = None, allows_runtime_env: bool = True
) -> Iterator[None]:
    """Connect this process to Ray for the duration of the block.

    Without `address`, start a private Ray instance with `cpus` and `gpus` (None: detect). With `address`, join that
    cluster. If the process is already connected, use that connection and leave it open. A private instance starts
    faster without `allows_runtime_env`, but then no task or actor may have a runtime environment.
    """
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(patch.dict(os.environ))
            _configure_driver(stack)
            if address is None:
                start_private_ray(stack, cpus, gpus, allows_runtime_env=allows_runtime_env)
            else:
                _join_cluster(stack, address)
        yield


def make_authentication_error(address: str) -> SweepError:
    return SweepError(
        f"The cluster at {address} rejected this machine's token. Copy the output of `ray get-auth-token` on the head "
        "node to ~/.ray/auth_token or RAY_AUTH_TOKEN, or set RAY_AUTH_MODE=disabled if the cluster has no token."
    )


def _configure_driver(stack: ExitStack) -> None:
    """Suppress Ray's output and its changes to this process until `stack` closes."""
    logger = logging.getLogger("ray")
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.ERROR)
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"ray(\.|$)")
    if not faulthandler.is_enabled():
        stack.callback(faulthandler.disable)
    compat.disable_driver_side_effects(stack)
    compat.preserve_tune_parameters(stack)


def _join_cluster(stack: ExitStack, address: str) -> None:
    if "://" in address:  # With ray://, the driver is on no node, so workers cannot copy from its cache.
        raise SweepError(
            "`run --address` takes HEAD:6379 or auto, on a node of the cluster. From any other machine, use "
            "`raysweep submit --address http://HEAD:8265`."
        )
    compat.reject_unresolved_address(stack, "the address names no running cluster. Omit it to run on this machine.")
    stack.callback(ray.shutdown)
    try:
        endpoint = urlsplit(f"//{address}")
        if endpoint.port is not None:
            # Ray retries an unreachable address for minutes.
            socket.create_connection((endpoint.hostname, endpoint.port), CONNECT_TIMEOUT_SECONDS).close()
        # Workers import the driver's copy of raysweep, whichever version they have installed.
        runtime_env = {"py_modules": [str(PACKAGE_DIRECTORY)], "env_vars": WORKER_ENVIRONMENT}
        ray.init(address=address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError as error:
        raise make_authentication_error(address) from error
    except Exception as error:
        raise SweepError(f"Cannot join the Ray cluster at {address!r}: {get_first_line(error)}") from error
