"""Compare raysweep's pooling with that of transformers' classifier, by a linear probe on the validation split.

python scripts/bench/pooling.py DATA CHECKPOINT

CHECKPOINT is SigLIP or DINOv2. For SigLIP, transformers averages the tokens, where raysweep uses the pretrained
attention pooling. For DINOv2, it appends the mean of the patch tokens to the class token, which raysweep uses alone.
With a warm cache, no frozen block runs.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from peers.probe import fit_linear_probe
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from raysweep import ViTConfig, ViTTask
from raysweep.config.progress import ignore_progress
from raysweep.data.device_cache import CPU
from raysweep.models.backbones.adapters.dinov2 import Dinov2Backbone
from raysweep.models.backbones.checkpoint import get_shared_classifier
from raysweep.tasks.image.loaded import LoadedViTTask
from raysweep.training.workers import InProcessWorkers

CONFIG = ViTConfig(keep_tokens=1.0)
BATCH_SIZE = 16
Pooling = Callable[[Tensor], Tensor]


def build_transformers_pooling(task: LoadedViTTask) -> Pooling:
    backbone, model = task.backbone, get_shared_classifier(task.checkpoint)
    if isinstance(backbone, Dinov2Backbone):
        last_block, pooling = backbone.list_blocks(model)[-1], backbone.list_head_modules(model)[:-1]
        return partial(Dinov2Backbone.pool_features, backbone, last_block, pooling)
    if backbone.list_block_paths()[-1:] != ["attn_pool"]:
        raise SystemExit("CHECKPOINT must be SigLIP or DINOv2.")
    return lambda tokens: model.timm_model.norm(tokens.float()).mean(1)


@torch.no_grad()
def compute_features(task: LoadedViTTask, pooling: Pooling, split: str) -> tuple[np.ndarray, np.ndarray]:
    batches = (
        task.get_batch(CONFIG, split, indices.numpy(), CPU)
        for indices in torch.arange(task.summary.sizes[split]).split(BATCH_SIZE)
    )
    features, labels = zip(*((pooling(tokens), labels) for (tokens,), labels in batches), strict=True)
    return torch.cat(features).numpy(), torch.cat(labels).numpy()


def main(data: str, checkpoint: str) -> None:
    task = ViTTask(checkpoint=checkpoint).load(data, defaults=CONFIG, seed=0, progress=ignore_progress)
    poolings = {
        "raysweep": task.build_model(CONFIG).eval().compute_features,
        "transformers": build_transformers_pooling(task),
    }
    task.prepare_shared_data([CONFIG], InProcessWorkers(), ignore_progress)
    print(f"{checkpoint}: {task.summary.sizes}")
    for name, pooling in poolings.items():
        train_features, train_labels = compute_features(task, pooling, "train")
        features, labels = compute_features(task, pooling, "validation")
        scale = StandardScaler().fit(train_features).transform
        probe = fit_linear_probe((scale(train_features), train_labels), (scale(features), labels))
        loss = log_loss(labels, probe.predict_proba(scale(features)), labels=probe.classes_)
        print(f"{name}: accuracy {probe.score(scale(features), labels):.2%}, loss {loss:.3f} (C = {probe.C:g})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("checkpoint")
    main(**vars(parser.parse_args()))
