"""The fixed-size record of each image from which near-duplicates are detected."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 16
DETAILED_IMAGE_SIZE = 4 * THUMBNAIL_SIZE
"""Reducing an image to fewer pixels per side also blurs its thumbnail."""
SIGNATURE_DTYPE = np.dtype(
    [
        ("thumbnail", np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)),
        ("size", "<u4", 2),
        ("checksum", "<u4"),
        ("has_palette", "?"),
    ]
)
"""`size` is the stored width and height. `checksum` covers the pixels of a lossless format, and is otherwise 0."""

_MAX_BATCHED_SIZE = 2 * THUMBNAIL_SIZE


class SignatureSource(NamedTuple):
    rgb_bytes: bytes
    """The upright image, reduced to a thumbnail unless it is small."""
    size: tuple[int, int]
    stored_size: tuple[int, int]
    checksum: int
    has_palette: bool


class OpenImage(NamedTuple):
    image: Image.Image
    """RGB, before EXIF orientation. A large JPEG has a reduced size."""
    stored_size: tuple[int, int]
    extent: tuple[float, float, float, float] | None
    """The region of a reduced `image` that corresponds to the stored image. Its size is rounded up to whole pixels."""
    transposition: Image.Transpose | None
    is_lossless: bool
    has_palette: bool

    def apply_orientation(self, image: Image.Image) -> Image.Image:
        return image if self.transposition is None else image.transpose(self.transposition)


def make_signature_source(opened: OpenImage) -> SignatureSource:
    image = opened.image
    checksum = zlib.crc32(image.tobytes()) | 1 if opened.is_lossless else 0
    if max(image.size) > _MAX_BATCHED_SIZE:
        # The integer reduction is several times faster than filtering every pixel.
        image = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, opened.extent, reducing_gap=6)
    image = opened.apply_orientation(image)
    return SignatureSource(image.tobytes(), image.size, opened.stored_size, checksum, opened.has_palette)


def compute_signatures(sources: Sequence[SignatureSource | None]) -> np.ndarray:
    """Return one `SIGNATURE_DTYPE` record per source, which is zero for None.

    Small images are resized together, because one Pillow call each would add a quarter to their decoding time.
    """
    signatures = np.zeros(len(sources), SIGNATURE_DTYPE)
    sources_by_size: dict[tuple[int, int], dict[int, SignatureSource]] = defaultdict(dict)
    for row, source in enumerate(sources):
        if source:
            sources_by_size[source.size][row] = source
    for (width, height), sources_by_row in sources_by_size.items():
        rows = list(sources_by_row)
        rgb_bytes, _, stored_sizes, checksums, palette_flags = zip(*sources_by_row.values(), strict=True)
        pixels = np.frombuffer(b"".join(rgb_bytes), np.uint8).reshape(len(rows), height, 3 * width).astype(np.float32)
        thumbnails = _get_resize_matrix(height, 1) @ pixels @ _get_resize_matrix(width, 3).T
        signatures["thumbnail"][rows] = np.rint(thumbnails).reshape(len(rows), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)
        signatures["size"][rows], signatures["checksum"][rows] = stored_sizes, checksums
        signatures["has_palette"][rows] = palette_flags
    return signatures


@cache
def _get_resize_matrix(length: int, channel_count: int) -> np.ndarray:
    """Return the matrix of Pillow's bilinear resize of `length` interleaved pixels to `THUMBNAIL_SIZE`."""
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    weights = np.asarray(identity.resize((length, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))
    return np.kron(weights, np.eye(channel_count, dtype=np.float32))
