"""Measure how image loading scales with the number of images and with their resolution.

    python scripts/bench/images.py many --data DIRECTORY     # a whole sweep on 7,000 and on 70,000 photos
    python scripts/bench/images.py large --data DIRECTORY    # 12 megapixels each, against a Pillow open-and-resize loop
    python scripts/bench/images.py copies --data DIRECTORY   # near-duplicate detection: its recall and its time

The photos are generated from the JPEG files in the class directories of DIRECTORY.
`many` needs Linux and 14 GB of temporary space.
"""

import argparse
import io
import itertools
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import transformers
from PIL import Image, ImageDraw

from raysweep.config.progress import ignore_progress
from raysweep.data.images import decode
from raysweep.data.images.dataset import identify_copies, load_images
from raysweep.data.images.listing import ImageListing, ImageRow
from raysweep.data.images.pixels import decode_listing
from raysweep.models.backbones.preprocessing import load_preprocessing

PHOTO_COUNTS = (7_000, 70_000)
LARGE_PHOTO_COUNT, LARGE_SIZE = 96, (4000, 3000)
IMAGE_SIZE = 224
SMALL_IMAGE_SIZE = 32
RECALL_COUNT = 150


def create_tiny_checkpoint(directory: Path) -> str:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=IMAGE_SIZE, patch_size=32, **sizes)
    transformers.ViTModel(config).save_pretrained(directory)
    transformers.ViTImageProcessor().save_pretrained(directory)
    return str(directory)


def make_photo_path(directory: Path, original: Path, index: int) -> Path:
    """Create the class directory of `original` in `directory`, and return the path of photo `index` in it."""
    (directory / original.parent.name).mkdir(parents=True, exist_ok=True)
    return directory / original.parent.name / f"{index}.jpg"


def measure_unpageable_bytes(process: psutil.Process) -> int:
    """Return the anonymous and shared PSS of a process tree. Mapped files are excluded, as they can be paged out."""
    total_bytes = 0
    for member in [process, *process.children(recursive=True)]:
        lines = Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines()
        total_bytes += sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total_bytes


