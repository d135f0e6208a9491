"""Decoding of image files to pixel arrays. Training and prediction share it, so their inputs are identical."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from pillow_heif import register_heif_opener

from raysweep.config.errors import SweepError
from raysweep.data.images.intensity import IntensityRange, infer_image_range, read_high_bit_depth_values, scale_to_8_bit
from raysweep.data.images.signatures import DETAILED_IMAGE_SIZE, OpenImage, SignatureSource, make_signature_source

DECODER_VERSION = 1
"""Part of the name of every cached image array. Increment it when the output of `decode_image` changes."""

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "HEIF")
MAX_PIXELS = 150_000_000

_LOSSLESS_FORMATS = ("PNG", "BMP", "TIFF", "PPM")
_HEADER_BYTES = 2**20
_MAX_METADATA_BYTES = 2**26

_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns above 89 megapixels, which phone cameras exceed. `catch_warnings` isn't thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
register_heif_opener()


@dataclass(frozen=True, kw_only=True)
class Resize:
    key: str
    """Identifies the transform, for the cache name."""
    height: int
    width: int
    apply: Callable[[Image.Image], np.ndarray]
    """Converts an RGB image to uint8 [height, width, 3]. Must be thread-safe."""


def make_square_resize(size: int) -> Resize:
    """Return a bilinear resize to `size` x `size`, which ignores the aspect ratio and is a no-op at that size."""

    def resize_image(image: Image.Image) -> np.ndarray:
        return np.array(image.resize((size, size), Image.Resampling.BILINEAR))

    return Resize(key=f"bilinear-{size}", height=size, width=size, apply=resize_image)


def read_image_bytes(file: IO[bytes]) -> bytes:
    """Read an image file. Stop early in a large file that is not an image, or is far larger than its pixels."""
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES:
        return header
    Image.init()
    signature_checks = {name: Image.OPEN[name][1] for name in IMAGE_FORMATS if name in Image.OPEN}
    formats = [name for name, accepts in signature_checks.items() if accepts and accepts(header[:16])]
    if not formats:
        return header
    content = header + file.read(_MAX_METADATA_BYTES)
    if len(content) < _HEADER_BYTES + _MAX_METADATA_BYTES or formats[0] not in ("JPEG", "PNG", "BMP", "GIF", "PPM"):
        return content + file.read()  # The other formats can't be parsed from a prefix.
    try:
        with _translate_errors():
            width, height = _open_header(content).size
    except SweepError:
        return header
    return content + file.read(8 * width * height)


def decode_image(content: bytes, resize: Resize, intensity_range: IntensityRange | None = None) -> np.ndarray:
    """Return the resized RGB pixels. `intensity_range` applies to an image with more than 8 bits per channel.

    For an unreadable image, raise `SweepError` with only the reason. The caller adds the image's name.
    """
    opened = _open_image(content, _get_draft_size(resize), intensity_range)
    return resize.apply(opened.apply_orientation(opened.image))


def convert_image(image: Image.Image, resize: Resize, intensity_range: IntensityRange | None) -> np.ndarray:
    """Like `decode_image`, for an image that is already open."""
    with _translate_errors():
        image.load()
        transposition = _get_transposition(image)
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image, dtype=np.float32)
            image = scale_to_8_bit(values, intensity_range or infer_image_range(values, image.mode))
        image = _convert_to_rgb(image)
    return resize.apply(image if transposition is None else image.transpose(transposition))


def decode_with_signature(
    content: bytes, resize: Resize, intensity_range: IntensityRange | None
) -> tuple[np.ndarray, float, SignatureSource]:
    """Return the result of `decode_image`, the aspect ratio (width / height) and the input of `compute_signatures`."""
    opened = _open_image(content, _get_draft_size(resize), intensity_range)
    image = opened.apply_orientation(opened.image)
    short_side, long_side = sorted(opened.stored_size)
    aspect_ratio = long_side / short_side if image.width >= image.height else short_side / long_side
    if min(image.size) < min(short_side, DETAILED_IMAGE_SIZE):
        opened = _open_image(content, DETAILED_IMAGE_SIZE, intensity_range)
    return resize.apply(image), aspect_ratio, make_signature_source(opened)


def decode_bounded_image(content: bytes, max_size: int, intensity_range: IntensityRange | None) -> Image.Image:
    """Return the upright RGB image, with each side reduced to at most `max_size`."""
    opened = _open_image(content, max_size, intensity_range)
    width, height = (min(length, max_size) for length in opened.stored_size)
    return opened.apply_orientation(opened.image.resize((width, height), Image.Resampling.BICUBIC, opened.extent))


def decode_high_bit_depth_values(content: bytes) -> tuple[np.ndarray, bool] | None:
    """Return the stored values and whether they have 16 bits, or None for an image with 8 bits per channel."""
    with _translate_errors():
        image = _open_header(content)
        values = read_high_bit_depth_values(image, content)
    return None if values is None else (values, image.mode not in ("I", "F") or image.format == "PPM")


def _get_draft_size(resize: Resize) -> int:
    # JPEG decoding is much faster at 1/2, 1/4 or 1/8 scale. At twice the target size or more, the final
    # resize still determines the resampling quality.
    return 2 * max(resize.height, resize.width)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise SweepError("not a JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF, HEIC or PPM image") from None
    except Image.DecompressionBombError:
        raise SweepError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many exception types on damaged files.
        raise SweepError(f"the image is damaged: {' '.join(str(error).split())}") from error


def _open_header(content: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _open_image(content: bytes, draft_size: int, intensity_range: IntensityRange | None) -> OpenImage:
    if not content:
        raise SweepError("the file is empty or can't be opened")
    with _translate_errors():
        file = _open_header(content)
        stored_size = file.size
        draft = file.draft(None, (draft_size, draft_size)) if file.format != "HEIF" else None
        values = (
            read_high_bit_depth_values(file, content) if intensity_range or file.mode.startswith(("I", "F")) else None
        )
        file.load()
        transposition = _get_transposition(file)
        # Pillow's own conversion clips at 255, which saturates a 16-bit image.
        image = (
            file if values is None else scale_to_8_bit(values, intensity_range or infer_image_range(values, file.mode))
        )
        extent = draft[1] if draft else None
        is_lossless, has_palette = file.format in _LOSSLESS_FORMATS, file.mode == "P"
        return OpenImage(_convert_to_rgb(image), stored_size, extent, transposition, is_lossless, has_palette)


def _get_transposition(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the metadata, which fails on some cameras' malformed tags.
    return _EXIF_TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # Dropping the alpha channel would expose the arbitrary RGB values of transparent pixels.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
