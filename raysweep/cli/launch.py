"""Running the pipeline with terminal output."""

import os
import time
from typing import TYPE_CHECKING, Any

from raysweep.cli.streams import tolerate_closed_streams
from raysweep.config.experiment import Experiment
from raysweep.config.options import Options
from raysweep.sweep.shutdown import ShutdownController

if TYPE_CHECKING:
    from raysweep.report.run import Run
    from raysweep.sweep.planning.forecast import Forecast


def launch_sweep(source: Experiment[Any] | str | os.PathLike[str], options: Options) -> "Run | Forecast":
    start_time = time.time()  # The budget includes the imports.
    with ShutdownController() as shutdown, tolerate_closed_streams():
        from raysweep.cli.terminal import Terminal
        from raysweep.sweep.pipeline import run_pipeline

        with Terminal() as terminal:
            return run_pipeline(source, options, terminal, shutdown, start_time=start_time)


def launch_refit(
    run: "Run | str | os.PathLike[str]",
    data: str | os.PathLike[str] | None,
    experiment: Experiment[Any] | str | os.PathLike[str] | None,
) -> str:
    from raysweep.cli.terminal import Terminal
    from raysweep.storage.reader import StoredRun, load_run, read_run

    stored = (read_run(run.store) or run) if isinstance(run, StoredRun) else load_run(run)
    from raysweep.sweep.refit import refit_run  # This import takes seconds, so it follows the check of `run`.

    with tolerate_closed_streams(), Terminal() as terminal:
        return refit_run(stored, terminal, data=data, experiment=experiment)
