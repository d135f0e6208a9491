"""Measure the speed and the fidelity of `trunk_quantization=int8`, and its effect on a linear probe.

    python scripts/bench/int8_trunk.py DATA CHECKPOINT... [--probe-images 600]

Times are CPU seconds on one thread, in batches that alternate between the two trunks. With --probe-images, two probes
are fitted for the first checkpoint, on the same training images with exact and with int8 features. Both are scored on
the exact validation features. Cached features are reused. No test image is embedded.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import torch

from raysweep import ViTConfig, ViTTask
from raysweep.config.progress import ignore_progress
from raysweep.data.device_cache import CPU, load_rows
from raysweep.models.backbones.int8 import supports_int8
from raysweep.models.precision import get_half_dtype
from raysweep.tasks.image.catalog import CheckpointCatalog
from raysweep.tasks.image.loaded import LoadedViTTask
from raysweep.training.linear_probe import fit_probe, predict_outputs
from raysweep.training.workers import InProcessWorkers

CONFIG = ViTConfig(trainable_blocks=1)


@torch.no_grad()
def compare_trunks(task: LoadedViTTask, image_count: int) -> str:
    """`task` has the setting. Its trunk is exact for images that are passed without their rows."""
    cache, depths = task.activation_cache, [task.count_frozen_blocks(CONFIG)]
    top, batch_size = task.build_model(CONFIG).eval(), cache.get_batch_size(CPU)
    rows = np.random.default_rng(0).permutation(task.images.splits["train"])[:image_count]
    seconds: tuple[list[float], list[float]] = [], []
    features: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
    for batch_rows in [rows[:1], *np.split(rows, range(batch_size, len(rows), batch_size))]:  # The first is a warm-up.
        pixels = load_rows(cache.pixels, batch_rows, CPU)
        for index, int8_rows in enumerate((None, batch_rows)):
            start_time = time.process_time()
            (activations,) = cache.compute_activations(pixels, depths, CPU, int8_rows)
            seconds[index].append(time.process_time() - start_time)
            features[index].append(top.compute_features(activations))
    exact_seconds, int8_seconds = (sum(values[1:]) / len(rows) for values in seconds)
    exact, approximate = (torch.cat(values[1:]) for values in features)
    return (
        f"{1000 * exact_seconds:.0f} ms per image in float32, {1000 * int8_seconds:.0f} ms in int8 "
        f"({exact_seconds / int8_seconds:.2f}x); relative error of the features "
        f"{(approximate - exact).norm() / exact.norm():.1%}"
    )


def compare_probes(int8_task: LoadedViTTask, train_count: int) -> None:
    loader, spec = int8_task.loader, int8_task.target_spec
    exact_loader = replace(loader, settings=replace(loader.settings, trunk_quantization=None))
    exact_task = LoadedViTTask(int8_task.images, int8_task.checkpoint, exact_loader)
    exact, int8 = (CheckpointCatalog(task, seed=0).load_model(loader.first_name) for task in (exact_task, int8_task))
    validation_count = int8_task.summary.sizes["validation"]
    exact.compute_features({"validation": validation_count}, [], InProcessWorkers(), ignore_progress)
    features, targets = validation = exact.read_examples("validation", validation_count)
    for name, model in (("exact", exact), ("int8", int8)):
        model.compute_features({"train": train_count}, [], InProcessWorkers(), ignore_progress)
        weights, penalty = fit_probe(spec, model.read_examples("train", train_count), validation)
        metrics = spec.compute_metrics(predict_outputs(spec, weights, features), targets)
        print(
            f"  probe on {train_count:,} {name} images: accuracy {metrics['accuracy']:.2%}, loss {metrics['loss']:.4f} "
            f"on {validation_count:,} validation images (penalty {penalty:g})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("checkpoints", nargs="+", metavar="CHECKPOINT")
    parser.add_argument("--timed-images", type=int, default=16)
    parser.add_argument("--probe-images", type=int, default=0)
    arguments = parser.parse_args()
    if not supports_int8(CPU) or get_half_dtype(CPU):
        raise SystemExit("The comparison needs an x86 CPU with AVX2 and without bfloat16 instructions.")
    torch.set_num_threads(1)
    for index, checkpoint in enumerate(arguments.checkpoints):
        settings = ViTTask(checkpoint=checkpoint, trunk_quantization="int8")
        task = settings.load(arguments.data, defaults=CONFIG, seed=0, progress=ignore_progress)
        print(f"{checkpoint}: {compare_trunks(task, arguments.timed_images)}", flush=True)
        if arguments.probe_images and index == 0:
            compare_probes(task, arguments.probe_images)


if __name__ == "__main__":
    main()
