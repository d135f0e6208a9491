"""The number of examples per split whose features a budget pays for."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raysweep.search.halving import count_advancing_models

TEST_SHARE = 1 / 2
WHOLE_TEST_SHARE = 5 / 8
"""The whole test split is scored if it needs at most this share, because published scores refer to all of it."""
VALIDATION_SHARE = 1 / 6
"""The share of the examples that are not test examples."""
MIN_TRAIN_EXAMPLES, MIN_TRAIN_EXAMPLES_PER_OUTPUT = 16, 1
USEFUL_TRAIN_EXAMPLES, USEFUL_TRAIN_EXAMPLES_PER_OUTPUT = 128, 5


@dataclass(frozen=True, kw_only=True)
class SampleCosts:
    """The cost of one model's features."""

    sizes: Mapping[str, int]
    cached_counts: Mapping[str, int]
    example_seconds: float
    """The elapsed seconds per example, with all workers running."""

    def count_missing(self, counts: Mapping[str, int]) -> int:
        return sum(max(count - self.cached_counts[split], 0) for split, count in counts.items())

    def estimate_seconds(self, counts: Mapping[str, int]) -> float:
        return self.count_missing(counts) * self.example_seconds

    def plan_counts(self, seconds: float) -> dict[str, int]:
        """Return the largest samples that `seconds` pay for. They include every cached example."""
        if self.estimate_seconds(self.sizes) <= max(seconds, 0):
            return dict(self.sizes)
        sizes, counts = self.sizes, dict(self.cached_counts)
        total = sum(counts.values()) + int(max(seconds, 0) / self.example_seconds)

        def raise_count(split: str, target: float) -> None:
            unassigned_count = total - sum(counts.values())
            counts[split] = max(min(int(target), sizes[split], counts[split] + unassigned_count), counts[split])

        if "test" in sizes:
            surplus = total - sizes["train"] - sizes["validation"]
            raise_count(
                "test", total if sizes["test"] <= WHOLE_TEST_SHARE * total else max(TEST_SHARE * total, surplus)
            )
        remainder = total - counts.get("test", 0)
        raise_count("validation", max(VALIDATION_SHARE * remainder, remainder - sizes["train"]))
        raise_count("train", total)
        return counts

    def find_min_seconds(self, train_count: int) -> float:
        """Return the seconds for which `plan_counts` has `train_count` training examples and no empty split."""
        seconds = 0.0
        while (counts := self.plan_counts(seconds))["train"] < train_count or not all(counts.values()):
            seconds = max(1.05 * seconds, seconds + self.example_seconds)
        return seconds


def get_min_train_count(train_size: int, output_width: int) -> int:
    """Return the count below which a budget is refused."""
    return min(train_size, max(MIN_TRAIN_EXAMPLES, MIN_TRAIN_EXAMPLES_PER_OUTPUT * output_width))


def get_useful_train_count(train_size: int, output_width: int) -> int:
    """Return the count below which a smaller model with more examples is preferred."""
    return min(train_size, max(USEFUL_TRAIN_EXAMPLES, USEFUL_TRAIN_EXAMPLES_PER_OUTPUT * output_width))


def estimate_comparison_seconds(costs: Sequence[SampleCosts], rung_sizes: Sequence[int]) -> float:
    """Return the time for the features of the models other than the preferred one, if the slowest ones advance."""
    seconds, previous_size, model_count = 0.0, 0, len(costs)
    for size in rung_sizes:
        steps = (c.estimate_seconds({"train": size}) - c.estimate_seconds({"train": previous_size}) for c in costs)
        seconds += sum(heapq.nlargest(model_count, steps))
        previous_size, model_count = size, count_advancing_models(model_count)
    return seconds
