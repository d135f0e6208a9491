"""Time a ViT sweep against one plain forward pass over the same images, and check its export.

    python scripts/bench/vit_sweep.py --data DIRECTORY --out RUN [OPTIONS FOR raysweep run]

DIRECTORY has train, validation and test directories, each with one directory per class. For a cold cache, set
RAYSWEEP_CACHE to an empty directory. raysweep runs only in a subprocess, so the export is checked without importing it.
"""

import argparse
import json
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

CHECKPOINT = "google/vit-base-patch16-224-in21k"
SAMPLE_IMAGE_COUNT = 96
BATCH_SIZE = 8


def estimate_forward_seconds(image_count: int) -> float:
    """Time the float32 forward pass on all cores for `SAMPLE_IMAGE_COUNT` images, and extrapolate to `image_count`."""
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(CHECKPOINT).eval()
    pixels = torch.randn(BATCH_SIZE, 3, 224, 224)
    with torch.inference_mode():
        model(pixels)
        start_time = time.perf_counter()
        for _ in range(SAMPLE_IMAGE_COUNT // BATCH_SIZE):
            model(pixels)
    return (time.perf_counter() - start_time) / SAMPLE_IMAGE_COUNT * image_count


def measure_command(command: list[str], run: Path) -> dict[str, float]:
    """Return the seconds, peak memory and peak size of `run`. PSS counts shared pages once, RSS once per process."""
    peaks = {"pss_gb": 0.0, "rss_gb": 0.0, "directory_mb": 0.0}
    start_time = time.perf_counter()
    with psutil.Popen(command) as process:
        while process.poll() is None:
            with suppress(psutil.Error, FileNotFoundError):
                memory = [
                    child_process.memory_full_info() for child_process in [process, *process.children(recursive=True)]
                ]
                current = {
                    "pss_gb": sum(info.pss for info in memory) / 1e9,
                    "rss_gb": sum(info.rss for info in memory) / 1e9,
                    "directory_mb": sum(file.stat().st_size for file in run.rglob("*")) / 1e6,
                }
                peaks = {name: max(peak, current[name]) for name, peak in peaks.items()}
            with suppress(psutil.TimeoutExpired):
                process.wait(2)
    if process.returncode:
        sys.exit(process.returncode)
    return {"seconds": time.perf_counter() - start_time} | peaks


def compute_pipeline_accuracy(model: Path, directory: Path) -> float:
    import transformers

    files = sorted(directory.glob("*/*.jpg"))
    classify = transformers.pipeline("image-classification", model=str(model))
    predictions = classify([str(file) for file in files], top_k=1, batch_size=BATCH_SIZE)
    labels = [prediction[0]["label"] for prediction in predictions]
    return float(sum(label == file.parent.name for label, file in zip(labels, files, strict=True)) / len(files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pipeline", action="store_true", help="score the export in transformers.pipeline too")
    arguments, options = parser.parse_known_args()
    data, run = arguments.data, arguments.out
    command = [sys.executable, "-m", "raysweep.experiments.vit_snacks", "--data", str(data), "--out", str(run)]
    measurements = measure_command([*command, *options], run)

    summary = json.loads((run / "summary.json").read_text())
    records = [json.loads(file.read_text()) for file in run.glob("trials/*.json")]
    segments = sorted(
        (segment["pid"], segment["start"], segment["end"])
        for record in records
        if record["group"]["kind"] == "search" and not record["group"]["narrowing_count"]
        for segment in record["segments"]
    )
    gaps = sorted(after[1] - before[2] for before, after in pairwise(segments) if before[0] == after[0])
    measurements |= {
        "pruned": sum(record["status"] == "pruned" for record in records),
        "validation": summary["best"]["validation"]["accuracy"],
        "test": summary["best"]["test"]["accuracy"],
        "median_trial_switch_seconds": gaps[len(gaps) // 2],
        "forward_seconds": estimate_forward_seconds(len(list(data.glob("*/*/*.jpg")))),
    }
    measurements["ratio_to_forward"] = measurements["seconds"] / measurements["forward_seconds"]
    print(json.dumps(measurements, indent=1), flush=True)
    if arguments.pipeline:
        print(json.dumps({"pipeline_validation": compute_pipeline_accuracy(run / "model", data / "validation")}))


if __name__ == "__main__":
    main()
