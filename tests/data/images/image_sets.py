"""Small image datasets. Each image's red channel is its number, which exposes misaligned rows and labels."""

import io
from pathlib import Path

from PIL import Image

from raysweep.data.images.dataset import ImageData, load_images
from raysweep.data.images.decode import make_square_resize


def encode_image(image: Image.Image, image_format: str = "PNG", **options) -> bytes:
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def make_image_bytes(number: int, image_format: str = "PNG") -> bytes:
    return encode_image(Image.new("RGB", (6, 4), (number, 7, 9)), image_format)


def write_files(directory: Path, files: dict[str, int | str | bytes]) -> Path:
    """Write an image for each integer value, and text or bytes unchanged."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = make_image_bytes(content) if isinstance(content, int) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def load_source(source: Path | str, seed: int = 0, group: str | None = None, **options) -> ImageData:
    return load_images(str(source), resize=make_square_resize(4), seed=seed, group=group, **options)


def get_labels_by_split(data: ImageData) -> dict[str, dict[int, str]]:
    """Return the class name by split and image number."""
    pixels, classes = data.pixels.open_memmap(), data.summary.classes
    return {
        split: {int(pixels[row, 0, 0, 0]): classes[data.labels[row]] for row in rows}
        for split, rows in data.splits.items()
    }


def get_all_labels(data: ImageData) -> dict[int, str]:
    return {
        number: label for split_labels in get_labels_by_split(data).values() for number, label in split_labels.items()
    }


REFERENCE_LABELS = {
    "train": {1: "cat", 2: "cat", 3: "cat", 4: "dog", 5: "dog", 6: "dog"},
    "validation": {11: "cat", 12: "dog"},
    "test": {21: "cat", 22: "dog"},
}


def make_reference_files(pattern: str = "{split}/{label}/{number}.png", **split_names: str) -> dict:
    return {
        pattern.format(split=split_names.get(split, split), label=label, number=number): number
        for split, split_labels in REFERENCE_LABELS.items()
        for number, label in split_labels.items()
    }
