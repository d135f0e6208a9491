"""Tune a transformer regressor on scikit-learn's Diabetes, or on a table of your own. It needs no download.

    python -m raysweep.experiments.transformer_diabetes [--data TABLE.csv --set target=COLUMN]

The space is sized for tables of hundreds to thousands of rows. On Diabetes, expect ridge regression's score.
"""

from raysweep.cli import run_built_in
from raysweep.config.domains import choice, loguniform, ordered, uniform
from raysweep.config.experiment import Experiment
from raysweep.tasks.tabular import TabularConfig, TabularTask

experiment = Experiment(
    name="transformer_diabetes",
    task=TabularTask(),
    data="sklearn:diabetes",
    space=TabularConfig(
        nhead=ordered(2, 4, 8),
        layers=ordered(1, 2, 3),
        d_model_mult=ordered(4, 8),
        dim_feedforward_mult=ordered(2, 4),
        dropout=uniform(0.01, 0.1),
        batch_size=ordered(32, 64, 128),
        optimizer=choice("adadelta", "adagrad", "adam", "adamax"),
        learning_rate_mult=loguniform(0.3, 10.0),
    ),
    trials=40,
    epochs=45,
    patience=15,
)

if __name__ == "__main__":
    run_built_in(experiment.name)
