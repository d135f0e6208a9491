"""Fine-tune ViT-Base to tell healthy bean leaves from two diseases.

    python -m raysweep.experiments.vit_beans [--data DIRECTORY]

The defaults are the published run's, which has no augmentation. docs/benchmarks.md has the scores.
"""

from dataclasses import replace

from raysweep.cli import run_built_in
from raysweep.experiments import vit_snacks
from raysweep.tasks.image import ViTConfig, ViTTask

experiment = replace(
    vit_snacks.experiment,
    name="vit_beans",
    task=ViTTask(augment=False),
    data="AI-Lab-Makerere/beans",
    defaults=ViTConfig(learning_rate=2e-4, batch_size=16),
)

if __name__ == "__main__":
    run_built_in(experiment.name)
