"""The scores of a model that ignores its input."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from raysweep.config.errors import SweepError
from raysweep.storage.summary import TRIVIAL_BASELINES, BaselineScores
from raysweep.targets.spec import TargetSpec, compute_constant_logits


def score_trivial_baseline(spec: TargetSpec, targets_by_split: Mapping[str, np.ndarray]) -> BaselineScores:
    """Return the metrics of a constant prediction on each held-out split. `targets_by_split` includes "train"."""
    train_targets = targets_by_split["train"]
    scores: dict[str, dict[str, float]] = {}
    for split, targets in targets_by_split.items():
        if split == "train":
            continue
        outputs = _make_constant_outputs(spec, train_targets if spec.is_regression else targets, len(targets))
        scores[split] = {}
        for name in spec.metric_names:
            with suppress(SweepError):  # A user's metric, such as a correlation, can be undefined for a constant.
                scores[split][name] = float(spec.get_metric(name)(outputs, targets))
        if spec.problem_type == "multilabel":
            # Predicting every label has a better F1 than predicting only those that most examples have.
            for name in {"macro_f1", "micro_f1", "f1", "precision", "recall"} & scores[split].keys():
                scores[split][name] = max(scores[split][name], spec.get_metric(name)(np.ones_like(outputs), targets))
    return {TRIVIAL_BASELINES[spec.problem_type]: scores}


def _make_constant_outputs(spec: TargetSpec, targets: np.ndarray, example_count: int) -> np.ndarray:
    """Return the mean or the class frequencies of `targets` as the output for each of `example_count` examples.

    A classifier's baseline uses each split's own frequencies. No constant prediction has a better accuracy or loss,
    even if the training split was rebalanced.
    """
    if spec.is_regression:
        output = targets.mean(axis=0, dtype=np.float64)
    else:
        output = compute_constant_logits(spec.problem_type, spec.count_classes(targets) / len(targets))
    return np.broadcast_to(output, (example_count, *np.shape(output)))
