"""Building an experiment from a training function and a search space."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raysweep.config.dict_config import count_grid_searches
from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment, ImplicitEpochs
from raysweep.config.options import OptionArguments, Options
from raysweep.config.ray_tune import get_requested_resources
from raysweep.tasks.loop import LoopTask, get_function_name, list_train_arguments

DEFAULT_METRIC = "value"


class RunArguments(OptionArguments, total=False):
    """The keyword arguments of `raysweep.run`. These fields of `LoopTask` and `Experiment` apply only to a function."""

    space: Any
    test: Callable[..., Any] | None
    defaults: Any
    name: str
    prune: bool
    patience: int | None
    constraint: Callable[[Any], bool] | None
    callbacks: Sequence[Any]


def build_function_experiment(
    function: Callable[..., Any], arguments: Mapping[str, Any], options: Options
) -> tuple[Experiment[Any], Options]:
    """Return the experiment, and `options` with the resources that `tune.with_resources` requested."""
    if inspect.isclass(function):
        raise SweepError(f"The class {function.__name__} cannot be run. Pass a function that trains and reports.")
    if "space" not in arguments or options.mode is None or callable(options.metric):
        raise SweepError(
            "A function needs space, mode and the name of its metric, as in "
            'run(train, space={"lr": loguniform(1e-5, 1e-2)}, metric="loss", mode="min").'
        )
    fields = dict(arguments)
    task: LoopTask[Any] = LoopTask(
        train=function, metric=options.metric or DEFAULT_METRIC, mode=options.mode, test=fields.pop("test", None)
    )
    fields.setdefault("name", re.sub(r"\W", "", get_function_name(task.train)))
    if options.epochs is None and "trial" not in list_train_arguments(task.train):
        fields |= {"epochs": ImplicitEpochs(1), "prune": False}
    experiment = Experiment(task=task, **fields)
    if 0 < count_grid_searches(arguments["space"]) == len(experiment.search_space.domains):
        experiment = replace(experiment, searcher="grid")
    resources = get_requested_resources(function)
    if options.cpus_per_trial is None and "CPU" in resources:
        options = replace(options, cpus_per_trial=math.ceil(resources["CPU"]))
    if options.gpus_per_trial is None and resources:
        options = replace(options, gpus_per_trial=resources.get("GPU", 0))
    return experiment, options
