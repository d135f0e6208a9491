from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import load_task, train_and_evaluate

from raysweep import ViTConfig, ViTTask
from raysweep.data.device_cache import CPU

CONFIG = ViTConfig(learning_rate=3e-3, batch_size=8)


@pytest.fixture
def float32_task(tiny_vit):
    return ViTTask(checkpoint=tiny_vit, precision="float32", augment=False)


def test_training_does_not_modify_the_shared_weights(float32_task, shapes):
    config = replace(CONFIG, trainable_blocks="all")
    loaded_task = load_task(replace(float32_task, augment=True), shapes, config)
    assert (
        train_and_evaluate(loaded_task, config)
        == train_and_evaluate(loaded_task, config)
        != train_and_evaluate(loaded_task, config, seed=1)
    )


def test_augmentation_changes_training_images_only(float32_task, shapes):
    config = replace(CONFIG, trainable_blocks="all")
    loaded_tasks = [load_task(replace(float32_task, augment=augment), shapes, config) for augment in (False, True)]
    for split, is_equal in (("train", False), ("validation", True)):
        original, augmented = (
            loaded_task.get_batch(config, split, np.arange(8), CPU)[0][0] for loaded_task in loaded_tasks
        )
        assert torch.equal(original, augmented) is is_equal


def test_mixed_precision_stays_close_to_float32(float32_task, shapes):
    losses = [
        train_and_evaluate(load_task(replace(float32_task, precision=precision), shapes, CONFIG), CONFIG)["loss"]
        for precision in ("mixed", "float32")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
