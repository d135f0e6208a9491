"""A LoopTask sweep with a conditional hyperparameter, a failed trial and a diverged trial."""

import math
from dataclasses import dataclass

from raysweep import Experiment, LoopTask, Trial, choice, loguniform, only_if, uniform


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 0.01
    solver: str = "plain"
    momentum: float = 0.0


def train_model(config: Config, trial: Trial) -> None:
    if config.solver == "failing":
        return  # A trial that never reports fails. An exception would store this file's absolute path in its record.
    step_size = config.learning_rate * (1 + config.momentum)
    for epoch in range(1, trial.epochs + 1):
        loss = math.exp(-step_size * epoch) + trial.seed % 7 / 1000
        trial.report(loss=math.nan if config.solver == "diverging" else loss)


experiment = Experiment(
    name="loop",
    task=LoopTask(train=train_model, metric="loss", mode="min"),
    space=Config(
        learning_rate=loguniform(1e-3, 1.0),
        solver=choice("plain", "momentum", "failing", "diverging"),
        momentum=only_if(uniform(0.5, 0.9), solver="momentum"),
    ),
    trials=8,
    epochs=3,
    seeds=2,
)
