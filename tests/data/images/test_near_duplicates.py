import io

import numpy as np
import pytest
from image_sets import encode_image, load_source, write_files
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

COPY_ENCODERS = [
    lambda image: encode_image(image.resize((64, 64)), "JPEG", quality=90),
    lambda image: encode_image(image.resize((300, 300)), "JPEG"),
    lambda image: encode_image(image.resize((32, 32))),
    lambda image: encode_image(image, "JPEG", quality=40),
    lambda image: encode_image(image, "WEBP"),
    lambda image: encode_image(image, "BMP"),
    lambda image: encode_image(Image.open(io.BytesIO(encode_image(image, "JPEG", quality=90)))),
    lambda image: encode_image(image, "GIF"),
    lambda image: encode_image(image.quantize()),
]


def make_photo(generator):
    return Image.fromarray(generator.integers(0, 255, (6, 6, 3), dtype=np.uint8)).resize((96, 96))


def test_training_copies_of_test_photos_are_dropped(tmp_path):
    generator, layout = np.random.default_rng(0), {}
    for number in range(20):
        photo = make_photo(generator)
        layout[f"train/{number % 2}/{number}.png"] = encode_image(photo)
        if number < len(COPY_ENCODERS):
            layout[f"test/{number % 2}/{number}.jpg"] = COPY_ENCODERS[number](photo)
    data = load_source(write_files(tmp_path, layout))
    kept_names = {data.names[row] for rows in data.splits.values() for row in rows}
    assert layout.keys() - kept_names == {f"train/{number % 2}/{number}.png" for number in range(len(COPY_ENCODERS))}


@pytest.mark.parametrize("seed", range(5))
def test_no_copy_crosses_a_sampled_split_and_no_image_is_lost(tmp_path, seed):
    generator, layout = np.random.default_rng(seed), {}
    for number in range(24):
        photo = make_photo(generator)
        layout[f"{number % 2}/{number}-original.png"] = encode_image(photo)
        for index in generator.choice(len(COPY_ENCODERS), generator.integers(3), replace=False):
            layout[f"{number % 2}/{number}-{index}.jpg"] = COPY_ENCODERS[index](photo)
    data = load_source(write_files(tmp_path, layout), seed)
    assert sum(data.summary.sizes.values()) == len(layout)
    assert sum(len({data.names[row].split("-")[0] for row in rows}) for rows in data.splits.values()) == 24


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_photos_of_one_scene_are_distinct(tmp_path, image_format):
    generator, layout = np.random.default_rng(0), {}
    for label in "ab":
        scene = np.asarray(make_photo(generator)) * 0.9
        for number in range(12):
            image = Image.fromarray((scene + generator.integers(0, 20, scene.shape)).astype(np.uint8))
            layout[f"{'train' if number < 10 else 'test'}/{label}/{number}.jpg"] = encode_image(image, image_format)
    assert load_source(write_files(tmp_path, layout)).summary.sizes == {"train": 16, "validation": 4, "test": 4}


def test_jpeg_copies_of_32_pixel_images_are_dropped(tmp_path):
    generator, layout = np.random.default_rng(0), {}
    for number in range(10):
        photo = make_photo(generator).resize((32, 32))
        layout[f"train/{number % 2}/{number}.png"] = encode_image(photo)
        if number < 4:
            layout[f"test/{number % 2}/{number}.jpg"] = encode_image(photo, "JPEG", quality=85)
    assert load_source(write_files(tmp_path, layout)).summary.sizes == {"train": 5, "validation": 1, "test": 4}


def test_photo_with_a_small_defect_is_distinct(tmp_path):
    generator, layout = np.random.default_rng(0), {}
    for number in range(10):
        photo = make_photo(generator)
        layout[f"train/{number % 2}/{number}.jpg"] = encode_image(photo, "JPEG")
        photo.paste("white", (42, 42, 48, 48))
        photo.paste("black", (12, 12, 18, 18))
        layout[f"test/{number % 2}/{number}.jpg"] = encode_image(photo, "JPEG")
    assert sum(load_source(write_files(tmp_path, layout)).summary.sizes.values()) == 20


@pytest.mark.parametrize(
    ("image_format", "options"), [("JPEG", {"quality": 95}), ("JPEG", {"quality": 60}), ("PNG", {}), ("GIF", {})]
)
def test_scratch_that_the_thumbnail_omits_is_distinct(tmp_path, image_format, options):
    generator, layout = np.random.default_rng(0), {}
    for number in range(6):
        photo = make_photo(generator).resize((512, 512))
        layout[f"train/{number % 2}/{number}.jpg"] = encode_image(photo, image_format, **options)
        ImageDraw.Draw(photo).line((100, 100, 130, 120), fill="black", width=2)
        layout[f"test/{number % 2}/{number}.jpg"] = encode_image(photo, image_format, **options)
    assert sum(load_source(write_files(tmp_path, layout)).summary.sizes.values()) == 12


def test_lossless_images_with_a_faint_edit_or_a_displaced_object_are_distinct(tmp_path):
    generator, layout = np.random.default_rng(0), {}
    for number in range(8):
        pixels = np.array(make_photo(generator).resize((256, 256)))
        if number < 4:
            pixels[:], pixels[40 * number + 20 : 40 * number + 90, 30:200] = 0, 120
        layout[f"train/{number % 2}/{number}.png"] = encode_image(Image.fromarray(pixels))
        if number < 4:
            pixels = np.roll(pixels, 1, axis=1)
        else:
            pixels[50:54, 50:54] ^= 4
        layout[f"test/{number % 2}/{number}.png"] = encode_image(Image.fromarray(pixels))
    assert sum(load_source(write_files(tmp_path, layout)).summary.sizes.values()) == 16


@pytest.mark.parametrize(
    ("split", "label", "is_kept", "has_note"),
    [("val", 0, False, False), ("val", 1, True, True), ("test", 0, False, False), ("test", 1, False, True)],
)
def test_near_copy_with_another_label_is_kept_unless_that_is_a_test_label(tmp_path, split, label, is_kept, has_note):
    generator = np.random.default_rng(0)
    photos = [make_photo(generator) for _ in range(10)]
    layout = {f"train/{number % 2}/{number}.png": encode_image(photo) for number, photo in enumerate(photos)}
    layout |= {f"{split}/{label}/copy.jpg": encode_image(photos[0], "JPEG"), f"{split}/{1 - label}/other.png": 1}
    data = load_source(write_files(tmp_path, layout))
    assert ("train/0/0.png" in {data.names[row] for rows in data.splits.values() for row in rows}) == is_kept
    assert any("another label" in note and "train/0/0.png" in note for note in data.summary.notes) == has_note


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_digits_are_distinct(tmp_path, image_format):
    digits = load_digits()
    layout = {
        f"{'test' if number % 2 else 'train'}/{digits.target[number]}/{number}.jpg": encode_image(
            Image.fromarray((digits.images[number] * 15).astype(np.uint8)), image_format
        )
        for number in np.flatnonzero(digits.target < 2)
    }
    assert sum(load_source(write_files(tmp_path, layout)).summary.sizes.values()) == len(layout)
