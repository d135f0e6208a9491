"""The published space for a transformer on Diabetes, searched by kriging with no pruning.

    raysweep run experiments/diabetes_as_published.py --budget 30m

Its largest model has 50M parameters, for 442 rows, and needs a GPU. The range of `learning_rate_mult` and the trial
and epoch counts are raysweep's. `patience` is fixed here, whereas the published sweep searches it.
"""

from raysweep import Experiment, TabularConfig, TabularTask, choice, loguniform, ordered, uniform

experiment = Experiment(
    task=TabularTask(),
    data="sklearn:diabetes",
    space=TabularConfig(
        nhead=ordered(2, 4, 8, 16),
        layers=ordered(2, 4, 8, 16),
        d_model_mult=ordered(2, 4, 8, 16, 32),
        dim_feedforward_mult=ordered(2, 4),
        dropout=uniform(0.01, 0.1),
        batch_size=ordered(32, 64, 128, 256),
        optimizer=choice("adadelta", "adagrad", "adam", "adamax"),
        learning_rate_mult=loguniform(0.1, 10.0),
    ),
    searcher="kriging",
    prune=False,
    trials=20,
    epochs=64,
    patience=16,
)
