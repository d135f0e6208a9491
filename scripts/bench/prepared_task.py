"""An experiment's task, loaded for training in this process."""

from typing import Any

import torch

from raysweep import Experiment
from raysweep.config.progress import ignore_progress
from raysweep.tasks.trainable import TrainableTask
from raysweep.training.workers import InProcessWorkers


def prepare_task(
    experiment: Experiment[Any], data: str | None, device: torch.device
) -> tuple[Experiment[Any], TrainableTask[Any]]:
    """Return `experiment` adapted to its data, and its task with the data that its defaults need."""
    defaults = experiment.search_space.build_config(experiment.default_values)
    task = experiment.task.load(data or experiment.data, defaults=defaults, seed=0, progress=ignore_progress)
    assert isinstance(task, TrainableTask), "a LoopTask doesn't use raysweep's trainer"
    task.prepare_shared_data([defaults], InProcessWorkers(device), ignore_progress)
    return task.adapt_experiment(experiment), task
