import os
import random
import shutil
import sys
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from image_sets import (
    REFERENCE_LABELS,
    get_all_labels,
    get_labels_by_split,
    load_source,
    make_image_bytes,
    make_reference_files,
    write_files,
)
from sklearn.datasets import load_digits

from raysweep.config.errors import SweepError
from raysweep.data import files
from raysweep.data.images.dataset import list_image_files, load_images
from raysweep.data.images.decode import Resize, make_square_resize

IGNORED_FILES = {
    ".DS_Store": b"x",
    "train/cat/Thumbs.db": b"x",
    "train/cat/._1.png": b"x",
    "train/cat/notes.txt": "BM is how a bitmap starts",
    "train/.ipynb_checkpoints/1.png": 90,
    "__MACOSX/train/cat/1.png": 91,
}
VARIANTS = {
    "plain": make_reference_files(),
    "other split names": make_reference_files(train="Training", validation="VAL", test="test_set"),
    "wrapped": make_reference_files("my data/v1/{split}/{label}/{number}.png"),
    "doubled split directories": make_reference_files("{split}/{split}/{label}/{number}.png"),
    "subdirectories in a class": make_reference_files("{split}/{label}/day {number}/{number}.png"),
    "split words in file names": make_reference_files("{split}/{label}/my_test_{number}.png"),
    "wrong extension": make_reference_files("{split}/{label}/{number}.JPG"),
    "no extension": make_reference_files("{split}/{label}/{number}"),
    "ignored files": make_reference_files() | IGNORED_FILES,
    "prefixed splits": make_reference_files("seg_{split}/seg_{split}/{label}/{number}.png"),
    "suffixed splits": make_reference_files(train="TrainPhotos", validation="Validation Photos", test="test-final"),
}


def create_zip(directory):
    return shutil.make_archive(str(directory), "zip", directory)


