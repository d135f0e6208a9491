"""Select a pretrained backbone for your own images, and fine-tune it with the search space of vit_snacks.

python -m raysweep.experiments.vit --data DIRECTORY
"""

from dataclasses import replace

from raysweep.cli import run_built_in
from raysweep.experiments import vit_snacks
from raysweep.tasks.image import ViTTask

experiment = replace(vit_snacks.experiment, name="vit", task=ViTTask(checkpoint="auto"), data=None)

if __name__ == "__main__":
    run_built_in(experiment.name)
