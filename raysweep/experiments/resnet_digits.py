"""Train a small ResNet on scikit-learn's Digits. It needs no download and takes about a minute.

python -m raysweep.experiments.resnet_digits
"""

from raysweep.cli import run_built_in
from raysweep.config.domains import choice, loguniform
from raysweep.config.experiment import Experiment
from raysweep.tasks.resnet import ResNetConfig, ResNetTask

experiment = Experiment(
    name="resnet_digits",
    task=ResNetTask(depth=8, image_size=16, shift=1, flip=False),
    data="sklearn:digits",
    space=ResNetConfig(learning_rate=loguniform(1e-3, 1.0), optimizer=choice("momentum", "adam"), batch_size=64),
    trials=12,
    epochs=12,
)

if __name__ == "__main__":
    run_built_in(experiment.name)
