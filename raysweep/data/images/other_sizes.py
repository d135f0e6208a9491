"""Decoding a loaded dataset again with another resize, in whole or in part."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np

from raysweep.config.errors import SweepError
from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import hash_bytes
from raysweep.data.host_limits import count_usable_cpus
from raysweep.data.images.decode import Resize, decode_image
from raysweep.data.images.listing import ImageListing
from raysweep.data.images.pixels import PixelSource, decode_listing, hash_content

BATCH_IMAGES = 64


def decode_all_rows(listing: ImageListing, source: PixelSource, resize: Resize, progress: ProgressCallback) -> None:
    """Fill `source.get_array(resize)`."""
    _require_unchanged(decode_listing(listing, resize, progress).source == source)


def decode_rows(listing: ImageListing, source: PixelSource, resize: Resize, rows: np.ndarray) -> np.ndarray:
    """Return `rows` of `source.get_array(resize)`, without caching them."""
    indices = {row: index for index, row in enumerate(rows.tolist())}
    digests: list[bytes] = []
    pixels = np.zeros((len(rows), resize.height, resize.width, 3), np.uint8)
    decode = partial(decode_image, resize=resize, intensity_range=source.intensity_range)
    contents = enumerate(listing.iter_contents(0))
    with ThreadPoolExecutor(count_usable_cpus()) as pool:
        while batch := dict(islice(contents, BATCH_IMAGES)):
            digests += map(hash_content, batch.values())
            selected_rows = [row for row in batch if row in indices]
            for row, image in zip(selected_rows, pool.map(decode, [batch[row] for row in selected_rows]), strict=True):
                pixels[indices[row]] = image
    _require_unchanged(hash_bytes(digests) == source.content_digest)
    return pixels


def _require_unchanged(is_unchanged: bool) -> None:
    if not is_unchanged:
        raise SweepError("The images have changed since the run loaded them. Rerun the command.")
