import struct
import zlib

import numpy as np
import pytest
from image_sets import encode_image, load_source, write_files
from PIL import Image

from raysweep.data.images.decode import decode_image, make_square_resize


def encode_16_bit_color_png(values):
    def encode_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + row.tobytes() for row in np.repeat(values[..., None], 3, axis=2).astype(">u2"))
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)


ENCODERS = {
    "16-bit": lambda values: encode_image(Image.fromarray(values.astype(np.uint16))),
    "16-bit color": encode_16_bit_color_png,
    "integer": lambda values: encode_image(Image.fromarray(values.astype(np.int32)), "TIFF"),
    "float": lambda values: encode_image(Image.fromarray(values.astype(np.float32)), "TIFF"),
}


def load_scans(directory, train_scans, test_scan, encode=ENCODERS["16-bit"]):
    layout = {f"train/{index % 2}/{index}.png": encode(values) for index, values in enumerate(train_scans)}
    return load_source(write_files(directory, layout | {"test/0/a.png": encode(test_scan)}))


@pytest.mark.parametrize("encoding", ENCODERS)
def test_all_images_use_the_range_of_train(tmp_path, encoding):
    scans = [np.full((4, 4), level) for level in (200, 250, 260, 300, 400, 455)]
    data = load_scans(tmp_path, scans, np.full((4, 4), 900), ENCODERS[encoding])
    assert data.intensity_range == (200, 455)
    assert sorted(data.pixels.open_memmap()[:, 0, 0, 0]) == [0, 50, 60, 100, 200, 255, 255]
    assert decode_image(ENCODERS[encoding](scans[2]), make_square_resize(4), data.intensity_range).max() == 60


def test_hot_pixel_does_not_compress_the_range(tmp_path):
    scans = np.random.default_rng(0).integers(400, 601, (7, 64, 64))
    scans[:, 0, 0] = 65535
    assert load_scans(tmp_path, scans[:6], scans[6]).intensity_range == (400, 800)


def test_images_that_fill_16_bits_keep_the_full_range(tmp_path):
    scans = [np.full((4, 4), 257 * level) for level in (10, 50, 60, 100, 200, 250)]
    data = load_scans(tmp_path, scans, np.zeros((4, 4)))
    assert data.intensity_range is None
    assert sorted(data.pixels.open_memmap()[:, 0, 0, 0]) == [0, 10, 50, 60, 100, 200, 250]
