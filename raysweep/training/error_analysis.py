"""The exported model's errors and sample inputs, as JSON content for the report."""

import base64
import io
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from sklearn.metrics import multilabel_confusion_matrix, precision_recall_fscore_support

from raysweep.report.formatting import escape_surrogates
from raysweep.targets.spec import TargetSpec

ExampleGetter = Callable[[str, int], tuple[str, np.ndarray | None]]
"""Maps a split and an index within it to the example's name and, if it is an image, its pixels."""
ExampleSerializer = Callable[[int], dict[str, Any]]

THUMBNAIL_PIXELS = 128
MAX_CLASS_SAMPLES = 24
MAX_ERROR_EXAMPLES = 24
MAX_SCATTER_POINTS = 1000


def analyze_errors(
    spec: TargetSpec, get_example: ExampleGetter, split: str, outputs: np.ndarray, targets: np.ndarray
) -> dict[str, Any]:
    serialize_example = partial(_serialize_example, get_example, split)
    if spec.is_regression:
        return {"split": split} | _analyze_values(serialize_example, outputs.reshape(targets.shape), targets)
    predictions, probabilities = spec.predict_targets(outputs), spec.compute_probabilities(outputs)
    scores = precision_recall_fscore_support(targets, predictions, labels=range(spec.output_width), zero_division=0)
    per_class = dict(zip(("precision", "recall", "f1", "support"), (values.tolist() for values in scores), strict=True))
    analyze = _analyze_label_sets if spec.problem_type == "multilabel" else _analyze_classes
    details = analyze(serialize_example, predictions, probabilities, targets)
    return {"split": split, "classes": list(spec.classes), "per_class": per_class} | details


def _analyze_values(serialize_example: ExampleSerializer, values: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    stride = math.ceil(targets.size / MAX_SCATTER_POINTS)
    largest_errors = np.argsort(-np.abs(values - targets))[:MAX_ERROR_EXAMPLES].tolist() if targets.ndim == 1 else []
    examples = [
        serialize_example(index) | {"target": float(targets[index]), "predicted": float(values[index])}
        for index in largest_errors
    ]
    return {
        "targets": targets.ravel()[::stride].tolist(),
        "predictions": values.ravel()[::stride].tolist(),
        "mistakes": [example for example in examples if example["jpeg"]],
    }


def _analyze_classes(
    serialize_example: ExampleSerializer, predictions: np.ndarray, probabilities: np.ndarray, targets: np.ndarray
) -> dict[str, Any]:
    confidences = probabilities.max(1)
    label_pairs, pair_counts = np.unique(np.stack([targets, predictions], axis=1), axis=0, return_counts=True)
    labels, first_indices = np.unique(targets, return_index=True)
    return {
        "confusion": np.column_stack([label_pairs, pair_counts]).tolist(),
        "samples": [
            serialize_example(index) | {"label": int(label)}
            for label, index in zip(labels[:MAX_CLASS_SAMPLES], first_indices, strict=False)
        ],
        "mistakes": [
            serialize_example(index)
            | {
                "label": int(targets[index]),
                "predicted": int(predictions[index]),
                "probability": float(confidences[index]),
            }
            for index in _select_most_confident(predictions != targets, confidences)
        ],
    }


def _analyze_label_sets(
    serialize_example: ExampleSerializer, predictions: np.ndarray, probabilities: np.ndarray, targets: np.ndarray
) -> dict[str, Any]:
    (_, false_positives), (false_negatives, true_positives) = multilabel_confusion_matrix(
        targets, predictions
    ).transpose(1, 2, 0)
    is_error = (predictions != (targets > 0)).any(axis=1)
    return {
        "label_counts": {
            "true_positives": true_positives.tolist(),
            "false_negatives": false_negatives.tolist(),
            "false_positives": false_positives.tolist(),
        },
        "mistakes": [
            serialize_example(index)
            | {
                "labels": np.flatnonzero(targets[index]).tolist(),
                "predicted": np.flatnonzero(predictions[index]).tolist(),
            }
            for index in _select_most_confident(is_error, np.abs(probabilities - targets).max(axis=1))
        ],
    }


def _select_most_confident(is_error: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    error_indices = np.flatnonzero(is_error)
    return error_indices[np.argsort(-confidences[error_indices])][:MAX_ERROR_EXAMPLES]


def _serialize_example(get_example: ExampleGetter, split: str, index: int) -> dict[str, Any]:
    name, pixels = get_example(split, int(index))
    if pixels is None:
        return {"name": escape_surrogates(name), "jpeg": None}
    image = Image.fromarray(pixels)
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.save(buffer := io.BytesIO(), "JPEG", quality=85 if image.width > 64 else 95)
    return {"name": escape_surrogates(name), "jpeg": base64.b64encode(buffer.getvalue()).decode()}