def measure_sweep(originals: list[Path], count: int, checkpoint: str) -> tuple[float, int]:
    """Return the seconds and the peak unpageable bytes of a sweep on `count` photos."""
    with tempfile.TemporaryDirectory() as temp_directory:
        for index, original in zip(range(count), itertools.cycle(originals)):
            # With the trailing bytes, each copy is a distinct file that has to be decoded.
            content = original.read_bytes() + b"%d" % index
            make_photo_path(Path(temp_directory, "photos"), original, index).write_bytes(content)
        command = [sys.executable, "-m", "raysweep", "run", "vit", "--data", "photos", "--trials", "4", "--epochs", "1"]
        command += ["--seeds", "0", "--set", f"checkpoint={checkpoint}", "trainable_blocks=1", "batch_size=64"]
        environment = os.environ | {"RAYSWEEP_CACHE": f"{temp_directory}/cache"}
        start_time, peak_bytes = time.perf_counter(), 0
        with psutil.Popen(command, cwd=temp_directory, env=environment, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with suppress(psutil.Error, OSError):
                    peak_bytes = max(peak_bytes, measure_unpageable_bytes(process))
                time.sleep(0.5)
        assert process.returncode == 0
        return time.perf_counter() - start_time, peak_bytes


def benchmark_many_photos(originals: list[Path], checkpoint: str, temp_directory: Path) -> None:
    results = np.array([measure_sweep(originals, count, checkpoint) for count in PHOTO_COUNTS])
    for count, (seconds, memory) in zip(PHOTO_COUNTS, results, strict=True):
        print(f"{count:,} photos: {seconds:.0f} s, {memory / 1e9:.2f} GB")
    print("Ratios: {:.1f}x the time, {:.2f}x the memory".format(*results[1] / results[0]))


def benchmark_large_photos(originals: list[Path], checkpoint: str, temp_directory: Path) -> None:
    generator, files = np.random.default_rng(0), []
    noise = generator.integers(-6, 7, (*LARGE_SIZE[::-1], 1), dtype=np.int16)  # Gives a camera's file size.
    for index, original in enumerate(originals[:: len(originals) // LARGE_PHOTO_COUNT][:LARGE_PHOTO_COUNT]):
        pixels = np.asarray(Image.open(original).convert("RGB").resize(LARGE_SIZE)) + noise
        files.append(make_photo_path(temp_directory / "photos", original, index))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(files[-1], quality=90)

    def decode_with_pillow(file: Path) -> np.ndarray:
        return np.asarray(Image.open(file).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))

    os.environ["RAYSWEEP_CACHE"] = str(temp_directory / "cache")
    resize = load_preprocessing(checkpoint, None).make_resize()
    start_time = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(decode_with_pillow, files))
    pillow_end_time = time.perf_counter()
    load_images(str(temp_directory / "photos"), resize=resize, seed=0)
    pillow_throughput = len(files) / (pillow_end_time - start_time)
    throughput = len(files) / (time.perf_counter() - pillow_end_time)
    print(f"{len(files)} photos of {np.mean([file.stat().st_size for file in files]) / 1e6:.1f} MB")
    print(f"Pillow on all cores: {pillow_throughput:.1f} images per second")
    print(f"raysweep: {throughput:.1f} images per second, {throughput / pillow_throughput:.2f}x")


def encode_small_crops(originals: list[Path], count: int) -> list[bytes]:
    """Return distinct JPEG files of CIFAR's size. They decode fastest, so detection has its largest share."""
    generator, contents = np.random.default_rng(0), []
    for original in originals:
        photo = Image.open(original).convert("RGB").resize((4 * SMALL_IMAGE_SIZE,) * 2)
        for left, top in generator.integers(0, 3 * SMALL_IMAGE_SIZE, (count // len(originals) + 1, 2)).tolist():
            crop = photo.crop((left, top, left + SMALL_IMAGE_SIZE, top + SMALL_IMAGE_SIZE))
            contents.append(encode_image(crop, "JPEG"))
    return contents[:count]


def make_listing(contents: list[bytes]) -> ImageListing:
    rows = [ImageRow(str(index), "train", str(index % 2)) for index in range(len(contents))]
    return ImageListing(rows=rows, iter_contents=lambda start_row: iter(contents[start_row:]))


def encode_image(image: Image.Image, image_format: str, **options: int) -> bytes:
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def encode_variants(image: Image.Image) -> dict[str, bytes]:
    """Return copies of `image` by description, and last a distinct image."""
    scratched = image.copy()
    left, top = image.width // 3, image.height // 3
    color = "black" if np.asarray(image)[top, left].mean() > 127 else "white"
    ImageDraw.Draw(scratched).line((left, top, left + image.width // 14, top), fill=color, width=2)
    return {
        **{f"JPEG quality {quality}": encode_image(image, "JPEG", quality=quality) for quality in (75, 50, 20)},
        "Half the size": encode_image(image.resize((image.width // 2, image.height // 2)), "JPEG", quality=90),
        "64 by 64 pixels": encode_image(image.resize((64, 64)), "JPEG", quality=90),
        "JPEG quality 90, then PNG": encode_image(
            Image.open(io.BytesIO(encode_image(image, "JPEG", quality=90))), "PNG"
        ),
        "GIF": encode_image(image, "GIF"),
        "Not a copy: scratched": encode_image(scratched, "JPEG", quality=90),
    }


def measure_match_rates(images: list[Image.Image]) -> dict[str, float]:
    """Return the fraction of each kind of variant that is identified as a copy of its original, a PNG file."""
    originals, variants = [encode_image(image, "PNG") for image in images], list(map(encode_variants, images))
    rates = {}
    for name in variants[0]:
        listing = make_listing(originals + [contents[name] for contents in variants])
        decoded = decode_listing(listing, decode.make_square_resize(SMALL_IMAGE_SIZE), ignore_progress)
        copy_ids, _ = identify_copies(listing, decoded, np.arange(len(listing.rows)) % 2, ignore_progress)
        rates[name] = float(np.equal(copy_ids[: len(images)], copy_ids[len(images) :]).mean())
    return rates


def print_match_rates(originals: list[Path]) -> None:
    photos = [Image.open(file).convert("RGB") for file in originals[:: len(originals) // RECALL_COUNT][:RECALL_COUNT]]
    small_rates = measure_match_rates([photo.resize((SMALL_IMAGE_SIZE,) * 2) for photo in photos])
    for name, rate in measure_match_rates(photos).items():
        print(f"{name}: {rate:.0%} of {len(photos)} photos match, {small_rates[name]:.0%} at {SMALL_IMAGE_SIZE} pixels")


def measure_detection(contents: list[bytes], resize: decode.Resize) -> tuple[float, float]:
    """Return the CPU seconds of decoding and of near-duplicate detection.

    Both are timed in one load, because the difference of two loads varies by more than the time of detection.
    """
    listing = make_listing(contents)
    signature_seconds: list[float] = []

    def add_timer(function: Callable[[Any], object]) -> Callable[[Any], object]:
        def call_function(argument: Any) -> object:
            start_time = time.thread_time()
            result = function(argument)
            signature_seconds.append(time.thread_time() - start_time)
            return result

        return call_function

    with tempfile.TemporaryDirectory() as cache_directory, ExitStack() as stack:
        os.environ["RAYSWEEP_CACHE"] = cache_directory
        for name in "decode.make_signature_source", "pixels.compute_signatures":
            target = f"raysweep.data.images.{name}"
            stack.enter_context(mock.patch(target, add_timer(pkgutil.resolve_name(target))))
        start_time = time.process_time()
        decoded = decode_listing(listing, resize, ignore_progress)
        decode_end_time = time.process_time()
        identify_copies(listing, decoded, np.arange(len(contents)) % 2, ignore_progress)
        search_seconds = time.process_time() - decode_end_time
    return decode_end_time - start_time - sum(signature_seconds), search_seconds + sum(signature_seconds)


def benchmark_copy_detection(originals: list[Path], checkpoint: str, temp_directory: Path) -> None:
    os.environ["RAYSWEEP_CACHE"] = str(temp_directory / "cache")
    print_match_rates(originals)
    crops, small_resize = encode_small_crops(originals, max(PHOTO_COUNTS)), decode.make_square_resize(SMALL_IMAGE_SIZE)
    cases = [(crops[:count], small_resize) for count in PHOTO_COUNTS]
    cases.append(([file.read_bytes() for file in originals[::4]], load_preprocessing(checkpoint, None).make_resize()))
    results = [measure_detection(*case) for case in cases]
    for (contents, resize), (decode_seconds, detection_seconds) in zip(cases, results, strict=True):
        print(
            f"{len(contents):,} images at {resize.width} pixels: decoding {decode_seconds:.2f} s, "
            f"detection {detection_seconds:.2f} s, ratio {detection_seconds / decode_seconds:.2f}"
        )
    print(f"Ten times the images: {sum(results[1]) / sum(results[0]):.1f}x the total time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = {"many": benchmark_many_photos, "large": benchmark_large_photos, "copies": benchmark_copy_detection}
    parser.add_argument("case", choices=cases)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        checkpoint = create_tiny_checkpoint(Path(temp_directory, "checkpoint"))
        cases[arguments.case](sorted(arguments.data.rglob("*.jpg")), checkpoint, Path(temp_directory))


if __name__ == "__main__":
    main()
