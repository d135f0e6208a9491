"""The entry point of a submitted job on the head node: `python -m raysweep.cli.job`."""

import sys

from raysweep.cli.commands import run_with_exit_code
from raysweep.cli.launch import launch_sweep
from raysweep.cluster.job import accept_request


def run_job() -> None:
    request = accept_request()
    launch_sweep(request.target, request.options)


if __name__ == "__main__":
    sys.exit(run_with_exit_code(run_job))
