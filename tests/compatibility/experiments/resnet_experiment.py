"""A ResNet sweep with a refine stage and no confirmation."""

from raysweep import Experiment, Refine, ResNetConfig, ResNetTask, choice, loguniform

experiment = Experiment(
    name="resnet",
    task=ResNetTask(depth=8, image_size=8, shift=1, precision="float32"),
    data="images",
    space=ResNetConfig(learning_rate=loguniform(1e-3, 0.1), optimizer=choice("momentum", "adam"), batch_size=12),
    trials=3,
    epochs=2,
    refine=Refine(trials=2, epochs=4),
    seeds=0,
)
