"""A client for the Ray Jobs API that raises one-line errors."""

import asyncio
import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus

from raysweep.config.errors import SweepError, get_first_line
from raysweep.tuning.compat import create_job_client
from raysweep.tuning.runtime import make_authentication_error

CONNECT_TIMEOUT_SECONDS = 10
REQUEST_TIMEOUT_SECONDS = 120
# By default Ray kills a stopped job 3 s after SIGTERM, before it can save the tables and the best model.
JOB_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}


class JobClient:
    """Ray's client loads the token and sends it in a header, so raysweep never reads it."""

    def __init__(self, address: str) -> None:
        url = urlsplit(address)
        # For any other scheme, Ray joins the cluster as a driver to look up the dashboard's address.
        if url.scheme not in ("http", "https") or url.username:
            raise SweepError("submit takes the cluster's dashboard as --address, in the form http://HEAD:8265.")
        self.address = address
        # This variable, and then RAY_ADDRESS, take precedence over the client's argument.
        with (
            patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address),
            self._convert_errors(
                "No Ray dashboard responds", "Check that the cluster is running and its port is forwarded."
            ),
        ):
            self.client = create_job_client(address, _get_timeout_seconds)

    def submit_job(self, command: str, directory: Path, *, name: str) -> str:
        """Upload `directory`, run `command` in it, and return the job ID."""
        runtime_env = {"working_dir": str(directory), "env_vars": JOB_ENVIRONMENT}
        with self._convert_errors("Cannot submit the job", "See the dashboard's log for details."):
            return str(self.client.submit_job(entrypoint=command, runtime_env=runtime_env, metadata={"job_name": name}))

    def format_commands(self, job_id: str) -> str:
        subcommands = ("status", "logs --follow", "stop")
        return "\n".join(f"  ray job {name} --address {shlex.quote(self.address)} {job_id}" for name in subcommands)

    def wait_for_job(self, job_id: str, *, detach_after: str | None) -> int:
        """Stream the job's log and return its exit code, or 0 as soon as the log contains `detach_after`."""
        with self._convert_errors("Lost the connection to the cluster", f"Job {job_id} may still be running."):
            if asyncio.run(self._stream_log(job_id, detach_after)):
                return 0
            job_info = self.client.get_job_info(job_id)
        if job_info.status == JobStatus.STOPPED:
            print("The job was stopped. Submit the same command to resume.")
            return 128 + signal.SIGINT
        if not job_info.status.is_terminal():
            raise SweepError(f"The cluster closed the log stream. Job {job_id} is still running.")
        if job_info.driver_exit_code is None:
            raise SweepError(f"Job {job_id} failed: {' '.join(str(job_info.message).split())}")
        exit_code = int(job_info.driver_exit_code)
        return exit_code if exit_code >= 0 else 128 - exit_code

    async def _stream_log(self, job_id: str, detach_after: str | None) -> bool:
        """Return whether streaming stopped at `detach_after`."""
        async with aclosing(self.client.tail_job_logs(job_id)) as log:
            async for lines in log:
                print(lines, end="", flush=True)
                if detach_after is not None and detach_after in lines:
                    return True
        return False

    @contextmanager
    def _convert_errors(self, summary: str, hint: str) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise make_authentication_error(self.address) from error
        except BrokenPipeError:  # This process's stdout was closed, which is not a cluster error.
            raise
        except (OSError, RuntimeError, aiohttp.ClientError) as error:
            raise SweepError(f"{summary} at {self.address} ({get_first_line(error).rstrip('.')}). {hint}") from error


def _get_timeout_seconds(endpoint: str) -> float:
    """Ray's client requests /api/version first. Later requests may upload the code."""
    return CONNECT_TIMEOUT_SECONDS if endpoint == "/api/version" else REQUEST_TIMEOUT_SECONDS
