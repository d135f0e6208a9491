"""Tune a transformer on a table of your own, for classification, multi-label classification or regression.

    python -m raysweep.experiments.table --data TABLE.csv --set target=COLUMN

The problem type is inferred from the target. The result is compared with a linear model and with gradient boosting.
"""

from dataclasses import replace

from raysweep.cli import run_built_in
from raysweep.experiments import transformer_diabetes
from raysweep.tasks.tabular import TabularTask

experiment = replace(
    transformer_diabetes.experiment,
    name="table",
    task=TabularTask(problem_type=None, compare_baselines=True),
    data=None,
)

if __name__ == "__main__":
    run_built_in(experiment.name)
