"""Time `raysweep.Predictor` against `transformers.pipeline` on the same image files, and compare their outputs.

python scripts/bench/predictor.py MODEL_DIRECTORY IMAGE_DIRECTORY [--images 200] [--batch-sizes 1 4 8 16 32]

A short pass ranks the pipeline's batch sizes. The best two then alternate with Predictor on all images. Times include
reading the files, and exclude loading the models.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

import raysweep
from raysweep.data.images.dataset import list_image_files
from raysweep.models.precision import get_half_dtype


def time_call(function: Callable[[list[str]], Any], files: list[str]) -> tuple[float, Any]:
    """Return the images per second, and the result."""
    start_time = time.perf_counter()
    result = function(files)
    return len(files) / (time.perf_counter() - start_time), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory")
    parser.add_argument("image_directory")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 8, 16, 32])
    arguments = parser.parse_args()
    all_files = list_image_files([arguments.image_directory])
    files = [
        str(all_files[index]) for index in np.random.default_rng(0).permutation(len(all_files))[: arguments.images]
    ]

    predictor = raysweep.Predictor(arguments.model_directory)
    pipeline = transformers.pipeline("image-classification", model=arguments.model_directory, device=predictor.device)
    classify = partial(pipeline, top_k=len(predictor.classes))
    print(
        f"{len(files)} images on {predictor.device}, {torch.get_num_threads()} threads, native 16-bit type "
        f"{get_half_dtype(predictor.device)}"
    )
    for function in (classify, predictor.predict_proba):
        function(files[:4])

    sample = files[: max(arguments.batch_sizes)]
    short_rates = {size: time_call(partial(classify, batch_size=size), sample)[0] for size in arguments.batch_sizes}
    print("Pipeline, short pass:", ", ".join(f"batch {size}: {rate:.2f}/s" for size, rate in short_rates.items()))
    pipeline_rates, predictor_rates = [], []
    for size in sorted(short_rates, key=short_rates.__getitem__, reverse=True)[:2]:
        pipeline_rate, results = time_call(partial(classify, batch_size=size), files)
        predictor_rate, probabilities = time_call(predictor.predict_proba, files)
        pipeline_rates.append(pipeline_rate)
        predictor_rates.append(predictor_rate)
        print(f"Pipeline at batch {size}: {pipeline_rate:.2f} images/s. Predictor: {predictor_rate:.2f} images/s")

    rows = [{entry["label"]: entry["score"] for entry in result} for result in results]
    expected, actual = pd.DataFrame(rows)[predictor.classes].to_numpy(), probabilities.to_numpy()
    print(f"Predictor's mean rate / the pipeline's best rate: {np.mean(predictor_rates) / max(pipeline_rates):.2f}x")
    print(
        f"Equal labels: {np.sum(expected.argmax(1) == actual.argmax(1))} of {len(files)}. "
        f"Largest difference in probability: {np.abs(expected - actual).max():.1e}"
    )


if __name__ == "__main__":
    main()
