import re

import pandas as pd
import pytest
from image_sets import (
    REFERENCE_LABELS,
    get_all_labels,
    get_labels_by_split,
    load_source,
    make_reference_files,
    write_files,
)

from raysweep.config.errors import SweepError

LABELS = REFERENCE_LABELS["train"]
IMAGES = {f"images/{number}.png": number for number in LABELS}


def format_label_file(header, line="{number}.png,{label}", labels=LABELS):
    return header + "".join(line.format(number=n, label=label) + "\n" for n, label in labels.items())


VARIANTS = {
    "plain": format_label_file("file,label\n"),
    "no header": format_label_file(""),
    "title and no header": format_label_file("My photos\n"),
    "any names": format_label_file("Breed,Photo\n", "{label},{number}.png"),
    "more columns": format_label_file("id,file,author, Label \n", "{number},{number}.png,Ann,{label}"),
    "pandas index": format_label_file(",id,breed\n", "{number},{number},{label}"),
    "spreadsheet": format_label_file("\ufeffMy photos;\r\n;\r\nfile;label\r\n", " {number}.PNG ; {label} \r\n;\r"),
    "tabs": format_label_file("file\tlabel\n", "{number}.png\t{label}"),
    "no extensions": format_label_file("id,label\n", "{number},{label}"),
    "IDs as floats": format_label_file("id,label\n", "{number}.0,{label}"),
    "relative paths": format_label_file("file,label\n", "./images/{number}.png,{label}"),
    "one-hot": "filename, cat, dog, Unlabeled\n" + "".join(f"{n}.png, {n < 4:d}, {n > 3:d}, 0\n" for n in LABELS),
    "row numbers": ",image_id,label\n" + "".join(f"{n},{7 - n},{LABELS[7 - n]}\n" for n in LABELS),
    "row IDs": "id,image,label\n" + "".join(f"{n},{7 - n},{LABELS[7 - n]}\n" for n in LABELS),
    "Label Studio": format_label_file(
        "id,image,choice,x\n", "1{number},/data/upload/1/0a1b2c3d-{number}.png,{label},1"
    ),
    "URLs": format_label_file("id,url,label\n", "{number},https://host/a%20b/{number}.png?key=1,{label}"),
    "another machine's paths": format_label_file("file,label\n", "C:\\photos\\images\\{number}.png,{label}"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_label_file_variants_give_the_same_labels(tmp_path, variant):
    data = load_source(write_files(tmp_path, IMAGES | {"my table.csv": VARIANTS[variant]}))
    assert get_all_labels(data) == LABELS
    assert not [note for note in data.summary.notes if note.startswith(("Skipped", "Found"))]


def test_numeric_file_names_and_labels(tmp_path):
    labels = {1: "1", 2: "1.0", 3: "1", 4: "2", 5: "2", 6: "2.0"}
    data = load_source(
        write_files(tmp_path, IMAGES | {"a.csv": format_label_file("y,id\n", "{label},{number}", labels)})
    )
    assert get_all_labels(data) == {1: "1", 2: "1", 3: "1", 4: "2", 5: "2", 6: "2"}


def test_unmatched_rows_and_unlabeled_images_are_reported(tmp_path):
    text = format_label_file("file,breed\ngone.png,cat\n") + "8.png,\n"
    data = load_source(write_files(tmp_path, IMAGES | {"images/7.png": 7, "images/8.png": 8, "a.csv": text}))
    assert get_all_labels(data) == LABELS
    assert data.summary.notes[:3] == [
        "Read the labels from the column named 'breed'.",
        "Found no image for 1 label file row: gone.png.",
        "Skipped 2 images with no label: images/7.png, images/8.png.",
    ]


def test_splits_are_read_from_column_file_name_or_directory_name(tmp_path):
    flat_files = make_reference_files("{number}.png")
    csv_rows = "".join(
        format_label_file("", "{number}.png,{label}," + split, split_labels)
        for split, split_labels in REFERENCE_LABELS.items()
    )
    variants = [
        flat_files | {"labels.csv": "file,label,split\n" + csv_rows},
        flat_files
        | {
            f"{split}.csv": format_label_file("file,label\n", labels=split_labels)
            for split, split_labels in REFERENCE_LABELS.items()
        },
        make_reference_files("{split}/{number}.png")
        | {
            f"{split}/metadata.csv": format_label_file("file_name,label\n", labels=split_labels)
            for split, split_labels in REFERENCE_LABELS.items()
        },
    ]
    for index, variant in enumerate(variants):
        assert get_labels_by_split(load_source(write_files(tmp_path / str(index), variant))) == REFERENCE_LABELS


def test_same_file_names_in_train_and_test_are_resolved_by_split(tmp_path):
    layout = {f"train/{n}.png": n for n in LABELS} | {f"test/{n}.png": 20 + n for n in LABELS}
    layout |= {"train.csv": VARIANTS["plain"], "sample_submission.csv": VARIANTS["plain"], "test.csv": "id\n1\n2\n"}
    data = load_source(write_files(tmp_path, layout))
    assert get_all_labels(data) == LABELS
    assert "Excluded 6 test images with no label." in data.summary.notes


def test_labels_csv_takes_precedence_over_directories_and_other_csv_files(tmp_path):
    layout = {f"part{n % 2}/{n}.png": n for n in LABELS}
    layout |= {"labels.csv": VARIANTS["plain"], "credits.csv": format_label_file("file,author\n", "{number}.png,Ann")}
    assert get_all_labels(load_source(write_files(tmp_path, layout))) == LABELS


@pytest.mark.parametrize(
    ("extra_files", "message"),
    [
        ({"labels.csv": format_label_file("file,a,b\n", "{number}.png,{label},x")}, r"which column .*\('a', 'b'\)"),
        ({"labels.csv": VARIANTS["plain"] + "1.png,dog\n"}, "Line 8 of labels.csv .* earlier as 'cat'"),
        ({"labels.csv": VARIANTS["plain"] + "7.png,cat, black\n"}, "Line 8 .* more cells than the header"),
        ({"labels.csv": VARIANTS["plain"], "more/1.png": 9}, "matches several images: images/1.png, more/1.png"),
        ({"labels.csv": "file,label\nx.png,cat\n"}, "Found no labels .* such as 'images/1.png'"),
        ({"labels.csv": "file,label,split\n1.png,cat,later\n"}, "Unknown split 'later' \\(Line 2 of labels.csv"),
        ({"labels.csv": VARIANTS["plain"].replace("2.png,", '2.png,"')}, "labels.csv.* quote"),
        ({"labels.csv": format_label_file("file,label,date\n", "{number}.png,,May {number}")}, "Found no labels"),
        ({"labels.csv": "".join(f"{n},{7 - n},cat\n" for n in LABELS)}, "which column .* names the images"),
        ({"labels.csv": format_label_file(",file,label\n", "{number},{number}.gif,{label}")}, "which column"),
        ({"metadata.jsonl": '{"file_name": "1.png", "label": "a"}\n{"file'}, "Line 2 of metadata.jsonl"),
    ],
)
def test_invalid_label_file_is_rejected(tmp_path, extra_files, message):
    with pytest.raises(SweepError, match=message):
        load_source(write_files(tmp_path, IMAGES | extra_files))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_label_file_saved_by_excel_is_decoded(tmp_path, encoding):
    labels = {number: "Äpfel" if number < 4 else "Gemüse" for number in LABELS}
    content = format_label_file("file,label\n", labels=labels).encode(encoding)
    assert get_all_labels(load_source(write_files(tmp_path, IMAGES | {"labels.csv": content}))) == labels


def test_path_of_missing_image_does_not_match_the_same_base_name(tmp_path):
    text = format_label_file("file,label\n", "images/{number}.png,{label}") + "other/1.png,dog\n"
    assert get_all_labels(load_source(write_files(tmp_path, IMAGES | {"a.csv": text}))) == LABELS


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet"])
def test_imagefolder_metadata_overrides_directories(tmp_path, name):
    layout = {f"batch{n % 2}/{n}.png": n for n in LABELS}
    frame = pd.DataFrame({"file_name": list(layout), "label": list(LABELS.values())})
    content = {
        "metadata.jsonl": frame.to_json(orient="records", lines=True),
        "metadata.csv": frame.to_csv(),
        "metadata.parquet": frame.to_parquet(),
    }[name]
    data = load_source(write_files(tmp_path, layout | {name: content}))
    assert get_all_labels(data) == LABELS
    assert data.summary.notes[0].startswith(f"Read the labels from {name}, not from the directory names")


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        ("labels.csv", "input,label,probability\ncat/1.png,dog,0.6\n", "Skipped labels.csv: it holds a model's"),
        ("credits.csv", "file,author\ncat/1.png,Ann\n", "Took no labels from credits.csv."),
        ("metadata.csv", "file_name,text\ncat/1.png,A cat\n", "Took no labels from metadata.csv."),
        ("metadata.csv", "file_name,label\n1.png,0\n4.png,1\n", "Used the directories' class names."),
    ],
)
def test_other_files_do_not_override_class_directories(tmp_path, name, text, note):
    layout = {f"{label}/{number}.png": number for number, label in LABELS.items()}
    data = load_source(write_files(tmp_path, layout | {name: text}))
    assert get_all_labels(data) == LABELS
    assert data.summary.notes[0].startswith(note)


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("is_valid", ["False", "True"]), ("subset", ["train", "valid"]), ("Set", ["", "val"]), ("is_val", ["", 1])],
)
def test_split_column_alias_defines_the_validation_split(tmp_path, heading, cells):
    lines = [f"{n}.png,{'ab'[n % 2]},{cells[n >= 14]}\n" for n in range(20)]
    layout = {f"{n}.png": n for n in range(20)} | {"a.csv": f"name,breed,{heading}\n{''.join(lines)}End"}
    if heading == "Set":
        layout["a.csv"] = layout["a.csv"].replace("0.png,a,\n", "0.png,a,train\n")
    assert set(get_labels_by_split(load_source(write_files(tmp_path, layout)))["validation"]) == set(range(14, 20))