def make_class_files(names, images_per_class=5):
    return {
        f"{name}/{number}.png": 10 * class_index + number
        for class_index, name in enumerate(names)
        for number in range(images_per_class)
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_directory_and_zip_variants_match_reference(tmp_path, variant):
    reference = load_source(write_files(tmp_path / "reference", make_reference_files()))
    directory = write_files(tmp_path / "variant", VARIANTS[variant])
    for data in load_source(directory), load_source(create_zip(directory)):
        assert get_labels_by_split(data) == REFERENCE_LABELS
        assert data.summary == reference.summary
        assert data.pixels == reference.pixels


def test_loaded_arrays_and_summary(tmp_path):
    data = load_source(write_files(tmp_path, make_reference_files()))
    assert data.names[5:7] == ["train/dog/6.png", "validation/cat/11.png"]
    assert data.aspects.tolist() == [1.5] * 10
    assert (data.aspects.dtype, data.labels.dtype, data.splits["test"].dtype) == ("float32", "int64", "int64")
    assert data.summary.sizes == {"train": 6, "validation": 2, "test": 2}
    assert data.summary.class_counts == {"train": [3, 3], "validation": [1, 1], "test": [1, 1]}
    assert data.summary.notes == ["Classes with fewer than 5 training images: cat (3), dog (3)."]


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_numeric_unicode_and_split_like_class_names(tmp_path, prefix):
    names = ["2", "10", "hot dog", "test", "test_tube", "train", "Äpfel"]
    directory_names = [prefix + unicodedata.normalize("NFD", name) for name in names]
    data = load_source(write_files(tmp_path, make_class_files(directory_names)))
    assert data.summary.classes == names
    assert get_all_labels(data) == {
        10 * class_index + number: name for class_index, name in enumerate(names) for number in range(5)
    }
    assert data.summary.class_counts == {"train": [3] * 7, "validation": [1] * 7, "test": [1] * 7}


def test_class_named_train_is_not_unwrapped(tmp_path):
    layout = {"train/car/1.png": 1, "train/train/2.png": 2, "val/train/3.png": 3, "test/car/4.png": 4}
    expected = {"train": {1: "car", 2: "train"}, "validation": {3: "train"}, "test": {4: "car"}}
    assert get_labels_by_split(load_source(write_files(tmp_path, layout))) == expected


def test_symlinks_are_followed_without_cycles_and_broken_links_are_reported(tmp_path):
    directory = write_files(tmp_path / "data", make_reference_files())
    (directory / "train/dog").rename(tmp_path / "dogs")
    (directory / "train/dog").symlink_to(tmp_path / "dogs")
    (directory / "train/cat/loop").symlink_to(directory)
    (directory / "train/cat/gone.png").symlink_to(tmp_path / "nowhere")
    data = load_source(directory)
    assert get_labels_by_split(data) == REFERENCE_LABELS
    assert "train/cat/gone.png (the file is empty or can't be opened)" in data.summary.notes[0]


def test_unreadable_images_are_zeroed_excluded_and_reported_on_every_load(tmp_path):
    write_files(
        tmp_path,
        make_reference_files() | {"train/cat/a.heic": b"ftypheic", "test/dog/b.png": make_image_bytes(50)[:45]},
    )
    for data in load_source(tmp_path), load_source(tmp_path):
        assert get_labels_by_split(data) == REFERENCE_LABELS
        assert not data.pixels.open_memmap()[data.names.index("train/cat/a.heic")].any()
        assert data.summary.notes[0].startswith("Skipped 2 unreadable images: train/cat/a.heic (not a JPEG")
        assert "test/dog/b.png (the image is damaged" in data.summary.notes[0]


@pytest.mark.parametrize(
    ("extra_files", "note"),
    [
        (
            {"train/dog/copy.png": 12},
            "Dropped 1 training image with a copy in validation or test.",
        ),
        ({"train/stray.png": 50}, "Skipped 1 image with no label: train/stray.png."),
        ({"holdout/cat/a.png": 50}, "Skipped 1 image in no split or class: holdout/cat/a.png."),
        ({"test/a.png": 50}, "Excluded 1 test image with no label."),
    ],
)
def test_excluded_images_are_reported(tmp_path, extra_files, note):
    data = load_source(write_files(tmp_path, make_reference_files() | extra_files))
    assert get_labels_by_split(data) == REFERENCE_LABELS
    assert note in data.summary.notes


@pytest.mark.parametrize(
    ("layout", "note"),
    [
        (make_class_files(["Cat", "cat"]), "differ only in letter case or spaces: 'Cat' and 'cat'."),
        (make_class_files("ab") | {"b/copy.png": 0}, "different labels: a/0.png and b/copy.png."),
        (make_class_files(["x/a", "x/b", "y/a", "y/b"]), "Used x, y as the classes, although each contains a, b."),
        (make_class_files("ab") | {"meta.csv": "a,b"}, "Skipped meta.csv: no column names an image."),
        (make_class_files("ab") | {"labels.json": "{}"}, "Skipped labels.json: label files must be CSV"),
    ],
)
def test_label_problems_are_reported(tmp_path, layout, note):
    assert note in " ".join(load_source(write_files(tmp_path, layout)).summary.notes)


def test_train_and_validation_are_independent_of_test_labels(tmp_path):
    train = make_class_files(["train/a", "train/b"], images_per_class=10)
    tests = [["a/x", "b/y"], ["b/x", "b/y"], ["x", "y"], ["unknown/x", "unknown/y"]]
    results = [
        load_source(write_files(tmp_path / str(index), train | {f"test/{copy}.png": 3, f"test/{other}.png": 99}))
        for index, (copy, other) in enumerate(tests)
    ]
    assert [data.summary.sizes.get("test") for data in results] == [2, 2, None, None]
    assert results[0].summary.fingerprint != results[1].summary.fingerprint
    for data in results:
        assert data.summary.classes == ["a", "b"]
        assert data.pixels == results[0].pixels
        assert 3 not in data.splits["train"]
        for split in "train", "validation":
            np.testing.assert_array_equal(data.splits[split], results[0].splits[split])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"notes.txt": "x"}, "no images in"),
        (make_class_files(["cat"]), "are all in one directory"),
        (make_class_files(["train/cat", "val/cat"]), "a single class, 'cat'"),
        (make_class_files(["train", "test"]), "are all in one directory"),
        (make_reference_files() | {"test/Cat/a.png": 50}, r"'Cat' is in the test split .* Did you mean 'cat'\?"),
        (make_reference_files() | {"validation/owl/a.png": 50}, "'owl' is in the validation split"),
        (make_reference_files() | {"train/owl/a.png": b"x"}, "No training image remains for 'owl'.*unreadable"),
        (make_reference_files() | {"dev/cat/a.png": 50}, "'dev' and 'validation' .* each name the validation split"),
        (make_class_files(["val/a", "val/b", "test/a"]), "no train directory"),
        (make_class_files(["train/a", "train/b", "holdout/a"]), "Can't determine whether 'train'"),
        (make_class_files(["seg_train/a", "seg_train/b", "seg_pred"]), "whether 'seg_train'"),
        (make_class_files(["cats_train", "cats_test", "dogs_train", "dogs_test"]), "is a split or a class"),
    ],
)
def test_invalid_layout_error_includes_source_path(tmp_path, layout, message):
    with pytest.raises(SweepError, match=message) as error:
        load_source(write_files(tmp_path, layout))
    assert str(tmp_path) in str(error.value)
    assert "\n" not in str(error.value)


