"""Every supported architecture, as a tiny random model."""

import io
import json
import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from ray import cloudpickle
from tiny import CLASSES, load_task, make_checkpoint, make_images, make_trainer, predict_validation

import raysweep
from raysweep import SweepError, ViTConfig, ViTTask
from raysweep.data.device_cache import CPU
from raysweep.models.backbones.adapters.vit import ViTBackbone
from raysweep.models.backbones.int8 import supports_int8

pytestmark = pytest.mark.usefixtures("single_thread")

CONFIG = ViTConfig(learning_rate=3e-3, batch_size=4)
BLOCK_COUNTS = {
    "vit": 3,
    "vit with a head": 3,
    "deit": 3,
    "dinov2": 3,
    "dinov2 with registers": 3,
    "siglip": 4,
    "siglip without pooling": 3,
    "naflex": 4,
    "clip": 3,
    "convnext": 2,
    "convnextv2": 3,
    "swin": 4,
    "resnet": 3,
    "efficientnet": 1,
    "timm vit": 3,
    "timm vit with normalized keys": 3,
    "timm eva": 3,
    "timm resnet": 4,
    "timm convnext": 4,
    "timm efficientnet": 4,
    "timm swin": 3,
}
"""1 means that the model has no shared trunk."""
RESIZED_FAMILIES = ["vit", "deit", "dinov2", "siglip", "naflex", "clip", "swin", "timm vit", "timm resnet"]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("images"), (("train", 4), ("validation", 2), ("test", 2)))


@pytest.fixture(scope="module")
def get_task(tmp_path_factory):
    @cache
    def make_task(family):
        return ViTTask(checkpoint=make_checkpoint(tmp_path_factory.mktemp("checkpoint"), family), precision="float32")

    return make_task


@pytest.fixture(scope="module")
def get_loaded_task(get_task, images):
    return cache(
        lambda family, image_size=None: load_task(replace(get_task(family), image_size=image_size), images, CONFIG)
    )


def list_validation_files(loaded_task, images):
    return [str(images / loaded_task.images.names[row]) for row in loaded_task.images.splits["validation"]]


