"""Search for candidate pairs of resized and re-encoded copies, by a perceptual hash and a comparison of thumbnails."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from raysweep.data.images.signatures import DETAILED_IMAGE_SIZE, THUMBNAIL_SIZE

MIN_CONTRAST = 5
"""The standard deviation of luminance below which an image has too little structure to be identified."""
MAX_RMS_DIFFERENCE = 0.06
MAX_PIXEL_DIFFERENCE = 0.25
"""Both limits apply to the luminance of two thumbnails, relative to its standard deviation."""
MAX_COLOR_DIFFERENCE = 6
"""The RMS difference of the chrominance, in levels of 255. JPEG stores it at a lower precision than luminance."""
MAX_COPY_COUNT = 50
"""A larger set of matching images shows a fixed scene or template, not one photo."""
MIN_REENCODED_SIZE = 32
"""Smaller lossless images of one size must have equal pixels: distinct ones differ as little as compression noise."""

_PALETTE_TOLERANCE_FACTOR = 2.5
_POOLED_SIZE = THUMBNAIL_SIZE // 2
_HASH_WORDS = 8
_MAX_HASH_DISTANCE = 28
_NEIGHBOR_COUNT = 3
_CHUNK_ROWS = 2048
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)


def find_matching_pairs(signatures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the [pairs, 2] elements of `rows` whose thumbnails match."""
    with threadpool_limits(1):  # The products are small, so more BLAS threads would mostly spin.
        pooled, contrasts = _pool_luminance(signatures["thumbnail"], rows)
        indices = np.flatnonzero(contrasts >= MIN_CONTRAST)
        pairs = indices[_list_candidate_pairs(_compute_hashes(pooled[indices]))]
        chunks = np.split(pairs, range(_CHUNK_ROWS, len(pairs), _CHUNK_ROWS))
        matches = [
            chunk[_compare_images(signatures, rows[chunk], pooled[chunk], contrasts[chunk].max(axis=1))]
            for chunk in chunks
        ]
    return np.asarray(rows[np.concatenate(matches)])


def compute_cluster_ids(pairs: np.ndarray, row_count: int) -> np.ndarray:
    """Return an ID for each row, which is equal for rows that are connected by `pairs`."""
    edges = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(row_count, row_count))
    return np.asarray(connected_components(edges, directed=False)[1])


