"""The result of a user's test function, in the form of a split's stored outputs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raysweep.config.errors import SweepError
from raysweep.report.intervals import ScoreSample
from raysweep.storage.checkpoints import SplitOutputs


def encode_test_result(result: Any, metric: str) -> SplitOutputs:
    """Return the per-example scores of `metric` as `outputs`, and the JSON of every metric's mean as `targets`."""
    values = dict(result) if isinstance(result, Mapping) else {metric: result}
    arrays = {str(name): array for name, value in values.items() if (array := _convert_to_array(value)) is not None}
    if metric not in arrays:
        raise SweepError(
            f"The test function must return {metric} as a finite number or as one per test example, alone or in a "
            f"dict, not {result!r:.80}."
        )
    means = json.dumps({name: float(array.mean()) for name, array in arrays.items()})
    return SplitOutputs(outputs=arrays[metric], targets=np.frombuffer(means.encode(), dtype=np.uint8))


def decode_test_metrics(stored: SplitOutputs) -> dict[str, float]:
    metrics: dict[str, float] = json.loads(stored.targets.tobytes())
    return metrics


def build_test_sample(seed_outputs: Sequence[SplitOutputs]) -> ScoreSample:
    """A single score leaves the sampling error of the examples unknown."""
    scores = [entry.outputs for entry in seed_outputs]
    has_examples = len(scores[0]) > 1
    return ScoreSample(
        seed_scores=[float(values.mean()) for values in scores],
        example_scores=np.mean(scores, axis=0) if has_examples else None,
        example_count=len(scores[0]) if has_examples else None,
    )


def _convert_to_array(value: Any) -> np.ndarray | None:
    """Return a non-empty vector of finite numbers, or None if `value` is something else."""
    try:
        array = np.array(value.tolist() if isinstance(value, torch.Tensor) else value, dtype=np.float64).squeeze()
    except (TypeError, ValueError):
        return None
    return array.reshape(-1) if array.size and array.ndim <= 1 and np.isfinite(array).all() else None