def preprocess_files(processor, files):
    return processor([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("family", BLOCK_COUNTS)
def test_logits_and_gradients_match_the_plain_model(family, get_loaded_task, images):
    loaded_task = get_loaded_task(family)
    assert loaded_task.backbone.block_count == BLOCK_COUNTS[family]
    pixels = preprocess_files(loaded_task.backbone.preprocessing.processor, list_validation_files(loaded_task, images))
    for blocks in [1, 2, "all"] if BLOCK_COUNTS[family] > 1 else [1]:
        config = replace(CONFIG, trainable_blocks=blocks)
        model = loaded_task.build_model(config).eval()
        torch.nn.init.normal_(model.classifier.weight, generator=torch.Generator().manual_seed(0))
        plain_model = model.merge_into(loaded_task.checkpoint.build_classifier())
        (inputs,), _ = loaded_task.get_batch(config, "validation", np.arange(len(pixels)), CPU)
        actual, expected = model(inputs), plain_model(pixel_values=pixels).logits

        assert (actual - expected).norm() < 2e-3 * expected.norm()  # The trunk's output is stored as float16.
        torch.testing.assert_close(model.classifier(model.compute_features(inputs)), actual)
        if BLOCK_COUNTS[family] > 1:
            names, parameters = zip(*list(model.parts.named_parameters())[:-2], strict=True)
            plain_parameters = [plain_model.get_parameter(model.source_names[name]) for name in names]
            gradient, plain_gradient = (
                torch.nn.utils.parameters_to_vector(
                    part.contiguous()
                    for part in torch.autograd.grad(logits.square().sum(), leaves, materialize_grads=True)
                )
                for logits, leaves in ((actual, parameters), (expected, plain_parameters))
            )
            assert (gradient - plain_gradient).norm() < 2e-2 * plain_gradient.norm()


@pytest.mark.filterwarnings("ignore:In CPU autocast")
@pytest.mark.parametrize("family", [family for family, block_count in BLOCK_COUNTS.items() if block_count > 1])
def test_packed_weights_int8_and_bfloat16_stay_close_to_the_plain_model(family, get_loaded_task, monkeypatch):
    """Weights are packed in float32 and bfloat16 is emulated, so that this runs on any CPU."""
    checkpoint = get_loaded_task(family).checkpoint
    backbone, depth = checkpoint.backbone, BLOCK_COUNTS[family] - 1
    pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))

    def run_trunk(dtype):
        return backbone.build_trunk(checkpoint.build_classifier(), CPU, dtype)(pixels, [depth])[0].float()

    expected = run_trunk(None)
    assert (run_trunk(torch.float32) - expected).norm() < 1e-4 * expected.norm()
    if backbone.can_pack_weights and supports_int8(CPU):
        assert (run_trunk(torch.int8) - expected).norm() < 0.1 * expected.norm()
    monkeypatch.setattr(type(backbone), "can_pack_weights", False)
    assert (run_trunk(torch.bfloat16) - expected).norm() < 0.05 * expected.norm()

    def compute_training_features(is_bfloat16):
        model = backbone.build_trainable_model(checkpoint.build_classifier(), frozen_blocks=0, keep_tokens=None)
        for module in model.modules():  # The batch statistics of two values would amplify rounding errors.
            module.training = not isinstance(module, torch.nn.BatchNorm2d)
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_bfloat16):
            return model.compute_features(pixels)

    expected = compute_training_features(is_bfloat16=False)
    assert (compute_training_features(is_bfloat16=True) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("family", BLOCK_COUNTS)
def test_a_resumed_trial_equals_an_uninterrupted_one(family, get_task, get_loaded_task, images):
    loaded_task = get_loaded_task(family)
    uninterrupted = make_trainer(loaded_task, CONFIG)
    uninterrupted.train_until(uninterrupted.total_steps)
    interrupted = make_trainer(loaded_task, CONFIG)
    interrupted.train_until(2)
    torch.save(interrupted.state_dict(), state := io.BytesIO())

    reloaded_task = pickle.loads(cloudpickle.dumps(load_task(get_task(family), images, CONFIG)))  # As on a worker.
    assert reloaded_task.model_name == loaded_task.model_name
    resumed = make_trainer(reloaded_task, CONFIG)
    resumed.load_state_dict(torch.load(io.BytesIO(state.getvalue())))
    resumed.train_until(resumed.total_steps)
    assert resumed.model.classifier.weight.any()
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "blocks", "image_size"),
    [
        *((family, 1, None) for family in BLOCK_COUNTS),
        *((family, 2, 24) for family in RESIZED_FAMILIES),
        *((family, "all", None) for family in ("vit", "siglip", "timm resnet")),
    ],
)
def test_the_export_gives_the_same_outputs_in_a_pipeline(family, blocks, image_size, get_loaded_task, images, tmp_path):
    loaded_task, config = get_loaded_task(family, image_size), replace(CONFIG, trainable_blocks=blocks)
    trainer = make_trainer(loaded_task, config)
    assert not predict_validation(trainer).any(), "the head must be new"
    trainer.train_until(trainer.total_steps)
    trainer.evaluate_model()
    loaded_task.write_model(config, trainer.best_weights, tmp_path)

    expected = torch.from_numpy(predict_validation(trainer)).softmax(1)
    files = list_validation_files(loaded_task, images)
    results = transformers.pipeline("image-classification", model=str(tmp_path), trust_remote_code=False)(files)
    scores = [
        [next(entry["score"] for entry in result if entry["label"] == name) for name in CLASSES] for result in results
    ]
    torch.testing.assert_close(torch.tensor(scores), expected, atol=1e-3, rtol=0)
    assert "raysweep" not in (tmp_path / "config.json").read_text()
    predicted = raysweep.predict(tmp_path, *files)
    assert predicted["probability"].tolist() == pytest.approx(expected.max(1).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_the_classifier_reads_the_pretrained_pooled_output(family, get_task, get_loaded_task, images):
    loaded_task, checkpoint = get_loaded_task(family), get_task(family).checkpoint
    processor = transformers.AutoImageProcessor.from_pretrained(checkpoint)
    pixels = preprocess_files(processor, list_validation_files(loaded_task, images))
    expected = transformers.AutoModel.from_pretrained(checkpoint).vision_model(pixels).pooler_output
    (inputs,), _ = loaded_task.get_batch(CONFIG, "validation", np.arange(len(pixels)), CPU)
    actual = loaded_task.build_model(CONFIG).eval().compute_features(inputs)
    assert (actual - expected).norm() < 2e-3 * expected.norm()


def edit_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    ("family", "file_name", "settings", "image_size", "expected_message"),
    [
        ("vit", "config.json", {"model_type": "bert"}, None, r"\(bert\): transformers has no image classifier"),
        ("vit", "config.json", {"num_hidden_layers": 4}, None, "has no weights for 16 tensors"),
        ("vit", "config.json", {"model_type": "x", "auto_map": {"AutoConfig": "x.X"}}, None, "custom code"),
        ("vit", "config.json", {}, 3, "at least the checkpoint's patch size, 4"),
        ("vit", "preprocessor_config.json", {"do_resize": False}, None, "preserves the aspect ratio"),
        ("swin", "config.json", {}, 4, r"\(swin\) with image_size=4: "),
        ("siglip without pooling", "config.json", {"layer_norm_eps": 1.0}, None, "different features"),
        ("timm resnet", "config.json", {"architecture": "unknown_net"}, None, "'unknown_net' is not supported"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_before_decoding(
    family, file_name, settings, image_size, expected_message, images, tmp_path, monkeypatch
):
    checkpoint = make_checkpoint(tmp_path, family)
    edit_json(Path(checkpoint, file_name), **settings)
    monkeypatch.setattr("raysweep.data.images.dataset.read_images", None)
    with pytest.raises(SweepError, match=expected_message) as raised:
        load_task(ViTTask(checkpoint=checkpoint, image_size=image_size), images, CONFIG)
    assert "\n" not in str(raised.value)


def test_an_adapter_that_computes_other_features_is_refused(get_task, images, monkeypatch):
    monkeypatch.setattr(ViTBackbone, "pool_features", lambda _self, _block, _pooling, hidden: hidden[:, 0])
    with pytest.raises(SweepError, match="raysweep computes different features than transformers does"):
        load_task(get_task("vit"), images, CONFIG)
