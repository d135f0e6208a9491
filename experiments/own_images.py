"""Fine-tune ViT on your own images, with a custom search space.

raysweep run experiments/own_images.py --data DIRECTORY
"""

from raysweep import Experiment, ViTConfig, ViTTask, choice, loguniform, ordered, uniform

experiment = Experiment(
    task=ViTTask(checkpoint="google/vit-base-patch16-224-in21k"),
    space=ViTConfig(
        learning_rate=loguniform(3e-5, 1e-3),
        batch_size=ordered(16, 32, 64),
        weight_decay=uniform(0.0, 0.5),
        label_smoothing=choice(0.0, 0.1),
    ),
    metric="f1",
    trials=30,
    epochs=8,
)
