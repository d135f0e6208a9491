"""Parallel decoding of an image listing into the array cache."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from raysweep.config.errors import SweepError
from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import CachedArray, compute_digest, fill_arrays, hash_bytes
from raysweep.data.host_limits import count_usable_cpus
from raysweep.data.images.decode import DECODER_VERSION, Resize, decode_high_bit_depth_values, decode_with_signature
from raysweep.data.images.intensity import (
    IntensityRange,
    fit_intensity_range,
    may_have_high_bit_depth,
    measure_intensities,
)
from raysweep.data.images.listing import ImageListing
from raysweep.data.images.signatures import SIGNATURE_DTYPE, SignatureSource, compute_signatures

_CHUNK_BYTES = 16 * 2**20
_BATCH_BYTES = 2**20
_MAX_ERROR_BYTES = 96
_HEIC_SIGNATURES = (b"ftyphe", b"ftypmif1", b"ftypmsf1")

_ArrayRows = tuple[object, ...]
"""One image's row of each array that is being filled."""


@dataclass(frozen=True, kw_only=True)
class PixelSource:
    """Everything but the resize that determines the decoded pixels."""

    content_digest: str
    row_count: int
    intensity_range: IntensityRange | None
    has_heic_images: bool

    def get_array(self, resize: Resize) -> CachedArray:
        shape = (resize.height, resize.width, 3)
        # Empty for most datasets. Incrementing DECODER_VERSION instead would also invalidate their trunk activations.
        key_extras = [*(self.intensity_range or ()), *(["HEIC"] if self.has_heic_images else [])]
        key = compute_digest(self.content_digest, resize.key, shape, DECODER_VERSION, *key_extras)
        return CachedArray(name=f"pixels-{key}", shape=(self.row_count, *shape), dtype="uint8")


@dataclass(frozen=True, kw_only=True)
class DecodedImages:
    source: PixelSource
    pixels: CachedArray
    aspect_ratios: np.ndarray
    digests: list[bytes]
    signatures: np.ndarray
    """One `SIGNATURE_DTYPE` record per row, for the detection of near-duplicates."""
    intensity_range: IntensityRange | None
    errors: dict[int, str]
    """The error message by index of each undecodable row. Its pixels are zeros and its aspect ratio is 1."""


def decode_listing(listing: ImageListing, resize: Resize, progress: ProgressCallback) -> DecodedImages:
    digests, needs_intensity_range, has_heic_images = _hash_listing(listing, progress)
    intensity_range = _fit_training_range(listing, digests, progress) if needs_intensity_range else None
    source = PixelSource(
        content_digest=hash_bytes(digests),
        row_count=len(digests),
        intensity_range=intensity_range,
        has_heic_images=has_heic_images,
    )
    pixels = source.get_array(resize)
    key, row_count, shape = pixels.name.removeprefix("pixels-"), len(digests), pixels.shape[1:]
    aspect_ratios = CachedArray(name=f"aspects-{key}", shape=(row_count,), dtype="float32")
    signature_name = f"signatures-{compute_digest(key, SIGNATURE_DTYPE.descr)}"
    signatures = CachedArray(name=signature_name, shape=(row_count,), dtype=f"S{SIGNATURE_DTYPE.itemsize}")
    error_messages = CachedArray(name=f"unreadable-{key}", shape=(row_count,), dtype=f"S{_MAX_ERROR_BYTES}")

    def decode_row(content: bytes) -> tuple[np.ndarray, float, SignatureSource | None, bytes]:
        try:
            return *decode_with_signature(content, resize, intensity_range), b""
        except SweepError as error:
            return np.zeros(shape, np.uint8), 1.0, None, str(error).encode()

    def decode_batch(contents: list[bytes]) -> Iterable[_ArrayRows]:
        images, ratios, sources, errors = zip(*map(decode_row, contents), strict=True)
        return zip(images, ratios, compute_signatures(sources).view(signatures.dtype).tolist(), errors, strict=True)

    arrays = [pixels, aspect_ratios, signatures, error_messages]
    _fill_from_contents(arrays, decode_batch, listing, digests, "Decoding images", progress)
    errors = {
        row: text.decode(errors="ignore") for row, text in enumerate(error_messages.open_memmap().tolist()) if text
    }
    return DecodedImages(
        source=source,
        pixels=pixels,
        aspect_ratios=aspect_ratios.open_memmap().copy(),
        digests=digests,
        signatures=signatures.open_memmap().view(SIGNATURE_DTYPE),
        intensity_range=intensity_range,
        errors=errors,
    )


