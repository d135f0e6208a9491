"""Conversion of images with more than 8 bits per channel, such as scans, with one intensity range per dataset."""

import io
import re
import sys

import numpy as np
from PIL import Image, ImageFile

IntensityRange = tuple[float, float]
"""The stored values that become black and white."""

_TAIL_PERCENT = 0.1
_MAX_16_BIT = 65535
_HIGH_BIT_DEPTH_SIGNATURE_PATTERN = re.compile(rb"\x89PNG.{20}\x10|II|MM|P[25f]", re.DOTALL)
_16_BIT_COLOR_MODE_PATTERN = re.compile(r"(RGB[AX]?;16)([BLN])")


def may_have_high_bit_depth(content: bytes) -> bool:
    """Return whether the file's signature allows more than 8 bits per channel. It is much faster than parsing."""
    return bool(_HIGH_BIT_DEPTH_SIGNATURE_PATTERN.match(content))


def read_high_bit_depth_values(image: ImageFile.ImageFile, content: bytes) -> np.ndarray | None:
    """Return the float32 stored values of the unloaded `image`, or None if it has 8 bits per channel."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image, dtype=np.float32)
    tiles = [(tile, tile.args if isinstance(tile.args, tuple) else (tile.args,)) for tile in image.tile]
    if not tiles or not (match := _16_BIT_COLOR_MODE_PATTERN.fullmatch(str(tiles[0][1][0]))):
        return None
    # Pillow keeps only the high byte of 16-bit color. Decoding with the opposite byte order gives the low byte.
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    raw_mode = match[1] + ("L" if is_big_endian else "B")
    low_bytes = Image.open(io.BytesIO(content))
    low_bytes.tile = [tile._replace(args=(raw_mode, *args[1:]) if args[1:] else raw_mode) for tile, args in tiles]
    return (256 * np.asarray(image, dtype=np.float32) + np.asarray(low_bytes))[..., :3]


def measure_intensities(values: np.ndarray) -> list[float]:
    """Return the minimum, a low percentile, a high percentile and the maximum of the finite `values`."""
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return [np.nan] * 4
    return list(np.percentile(finite_values, [0, _TAIL_PERCENT, 100 - _TAIL_PERCENT, 100]))


def fit_intensity_range(statistics: np.ndarray, *, is_16_bit: bool) -> IntensityRange | None:
    """Return the range for images with these `measure_intensities` rows, or None if 16-bit data fills its range."""
    low, high = statistics[:, 0].min(), statistics[:, 3].max()
    # Hot pixels, fill values and rare overexposed images must not compress the values of all other pixels.
    typical_low = np.percentile(statistics[:, 1], 2, method="higher" if len(statistics) > 10 else "lower")
    typical_high = np.percentile(statistics[:, 2], 98, method="lower" if len(statistics) > 10 else "higher")
    if margin := typical_high - typical_low:
        low, high = max(low, typical_low - margin), min(high, typical_high + margin)
    if is_16_bit and high - low > _MAX_16_BIT / 2:
        return None
    return float(low), float(high if high > low else low + 1)


def scale_to_8_bit(values: np.ndarray, intensity_range: IntensityRange) -> Image.Image:
    """Map `intensity_range` to 0-255. Values outside it are clipped, and NaN becomes black."""
    low, high = intensity_range
    scaled = (np.nan_to_num(values, nan=low).clip(low, high) - low) * (255 / (high - low))
    return Image.fromarray(np.rint(scaled).astype(np.uint8))


def infer_image_range(values: np.ndarray, mode: str) -> IntensityRange:
    """Return the range of a single image, for a model that has no intensity range of its own."""
    # 32-bit files don't specify their white level.
    white_levels = (_MAX_16_BIT,) if mode.startswith("I;16") else (1, 255, _MAX_16_BIT)
    max_value = float(np.nan_to_num(values).max())
    return 0, next((level for level in white_levels if max_value <= level), max_value)