def test_pixel_cache_is_independent_of_seed_and_invalidated_by_content(tmp_path):
    calls = []

    def resize_image(image):
        calls.append(image.size)
        return make_square_resize(4).apply(image)

    resize = Resize(key=str(tmp_path), height=4, width=4, apply=resize_image)
    directory = str(write_files(tmp_path, make_class_files("ab")))
    first, second = (load_images(directory, resize=resize, seed=seed) for seed in (0, 1))
    assert len(calls) == 10
    assert first.summary.fingerprint != second.summary.fingerprint
    write_files(tmp_path, {"a/0.png": 77})
    assert get_all_labels(load_images(directory, resize=resize, seed=0))[77] == "a"


def test_interrupted_decoding_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path / "cache"))
    directory = str(write_files(tmp_path / "data", make_reference_files()))
    resize = make_square_resize(1100)  # Four rows per chunk.
    progress_calls = []

    def raise_after_first_chunk(label, completed_count, total):
        if label == "Decoding images" and completed_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_images(directory, resize=resize, seed=0, progress=raise_after_first_chunk)
    data = load_images(directory, resize=resize, seed=0, progress=lambda *call: progress_calls.append(call))
    assert [completed_count for label, completed_count, _ in progress_calls if label == "Decoding images"] == [4, 8, 10]
    assert get_labels_by_split(data) == REFERENCE_LABELS


def test_zip_is_not_extracted(tmp_path):
    (tmp_path / "inner").mkdir()
    with zipfile.ZipFile(tmp_path / "inner/data.zip", "w") as archive:
        for name, number in make_reference_files("..\\{split}\\{label}\\{number}.png").items():
            archive.writestr(name, make_image_bytes(number))
    assert get_labels_by_split(load_source(tmp_path / "inner/data.zip")) == REFERENCE_LABELS
    assert [path.name for path in tmp_path.rglob("*")] == ["inner", "data.zip"]


@pytest.mark.parametrize("limit", ["MAX_ZIP_BYTES", "MAX_ZIP_MEMBER_BYTES"])
def test_zip_over_size_limit_is_rejected(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(files, limit, 10)
    with pytest.raises(SweepError, match=r"limit of .* Unpack it"):
        load_source(create_zip(write_files(tmp_path / "data", make_reference_files())))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/snaks", r"No such directory or file: data/snaks\. Did you mean data/snacks\?"),
        ("dta/snacks", "No such directory or file: dta/snacks.*OWNER/NAME"),
        ("data/photos", "No such directory or file: data/photos.*OWNER/NAME"),
        ("beans", "No such directory or file: beans.*OWNER/NAME"),
        ("./nowhere/at/all", "No such directory or file"),
        ("data/cut.zip", "Can't open data/cut.zip as a zip"),
        ("data/snacks/1.png", "neither a zip nor a Parquet file"),
    ],
)
def test_invalid_source_path_is_rejected(tmp_path, monkeypatch, source, message):
    monkeypatch.setattr("raysweep.data.images.hub.fetch_dataset", lambda *_: pytest.fail("Requested from the Hub"))
    monkeypatch.chdir(write_files(tmp_path, {"data/snacks/1.png": 1, "data/cut.zip": b"PK"}))
    with pytest.raises(SweepError, match=message):
        load_source(source)


