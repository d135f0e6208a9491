"""Validation, fingerprinting and splitting of a user's PyTorch datasets."""

import hashlib
import inspect
import zlib
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from raysweep.config.errors import SweepError
from raysweep.config.objective import ProblemType
from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import hash_bytes
from raysweep.data.device_cache import CPU
from raysweep.data.split_names import SPLITS
from raysweep.data.splits import split_dataset
from raysweep.storage.data_summary import DataSummary
from raysweep.tasks.torch import Splits
from raysweep.tasks.torch.augmentation import SeededDataset, remove_augmentation
from raysweep.tasks.torch.items import collate_items
from raysweep.tasks.torch.targets import build_target_spec, encode_batch_targets
from raysweep.training.trainer import seed_generators

SCAN_BATCH_SIZE = 256
RANDOMNESS_SAMPLE_SIZE = 64


@dataclass(frozen=True)
class DatasetSubset:
    dataset: Any
    rows: np.ndarray
    """Indices into `dataset`."""
    targets: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The encoded target of each of `rows`. It is empty until the dataset has been scanned."""
    is_sampled: bool = False
    """Whether this is a held-out split whose `rows` are also indices into the training dataset."""

    def get_batch(self, indices: np.ndarray) -> list[Tensor]:
        """Return the collated inputs and targets of `rows[indices]`."""
        rows = self.rows[indices]
        if type(self.dataset) is TensorDataset:  # One gather instead of one Python call per item.
            return list(self.dataset[torch.from_numpy(rows)])
        return collate_items([self.dataset[row] for row in rows.tolist()])


class _Scan(NamedTuple):
    digests: list[bytes]
    """The digest of each example's inputs."""
    half_checksums: list[tuple[int, ...]]
    """A checksum of each half of an example's input values, from which the splitter estimates chance repeats."""
    targets: np.ndarray


def call_data_function(loader: Callable[..., Splits], data: str | None) -> Splits:
    """Call the task's data function, with `data` as its argument unless that is None."""
    arguments = [] if data is None else [data]
    try:
        inspect.signature(loader).bind(*arguments)
    except TypeError:
        problem = "needs --data" if data is None else "takes no argument, so --data can't be used"
        raise SweepError(f"This task's data function {problem}.") from None
    splits = loader(*arguments)
    if not isinstance(splits, Splits):
        raise SweepError(
            f"The task's data function must return raysweep.Splits(train=...), not {type(splits).__name__}."
        )
    return splits


def prepare_subsets(
    splits: Splits, *, problem_type: ProblemType | None, seed: int, progress: ProgressCallback
) -> tuple[dict[str, DatasetSubset], DataSummary]:
    """Validate the datasets, sample the missing splits from train, and return one subset per split and a summary."""
    scans: dict[str, _Scan] = {}
    source_splits: dict[str, np.ndarray] = {}  # Row indices into the concatenation of the datasets.
    for name in SPLITS:
        if (dataset := getattr(splits, name)) is None:
            continue
        if not isinstance(dataset, Sized) or not len(dataset):
            raise SweepError(f"The {name} dataset must have a length, and at least one example.")
        subset = DatasetSubset(dataset, np.arange(len(dataset)))
        source_splits[name] = sum(map(len, source_splits.values())) + subset.rows
        scans[name] = _scan_examples(subset, f"Reading the {name} split", progress)
    digests = [digest for scan in scans.values() for digest in scan.digests]
    targets_by_split = {name: scan.targets for name, scan in scans.items()}
    spec, target_notes = build_target_spec(targets_by_split, problem_type, splits.classes)
    classes, raw_targets = list(spec.classes), np.concatenate(list(targets_by_split.values()))
    targets = encode_batch_targets(spec, torch.from_numpy(raw_targets)).numpy()

    held_out_source, notes = splits.train, []
    train = DatasetSubset(splits.train, source_splits["train"])
    if _is_random(train):
        held_out_source, copy_source, note = _make_deterministic(train)
        scans["train"] = _scan_examples(replace(train, dataset=copy_source), "Finding copies in train", progress)
        notes = [note] if len(source_splits) < len(SPLITS) else []
    values = pd.DataFrame([checksums for scan in scans.values() for checksums in scan.half_checksums])
    schema = [classes, "multilabel"] if spec.problem_type == "multilabel" else classes
    rows_by_split, summary = split_dataset(
        source_splits,
        duplicate_keys=[digest for scan in scans.values() for digest in scan.digests],
        values=values.assign(target=raw_targets.reshape(len(targets), -1).sum(axis=1)),
        seed=seed,
        get_fingerprint_payload=lambda rows: hash_bytes([*(digests[row] for row in rows), raw_targets[rows].tobytes()]),
        fingerprint_schema=[schema, "deterministic"] if notes else schema,
        labels=spec.get_strata(targets, source_splits["train"]),
    )
    if not len(rows_by_split["train"]):
        raise SweepError("Every training example is also in validation or test. Make the splits disjoint.")
    subsets = {}
    for name, rows in rows_by_split.items():
        if name in source_splits:
            subsets[name] = DatasetSubset(getattr(splits, name), rows - source_splits[name][0], targets[rows])
        else:
            subsets[name] = DatasetSubset(held_out_source, rows, targets[rows], is_sampled=True)
    summary = spec.update_summary(summary, targets, rows_by_split)
    return subsets, replace(summary, notes=target_notes + summary.notes + notes)


