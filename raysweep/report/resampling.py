"""The contributions of blocks of examples to a metric, which need not be a mean over examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raysweep.config.objective import CLASS_AVERAGED_METRICS

MAX_BLOCKS = 100
MIN_RANKING_BLOCKS = 20
MAX_RANKING_CURVES = 300
"""A ranking metric computes one curve per class and block, so more classes get fewer blocks."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoredOutputs:
    """The outputs of one configuration's seeds on one split, and the metric that scores them."""

    seed_outputs: Sequence[np.ndarray]
    targets: np.ndarray
    metric_name: str
    metric: Callable[[np.ndarray, np.ndarray], float]
    example_groups: Sequence[int] | None = None
    """The group of each example, numbered from 0, if the examples are not independent."""

    @cached_property
    def blocks(self) -> np.ndarray:
        """Each example's block. Blocks keep groups whole, and are the same for every configuration."""
        groups = np.arange(len(self.targets)) if self.example_groups is None else np.asarray(self.example_groups)
        block_count = MAX_BLOCKS
        if self.metric_name in ("roc_auc", "average_precision"):
            block_count = min(max(MAX_RANKING_CURVES // self.seed_outputs[0].shape[1], MIN_RANKING_BLOCKS), MAX_BLOCKS)
        return np.random.default_rng(0).permutation(groups.max() + 1)[groups] % block_count

    def count_independent_examples(self) -> float:
        """Return the effective sample size (Kish). It is small if the metric gives a few examples a large weight."""
        count: float = len(self.targets) if self.example_groups is None else max(self.example_groups) + 1
        if self.metric_name not in CLASS_AVERAGED_METRICS:
            return count
        class_counts = np.count_nonzero(self.targets, axis=0) if self.targets.ndim > 1 else np.bincount(self.targets)
        class_counts = class_counts[class_counts > 0]
        if self.metric_name == "average_precision" and self.targets.ndim == 1 and len(class_counts) == 2:
            return min(count, int(class_counts.min()))  # It is a mean over the positive examples alone.
        return min(count, len(class_counts) ** 2 / (1 / class_counts).sum()) if len(class_counts) else count

    def compute_example_scores(self) -> np.ndarray:
        """Return approximately independent contributions of the examples to the mean score over seeds.

        For accuracy on independent examples there is one per example. Otherwise they are the pseudo-values of a block
        jackknife.
        """
        if self.metric_name == "accuracy" and self.example_groups is None and self.targets.ndim == 1:
            return np.mean([outputs.argmax(1) == self.targets for outputs in self.seed_outputs], axis=0)

        def compute_mean_score(mask: np.ndarray) -> float:
            return float(np.mean([self.metric(outputs[mask], self.targets[mask]) for outputs in self.seed_outputs]))

        block_count = self.blocks.max() + 1
        score = compute_mean_score(np.ones(len(self.targets), dtype=bool))
        if block_count < 2:
            return np.array([score])
        partial_scores = np.array([compute_mean_score(self.blocks != block) for block in range(block_count)])
        return np.asarray(block_count * score - (block_count - 1) * partial_scores)


def compute_swap_effects(first: ScoredOutputs, second: ScoredOutputs) -> np.ndarray:
    """Return, per block, the part of the score difference that changes sign if the two models swap their outputs on it.

    A sign-flip test of these is the paired permutation test, exactly for balanced accuracy and binary ROC AUC, and to
    first order for other metrics. Pseudo-values would credit every example with a difference that a rare class caused.
    """
    seed_count = max(len(first.seed_outputs), len(second.seed_outputs))
    output_pairs = [
        tuple(outputs.seed_outputs[seed % len(outputs.seed_outputs)] for outputs in (first, second))
        for seed in range(seed_count)
    ]

    def compute_difference(is_swapped: np.ndarray) -> float:
        differences = []
        for first_outputs, second_outputs in output_pairs:
            mask = is_swapped.reshape(-1, *[1] * (first_outputs.ndim - 1))
            first_score = first.metric(np.where(mask, second_outputs, first_outputs), first.targets)
            differences.append(first_score - first.metric(np.where(mask, first_outputs, second_outputs), first.targets))
        return float(np.mean(differences))

    difference = compute_difference(np.zeros(len(first.targets), dtype=bool))
    return np.array([difference - compute_difference(first.blocks == block) for block in np.unique(first.blocks)]) / 2
