"""Training throughput against the standard loops, measured by scripts/bench/train.py on synthetic data."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from peers import dataloader
from train import THROUGHPUT, Variant, measure_dataloader, measure_hf_trainer, measure_raysweep

from gpu_checks.synthetic_data import write_checkpoint, write_images
from raysweep import ResNetTask, ViTConfig, ViTTask

VIT_TARGET, RESNET_TARGET = 2, 5
VIT_IMAGE_SIZE = 224
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 112}


def iter_comparisons(directory: Path, device: torch.device, *, tiny: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield the name of each comparison and a function that runs it. ViT-Base has random weights."""
    data = write_images(directory / "photos", train_count=128 if tiny else 2048, image_size=32 if tiny else 256)
    vit_config = transformers.ViTConfig(**(TINY_VIT if tiny else {}))
    checkpoint = write_checkpoint(directory / "vit", vit_config, image_size=VIT_IMAGE_SIZE)
    compare = partial(_compare_throughput, data=data, device=device, round_count=1 if tiny else 3)
    for batch_size in (8,) if tiny else (8, 32):
        config = ViTConfig(batch_size=batch_size, trainable_blocks="all")
        measure_vit = partial(measure_raysweep, ViTTask(checkpoint=checkpoint), config, 3)
        measure_peer = partial(measure_hf_trainer, batch_size, "sdpa", checkpoint=checkpoint)
        name = f"ViT, all blocks, batch {batch_size}, against transformers.Trainer"
        yield name, partial(compare, measure_vit, measure_peer, target=VIT_TARGET)
    depth = 8 if tiny else 32
    measure_resnet = partial(measure_raysweep, ResNetTask(depth=depth), dataloader.CONFIG, 8)
    name = f"ResNet-{depth}, batch {dataloader.CONFIG.batch_size}, against a DataLoader loop"
    yield name, partial(compare, measure_resnet, partial(measure_dataloader, depth=depth), target=RESNET_TARGET)


def _compare_throughput(
    measure_own: Variant, measure_peer: Variant, *, target: int, data: str, device: torch.device, round_count: int
) -> str:
    def measure_rate(variant: Variant) -> float:
        torch.backends.cudnn.benchmark = False  # The default, which the DataLoader loop changes.
        return variant(data, device)[THROUGHPUT]

    rounds = [(measure_rate(measure_own), measure_rate(measure_peer)) for _ in range(round_count)]
    own_rate, peer_rate = map(median, zip(*rounds, strict=True))
    return f"{own_rate:,.0f} against {peer_rate:,.0f} {THROUGHPUT}, {own_rate / peer_rate:.2f}x (target {target}x)"