def concatenate_subsets(subsets: dict[str, DatasetSubset]) -> DatasetSubset:
    """Return the examples of all splits. Those that were sampled from train are read with its augmentation."""
    train_dataset = subsets["train"].dataset
    parts = [Subset(train_dataset if s.is_sampled else s.dataset, s.rows.tolist()) for s in subsets.values()]
    targets = np.concatenate([subset.targets for subset in subsets.values()])
    return DatasetSubset(ConcatDataset(parts), np.arange(len(targets)), targets)


def _read_sample(subset: DatasetSubset, seed: int) -> list[Tensor]:
    seed_generators(CPU, seed)
    return subset.get_batch(np.linspace(0, len(subset.rows) - 1, RANDOMNESS_SAMPLE_SIZE).astype(int))


def _is_random(subset: DatasetSubset) -> bool:
    first, second = (_read_sample(subset, seed) for seed in (0, 1))
    return not all(map(torch.equal, _view_bytes(first), _view_bytes(second)))


def _view_bytes(columns: list[Tensor]) -> list[Tensor]:
    return [column.reshape(len(column), -1).contiguous().view(torch.uint8) for column in columns]


def _make_deterministic(train: DatasetSubset) -> tuple[Any, Any, str]:
    """Return the dataset for held-out examples, one in which copies are equal, and a note."""
    plain = replace(train, dataset=remove_augmentation(train.dataset))
    with suppress(RuntimeError):  # Examples of different sizes can't be collated.
        shapes = [[column.shape for column in _read_sample(subset, 0)] for subset in (train, plain)]
        if shapes[0] == shapes[1] and not _is_random(plain):
            return plain.dataset, plain.dataset, "The sampled splits are read without train's random transforms."
    return (
        SeededDataset(train.dataset, has_seed_per_item=True),
        SeededDataset(train.dataset, has_seed_per_item=False),
        "The train dataset has random augmentation that can't be removed, so the sampled splits use one fixed "
        "augmentation per example. To score unaugmented examples, pass Splits(validation=..., test=...).",
    )


def _scan_examples(subset: DatasetSubset, label: str, progress: ProgressCallback) -> _Scan:
    digests: list[bytes] = []
    half_checksums: list[tuple[int, ...]] = []
    target_batches = []
    for start in range(0, len(subset.rows), SCAN_BATCH_SIZE):
        seed_generators(CPU, 0, start)  # Makes the fingerprint deterministic under random transforms.
        *inputs, targets = subset.get_batch(np.arange(start, min(start + SCAN_BATCH_SIZE, len(subset.rows))))
        rows = torch.cat(_view_bytes(inputs), dim=1).numpy()
        value_sizes = np.repeat([column.element_size() for column in inputs], [column[0].numel() for column in inputs])
        middle = value_sizes[: len(value_sizes) // 2].sum()
        halves = [rows[:, :middle], rows[:, middle:]] if middle else [rows]
        digests += [hashlib.sha256(row).digest() for row in rows]
        half_checksums += zip(*(map(zlib.crc32, half) for half in halves), strict=True)
        target_batches.append(targets.numpy())
        progress(label, len(digests), len(subset.rows))
    return _Scan(digests, half_checksums, np.concatenate(target_batches))
