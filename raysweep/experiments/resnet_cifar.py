"""Search coarse to fine for ResNet-32 on CIFAR-10.

    python -m raysweep.experiments.resnet_cifar [--data DIRECTORY]

The sizes are the published ones. Without a GPU the refine stage is reduced to fit about an hour.
"""

from raysweep.cli import run_built_in
from raysweep.config.domains import choice, loguniform
from raysweep.config.experiment import Experiment, Refine
from raysweep.tasks.resnet import ResNetConfig, ResNetTask

experiment = Experiment(
    name="resnet_cifar",
    task=ResNetTask(depth=32),
    data="uoft-cs/cifar10",
    space=ResNetConfig(learning_rate=loguniform(1e-3, 10.0), optimizer=choice("momentum", "adam", "rmsprop")),
    defaults=ResNetConfig(learning_rate=0.1, optimizer="momentum"),
    trials=20,
    epochs=2,
    refine=Refine(trials=10, epochs=100),
)

if __name__ == "__main__":
    run_built_in(experiment.name)
