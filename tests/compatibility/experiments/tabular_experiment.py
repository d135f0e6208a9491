"""A tabular sweep with early stopping, derived hyperparameters and baselines."""

from raysweep import Experiment, TabularConfig, TabularTask, loguniform, ordered

experiment = Experiment(
    name="tabular",
    task=TabularTask(),
    space=TabularConfig(nhead=2, layers=1, batch_size=ordered(16, 32), learning_rate_mult=loguniform(1.0, 30.0)),
    epochs=6,
    patience=3,
)