def find_oversized_clusters(cluster_ids: np.ndarray, train_labels: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose cluster is too large to consist of copies.

    Args:
        cluster_ids: The result of `compute_cluster_ids`.
        train_labels: The class index of each training image, and a negative value for other images.
    """
    is_large = np.bincount(cluster_ids) > MAX_COPY_COUNT
    is_train = train_labels >= 0
    class_sizes = np.bincount(train_labels[is_train])
    keys, counts = np.unique(cluster_ids[is_train] * len(class_sizes) + train_labels[is_train], return_counts=True)
    ids, labels = np.divmod(keys, max(len(class_sizes), 1))
    is_large[ids[(counts > 1) & (2 * counts > class_sizes[labels])]] = True  # The resemblance defines the class.
    return np.asarray(is_large[cluster_ids])


def _pool_luminance(thumbnails: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened luminance of each thumbnail at half its size, and its contrast."""
    pooling = np.kron(*[np.repeat(np.eye(_POOLED_SIZE, dtype=np.float32), 2, axis=0) / 2] * 2)
    pooled, contrasts = np.empty((len(rows), _POOLED_SIZE**2), np.float32), np.empty(len(rows), np.float32)
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        luminance = _compute_luminance(thumbnails[rows[chunk]].astype(np.float32))
        pooled[chunk], contrasts[chunk] = luminance @ pooling, luminance.std(axis=1)
    return pooled, contrasts


def _compute_hashes(pooled: np.ndarray) -> np.ndarray:
    """Return uint32 [images, _HASH_WORDS]: the signs of random projections of the luminance gradients."""
    shape = (_POOLED_SIZE + 1, _POOLED_SIZE + 1, 32 * _HASH_WORDS)
    noise = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    # Differences of noise project gradients, which vary more between photos than their overall shading does.
    noise[[0, -1]] = noise[:, [0, -1]] = 0
    projection = (noise[1:, 1:] - noise[:-1, :-1]).reshape(_POOLED_SIZE**2, -1)
    chunks = np.split(pooled, range(_CHUNK_ROWS, len(pooled), _CHUNK_ROWS))
    return np.concatenate([np.packbits(chunk @ projection > 0, axis=1) for chunk in chunks]).view(np.uint32)


def _compute_luminance(thumbnails: np.ndarray) -> np.ndarray:
    return np.asarray(thumbnails.reshape(-1, 3) @ _LUMINANCE_WEIGHTS).reshape(len(thumbnails), THUMBNAIL_SIZE**2)


def _list_candidate_pairs(hashes: np.ndarray) -> np.ndarray:
    """Return [pairs, 2] indices of similar hashes that are neighbors when sorted by one of the hash's words.

    Unlike comparing all members of a bucket, this gives a linear number of pairs even if all images are similar.
    """
    pair_codes = [np.empty(0, np.int64)]
    for word in range(_HASH_WORDS):
        order = np.argsort(hashes[:, word].astype(np.uint64) << 32 | hashes[:, word - 1], kind="stable")
        sorted_hashes = hashes[order].view(np.uint64)
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            distances = np.bitwise_count(sorted_hashes[offset:] ^ sorted_hashes[:-offset]).sum(axis=1)
            positions = np.flatnonzero(distances <= _MAX_HASH_DISTANCE)
            first, second = order[positions], order[positions + offset]
            pair_codes.append(np.minimum(first, second) * len(hashes) + np.maximum(first, second))
    return np.stack(np.divmod(np.unique(np.concatenate(pair_codes)), max(len(hashes), 1)), axis=1)


def _compare_images(
    signatures: np.ndarray, row_pairs: np.ndarray, pooled: np.ndarray, contrasts: np.ndarray
) -> np.ndarray:
    """Return whether resizing and lossy compression explain the difference within each of `row_pairs`."""
    sizes, checksums = signatures["size"][row_pairs], signatures["checksum"][row_pairs]
    is_resized = (sizes[:, 0] != sizes[:, 1]).any(axis=1)
    # The limits increase with the blur that resizing to a small size adds.
    limit_factors = np.where(is_resized, (DETAILED_IMAGE_SIZE / sizes.min(axis=(1, 2))).clip(1, 4), 1)
    is_small = sizes.min(axis=(1, 2)) < MIN_REENCODED_SIZE
    is_quantized = signatures["has_palette"][row_pairs].any(axis=1) & ~is_small
    limit_factors = np.maximum(limit_factors, np.where(is_quantized, _PALETTE_TOLERANCE_FACTOR, 1))
    may_match = is_resized | ~is_small | (checksums == 0).any(axis=1) | (checksums[:, 0] == checksums[:, 1])
    # The pooled luminance gives a lower bound of the difference, from a twelfth of the values.
    pooled_errors = np.square(pooled[:, 0] - pooled[:, 1]).mean(axis=1)
    indices = np.flatnonzero(may_match & (pooled_errors <= (MAX_RMS_DIFFERENCE * contrasts * limit_factors) ** 2))
    # JPEG halves the resolution of the chrominance, which also changes the thumbnail of an image of few pixels.
    subsampling_factors = np.where(is_small, 1, DETAILED_IMAGE_SIZE / sizes.min(axis=(1, 2)))
    color_limits = MAX_COLOR_DIFFERENCE * np.maximum(np.sqrt(limit_factors), subsampling_factors)[indices]
    limit_factors = limit_factors[indices]
    first, second = (signatures["thumbnail"][rows] for rows in row_pairs[indices].T)
    differences = np.subtract(first, second, dtype=np.float32)
    luminance, scales = _compute_luminance(differences), contrasts[indices] * limit_factors
    chrominance = differences.reshape(-1, THUMBNAIL_SIZE**2, 3) - luminance[..., None]
    is_match = np.zeros(len(row_pairs), dtype=bool)
    is_match[indices] = (
        (np.square(luminance).mean(axis=1) <= (MAX_RMS_DIFFERENCE * scales) ** 2)
        & (np.abs(luminance).max(axis=1) <= MAX_PIXEL_DIFFERENCE * scales)
        & (np.square(chrominance).mean(axis=(1, 2)) <= color_limits**2)
    )
    return is_match
