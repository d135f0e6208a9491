"""Successive halving over data, by which one of several pretrained models is selected.

A small sample can rank models differently from the whole dataset. So the first model, which is the preferred one,
reaches the last rung, and another replaces it only if it is better there by more than a standard error.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from raysweep.storage.model_selection import CrossValidation, Rung, RungScore

FIRST_RUNG_EXAMPLES = 256
FIRST_RUNG_EXAMPLES_PER_OUTPUT = 4
LAST_RUNG_FACTOR = 4


def list_rung_sizes(model_count: int, train_size: int, output_width: int) -> list[int]:
    """Return the increasing example counts of the rungs. The last rung has two models, or all that remain."""
    first = max(FIRST_RUNG_EXAMPLES, FIRST_RUNG_EXAMPLES_PER_OUTPUT * output_width)
    rung_count = math.ceil(math.log2(model_count))
    sizes = np.geomspace(LAST_RUNG_FACTOR * first, first, rung_count)
    return sorted({min(round(size), train_size) for size in sizes})


def count_advancing_models(other_count: int) -> int:
    """Return how many of the models other than the preferred one reach the next rung, unless some are tied."""
    return max(other_count // 2, 1)


def build_rung(example_count: int, results: Mapping[str, CrossValidation]) -> Rung:
    _, first_errors = next(iter(results.values()))
    scores = [
        RungScore(
            name=name,
            metrics=metrics,
            squared_error=float(errors.mean()),
            standard_error=float((errors - first_errors).std() / math.sqrt(max(len(errors) - 1, 1))),
        )
        for name, (metrics, errors) in results.items()
    ]
    return Rung(example_count=example_count, scores=scores)


def iter_rungs(
    names: Sequence[str], sizes: Sequence[int], evaluate_rung: Callable[[Sequence[str], int], Rung]
) -> Iterator[Rung]:
    """Yield the result of `evaluate_rung` for each of `sizes`, and keep the better half of the models after each."""
    for size in sizes:
        rung = evaluate_rung(names, size)
        yield rung
        names = list_advancing_names(rung)


def list_advancing_names(rung: Rung) -> list[str]:
    """Return the preferred model, the better half of the others, and any that ties them and beats the preferred one."""
    preferred, *others = rung.scores
    others.sort(key=lambda score: score.squared_error)
    count = count_advancing_models(len(others))
    tied = [
        score
        for score in others[count:]
        if score.squared_error < min(preferred.squared_error, others[count - 1].squared_error + score.standard_error)
    ]
    return [score.name for score in (preferred, *others[:count], *tied)]


def select_winner(rung: Rung) -> str:
    preferred = rung.scores[0]
    better = [score for score in rung.scores if score.squared_error + score.standard_error < preferred.squared_error]
    return min(better, key=lambda score: score.squared_error, default=preferred).name
