"""Experimental designs: points that do not depend on any trial result."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.stats import qmc

from raysweep.config.domains import Choice
from raysweep.config.errors import SweepError
from raysweep.config.space import SearchSpace, Values, get_values_key

MAX_GRID_POINTS = 200_000
CENTRAL_POINTS, CENTRAL_WIDTH = 7, 0.75
LOCAL_WIDTH = 0.35


def sample_sobol_points(dimensions: int, count: int, seed: int) -> list[list[float]]:
    """Return at least `count` points of a scrambled Sobol sequence. Every prefix covers the unit cube evenly."""
    points: list[list[float]] = qmc.Sobol(dimensions, rng=seed).random_base2(math.ceil(math.log2(count))).tolist()
    return points


def iter_initial_design(space: SearchSpace[Any], count: int, seed: int) -> Iterator[Values]:
    """Yield Sobol points. Users set wide ranges, so the first `CENTRAL_POINTS` are scaled towards the center."""
    ordered = _list_ordered_flags(space)
    points = np.array(sample_sobol_points(len(ordered), count, seed))
    points[:CENTRAL_POINTS, ordered] = 0.5 + CENTRAL_WIDTH * (points[:CENTRAL_POINTS, ordered] - 0.5)
    return map(space.from_unit, points.tolist())


def iter_local_design(
    space: SearchSpace[Any], center: Values, count: int, generator: np.random.Generator
) -> Iterator[Values]:
    """Yield random points around `center`, or none if the initial design needs its trials to cover categories."""
    if all(_list_ordered_flags(space)):
        offsets = LOCAL_WIDTH * (generator.random((count, len(space.domains))) - 0.5)
        yield from map(space.from_unit, np.clip(space.to_unit(center) + offsets, 0, 1).tolist())


def _list_ordered_flags(space: SearchSpace[Any]) -> list[bool]:
    return [not isinstance(domain, Choice) or domain.ordered for domain in space.domains.values()]


def list_grid_points(space: SearchSpace[Any], seed: int) -> list[Values]:
    """Return every allowed combination, shuffled so that any prefix is an unbiased sample."""
    axes = [domain.get_grid_values() for domain in space.domains.values()]
    if (size := math.prod(map(len, axes))) > MAX_GRID_POINTS:
        raise SweepError(
            f"The grid has {size:,} points, over the limit of {MAX_GRID_POINTS:,}. Use another --searcher."
        )
    combinations = (
        space.complete_values(dict(zip(space.domains, point, strict=True))) for point in itertools.product(*axes)
    )
    points = list({get_values_key(values): values for values in combinations if space.is_allowed(values)}.values())
    return [points[index] for index in np.random.default_rng(seed).permutation(len(points))]