def verify_content(content: bytes, digest: bytes, name: str) -> None:
    """Raise `SweepError` if `content` no longer has the `digest` from which cache keys were computed."""
    if hash_content(content) != digest:
        raise SweepError(f"{name} changed while it was being read. Rerun the command.")


def _fit_training_range(
    listing: ImageListing, digests: list[bytes], progress: ProgressCallback
) -> IntensityRange | None:
    """Return the intensity range of the training images that have more than 8 bits per channel, if there are any."""
    name = f"intensities-{compute_digest(hash_bytes(digests), DECODER_VERSION)}"
    array = CachedArray(name=name, shape=(len(digests), 5), dtype="float64")

    def measure_row(content: bytes) -> _ArrayRows:
        with suppress(SweepError):  # Decoding reports the error.
            if may_have_high_bit_depth(content) and (decoded := decode_high_bit_depth_values(content)):
                values, is_16_bit = decoded
                return ([*measure_intensities(values), is_16_bit],)
        return ([np.nan] * 5,)

    _fill_from_contents([array], partial(map, measure_row), listing, digests, "Measuring intensities", progress)
    statistics = array.open_memmap()[[row.split == "train" and row.label is not None for row in listing.rows]]
    statistics = statistics[~np.isnan(statistics[:, 0])]
    return fit_intensity_range(statistics[:, :4], is_16_bit=bool(statistics[:, 4].all())) if len(statistics) else None


def _fill_from_contents(
    arrays: Sequence[CachedArray],
    compute_rows: Callable[[list[bytes]], Iterable[_ArrayRows]],
    listing: ImageListing,
    digests: list[bytes],
    label: str,
    progress: ProgressCallback,
) -> None:
    """Fill the missing rows of `arrays` by calling `compute_rows` on batches of encoded images, in parallel threads."""
    row_bytes = arrays[0].row_bytes

    def compute_batch(batch: list[tuple[int, bytes]]) -> list[_ArrayRows]:
        for row, content in batch:
            verify_content(content, digests[row], listing.rows[row].name)
        return list(compute_rows([content for _, content in batch]))

    def iter_computed_rows(start_row: int) -> Iterator[_ArrayRows]:
        # Executor.map would read the entire source eagerly. This keeps two batches per thread in memory.
        thread_count = min(count_usable_cpus(), 16)
        pending: deque[Future[list[_ArrayRows]]] = deque()
        with ThreadPoolExecutor(thread_count) as pool:
            for batch in _iter_batches(enumerate(listing.iter_contents(start_row), start_row), row_bytes):
                pending.append(pool.submit(compute_batch, batch))
                if len(pending) > 2 * thread_count:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()

    def compute_chunks(chunks: list[slice]) -> Iterator[list[np.ndarray]]:
        computed = iter_computed_rows(chunks[0].start if chunks else len(digests))
        for chunk in chunks:
            columns = zip(*islice(computed, chunk.stop - chunk.start), strict=True)
            yield [np.array(column) for column in columns]

    chunk_rows = min(max(_CHUNK_BYTES // row_bytes, 1), 256)
    fill_arrays(arrays, compute_chunks, chunk_rows=chunk_rows, label=label, progress=progress)


def hash_content(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _hash_listing(listing: ImageListing, progress: ProgressCallback) -> tuple[list[bytes], bool, bool]:
    """Return each row's digest, whether any file may have more than 8 bits per channel, and whether any is HEIC."""
    digests: list[bytes] = []
    needs_intensity_range = has_heic_images = False
    for content in listing.iter_contents(0):
        if len(digests) % 512 == 0:
            progress("Reading images", len(digests), len(listing.rows))
        digests.append(hash_content(content))
        needs_intensity_range = needs_intensity_range or may_have_high_bit_depth(content)
        has_heic_images = has_heic_images or content.startswith(_HEIC_SIGNATURES, 4)
    progress("Reading images", len(digests), len(listing.rows))
    return digests, needs_intensity_range, has_heic_images


def _iter_batches(contents: Iterable[tuple[int, bytes]], row_bytes: int) -> Iterator[list[tuple[int, bytes]]]:
    """Group images into batches, because submitting one small image to a thread costs as much as decoding it."""
    batch, batch_bytes = [], 0
    for row, content in contents:
        batch.append((row, content))
        batch_bytes += len(content) + row_bytes
        if batch_bytes >= _BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch
