"""Loading of labeled images from any source into validated splits over one cached array."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from raysweep.config.errors import SweepError
from raysweep.config.objective import ProblemType
from raysweep.config.progress import ProgressCallback, ignore_progress
from raysweep.data.cache import CachedArray, hash_bytes
from raysweep.data.files import list_directory_files, make_directory_tree
from raysweep.data.groups import select_group_column
from raysweep.data.images.decode import Resize
from raysweep.data.images.intensity import IntensityRange
from raysweep.data.images.label_checks import describe_label_problems, require_all_classes
from raysweep.data.images.layout import list_image_names
from raysweep.data.images.listing import ImageListing, ImageRow
from raysweep.data.images.near_duplicates import compute_cluster_ids, find_matching_pairs, find_oversized_clusters
from raysweep.data.images.pixel_comparison import confirm_pairs
from raysweep.data.images.pixels import DecodedImages, PixelSource, decode_listing
from raysweep.data.images.sources import open_source
from raysweep.data.images.targets import encode_image_targets
from raysweep.data.splits import NO_LABEL, merge_groups, split_dataset
from raysweep.report.formatting import format_count, format_list
from raysweep.storage.data_summary import DataSummary
from raysweep.targets.spec import TargetSpec


@dataclass(frozen=True, kw_only=True)
class ImageData:
    pixels: CachedArray
    """uint8 [N, H, W, 3] for every listed row, independent of the seed and labels. Unreadable rows are zeros."""
    pixel_source: PixelSource
    aspects: np.ndarray
    """float32 [N]: the aspect ratio (width / height) of each original image after EXIF orientation."""
    labels: np.ndarray
    """The target of each row, encoded as `target_spec` describes. Unlabeled rows are in no split."""
    target_spec: TargetSpec
    names: list[str]
    """The relative file name or the row ID of each row."""
    groups: np.ndarray
    """One ID per row, which is equal for rows that are connected through copies and the group column."""
    splits: dict[str, np.ndarray]
    """Ascending int64 row indices of "train", "validation" and, if there are labeled test rows, "test"."""
    summary: DataSummary
    intensity_range: IntensityRange | None = None
    """The range with which images of more than 8 bits per channel were converted. Predictions must use it too."""


def load_images(
    source: str,
    *,
    resize: Resize,
    seed: int,
    group: str | None = None,
    problem_type: ProblemType | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ImageData:
    """Load a directory, a zip archive, Parquet files, a Hub dataset or "sklearn:digits"."""
    with open_source(source, progress, group) as listing:
        return read_images(
            listing, source, resize=resize, seed=seed, group=group, problem_type=problem_type, progress=progress
        )


def read_images(
    listing: ImageListing,
    source: str,
    *,
    resize: Resize,
    seed: int,
    group: str | None,
    problem_type: ProblemType | None,
    progress: ProgressCallback,
) -> ImageData:
    """Decode, validate and split the rows of an open `listing`. `source` identifies it in errors."""
    spec, labels, strata, target_notes = encode_image_targets(listing, source, problem_type)
    group_column = select_group_column(listing.columns, group)
    column_notes = [group_column.note] if group_column else []
    if unused_names := [repr(name) for name in listing.columns if not group_column or name != group_column.name]:
        column_notes.append(f"Unused columns: {format_list(unused_names, len(unused_names))}.")
    decoded = decode_listing(listing, resize, progress)

    source_splits, skip_notes = _group_usable_rows(listing.rows, strata != NO_LABEL, decoded.errors)
    require_all_classes(spec, labels[source_splits["train"]], source, skip_notes)
    copy_ids, copy_notes = identify_copies(listing, decoded, strata, progress)
    classes = list(spec.classes)
    splits, summary = split_dataset(
        source_splits,
        duplicate_keys=copy_ids,
        groups=group_column.groups if group_column else None,
        seed=seed,
        get_fingerprint_payload=lambda rows: (hash_bytes(decoded.digests[row] for row in rows), labels[rows].tolist()),
        fingerprint_schema=[classes, decoded.intensity_range] if decoded.intensity_range else classes,
        labels=strata,
        example_noun="image",
    )
    if spec.problem_type == "classification":  # Stratification can't keep every label of multi-label data in train.
        require_all_classes(spec, labels[splits["train"]], source, summary.notes)
    if not len(splits["train"]):
        raise SweepError(f"No training image remains in {source}. {' '.join(summary.notes)} Add images.")
    summary = spec.update_summary(summary, labels, splits)
    label_notes = describe_label_problems(listing.rows, copy_ids, summary)
    notes = [*listing.notes, *column_notes, *target_notes, *skip_notes, *summary.notes, *copy_notes, *label_notes]
    if decoded.intensity_range:
        low, high = decoded.intensity_range
        notes.append(f"Scaled the intensities from {low:g} to {high:g}, the range of the training images, to 8 bits.")
    return ImageData(
        pixels=decoded.pixels,
        pixel_source=decoded.source,
        aspects=decoded.aspect_ratios,
        labels=labels,
        target_spec=spec.fit_statistics(labels[splits["train"]]),
        names=[row.name for row in listing.rows],
        groups=merge_groups(np.array(copy_ids), group_column.groups) if group_column else np.array(copy_ids),
        splits=splits,
        summary=replace(summary, notes=notes),
        intensity_range=decoded.intensity_range,
    )


def list_image_files(inputs: Sequence[str]) -> list[Path]:
    """Return the paths in `inputs` in order, with each directory expanded recursively to its sorted images."""
    image_paths = []
    for input_path in inputs:
        path = Path(input_path).expanduser()
        if path.is_dir():
            files = list_directory_files(path)
            image_names = list_image_names(make_directory_tree(path, files))
            if not image_names:
                raise SweepError(f"There are no images in {input_path}. Pass image files, or directories of them.")
            image_paths += [files[name] for name in image_names]
        elif path.exists():
            image_paths.append(path)
        else:
            raise SweepError(f"No such directory or file: {input_path}. Pass image files, or directories of them.")
    return image_paths


def identify_copies(
    listing: ImageListing, decoded: DecodedImages, strata: np.ndarray, progress: ProgressCallback
) -> tuple[list[int], list[str]]:
    """Return one ID per row, which is equal for identical, resized and re-encoded copies, and notes."""
    rows = listing.rows
    first_rows: dict[bytes, int] = {}
    identical_rows = np.array([first_rows.setdefault(digest, row) for row, digest in enumerate(decoded.digests)])
    distinct_rows = np.array(list(first_rows.values()))
    pairs = find_matching_pairs(decoded.signatures, distinct_rows)
    cluster_ids = compute_cluster_ids(pairs, len(rows))
    is_train = np.array([row.split == "train" for row in rows])
    train_labels = np.where(is_train, strata, NO_LABEL)[distinct_rows]
    oversized_rows = distinct_rows[find_oversized_clusters(cluster_ids[distinct_rows], train_labels)]

    checksums = decoded.signatures["checksum"][pairs]
    has_equal_pixels = (checksums[:, 0] == checksums[:, 1]) & (checksums[:, 0] != 0)
    candidates = pairs[~has_equal_pixels & ~np.isin(pairs[:, 0], oversized_rows)]
    candidates = candidates[np.argsort(cluster_ids[candidates[:, 0]], kind="stable")]  # Reuses decoded images.
    copies = np.concatenate(
        [pairs[has_equal_pixels], candidates[confirm_pairs(candidates, listing, decoded, progress)]]
    )
    copy_ids, notes = _resolve_label_conflicts(
        rows, compute_cluster_ids(copies, len(rows))[identical_rows], identical_rows
    )
    if names := [rows[row].name for row in np.setdiff1d(oversized_rows, copies)]:
        notes.append(
            f"Kept {format_count(len(names), 'nearly identical image')} as distinct examples, because too many match "
            f"to be copies of one photo: {format_list(names, 3)}."
        )
    return copy_ids.tolist(), notes


def _resolve_label_conflicts(
    rows: list[ImageRow], copy_ids: np.ndarray, identical_rows: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return `copy_ids` with new IDs for training images whose near copies in validation have other labels, and notes.

    A conflict with a test label is only reported, because the training rows must be independent of the test labels.
    """
    clusters: dict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero(np.bincount(copy_ids)[copy_ids] > 1).tolist():
        clusters[copy_ids[index]].append(index)
    copy_ids, kept_names, dropped_names = copy_ids.copy(), [], []
    for indices in clusters.values():
        held_out = [index for index in indices if rows[index].split != "train"]
        held_out_labels = {rows[index].label for index in held_out} - {None, ()}
        held_out_files = set(identical_rows[held_out])
        has_test_image = any(rows[index].split == "test" for index in held_out)
        for index in indices:
            row = rows[index]
            if row.split != "train" or not row.label or not held_out_labels or row.label in held_out_labels:
                continue
            if has_test_image or identical_rows[index] in held_out_files:
                dropped_names.append(row.name)
            else:
                copy_ids[index] += len(rows)
                kept_names.append(row.name)
    notes = []
    if kept_names:
        count_text = format_count(len(kept_names), "training image")
        notes.append(
            f"Kept {count_text} whose near copy in validation has another label: {format_list(kept_names, 3)}."
        )
    if dropped_names:
        notes.append(f"Dropped training images have another label than their copy: {format_list(dropped_names, 3)}.")
    return copy_ids, notes


def _group_usable_rows(
    rows: list[ImageRow], is_labeled: np.ndarray, decode_errors: dict[int, str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the usable row indices of each split that the source defines, and notes on the skipped rows.

    Unlabeled test rows are included, so that the training set is independent of the test labels.
    """
    indices_by_split: dict[str, list[int]] = defaultdict(list, train=[])
    unlabeled_names = []
    for index, row in enumerate(rows):
        if index in decode_errors:
            continue
        if not is_labeled[index] and row.split != "test":
            unlabeled_names.append(row.name)
        else:
            indices_by_split[row.split].append(index)
    notes = []
    if failures := [f"{rows[index].name} ({reason})" for index, reason in decode_errors.items()]:
        notes.append(f"Skipped {format_count(len(failures), 'unreadable image')}: {format_list(failures, 10)}.")
    if unlabeled_names:
        count_text = format_count(len(unlabeled_names), "image")
        notes.append(f"Skipped {count_text} with no label: {format_list(unlabeled_names)}.")
    return {split: np.array(indices, dtype=np.int64) for split, indices in indices_by_split.items()}, notes
