"""The Python interface. Each function imports the heavy libraries that it needs."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Unpack, cast

from raysweep.cli.launch import launch_refit, launch_sweep
from raysweep.config.errors import SweepError, make_unknown_name_error
from raysweep.config.experiment import Experiment
from raysweep.config.options import OptionArguments, Options
from raysweep.tasks.loop.function import RunArguments, build_function_experiment

if TYPE_CHECKING:
    import pandas as pd

    from raysweep.report.run import Run
    from raysweep.sweep.planning.forecast import Forecast


ExperimentSource = Experiment[Any] | str | os.PathLike[str] | Callable[..., Any]


def run(experiment: ExperimentSource, **options: Unpack[RunArguments]) -> "Run":
    """Run or resume a sweep, and return its results.

    `experiment` is an `Experiment`, the name of a built-in one, a Python file, or a training function, which needs
    `space`, `metric` and `mode`. The other `options` are those of the command line.
    """
    return cast("Run", _launch_experiment(experiment, options, dry_run=False))


def forecast(experiment: ExperimentSource, **options: Unpack[RunArguments]) -> "Forecast":
    """Return the plan and the expected duration of `run`. Like --dry-run, this writes no run directory."""
    return cast("Forecast", _launch_experiment(experiment, options, dry_run=True))


def load(run: str | os.PathLike[str]) -> "Run":
    """Open a finished or unfinished run from a directory or a URI."""
    from raysweep.report.run import Run

    return Run.from_location(run)


def refit(
    run: "Run | str | os.PathLike[str]",
    *,
    data: str | os.PathLike[str] | None = None,
    experiment: Experiment[Any] | str | os.PathLike[str] | None = None,
) -> str:
    """Train the winner of a finished run on all labeled data, and return the location of that model, RUN/refit.

    `data` is the run's data if it has moved. `experiment` supplies the code of a `TorchTask`.
    """
    return launch_refit(run, data, experiment)


def predict(model: "str | os.PathLike[str] | Run", *inputs: Any, all_probabilities: bool = False) -> "pd.DataFrame":
    """Load the model of a run, or a model directory, and return `Predictor.predict` of `inputs`."""
    from raysweep.inference.predictor import Predictor

    if not inputs:
        raise SweepError("predict needs at least one input after the model.")
    return Predictor(model).predict(inputs[0] if len(inputs) == 1 else inputs, all_probabilities=all_probabilities)


def _launch_experiment(source: ExperimentSource, arguments: Mapping[str, Any], *, dry_run: bool) -> "Run | Forecast":
    for name in arguments:
        if name not in RunArguments.__annotations__:
            raise make_unknown_name_error("option", name, RunArguments.__annotations__)
    fields = {name: value for name, value in arguments.items() if name not in OptionArguments.__annotations__}
    options = Options(**{name: value for name, value in arguments.items() if name not in fields}, dry_run=dry_run)
    if callable(source):
        return launch_sweep(*build_function_experiment(source, fields, options))
    if fields:
        raise SweepError(f"The option {min(fields)!r} applies only to a training function. Set it in the experiment.")
    return launch_sweep(source, options)
