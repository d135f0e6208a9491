"""Converting the inputs of an image model, in files or in memory, to resized pixels."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor

from raysweep.config.errors import SweepError
from raysweep.data.column_names import normalize_column_name
from raysweep.data.images.dataset import list_image_files
from raysweep.data.images.decode import Resize, convert_image, decode_image, read_image_bytes
from raysweep.data.images.intensity import IntensityRange, infer_image_range, scale_to_8_bit
from raysweep.report.formatting import format_list

ImageInput = Path | Image.Image | np.ndarray
"""One image. An array has the shape [height, width] or [height, width, 3 or 4]."""

CHANNEL_COUNTS = (1, 3, 4)
IMAGE_COLUMNS = ("image", "path", "file", "file_name", "filename", "file_path", "filepath", "image_path", "input")


def iter_images(inputs: Any) -> Iterator[ImageInput]:
    """Yield each image of `inputs` in order. Iterators are consumed lazily, so they can exceed the memory."""
    if isinstance(inputs, str | os.PathLike):
        yield from list_image_files([os.fspath(inputs)])
    elif isinstance(inputs, Image.Image):
        yield inputs
    elif isinstance(inputs, Tensor):
        tensor = inputs.detach().cpu()
        yield from _split_array((tensor.float() if tensor.is_floating_point() else tensor).numpy())
    elif isinstance(inputs, np.ndarray) and inputs.dtype.kind in "buif":
        yield from _split_array(inputs)
    elif isinstance(inputs, pd.DataFrame):
        yield from iter_images(_select_image_column(inputs))
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes | Mapping):
        for item in inputs:
            yield from iter_images(item)
    else:
        raise SweepError(
            f"This model takes image files, directories of images, PIL images or arrays, not {inputs!r:.60}."
        )


def _select_image_column(frame: pd.DataFrame) -> pd.Series:
    names = [name for name in frame.columns if normalize_column_name(str(name)) in IMAGE_COLUMNS] or list(frame.columns)
    if len(names) != 1:
        raise SweepError(
            f"This model takes images, but the DataFrame has the columns {format_list(list(map(repr, names)))}. "
            "Pass only the column with the images or their paths."
        )
    return frame[names[0]]


def _split_array(array: np.ndarray) -> Iterable[np.ndarray]:
    """Return the images in `array`, with the channels last and no channel axis for grayscale."""
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim in (3, 4) and array.shape[-1] not in CHANNEL_COUNTS and array.shape[-3] in CHANNEL_COUNTS:
        array = np.moveaxis(array, -3, -1)
    if array.ndim not in (3, 4) or array.shape[-1] not in CHANNEL_COUNTS or 0 in array.shape[-3:]:
        raise SweepError(
            f"An array of shape {shape} is not an image. Pass [height, width], [height, width, channels] or "
            "[batch, height, width, channels], with 1, 3 or 4 channels."
        )
    images = array if array.ndim == 4 else array[None]
    return images[..., 0] if images.shape[-1] == 1 else images


def load_pixels(image: ImageInput, resize: Resize, intensity_range: IntensityRange | None) -> np.ndarray:
    """Return the resized RGB pixels. Raise `SweepError` or `OSError` with only the reason if `image` is unreadable."""
    if isinstance(image, Path):
        with image.open("rb") as file:
            return decode_image(read_image_bytes(file), resize, intensity_range)
    if isinstance(image, np.ndarray):
        image = _convert_array(image, intensity_range)
    return convert_image(image, resize, intensity_range)


def _convert_array(array: np.ndarray, intensity_range: IntensityRange | None) -> Image.Image:
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    values = array.astype(np.float32)
    if intensity_range is None and (values < 0).any():
        raise SweepError("the array has negative values; pass pixels from 0 to 1 or 0 to 255, without normalization")
    if intensity_range is None and array.dtype.kind == "f" and values.max() < 2:  # Interpolation can overshoot 1.
        intensity_range = (0, 1)
    return scale_to_8_bit(values, intensity_range or infer_image_range(values, "I;16" if array.dtype == "u2" else "F"))
