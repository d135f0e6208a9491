"""Loading the task of a stored run again, with a check that its data, model and code are unchanged."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from raysweep.config.discovery import find_experiment
from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment
from raysweep.config.space import Values
from raysweep.config.task import Task
from raysweep.storage.reader import StoredRun
from raysweep.sweep.reporter import Reporter
from raysweep.tasks.image import ViTConfig, ViTTask
from raysweep.tasks.resnet import ResNetConfig, ResNetTask
from raysweep.tasks.tabular import TabularConfig, TabularTask
from raysweep.tasks.trainable import METRIC_DIGEST_NAME, TrainableTask

BUILT_IN_TASKS: dict[str, tuple[type[Task[Any]], type]] = {
    "ViTTask": (ViTTask, ViTConfig),
    "ResNetTask": (ResNetTask, ResNetConfig),
    "TabularTask": (TabularTask, TabularConfig),
}


def reload_task(
    run: StoredRun,
    values: Values,
    reporter: Reporter,
    *,
    data: str | os.PathLike[str] | None,
    source: Experiment[Any] | str | os.PathLike[str] | None,
) -> tuple[TrainableTask[Any], Any]:
    """Return the loaded task, and the configuration with `values`. `data` and `source` replace the recorded ones."""
    stored = run.metadata.experiment
    if not run.metadata.data.sizes:
        raise SweepError(f"{run.location} ran your own training loop, whose data raysweep doesn't split or merge.")
    experiment = _find_experiment(run, values, source)
    try:
        task = replace(experiment.task, **stored.task_settings)
        selected = {name: value for name, value in values.items() if name == task.model_field}
        default_values = experiment.default_values | stored.fixed | stored.defaults | selected
        defaults, config = map(experiment.search_space.build_config, (default_values, values))
    except TypeError as error:
        raise SweepError(f"The experiment doesn't have the settings of {run.location}: {error}.") from error
    location = stored.data if data is None else os.fspath(data)
    try:
        loaded_task = task.load(location, defaults=defaults, seed=run.metadata.seed, progress=reporter.update_progress)
    except SweepError as error:
        if data is None and location and not Path(location).expanduser().exists():
            raise SweepError(f"{error} If the run's data has moved, pass its new location as --data.") from error
        raise
    earlier_task = loaded_task.build_format_1_task()
    if earlier_task and earlier_task.model_name == run.metadata.identity["the model"]:
        loaded_task = earlier_task
    if changes := _list_changes(run, loaded_task):
        raise SweepError(
            f"The scores of {run.location} don't apply, because these have changed since it ran: {', '.join(changes)}. "
            "Restore them, or run a new sweep."
        )
    loaded_task.set_default_adjustment(stored.metric)
    return loaded_task, config


def _find_experiment(
    run: StoredRun, values: Values, source: Experiment[Any] | str | os.PathLike[str] | None
) -> Experiment[Any]:
    """Return an experiment with the run's task type, whose configurations have the fields of `values`."""
    task_type = run.metadata.experiment.task_type
    if source is None and task_type in BUILT_IN_TASKS:
        task_class, config_class = BUILT_IN_TASKS[task_type]
        if values.keys() <= {field.name for field in fields(config_class)}:
            return Experiment(task=task_class(), space=config_class())
    if source is None:
        # A run directory may come from someone else, so the file in its command is never executed implicitly.
        raise SweepError(
            f"{run.location} trained your own code, which isn't stored in the run. Pass the file that defines the "
            "experiment as --experiment FILE.py, or call raysweep.refit(run, experiment=experiment). "
            f"The run's command was {run.metadata.command!r}."
        )
    experiment = source if isinstance(source, Experiment) else find_experiment(os.fspath(source))
    if (given_type := type(experiment.task).__name__) != task_type:
        raise SweepError(f"The experiment has a {given_type}, but {run.location} ran a {task_type}.")
    return experiment


def _list_changes(run: StoredRun, task: TrainableTask[Any]) -> list[str]:
    metadata = run.metadata
    changes = ["the data"] if task.summary.fingerprint != metadata.data.fingerprint else []
    selection = metadata.progress.selection
    expected = selection.get_entry(selection.winner).digest if selection and selection.winner else None
    if task.model_name != (expected or metadata.identity["the model"]):
        changes.append("the model")
    if metadata.input_digests is not None:
        changed_digests = metadata.input_digests.items() ^ task.input_digests.items()
        changes += sorted({name for name, _ in changed_digests} - {METRIC_DIGEST_NAME})  # No metric is computed.
    return changes
