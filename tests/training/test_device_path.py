"""The GPU code path, run on PyTorch's meta device, whose tensors cannot be read or combined with CPU tensors."""

import numpy as np
import pytest
import torch
from tiny import load_task

from raysweep import ResNetConfig, ResNetTask, TabularConfig, TabularTask, ViTConfig, ViTTask
from raysweep.data import device_cache
from raysweep.data.device_cache import CPU

META = torch.device("meta")


@pytest.fixture(autouse=True)
def reset_device_cache():
    yield
    device_cache.clear_device_cache()
    device_cache._evicted_arrays.clear()


@pytest.mark.parametrize("fits_in_memory", [True, False])
@pytest.mark.parametrize("case", ["cached trunk", "all blocks", "resnet", "table"])
def test_a_batch_reaches_the_device_and_is_never_read_back(case, fits_in_memory, tiny_vit, shapes, monkeypatch):
    monkeypatch.setattr(device_cache, "get_memory_limit_bytes", lambda device: 1e9 if fits_in_memory else 1e3)
    task, data, config = {
        "cached trunk": (ViTTask(checkpoint=tiny_vit), shapes, ViTConfig(keep_tokens=0.5)),
        "all blocks": (ViTTask(checkpoint=tiny_vit), shapes, ViTConfig(trainable_blocks="all")),
        "resnet": (ResNetTask(depth=8), shapes, ResNetConfig()),
        "table": (TabularTask(), "sklearn:diabetes", TabularConfig()),
    }[case]
    loaded_task = load_task(task, data, config)
    inputs, targets = loaded_task.get_batch(config, "train", np.arange(6), META)
    cpu_inputs, _ = loaded_task.get_batch(config, "train", np.arange(6), CPU)
    assert {tensor.device for tensor in (*inputs, targets)} == {META}
    assert [tensor.shape for tensor in inputs] == [tensor.shape for tensor in cpu_inputs]
    assert bool(device_cache.get_device_cache_bytes()) is (fits_in_memory and case != "table")


def test_only_one_array_stays_on_the_device(tiny_vit, shapes, monkeypatch):
    monkeypatch.setattr(device_cache, "get_memory_limit_bytes", lambda device: 1e9)
    loaded_task = load_task(ViTTask(checkpoint=tiny_vit), shapes, ViTConfig())
    pixels, (_, activations) = loaded_task.images.pixels, loaded_task.get_cached_arrays(ViTConfig())
    assert device_cache.get_device_array(pixels, META) is device_cache.get_device_array(pixels, META)
    device_cache.get_device_array(activations, META)
    assert device_cache.get_device_cache_bytes() == activations.open_memmap().nbytes
