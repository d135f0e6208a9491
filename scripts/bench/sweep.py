"""Run the same ViT sweep with raysweep and with its peers, each from an empty cache and on all cores.

    python scripts/bench/sweep.py --data DIRECTORY [--keep DIRECTORY] [--per-class N] [--tuners NAME...]
        [--trials N] [--epochs N]

DIRECTORY has train, validation and test directories, each with one directory per class. Needs
`pip install -e '.[peers]'`. Each tuner's result is saved under --keep, and a rerun computes only the missing ones.
The time is that of the tuner's whole process. Its model is then scored on the whole test split, which is not timed.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peers import hf_trainer
from rich.console import Console
from rich.table import Table

import raysweep
from raysweep.training.allocator import MALLOC_ENVIRONMENT

RAYSWEEP = "raysweep"
TUNERS = {
    RAYSWEEP: "last block, cached trunk, a quarter of the tokens, no augmentation",
    "ray-all": "Ray ASHA + HyperOpt, all blocks, augmentation",
    "ray-frozen": "Ray ASHA + HyperOpt, last block",
    "optuna-frozen": "Optuna TPE + halving, last block",
    "logistic": "logistic regression on class tokens",
}
SPLITS = ("train", "validation", "test")

TunerResult = dict[str, Any]


def copy_sample(data: Path, sample: Path, per_class: int) -> None:
    """Copy the first `per_class` images of each class and split, by name. 0 copies all of them."""
    for directory in (directory for split in SPLITS for directory in (data / split).iterdir() if directory.is_dir()):
        target = sample / directory.relative_to(data)
        target.mkdir(parents=True)
        for file in sorted(directory.glob("*.jpg"))[: per_class or None]:
            shutil.copyfile(file, target / file.name)


def count_images(data: Path) -> dict[str, int]:
    return {split: len(list(data.glob(f"{split}/*/*.jpg"))) for split in SPLITS}


def check_predictions(model: Any, directory: Path, cache_directory: Path) -> list[bool]:
    """Return whether each image is classified correctly. Models with equal lower blocks share cached activations."""
    vit, dataset = model.vit, hf_trainer.ImageDataset(directory)
    trunk = torch.nn.Sequential(vit.embeddings, *vit.layers[:-1])
    digest = hashlib.sha256(torch.nn.utils.parameters_to_vector(trunk.parameters()).detach().numpy().data).hexdigest()
    with hf_trainer.use_evaluation_mode(model):
        if not (file := cache_directory / f"{digest[:16]}.pt").exists():
            torch.save([trunk(pixels).half() for pixels in hf_trainer.iter_batches(dataset)], file)
        tokens = torch.cat([vit.layernorm(vit.layers[-1](hidden.float()))[:, 0] for hidden in torch.load(file)])
    pairs = zip(model.classifier(tokens).argmax(1).tolist(), dataset.labels, strict=True)
    return [model.config.id2label[prediction] == dataset.classes[label] for prediction, label in pairs]


def run_tuner(
    tuner: str, data: Path, per_class: int, cache_directory: Path, *, trials: int, epochs: int
) -> TunerResult:
    with tempfile.TemporaryDirectory() as temp_directory:
        sample, run = Path(temp_directory, "data"), Path(temp_directory, "run")
        copy_sample(data, sample, per_class)
        python_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"RAYSWEEP_CACHE": f"{temp_directory}/cache", "PYTHONPATH": python_path}
        if tuner == RAYSWEEP:
            command = ["raysweep.experiments.vit_snacks", "--data", str(sample), "--out", str(run), "--seeds", "0"]
            command += ["--trials", str(trials), "--epochs", str(epochs), "--set", "trainable_blocks=1"]
        else:
            command = ["peers.sweeps", tuner, str(sample), str(run), str(trials), str(epochs)]
            environment |= MALLOC_ENVIRONMENT
        start_time = time.time()
        subprocess.run([sys.executable, "-m", *command], env=environment, check=True)
        seconds = time.time() - start_time
        evaluations = read_evaluations(tuner, run)
        model = transformers.AutoModelForImageClassification.from_pretrained(run / "model")
        return {
            "seconds": seconds,
            "sizes": count_images(sample),
            "cores": os.cpu_count(),
            "evaluations": [evaluation | {"time": evaluation["time"] - start_time} for evaluation in evaluations],
            "correct": check_predictions(model, data / "test", cache_directory),
        }


def read_evaluations(tuner: str, run_directory: Path) -> list[dict[str, float]]:
    """Return at least the Unix time and the validation accuracy of each evaluation."""
    if tuner != RAYSWEEP:
        return list(json.loads((run_directory / "evaluations.json").read_text()))
    run = raysweep.load(run_directory)
    return [
        {"time": run.metadata.progress.start_time + evaluation.clock, "accuracy": evaluation.metrics["accuracy"]}
        for record in run.records
        for evaluation in record.history
    ]


def get_best_accuracy(result: TunerResult) -> float:
    return max(evaluation["accuracy"] for evaluation in result["evaluations"])


def format_time_to_accuracy(result: TunerResult, accuracy: float) -> str:
    times = [evaluation["time"] for evaluation in result["evaluations"] if evaluation["accuracy"] >= accuracy - 1e-9]
    return f"{min(times):.0f} s" if times else "never"


def format_paired_difference(result: TunerResult, baseline: TunerResult) -> str:
    """Format the difference in test accuracy, in percentage points, with its standard error."""
    differences = 100 * (np.array(result["correct"], float) - baseline["correct"])
    return f"{differences.mean():+.2f} ± {differences.std(ddof=1) / len(differences) ** 0.5:.2f}"


def estimate_full_size_seconds(result: TunerResult, full_sizes: dict[str, int]) -> float:
    """Scale the measured training and validation time to `full_sizes`, and leave the remaining time unchanged."""
    evaluations = result["evaluations"]
    measured = {split: sum(evaluation[f"{split}_seconds"] for evaluation in evaluations) for split in SPLITS[:2]}
    extra = sum(seconds * (full_sizes[split] / result["sizes"][split] - 1) for split, seconds in measured.items())
    return float(result["seconds"] + extra / min(result["cores"], len(evaluations)))


def print_results(results: dict[str, TunerResult], full_sizes: dict[str, int]) -> None:
    table = Table("", *results)

    def add_row(name: str, format_cell: Callable[[TunerResult], str], *, peers_only: bool = False) -> None:
        cells = ("" if peers_only and tuner == RAYSWEEP else format_cell(result) for tuner, result in results.items())
        table.add_row(name, *cells)

    table.add_row("Method", *(TUNERS[tuner] for tuner in results))
    add_row("Seconds", lambda result: f"{result['seconds']:.0f}")
    add_row("Best validation accuracy", lambda result: f"{get_best_accuracy(result):.2%}")
    add_row("Accuracy on the whole test split", lambda result: f"{np.mean(result['correct']):.2%}")
    add_row("Time to its best accuracy", lambda result: format_time_to_accuracy(result, get_best_accuracy(result)))
    peer_rows: dict[str, Callable[[TunerResult], str]] = {}
    if reference := results.get(RAYSWEEP):
        peer_rows = {
            "raysweep's time to that": lambda peer: format_time_to_accuracy(reference, get_best_accuracy(peer)),
            "raysweep's speed-up": lambda peer: f"{peer['seconds'] / reference['seconds']:.1f}x",
            "raysweep's test difference ± paired SE": lambda peer: format_paired_difference(reference, peer),
        }
    peer_rows["Minutes, scaled to all training and validation images"] = lambda peer: (
        f"{estimate_full_size_seconds(peer, full_sizes) / 60:.0f}"
    )
    for name, format_cell in peer_rows.items():
        add_row(name, format_cell, peers_only=True)
    Console(width=130).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keep", type=Path, default=Path("runs/bench"))
    parser.add_argument("--per-class", type=int, default=10, help="images per class and split; 0 uses all")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--tuners", nargs="+", choices=TUNERS, default=list(TUNERS))
    arguments = parser.parse_args()
    data, per_class, trials, epochs = arguments.data, arguments.per_class, arguments.trials, arguments.epochs
    directory = arguments.keep / f"{data.resolve().name}-{per_class or 'all'}-{trials}x{epochs}"
    directory.mkdir(parents=True, exist_ok=True)
    # Download the checkpoint before any timing starts.
    hf_trainer.create_model(["a", "b"])
    transformers.AutoImageProcessor.from_pretrained(hf_trainer.CHECKPOINT)
    files = {tuner: directory / f"{tuner}.json" for tuner in TUNERS}
    for tuner in arguments.tuners:
        if not files[tuner].exists():
            result = run_tuner(tuner, data, per_class, directory, trials=trials, epochs=epochs)
            files[tuner].write_text(json.dumps(result))
    results = {tuner: json.loads(file.read_text()) for tuner, file in files.items() if file.exists()}
    print_results(results, count_images(data))


if __name__ == "__main__":
    main()
