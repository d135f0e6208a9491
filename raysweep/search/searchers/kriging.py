"""A Gaussian-process surrogate with the expected-improvement acquisition function."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from raysweep.config.domains import Choice
from raysweep.config.space import SearchSpace, Values
from raysweep.search.searchers.gaussian_process import GaussianProcess, fit_length_scales

GLOBAL_SAMPLES, LOCAL_SAMPLES, RERANKED_SAMPLES = 256, 128, 16
LOCAL_CENTER_COUNT = 3
LOCAL_STD = 0.16
PRIOR_LENGTH_SCALE = 0.45
"""The prior median of the length scales, divided by the square root of the dimension count."""


def _encode_points(space: SearchSpace[Any], points: np.ndarray) -> np.ndarray:
    columns = []
    for unit, domain in zip(points.T, space.domains.values(), strict=True):
        if isinstance(domain, Choice) and not domain.ordered:
            count = len(domain.values)
            columns += [0.5 * (np.minimum(unit * count, count - 1).astype(int) == index) for index in range(count)]
        else:
            columns.append(unit)
    return np.stack(columns, axis=1)


def iter_proposals(
    space: SearchSpace[Any], ranked: np.ndarray, pending: np.ndarray, generator: np.random.Generator
) -> Iterator[Values]:
    """`ranked` has the unit-cube points of the trials with a result, best first, and `pending` those of the others."""
    points, dimensions = np.vstack([ranked, pending]), len(space.domains)
    features, observed_count = _encode_points(space, points), len(ranked)
    losses = ndtri((np.arange(observed_count) + 0.5) / observed_count)
    length_scales = fit_length_scales(features[:observed_count], losses, PRIOR_LENGTH_SCALE * dimensions**0.5)
    # Imputing the mean loss for running trials keeps concurrent proposals apart.
    surrogate = GaussianProcess(features, np.pad(losses, (0, len(pending))), length_scales)
    best_loss = surrogate.predict(features)[0].min()

    def rank_by_improvement(candidates: np.ndarray) -> np.ndarray:
        mean, std = surrogate.predict(_encode_points(space, candidates))
        z_score = (best_loss - mean) / std
        return np.argsort(-std * (z_score * ndtr(z_score) + np.exp(-(z_score**2) / 2) / np.sqrt(2 * np.pi)))

    centers = generator.choice(points[:LOCAL_CENTER_COUNT], LOCAL_SAMPLES)
    local_points = np.clip(centers + generator.normal(0, LOCAL_STD, centers.shape), 0, 1)
    candidates = np.vstack([local_points, generator.random((GLOBAL_SAMPLES, dimensions))])
    # Rounding and conditions move a point, so the best points are ranked again after conversion.
    top_configs = [
        space.from_unit(point) for point in candidates[rank_by_improvement(candidates)[:RERANKED_SAMPLES]].tolist()
    ]
    return (top_configs[index] for index in rank_by_improvement(np.array(list(map(space.to_unit, top_configs)))))