@pytest.mark.parametrize("has_class_directories", [False, True])
@pytest.mark.parametrize(("heading", "group"), [("patient_id", None), ("ward", "ward")])
def test_groups_stay_in_one_split(tmp_path, heading, group, has_class_directories):
    labels = {number: "ab"[number // 5 % 2] for number in range(60)}
    layout = {f"{label if has_class_directories else 'images'}/{n}.png": n for n, label in labels.items()}
    lines = [f"{n}.png,p{n // 5},{label},{n % 7}\n" for n, label in labels.items()]
    data = load_source(
        write_files(tmp_path, layout | {"a.csv": f"file,{heading},label,age\n" + "".join(lines)}), 0, group
    )
    assert get_all_labels(data) == labels
    assert [len({n // 5 for n in numbers}) for numbers in get_labels_by_split(data).values()] == [8, 2, 2]
    notes = " ".join(data.summary.notes)
    assert f"Grouped by {heading!r}" in notes
    assert re.search("Unused columns: .*'age'", notes)


@pytest.mark.parametrize(
    ("name", "file_labels"),
    [
        ("metadata.csv", {1: "cat", 2: "cat"}),
        ("metadata.csv", {1: "dog"}),
        ("metadata.csv", {1: "dog", 4: "cat"}),
        ("metadata.csv", {1: "fox", 2: "cat", 4: "dog"}),
        ("metadata.csv", LABELS | {1: "dog"}),
        ("labels.csv", LABELS | {1: "dog"}),
    ],
)
def test_unlisted_images_keep_their_directory_labels(tmp_path, name, file_labels):
    layout = make_reference_files() | {f"train/{name}": format_label_file("file_name,label\n", labels=file_labels)}
    data = load_source(write_files(tmp_path, layout))
    assert get_labels_by_split(data) == REFERENCE_LABELS | {"train": LABELS | file_labels}


@pytest.mark.parametrize("file_labels", [{1: "0", 2: "0"}, {n: "dog" if n < 4 else "cat" for n in LABELS}])
def test_partial_metadata_that_renames_classes_changes_no_label(tmp_path, file_labels):
    layout = make_reference_files() | {"train/metadata.csv": format_label_file("file_name,label\n", labels=file_labels)}
    assert get_labels_by_split(load_source(write_files(tmp_path, layout))) == REFERENCE_LABELS


@pytest.mark.parametrize(
    ("name", "directories"), [("metadata.csv", ["batch0", "batch1"]), ("labels.csv", ["cat", "dog"])]
)
def test_unlisted_image_is_skipped_by_labels_csv_or_unrelated_directories(tmp_path, name, directories):
    layout = {f"{directories[n % 2]}/{n}.png": n for n in [*LABELS, 7]} | {name: VARIANTS["plain"]}
    assert get_all_labels(load_source(write_files(tmp_path, layout))) == LABELS
