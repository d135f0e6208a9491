"""Tiny checkpoints and datasets, and helpers that train without Ray."""

import json

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import save_file

from raysweep import TabularConfig, TabularTask
from raysweep.config.objective import Objective
from raysweep.config.progress import ignore_progress
from raysweep.data.device_cache import CPU
from raysweep.training.trainer import Trainer, predict_split
from raysweep.training.workers import InProcessWorkers

MSE = Objective(metric="mse", mode="min")
ACCURACY = Objective(metric="accuracy", mode="max")
CLASSES = ["<script>x<script>", "=1+1", "hot dog"]
TABLE_OFFSET = 1e9
TIMM_VIT_OPTIONS = {"img_size": 32, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 4}
TIMM_MODELS = {
    "timm vit": ("vit_tiny_patch16_224", TIMM_VIT_OPTIONS | {"reg_tokens": 2, "init_values": 0.5}),
    "timm vit with normalized keys": ("vit_tiny_patch16_224", TIMM_VIT_OPTIONS | {"qk_norm": True}),
    "timm eva": ("eva02_tiny_patch14_224", TIMM_VIT_OPTIONS),
    "timm resnet": ("resnet18", {"layers": [1, 1, 1, 1], "channels": [8, 8, 16, 16]}),
    "timm convnext": ("convnext_atto", {"depths": [1, 1, 1, 1], "dims": [8, 8, 16, 16]}),
    "timm efficientnet": ("test_efficientnet", {}),
    "timm swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 32, "embed_dim": 8, "depths": [1, 2], "num_heads": [1, 2], "window_size": 2},
    ),
}


def make_checkpoint(directory, architecture):
    import transformers as hf

    torch.manual_seed(0)
    if architecture in TIMM_MODELS:
        return make_timm_checkpoint(directory, *TIMM_MODELS[architecture])
    transformer_options = {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "image_size": 32,
        "patch_size": 4,
    }
    encoder_options = transformer_options | {"intermediate_size": 70, "initializer_range": 0.2}
    text_options = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 8}
    text_options |= {"vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3}
    crop_processor = hf.ConvNextImageProcessor(size={"shortest_edge": 32})
    model, processor = {
        "vit": lambda: (
            hf.ViTModel(hf.ViTConfig(**transformer_options, intermediate_size=64, initializer_range=0.2)),
            hf.ViTImageProcessor(size={"height": 32, "width": 32}),
        ),
        "vit with a head": lambda: (
            hf.ViTForImageClassification(
                hf.ViTConfig(**transformer_options, intermediate_size=64, num_labels=3, qkv_bias=False)
            ),
            hf.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6]),
        ),
        "dinov2": lambda: (
            hf.Dinov2Model(hf.Dinov2Config(**transformer_options)),
            hf.BitImageProcessor(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}),
        ),
        "resnet": lambda: (
            hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])),
            crop_processor,
        ),
        "convnext": lambda: (
            hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
            crop_processor,
        ),
        "deit": lambda: (
            hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**encoder_options)),
            hf.DeiTImageProcessor(size={"height": 36, "width": 36}, crop_size={"height": 32, "width": 32}),
        ),
        "dinov2 with registers": lambda: (
            hf.Dinov2WithRegistersModel(
                hf.Dinov2WithRegistersConfig(**transformer_options, use_swiglu_ffn=True, initializer_range=0.2)
            ),
            hf.BitImageProcessor(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}),
        ),
        "siglip": lambda: (
            hf.SiglipModel(hf.SiglipConfig(vision_config=encoder_options, text_config=text_options)),
            hf.SiglipImageProcessor(size={"height": 32, "width": 32}),
        ),
        "siglip without pooling": lambda: (
            hf.SiglipVisionModel(hf.SiglipVisionConfig(**encoder_options, vision_use_head=False)),
            hf.SiglipImageProcessor(size={"height": 32, "width": 32}),
        ),
        "naflex": lambda: (
            hf.Siglip2Model(
                hf.Siglip2Config(vision_config=encoder_options | {"num_patches": 64}, text_config=text_options)
            ),
            hf.Siglip2ImageProcessor(patch_size=4, max_num_patches=64),
        ),
        "clip": lambda: (
            hf.CLIPModel(hf.CLIPConfig(vision_config=encoder_options, text_config=text_options)),
            hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        ),
        "convnextv2": lambda: (
            hf.ConvNextV2Model(hf.ConvNextV2Config(num_stages=2, hidden_sizes=[8, 16], depths=[1, 2])),
            crop_processor,
        ),
        "swin": lambda: (
            hf.SwinModel(
                hf.SwinConfig(
                    image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=2, initializer_range=0.2
                )
            ),
            hf.ViTImageProcessor(size={"height": 32, "width": 32}),
        ),
        "efficientnet": lambda: (
            hf.EfficientNetModel(
                hf.EfficientNetConfig(
                    width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128, initializer_range=0.5
                )
            ),
            hf.EfficientNetImageProcessor(size={"height": 32, "width": 32}, rescale_offset=True),
        ),
    }[architecture]()
    perturb_vectors(model)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


