"""A ViT sweep that deepens from 1 block to all 3, then searches a narrowed space.

The narrowed search needs a budget. The space is discrete, so that search ends when the space is exhausted and its
trials do not depend on timing.
"""

from raysweep import Experiment, ViTConfig, ViTTask, ordered

experiment = Experiment(
    name="vit",
    task=ViTTask(checkpoint="checkpoint", augment=False, precision="float32"),
    data="images",
    space=ViTConfig(learning_rate=ordered(0.002, 0.004, 0.008), batch_size=ordered(4, 6, 9)),
    defaults=ViTConfig(learning_rate=0.002, batch_size=9),
    trials=5,
    metric="loss",
)
