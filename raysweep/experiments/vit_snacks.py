"""Fine-tune ViT-Base on 20 kinds of snack.

    python -m raysweep.experiments.vit_snacks [--data DIRECTORY]

The defaults, learning rates and batch sizes are those of the published sweep. Its weight decay range ended at 0.5,
but a single trainable block benefits from larger values. docs/benchmarks.md has the scores and run times.
"""

from raysweep.cli import run_built_in
from raysweep.config.domains import loguniform, ordered, uniform
from raysweep.config.experiment import Experiment
from raysweep.tasks.image import ViTConfig, ViTTask

experiment = Experiment(
    name="vit_snacks",
    task=ViTTask(),
    data="Matthijs/snacks",
    space=ViTConfig(
        learning_rate=loguniform(1e-5, 1e-3),
        batch_size=ordered(8, 16, 32, 64),
        weight_decay=uniform(0.0, 8.0, step=0.5),
    ),
    defaults=ViTConfig(learning_rate=5e-5, batch_size=8, weight_decay=0.0),
    trials=20,
    epochs=6,
)

if __name__ == "__main__":
    run_built_in(experiment.name)