def make_timm_checkpoint(directory, architecture, model_args):
    """Write the files that timm publishes, without a classifier."""
    import timm

    model = timm.create_model(architecture, num_classes=0, **model_args)
    perturb_vectors(model)
    pretrained_config = {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    config = {"architecture": architecture, "num_classes": 0, "model_args": model_args, "label_names": []}
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": pretrained_config}))
    save_file(model.state_dict(), directory / "model.safetensors")
    return str(directory)


@torch.no_grad()
def perturb_vectors(model):
    """Initial biases of 0 and norm weights of 1 would hide errors in folding them."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))


def make_images(directory, sizes=(("train", 16), ("validation", 8), ("test", 8))):
    """Write noise images in which each class has a higher mean in one color channel."""
    generator = np.random.default_rng(0)
    for split, image_count in sizes:
        for label, name in enumerate(CLASSES):
            (directory / split / name).mkdir(parents=True)
            for index in range(image_count):
                pixels = generator.integers(0, 170, (40, 48, 3)) + generator.integers(0, 30, 3)
                pixels[..., label] += 40
                Image.fromarray(pixels.astype(np.uint8)).save(directory / split / name / f"{index}.jpg")
    return directory


def make_table():
    """The target is quadratic in `a`. The target and `b` are near `TABLE_OFFSET`, where float32 has a spacing of 64."""
    generator = np.random.default_rng(0)
    a, b = generator.uniform(-2, 2, (2, 400))
    kind = generator.choice(["x", "y", "z"], 400)
    target = TABLE_OFFSET + a**2 + b + 2 * (kind == "y")
    return pd.DataFrame(
        {"a": np.where(np.arange(400) % 40, a, np.nan), "b": TABLE_OFFSET + b, "kind": kind, "y": target}
    )


def load_table_task(frame, directory):
    frame.to_csv(directory / "table.csv", index=False, sep=";", decimal=",")
    return load_task(TabularTask(target="y"), directory / "table.csv", TabularConfig())


class RecordingWorkers(InProcessWorkers):
    """Records the items that it maps."""

    def __init__(self):
        super().__init__()
        self.items = []

    def map_items(self, function, items, arrays):
        self.items += items
        return super().map_items(function, items, arrays)


def load_task(task, data, config, *, prepare=True):
    loaded_task = task.load(data and str(data), defaults=config, seed=0, progress=ignore_progress)
    if prepare:
        loaded_task.prepare_shared_data([config], InProcessWorkers(), ignore_progress)
    return loaded_task


def make_trainer(loaded_task, config, *, epochs=2, seed=0, objective=ACCURACY):
    return Trainer(loaded_task, config, objective=objective, epochs=epochs, seed=seed, device=CPU)


def train_model(loaded_task, config, **options):
    trainer = make_trainer(loaded_task, config, **options)
    trainer.train_until(trainer.total_steps)
    trainer.evaluate_model()
    return trainer


def predict_validation(trainer):
    return predict_split(trainer.module, trainer.config, trainer.model, "validation", CPU)[0]


def train_and_evaluate(loaded_task, config, **options):
    return train_model(loaded_task, config, **options).best_metrics
