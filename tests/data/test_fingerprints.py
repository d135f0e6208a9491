"""Fingerprints identify existing runs, and array names identify existing cache entries. Neither may change."""

from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import TensorDataset

from raysweep import Splits
from raysweep.config.progress import ignore_progress
from raysweep.data.images.dataset import load_images
from raysweep.data.images.decode import make_square_resize
from raysweep.data.tables.dataset import load_tables
from raysweep.tasks.torch.datasets import prepare_subsets

EXAMPLE_COUNT = 20
SEED = 3


def make_ppm_image(number):
    """Return a 1 x 1 image whose bytes are independent of codec versions."""
    return b"P6 1 1 255 " + bytes([number, 7, 9])


def assert_image_identifiers(source, *, fingerprint, array_name, validation_rows):
    data = load_images(str(source), resize=make_square_resize(4), seed=SEED)
    assert data.summary.fingerprint == fingerprint
    assert data.pixels.name == array_name
    assert data.splits["validation"].tolist() == validation_rows


def test_image_directory_fingerprint_is_stable(tmp_path):
    for number in range(EXAMPLE_COUNT):
        path = tmp_path / ["cat", "dog"][number % 2] / f"{number}.ppm"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(make_ppm_image(number))
    assert_image_identifiers(
        tmp_path,
        fingerprint="3b29ec8437a1e466d8236382",
        array_name="pixels-d1c11088353d9c130f02cf54",
        validation_rows=[0, 6, 13, 14],
    )


def test_image_parquet_fingerprint_is_stable(tmp_path):
    for split, numbers in {"train": range(EXAMPLE_COUNT), "test": range(30, 34)}.items():
        columns = {"image": list(map(make_ppm_image, numbers)), "label": [number % 2 for number in numbers]}
        pq.write_table(pa.table(columns), tmp_path / f"{split}.parquet")
    assert_image_identifiers(
        tmp_path,
        fingerprint="6ecbef23977cc74a1648620a",
        array_name="pixels-74df0732253e8e07f3419063",
        validation_rows=[0, 7, 9, 12],
    )


def test_table_fingerprint_and_exported_keys_are_stable(tmp_path):
    lines = [f"{row * 1.5},{'ab'[row % 2]},2024-03-{row + 1:02},{row * row}\n" for row in range(EXAMPLE_COUNT)]
    (tmp_path / "train.csv").write_text("Floor area,city,sold,price\n" + "".join(lines))
    data = load_tables(str(tmp_path), target="price", seed=SEED)
    assert data.summary.fingerprint == "7b2271c5e54bc2cba91c128f"
    assert data.splits["validation"].tolist() == [3, 8, 12, 18]
    assert list(asdict(data.features[0])) == [
        "column",
        "mean",
        "scale",
        "categories",
        "clip_range",
        "recovers_categories",
    ]
    assert list(asdict(data.features[0].column)) == [
        "name",
        "kind",
        "unit",
        "date_format",
        "is_case_sensitive",
        "rejects_ambiguous_century",
    ]


@pytest.mark.parametrize(
    ("regression", "fingerprint", "validation_rows"),
    [(False, "ec46a06b6e9c76c2467c2d77", [1, 4, 14]), (True, "d9339c6afcd343b84889da32", [2, 9, 14])],
)
def test_torch_dataset_fingerprint_is_stable(regression, fingerprint, validation_rows):
    inputs = torch.arange(2.0 * EXAMPLE_COUNT).reshape(-1, 2)
    targets = inputs.sum(dim=1) if regression else torch.arange(EXAMPLE_COUNT) % 2
    splits = Splits(train=TensorDataset(inputs[:16], targets[:16]), test=TensorDataset(inputs[15:], targets[15:]))
    subsets, summary = prepare_subsets(
        splits, problem_type="regression" if regression else None, seed=SEED, progress=ignore_progress
    )
    assert summary.fingerprint == fingerprint
    assert subsets["validation"].rows.tolist() == validation_rows
