"""`trunk_quantization="int8"`: approximate activations for training images, and exact ones for all others."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import load_task, make_images

from raysweep import SweepError, ViTConfig, ViTTask
from raysweep.config.progress import ignore_progress
from raysweep.config.settings import get_field_values
from raysweep.data.device_cache import CPU
from raysweep.data.sparse_cache import read_rows
from raysweep.models import activation_cache
from raysweep.models.backbones.int8 import Int8Linear, supports_int8
from raysweep.training.workers import InProcessWorkers

pytestmark = [
    pytest.mark.usefixtures("single_thread"),
    pytest.mark.skipif(not supports_int8(CPU), reason="int8 needs an x86 CPU with AVX2"),
]

CONFIG = ViTConfig(keep_tokens=1.0)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Validation and test are drawn, so they depend on the seed and are interleaved with the training rows."""
    return make_images(tmp_path_factory.mktemp("images"), (("train", 12),))


@pytest.fixture
def int8_task(tiny_vit, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path))
    return ViTTask(checkpoint=tiny_vit, precision="float32", trunk_quantization="int8")


def read_activations(task, source):
    """Return the activations or features of every row, as `source` computes them."""
    rows = np.arange(len(task.images.names))
    if source == "features":
        model = task.build_model_catalog(0).load_model(task.loader.first_name)
        model.compute_features(task.summary.sizes, [], InProcessWorkers(), ignore_progress)
        return torch.from_numpy(read_rows(model.features.array, rows))
    if source == "trunk pass":
        task.prepare_shared_data([CONFIG], InProcessWorkers(), ignore_progress)
    return task.activation_cache.load_activations(2, rows, CPU, 1.0).flatten(1).float()


def list_approximate_rows(actual, expected):
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.1
    return np.flatnonzero(errors > 1e-3).tolist()


@pytest.mark.parametrize("source", ["trunk pass", "features", "uncached"])
def test_only_training_rows_are_approximate_for_each_seed_in_one_cache(int8_task, images, source):
    tasks = [int8_task.load(str(images), defaults=CONFIG, seed=seed, progress=ignore_progress) for seed in (0, 1)]
    assert np.isin(tasks[1].images.splits["validation"], tasks[0].images.splits["train"]).any()
    activations = [read_activations(task, source) for task in tasks]
    exact_task = load_task(replace(int8_task, trunk_quantization=None), images, CONFIG, prepare=False)
    expected = read_activations(exact_task, source)
    for task, actual in zip(tasks, activations, strict=True):
        assert list_approximate_rows(actual, expected) == task.images.splits["train"].tolist()


def test_a_refit_reuses_the_cache_in_which_held_out_rows_are_exact(int8_task, images):
    task = load_task(int8_task, images, CONFIG, prepare=False)
    expected = read_activations(load_task(replace(int8_task, trunk_quantization=None), images, CONFIG), "trunk pass")
    actual = read_activations(task.merge_splits(), "trunk pass")
    assert list_approximate_rows(actual, expected) == task.images.splits["train"].tolist()
    assert task.activation_cache.get_array(2).is_ready


@pytest.mark.parametrize("capabilities", [{"neon": True}, {"avx2": True, "amx_bf16": True}], ids=["arm", "bfloat16"])
def test_other_devices_use_the_exact_trunk(int8_task, images, capabilities, monkeypatch):
    task, dtypes = load_task(replace(int8_task, precision="mixed"), images, CONFIG, prepare=False), set()
    get_trunk = activation_cache._get_trunk
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(
        activation_cache,
        "_get_trunk",
        lambda checkpoint, device, dtype: dtypes.add(dtype) or get_trunk(checkpoint, device, None),
    )
    read_activations(task, "uncached")
    assert dtypes == {torch.bfloat16 if "amx_bf16" in capabilities else None}
    assert not supports_int8(torch.device("cuda"))


def test_the_setting_is_validated_and_absent_from_a_run_without_it():
    assert "trunk_quantization" not in get_field_values(ViTTask())
    with pytest.raises(SweepError, match="trunk_quantization must be int8 or none, not 'int4'"):
        ViTTask(trunk_quantization="int4")


@torch.no_grad()
def test_outlier_tokens_and_channels_leave_the_other_outputs_accurate():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 48), torch.randn(2, 9, 256)
    inputs[..., 5] *= 100
    layer.weight[:, 5] = 0
    inputs[0, 0], inputs[0, 1] = 1000 * inputs[0, 0], 0
    actual, expected = Int8Linear(layer)(inputs), layer(inputs)
    assert (actual[1] - expected[1]).norm() < 0.1 * expected[1].norm()
    assert torch.equal(actual[0, 1], layer.bias)
    torch.testing.assert_close(Int8Linear(layer)(inputs[1:]), actual[1:])


@torch.no_grad()
def test_the_largest_products_do_not_saturate():
    layer = torch.nn.Linear(65, 16, bias=False)  # An odd width isn't rotated.
    torch.nn.init.ones_(layer.weight)
    inputs = torch.tensor([[1.0], [-1.0]]).expand(2, 65)
    torch.testing.assert_close(Int8Linear(layer)(inputs), layer(inputs))
