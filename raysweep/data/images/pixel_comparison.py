"""Confirmation of near-duplicates by a local comparison of their pixels, which detects details that thumbnails omit."""

import tempfile
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.ndimage import uniform_filter
from scipy.spatial import KDTree

from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import CachedArray, compute_digest, fill_arrays, get_cache_directory, hash_bytes
from raysweep.data.images.decode import DECODER_VERSION, decode_bounded_image
from raysweep.data.images.listing import ImageListing
from raysweep.data.images.pixels import DecodedImages, verify_content

COMPARISON_VERSION = 1
"""Part of the name of the cached results. Increment it when the result of `is_same_image` changes."""
MAX_COMPARED_SIZE = 1024

_BASE_TOLERANCES = (5, 10, 10)
_NOISE_FACTORS = (3, 6, 6)
"""Per YCbCr channel, the tolerance in levels of 255 is the base plus this multiple of the pair's RMS difference."""
_MAX_LOSSLESS_DIFFERENCE = 20
_MAX_LOSSY_DIFFERENCE = 32
_MAX_RESIZED_DIFFERENCE = 56
"""Upper bounds of the luminance tolerance. A displaced object differs along all edges, which resembles noise."""
_MIN_REENCODED_FRACTION = 0.25
_PALETTE_SIZE = 256
_CHUNK_PAIRS = 64


def confirm_pairs(
    pairs: np.ndarray, listing: ImageListing, decoded: DecodedImages, progress: ProgressCallback
) -> np.ndarray:
    """Return the cached result of `is_same_image` for each of the [pairs, 2] row indices."""
    if not len(pairs):
        return np.zeros(0, dtype=bool)
    content_digest = hash_bytes(decoded.digests[row] for row in pairs.flat)
    key = compute_digest(content_digest, decoded.intensity_range, DECODER_VERSION, COMPARISON_VERSION)
    results = CachedArray(name=f"copies-{key}", shape=(len(pairs),), dtype="bool")

    def compute_chunks(chunks: list[slice]) -> Iterator[list[np.ndarray]]:
        # A listing has only sequential access, and the required files may not fit in memory.
        with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
            rows, extents = set(pairs.ravel().tolist()), {}
            for row, content in zip(range(min(rows), max(rows) + 1), listing.iter_contents(min(rows)), strict=False):
                if row in rows:
                    verify_content(content, decoded.digests[row], listing.rows[row].name)
                    extents[row] = file.tell(), file.write(content)

            @lru_cache(maxsize=32)
            def decode_row(row: int) -> Image.Image:
                offset, length = extents[row]
                file.seek(offset)
                return decode_bounded_image(file.read(length), MAX_COMPARED_SIZE, decoded.intensity_range)

            def compare_rows(first: int, second: int) -> bool:
                is_lossless = bool(decoded.signatures["checksum"][[first, second]].all())
                return is_same_image(decode_row(first), decode_row(second), is_lossless=is_lossless)

            for chunk in chunks:
                yield [np.array([compare_rows(*pair) for pair in pairs[chunk].tolist()])]

    fill_arrays([results], compute_chunks, chunk_rows=_CHUNK_PAIRS, label="Comparing similar images", progress=progress)
    return results.open_memmap().copy()


def is_same_image(first: Image.Image, second: Image.Image, *, is_lossless: bool) -> bool:
    """Return whether resizing, lossy compression or a palette explains every local difference of two RGB images.

    `is_lossless` is whether both files have a lossless format.
    """
    is_resized = first.size != second.size
    size = min(first.width, second.width), min(first.height, second.height)
    first, second = (image.resize(size, Image.Resampling.BICUBIC) for image in (first, second))
    if _is_difference_noise(first, second, is_resized=is_resized, is_lossless=is_lossless and not is_resized):
        return True
    # Quantization changes rare colors much more than frequent ones, so reproduce it.
    for quantized, original in (first, second), (second, first):
        colors = quantized.getcolors(_PALETTE_SIZE) or []
        if len(colors) > _PALETTE_SIZE // 2 and not original.getcolors(_PALETTE_SIZE):
            palette = np.array([color for _, color in colors], dtype=np.uint8)
            # Image.quantize only approximates the nearest color of a given palette.
            expected = Image.fromarray(palette[KDTree(palette).query(np.asarray(original))[1]])
            return _is_difference_noise(quantized, expected, is_resized=is_resized, is_lossless=False)
    return False


def _is_difference_noise(first: Image.Image, second: Image.Image, *, is_resized: bool, is_lossless: bool) -> bool:
    """Return whether the mean difference of every 3 x 3 window is within a tolerance that scales with the noise."""
    max_difference = _MAX_RESIZED_DIFFERENCE if is_resized else _MAX_LOSSY_DIFFERENCE
    max_difference = _MAX_LOSSLESS_DIFFERENCE if is_lossless else max_difference
    channel_pairs = zip(*(image.convert("YCbCr").split() for image in (first, second)), strict=True)
    for index, channel_pair in enumerate(channel_pairs):
        channels = np.array(channel_pair, dtype=np.float32)
        means = uniform_filter(channels, (1, 3, 3))
        # Compression and resampling errors are at the edges that both images have. A defect is in only one.
        weights = np.abs(channels - means).min(axis=0) + 1e-3
        differences = channels[0] - channels[1]
        noise = np.sqrt(np.average(np.square(differences), weights=weights))
        tolerance = _BASE_TOLERANCES[index] + _NOISE_FACTORS[index] * noise
        if index == 0:
            tolerance = min(tolerance, max_difference)
            if is_lossless and np.average(differences != 0, weights=weights) < _MIN_REENCODED_FRACTION:
                return False  # An edit: lossy compression would have changed more pixels.
        if np.abs(means[0] - means[1]).max() > tolerance:
            return False
    return True
