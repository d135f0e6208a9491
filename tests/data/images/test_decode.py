import io

import numpy as np
import pytest
from image_sets import encode_image
from PIL import Image, ImageOps

from raysweep.config.errors import SweepError
from raysweep.data.images import decode
from raysweep.data.images.decode import (
    MAX_PIXELS,
    Resize,
    decode_image,
    decode_with_signature,
    make_square_resize,
    read_image_bytes,
)

NOISE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
IDENTITY_RESIZE = Resize(key="none", height=8, width=8, apply=np.array)


def make_orientation_exif(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "TIFF", "WEBP", "PPM"])
def test_lossless_formats_give_the_same_pixels(image_format):
    pixels, aspect_ratio, _ = decode_with_signature(
        encode_image(Image.fromarray(NOISE), image_format, lossless=True), make_square_resize(8), None
    )
    np.testing.assert_array_equal(pixels, NOISE)
    assert (pixels.dtype, aspect_ratio) == (np.uint8, 1)


def make_palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


@pytest.mark.parametrize(
    ("content", "expected_color"),
    [
        (encode_image(Image.new("L", (8, 8), 90)), (90, 90, 90)),
        (encode_image(Image.new("1", (8, 8), 1)), (255, 255, 255)),
        (encode_image(make_palette_image(), "GIF"), (200, 100, 50)),
        (encode_image(make_palette_image(), transparency=1), (255, 255, 255)),
        (encode_image(Image.new("RGBA", (8, 8), (9, 9, 9, 0))), (255, 255, 255)),
        (encode_image(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (encode_image(Image.new("LA", (8, 8), (40, 255))), (40, 40, 40)),
        (encode_image(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encode_image(Image.new("I;16", (8, 8), 100 * 257)), (100, 100, 100)),
        (encode_image(Image.new("I;16B", (8, 8), 100 * 257), "TIFF"), (100, 100, 100)),
        (encode_image(Image.new("I", (8, 8), 100 * 257), "TIFF"), (100, 100, 100)),
        (encode_image(Image.new("F", (8, 8), 0.2), "TIFF"), (51, 51, 51)),
    ],
    ids=range(12),
)
def test_every_pixel_mode_converts_to_expected_rgb(content, expected_color):
    pixels = decode_image(content, make_square_resize(4))
    np.testing.assert_array_equal(pixels, np.full((4, 4, 3), expected_color))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("value", range(1, 9))
def test_exif_orientation_is_applied_once(image_format, value):
    stored = Image.fromarray(NOISE[:4])
    pixels, aspect_ratio, _ = decode_with_signature(
        encode_image(stored, image_format, exif=make_orientation_exif(value), lossless=True), IDENTITY_RESIZE, None
    )
    stored.info["exif"] = make_orientation_exif(value).tobytes()
    np.testing.assert_array_equal(pixels, ImageOps.exif_transpose(stored))
    assert aspect_ratio == (0.5 if value > 4 else 2)


@pytest.mark.parametrize(
    ("stored_size", "decoded_size"),
    [((62, 31), (31, 62)), ((64, 32), (16, 32)), ((126, 63), (32, 63)), ((256, 128), (16, 32))],
)
def test_jpeg_draft_size_is_at_least_twice_the_target(stored_size, decoded_size):
    pixels, aspect_ratio, _ = decode_with_signature(
        encode_image(Image.new("RGB", stored_size), "JPEG", exif=make_orientation_exif(6)), IDENTITY_RESIZE, None
    )
    assert pixels.shape == (decoded_size[1], decoded_size[0], 3)
    assert aspect_ratio == 0.5


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"", "empty"), (b"<html>", "not a JPEG"), (encode_image(Image.fromarray(NOISE))[:-60], "damaged")],
    ids=["empty", "html", "truncated"],
)
def test_unreadable_image_error_states_the_reason(content, reason):
    with pytest.raises(SweepError, match=reason):
        decode_image(content, make_square_resize(4))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixel_limit_is_checked_from_the_header():
    with pytest.raises(SweepError, match=f"limit of {MAX_PIXELS // 10**6} megapixels"):
        decode_image(b"P6 13000 12000 255 ", make_square_resize(4))


def test_heic_photo_is_decoded_upright():
    stored = Image.new("RGB", (64, 32), (200, 30, 30))
    stored.paste((30, 30, 200), (32, 0, 64, 32))
    content = encode_image(stored, "HEIF", exif=make_orientation_exif(6).tobytes(), quality=95)
    pixels, aspect_ratio, _ = decode_with_signature(content, make_square_resize(8), None)
    np.testing.assert_allclose(pixels[[0, 7], 0], [(200, 30, 30), (30, 30, 200)], atol=8)
    assert aspect_ratio == 0.5


@pytest.mark.parametrize("header", [b"", b"BM", encode_image(Image.fromarray(NOISE), "JPEG")], ids=range(3))
def test_oversized_file_is_not_read_to_its_end(monkeypatch, header):
    monkeypatch.setattr(decode, "_MAX_METADATA_BYTES", 2**20)
    file = io.BytesIO(header + bytes(2**23))
    assert read_image_bytes(file).startswith(header)
    assert file.tell() < 2**22


@pytest.mark.parametrize("image_format", ["BMP", "TIFF"])
def test_large_image_is_read_completely(monkeypatch, image_format):
    monkeypatch.setattr(decode, "_MAX_METADATA_BYTES", 2**10)
    content = encode_image(Image.new("RGB", (800, 800)), image_format)
    assert read_image_bytes(io.BytesIO(content)) == content
