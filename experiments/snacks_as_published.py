"""The snacks sweep exactly as published: random search, one epoch, all blocks, no pruning. It needs a GPU.

    raysweep run experiments/snacks_as_published.py --trials 20 --epochs 1

The two options prevent the planner from reducing the sweep to one hour. The published runs used transformers.Trainer,
which has no warm-up by default. raysweep adds the defaults as trial 0 and initializes the head to zero.
"""

from raysweep import Experiment, ViTConfig, ViTTask, loguniform, ordered, uniform

experiment = Experiment(
    task=ViTTask(augment=True),
    data="Matthijs/snacks",
    space=ViTConfig(
        learning_rate=loguniform(1e-5, 1e-3),
        batch_size=ordered(8, 16, 32, 64),
        weight_decay=uniform(0.0, 0.5, step=0.1),
        warmup=0.0,
        trainable_blocks="all",
    ),
    searcher="random",
    prune=False,
    trials=20,
    epochs=1,
)