def test_digits_source_matches_sklearn():
    data, digits = load_images("sklearn:digits", resize=make_square_resize(8), seed=0), load_digits()
    assert data.summary.sizes == {"train": 1079, "validation": 359, "test": 359}
    np.testing.assert_array_equal(data.labels, digits.target)
    np.testing.assert_allclose(data.pixels.open_memmap()[..., 1], digits.images / 16 * 255, atol=0.5)


def test_list_image_files_expands_directories(tmp_path):
    write_files(tmp_path, {"z.txt": 1, "in/b.png": 2, "in/a/c": 3, "in/notes.txt": "x", "in/.x.png": 4, "no/a": "x"})
    image_paths = list_image_files([str(tmp_path / "z.txt"), str(tmp_path / "in")])
    assert image_paths == [tmp_path / "z.txt", tmp_path / "in/a/c", tmp_path / "in/b.png"]
    for name, message in ("no", "no images in"), ("gone", "No such directory or file"):
        with pytest.raises(SweepError, match=message):
            list_image_files([str(tmp_path / name)])


def test_prefixed_splits_skip_the_prediction_directory(tmp_path):
    data = load_source(write_files(tmp_path, VARIANTS["prefixed splits"] | {"seg_pred/seg_pred/a.png": 50}))
    assert get_labels_by_split(data) == REFERENCE_LABELS
    assert "Skipped 1 image in no split or class: seg_pred/seg_pred/a.png." in data.summary.notes


@pytest.mark.skipif(sys.platform == "darwin", reason="APFS rejects names that aren't UTF-8")
def test_windows_1252_file_names_are_decoded(tmp_path):
    layout = make_class_files([os.fsdecode(b"caf\xe9"), "tea"]) | {os.fsdecode(b"tea/\xe9.png"): 20, "tea/é.png": 21}
    data = load_source(write_files(tmp_path, layout))
    assert data.summary.classes == ["café", "tea"]
    assert data.names[-2:] == ["tea/\\xe9.png", "tea/é.png"]


def test_zip_names_in_code_page_437_are_decoded(tmp_path):
    archive = Path(create_zip(write_files(tmp_path / "data", make_class_files(["caf_", "tea"]))))
    archive.write_bytes(archive.read_bytes().replace(b"caf_/", b"caf\x82/"))
    assert load_source(archive).summary.classes == ["café", "tea"]


@pytest.mark.parametrize("seed", range(60))
def test_random_layout_gives_each_image_its_class_and_split(tmp_path, seed):
    generator = random.Random(seed)
    classes = generator.sample(["cat", "hot dog", "test_tube", "train_station", "7", "Äpfel", "images", "dev kit"], 3)
    splits = generator.choice([["train"], ["train", "test"], ["train", "validation"], list(REFERENCE_LABELS)])
    affix = generator.choice(["{}", "{}_set", "seg_{}", "{} photos"])
    directory_names = {split: generator.choice([str.lower, str.title])(affix.format(split)) for split in splits}
    has_label_file = generator.random() < 0.4
    pattern = generator.choice(["", "my data/", "a/b/"]) + "{split}/" * generator.choice([1, 2]) * (len(splits) > 1)
    pattern += "" if has_label_file else generator.choice(["{label}/", "{label}/day {number}/"])
    pattern += "{number}" + generator.choice([".png", ".JPG", ""])
    examples = [(split, label) for split in splits for label in classes for _ in range(5 if split == "train" else 1)]
    layout, lines = {}, ["file,label"]
    for number, (split, label) in enumerate(examples):
        name = pattern.format(split=directory_names[split], label=label, number=number)
        layout[name] = number
        lines.append(f"{name},{label}")
    directory = write_files(tmp_path / "data", layout | ({"labels.csv": "\n".join(lines)} if has_label_file else {}))

    data = load_source(generator.choice([directory, create_zip(directory)]), seed=seed)
    assert get_all_labels(data) == {number: label for number, (_, label) in enumerate(examples)}
    assert sum(data.summary.sizes.values()) == len(examples)
    for split in splits[1:]:
        assert {examples[n][0] for n in get_labels_by_split(data)[split]} == {split}
        assert data.summary.sizes[split] == len(classes)
