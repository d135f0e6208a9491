"""Compare the throughput of raysweep's trainer with standard training loops, on a GPU if there is one. Needs no Ray.

    python scripts/bench/train.py [--vit DIRECTORY] [--resnet CIFAR10] [--threads N] [--rounds N]

DIRECTORY has train and validation directories, each with one directory per class. Its trunk pass runs first unless it
is cached. The variants are interleaved, each in its own process, and the median over the rounds is printed. On a CPU,
`transformers.Trainer` is timed only at the published default batch size.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from peers import dataloader, hf_trainer

from raysweep import ResNetTask, ViTConfig, ViTTask
from raysweep.config.progress import ignore_progress
from raysweep.config.task import Precision
from raysweep.data.device_cache import CPU
from raysweep.models.precision import get_half_dtype, make_autocast
from raysweep.training.allocator import MALLOC_ENVIRONMENT
from raysweep.training.device import configure_device
from raysweep.training.resources import TrialResources
from raysweep.training.trainer import Trainer
from raysweep.training.workers import InProcessWorkers

HAS_GPU = torch.cuda.is_available()
ALLOCATOR_LABEL = "raysweep's allocator settings"
THROUGHPUT = "images per second"
GPU_STEP_FACTOR = 25
"""The multiplier of the timed step count on a GPU."""
Measurements = dict[str, float]
Variant = Callable[[str, torch.device], Measurements]
Comparison = dict[str, Variant]
"""Variants by label. The first is the baseline of the ratios."""


def measure_throughput(run_steps: Callable[[int], object], step_count: int, batch_size: int) -> Measurements:
    """`run_steps` takes a step count, and returns after the device has finished those steps."""
    step_count *= GPU_STEP_FACTOR if HAS_GPU else 1
    run_steps(max(step_count // 4, 1))
    start_time = time.perf_counter()
    run_steps(step_count)
    return {THROUGHPUT: step_count * batch_size / (time.perf_counter() - start_time)}


def create_trainer(task: Any, config: Any, data: str, device: torch.device) -> Trainer[Any]:
    loaded_task = task.load(data, defaults=config, seed=0, progress=ignore_progress)
    loaded_task.prepare_shared_data([config], InProcessWorkers(device), ignore_progress)
    return Trainer(loaded_task, config, objective=task.get_objective(None), epochs=100, seed=0, device=device)


def measure_raysweep(task: Any, config: Any, step_count: int, data: str, device: torch.device) -> Measurements:
    trainer = create_trainer(task, config, data, device)
    return measure_throughput(lambda count: trainer.train_until(trainer.step + count), step_count, config.batch_size)


def measure_one_block(data: str, device: torch.device) -> Measurements:
    """Time whole epochs, so that the activations are read from main memory instead of the CPU cache."""
    trainer = create_trainer(ViTTask(), ViTConfig(batch_size=64), data, device)
    for epoch in (1, 2):
        start_time = time.perf_counter()
        trainer.train_until(epoch * trainer.steps_per_epoch, average_weights=True)
        train_end_time = time.perf_counter()
        trainer.evaluate_model()
    evaluation_percent = 100 * (time.perf_counter() - train_end_time) / (time.perf_counter() - start_time)
    return {
        THROUGHPUT: trainer.train_size / (train_end_time - start_time),
        "% in evaluation, at one per epoch": evaluation_percent,
    }


def measure_forward_pass(precision: Precision, data: str, device: torch.device) -> Measurements:
    batch_size = 64 if HAS_GPU else hf_trainer.CPU_BATCH_SIZE
    model = hf_trainer.create_model(["a", "b"]).to(device).eval()
    pixels = torch.randn(batch_size, 3, 224, 224, device=device)
    with torch.inference_mode(), make_autocast(device, get_half_dtype(device) if precision == "mixed" else None):
        return measure_throughput(lambda count: [model(pixels).logits for _ in range(count)][-1].cpu(), 2, batch_size)


class StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.end_times.append(time.perf_counter())


def measure_hf_trainer(
    batch_size: int, attention: str, data: str, device: torch.device, *, checkpoint: str = hf_trainer.CHECKPOINT
) -> Measurements:
    dataset, timer = hf_trainer.ImageDataset(Path(data, "train")), StepTimer()
    untimed_steps, timed_steps = (12, 50) if HAS_GPU else (1, 3)
    arguments = hf_trainer.build_training_arguments(
        {"learning_rate": 5e-5, "weight_decay": 0.0, "batch_size": batch_size},
        device,
        max_steps=untimed_steps + timed_steps,
        dataloader_num_workers=min(os.cpu_count() or 1, 16) * HAS_GPU,
    )
    model = hf_trainer.create_model(dataset.classes, checkpoint=checkpoint)
    model.set_attn_implementation(attention)
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[timer])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return {THROUGHPUT: timed_steps * batch_size / (timer.end_times[-1] - timer.end_times[untimed_steps - 1])}


def measure_dataloader(data: str, device: torch.device, *, depth: int = 32) -> Measurements:
    config = dataloader.CONFIG
    task = ResNetTask(depth=depth).load(data, defaults=config, seed=0, progress=ignore_progress)
    return measure_throughput(dataloader.build_training_loop(task, device), 8, config.batch_size)


def make_resnet_variant(precision: Precision) -> Variant:
    return partial(measure_raysweep, ResNetTask(precision=precision), dataloader.CONFIG, 8)


def make_all_blocks_comparison(batch_size: int) -> Comparison:
    config = ViTConfig(batch_size=batch_size, trainable_blocks="all")
    measure_peer = partial(measure_hf_trainer, batch_size)
    return {
        f"Trainer, all blocks at batch {batch_size}": partial(measure_peer, "sdpa"),
        f"Trainer with eager attention and {ALLOCATOR_LABEL}, at batch {batch_size}": partial(measure_peer, "eager"),
        f"raysweep, all blocks at batch {batch_size}": partial(measure_raysweep, ViTTask(), config, 3),
    }


COMPARISONS: dict[str, list[Comparison]] = {
    "vit": [
        {
            "The whole model's forward pass, float32": partial(measure_forward_pass, "float32"),
            f"The forward pass at raysweep's precision, with {ALLOCATOR_LABEL}": partial(measure_forward_pass, "mixed"),
            "raysweep, one block and a quarter of the tokens, at batch 64": measure_one_block,
        },
        *map(make_all_blocks_comparison, (8, 16, 32, 64) if HAS_GPU else (8,)),
    ],
    "resnet": [
        {
            "DataLoader, float32": measure_dataloader,
            f"DataLoader with {ALLOCATOR_LABEL}": measure_dataloader,
            "raysweep, float32": make_resnet_variant("float32"),
            "raysweep": make_resnet_variant("mixed"),
        }
    ],
}


def run_variant_process(label: str) -> Measurements:
    environment = os.environ | (MALLOC_ENVIRONMENT if label.startswith("raysweep") or ALLOCATOR_LABEL in label else {})
    output = subprocess.check_output([sys.executable, *sys.argv, "--variant", label], env=environment)
    measurements: Measurements = json.loads(output.splitlines()[-1])
    return measurements


def compare_variants(labels: list[str], round_count: int) -> None:
    rounds = [{label: run_variant_process(label) for label in labels} for _ in range(round_count)]
    medians = {
        label: {name: median(results[label][name] for results in rounds) for name in rounds[0][label]}
        for label in labels
    }
    for label, measurements in medians.items():
        values = ", ".join(f"{value:.4g} {name}" for name, value in measurements.items())
        print(f"{label}: {values}; {measurements[THROUGHPUT] / medians[labels[0]][THROUGHPUT]:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vit", metavar="DIRECTORY")
    parser.add_argument("--resnet", metavar="CIFAR10")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--variant", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not (arguments.vit or arguments.resnet):
        parser.error("at least one of --vit and --resnet is required")
    device = configure_device(TrialResources(cpus=arguments.threads, gpus=1.0))
    if not arguments.variant:
        print(f"On {'the CPU' if device == CPU else torch.cuda.get_device_name()}, {arguments.threads} threads.")
    for kind, comparisons in COMPARISONS.items():
        for variants in comparisons if (data := getattr(arguments, kind)) else []:
            if not arguments.variant:
                compare_variants(list(variants), arguments.rounds)
            elif arguments.variant in variants:
                print(json.dumps(variants[arguments.variant](data, device)))


if __name__ == "__main__":
    main()
