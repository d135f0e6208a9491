import re

import numpy as np
import pandas as pd
import pytest

from raysweep.config.errors import SweepError
from raysweep.data.tables.dataset import load_tables

HEADER = ["Floor area", "city", "sold", "price"]
ROWS = [
    [f"{1000 + 37.25 * n}", ["Köln", "Oslo", "New York, NY"][n % 3], f"2024-03-{n + 1:02}", f"{n * n % 17 - 3.5}"]
    for n in range(20)
]


def format_csv(header=HEADER, rows=ROWS, delimiter=",", end="\n", formatters=None):
    def format_line(cells):
        return delimiter.join(f'"{cell}"' if delimiter in cell else cell for cell in cells) + end

    rows = [[(formatters or {}).get(column, str)(cell) for column, cell in enumerate(row)] for row in rows]
    return "".join(map(format_line, [header, *rows]))


def replace_cell(row, column, cell):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = cell
    return rows


def load_csv(directory, content, **settings):
    path = directory / "homes.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_tables(str(path), **{"target": "price", "seed": 0} | settings)


def get_feature_names(data):
    return [feature.column.name for feature in data.features]


def assert_same_data(data, reference):
    assert data.summary.fingerprint == reference.summary.fingerprint
    for attribute in ("numbers", "codes", "targets"):
        np.testing.assert_array_equal(getattr(data, attribute), getattr(reference, attribute))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return load_csv(tmp_path_factory.mktemp("clean"), format_csv())


def test_table_is_encoded_with_training_statistics(reference):
    assert reference.summary.sizes == {"train": 12, "validation": 4, "test": 4}
    assert sorted(np.concatenate(list(reference.splits.values()))) == list(range(20))
    assert [(f.column.name, f.column.kind) for f in reference.features] == [
        ("city", "category"),
        ("Floor area", "number"),
        ("sold", "date"),
    ]
    train, row_indices = reference.splits["train"], np.arange(20)
    for column in (1, 2):
        np.testing.assert_allclose(reference.numbers[:, column], (row_indices - train.mean()) / train.std(), atol=1e-6)
    assert reference.features[0].categories == ["köln", "new york, ny", "oslo"]
    assert reference.codes[:3].tolist() == [[1, 0, 0], [3, 0, 0], [2, 0, 0]]
    assert reference.targets[:3].tolist() == [-3.5, -2.5, 0.5]
    assert reference.target_spec.mean == pytest.approx(reference.targets[train].mean())


def use_decimal_comma(cell):
    return cell.replace(".", ",")


def add_thousands_separators(cell):
    return f"{float(cell):,}"


def make_date_formatters(date_format):
    return {2: lambda cell: pd.Timestamp(cell).strftime(date_format)}


VARIANTS = {
    "tabs": format_csv(delimiter="\t"),
    "German spreadsheet": "\ufeffHomes, 2024;;;\r\n;;;\r\n"
    + format_csv(
        delimiter=";",
        end="\r\n;;;\r\n",
        formatters={
            0: lambda cell: add_thousands_separators(cell).translate(str.maketrans(".,", ",.")),
            3: use_decimal_comma,
        }
        | make_date_formatters("%d.%m.%Y"),
    ),
    "quoted decimal commas": format_csv(formatters={0: use_decimal_comma, 3: use_decimal_comma}),
    "titles that name the target": "sep=,\nprice\nTarget,price\n\n" + format_csv(),
    "other spelling of names": format_csv([" FLOOR_AREA ", "City", "sold", "Price "]),
    "other order": format_csv(HEADER[::-1], [row[::-1] for row in ROWS]),
    "spaces and case in cells": format_csv(formatters={0: " {} ".format, 1: str.upper}),
    "trailing delimiters": format_csv(end=",\n"),
    "pandas index": format_csv(["", *HEADER], [[str(n), *row] for n, row in enumerate(ROWS)]),
    "accounting": format_csv(
        formatters={0: add_thousands_separators, 3: lambda cell: f"(${cell[1:]})" if "-" in cell else f"${cell}"}
    ),
    "units and minus signs": format_csv(formatters={0: "{} m²".format, 3: lambda cell: cell.replace("-", "\u2212")}),
    "per cent": format_csv(formatters={3: lambda cell: f"{float(cell):.0%}"}),
    "month first": format_csv(formatters=make_date_formatters("%m/%d/%Y")),
    "month names": format_csv(formatters=make_date_formatters("%d %b %Y")),
    "a total and a footnote": format_csv() + "Total,,,12\nSource: the land registry\n",
    "a total with no label": format_csv() + f",,,{sum(float(row[3]) for row in ROWS)}\n",
    "two files joined": format_csv(rows=ROWS[:9]) + format_csv(rows=ROWS[9:]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_match_reference(tmp_path, reference, variant):
    assert_same_data(load_csv(tmp_path, VARIANTS[variant]), reference)


def test_parquet_matches_reference(tmp_path, reference):
    types = {"Floor area": float, "city": "category", "sold": "datetime64[s]", "price": "Float64"}
    pd.DataFrame(ROWS, columns=HEADER).astype(types).set_index("sold").to_parquet(tmp_path / "homes.parquet")
    assert_same_data(load_tables(str(tmp_path / "homes.parquet"), target="price", seed=0), reference)


def test_seed_determines_the_splits(tmp_path, reference):
    other = load_csv(tmp_path, format_csv(), seed=1)
    assert other.splits["test"].tolist() != reference.splits["test"].tolist()
    assert other.summary.fingerprint != reference.summary.fingerprint


def test_empty_cells_are_kept_and_empty_targets_dropped(tmp_path):
    incomplete_rows = [
        [cell, "Oslo", "2024-04-01", str(n)] for n, cell in enumerate(["", "n/a", "#DIV/0!", "NaN", "", ""])
    ]
    data = load_csv(tmp_path, format_csv(rows=[["1", "Oslo", "2024-04-02", ""], *incomplete_rows, *ROWS]))
    assert data.summary.notes[:2] == [
        f"Dropped 1 row with no 'price': {tmp_path}/homes.csv:2.",
        "Kept the rows with empty cells: 6 in 'Floor area'.",
    ]
    assert data.numbers[:6, 1].tolist() == [0] * 6
    assert data.codes[:, 1].tolist() == [4] * 6 + [0] * 20


def test_id_and_constant_columns_are_excluded_and_reported(tmp_path, reference):
    rows = [[*row, str(n), f"Owner {n}", "EUR", str(n % 2)] for n, row in enumerate(ROWS)]
    content = format_csv([*HEADER, "HomeId", "owner", "currency", "zone"], rows)
    data = load_csv(tmp_path, content, ignore="Zone")
    assert_same_data(data, reference)
    assert data.summary.notes[:2] == [
        "Excluded 2 columns of IDs or free text: 'HomeId', 'owner'.",
        "Excluded 1 column with only one value: 'currency'.",
    ]
    data = load_csv(tmp_path, content, ignore="city, sold", categorical="zone")
    assert get_feature_names(data) == ["Floor area", "zone"]
    assert data.features[1].categories == ["0", "1"]


def test_directory_splits_are_preserved_and_encoding_is_fitted_on_train(tmp_path):
    validation = [ROWS[0], ["9000", "Rome", "2025-01-01", "7"], ["9001", "Rome", "2025-01-02", "8"]]
    (tmp_path / "Train.csv").write_text(format_csv(), encoding="utf-8")
    (tmp_path / "val.tsv").write_text(
        format_csv(HEADER[::-1], [row[::-1] for row in validation], "\t"), encoding="utf-8"
    )
    (tmp_path / "test.csv").write_text(format_csv(HEADER[:3], [row[:3] for row in ROWS]), encoding="utf-8")
    data = load_tables(str(tmp_path), target="price", seed=0)
    assert data.summary.sizes == {"train": 15, "validation": 3, "test": 4}
    assert data.summary.notes[:2] == [
        f"Excluded {tmp_path}/test.csv, which has no 'price' column.",
        "Dropped 1 training row with a copy in validation or test.",
    ]
    assert data.codes[data.splits["validation"], 0].tolist() == [1, 0, 0]
    assert data.features[1].mean == pytest.approx(1000 + 37.25 * data.splits["train"].mean())


def test_table_without_split_name_is_skipped_and_reported(tmp_path):
    for name in ("train.csv", "holdout.csv"):
        (tmp_path / name).write_text(format_csv(), encoding="utf-8")
    notes = load_tables(str(tmp_path), target="price", seed=0).summary.notes
    assert notes[0] == "Skipped tables with no split name in their path: holdout.csv."


def test_split_column_partitions_rows_and_is_not_a_feature(tmp_path):
    def load_with_splits(split_names):
        return load_csv(
            tmp_path,
            format_csv(
                [*HEADER, " Split"], [[*row, split_name] for row, split_name in zip(ROWS, split_names, strict=True)]
            ),
        )

    data = load_with_splits(["Test"] * 4 + ["train"] * 13 + ["val"] * 3)
    prices = [float(row[3]) for row in ROWS]
    targets_by_split = {split: data.targets[rows].tolist() for split, rows in data.splits.items()}
    assert targets_by_split == {"train": prices[4:17], "validation": prices[17:], "test": prices[:4]}
    assert len(data.features) == 3
    assert len(load_with_splits(["2:1", "3:1"] * 10).features) == 4
    with pytest.raises(SweepError, match=r"Unknown split 'tset' \(\S*homes.csv:21\)"):
        load_with_splits(["train"] * 19 + ["tset"])


def test_ambiguous_decimal_mark_requires_decimal_setting(tmp_path):
    content = format_csv(["x", "price"], [[str(n), f"{n + 1},250"] for n in range(20)], ";")
    with pytest.raises(SweepError, match=r"homes.csv:2: '1,250' in column 'price' .* --set decimal="):
        load_csv(tmp_path, content)
    assert load_csv(tmp_path, content, decimal=",").targets[0] == 1.25
    assert load_csv(tmp_path, content, decimal=".").targets[0] == 1250
    assert load_csv(tmp_path, content + "0,5;7\n").targets[0] == 1.25


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (format_csv(), {"target": "prize"}, "Did you mean 'price'?"),
        (format_csv(), {"target": "target"}, "has: Floor area, city, sold, price."),
        (format_csv(), {"target": "city"}, "The target, 'city', contains text"),
        (format_csv(), {"ignore": "citty"}, "Did you mean 'city'?"),
        (format_csv(), {"ignore": "city,sold,floor area"}, "has no feature column"),
        (format_csv(rows=replace_cell(3, 0, "12O5")), {}, "homes.csv:5: '12o5' in column 'Floor area' isn't a number"),
        (format_csv(rows=replace_cell(3, 3, "inf")), {}, "homes.csv:5: 'inf' in column 'price' isn't a number"),
        (format_csv(rows=replace_cell(3, 3, "2,5")), {}, "homes.csv:5: '2,5' in column 'price' isn't a number"),
        (
            format_csv(rows=replace_cell(3, 2, "2024-02-30")),
            {},
            "homes.csv:5: '2024-02-30' in column 'sold' isn't a date",
        ),
        (
            format_csv(rows=ROWS[:12], formatters=make_date_formatters("%d/%m/%Y")),
            {},
            "could have the day or the month first",
        ),
        (format_csv() + "1,Paris, TX,2024-01-01,5\n", {}, "homes.csv:22 has 5 cells, but the header on line 1 has 4"),
        (format_csv() + "1,Oslo\n", {}, "homes.csv:22 has 2 cells"),
        (
            format_csv() + '"1,Oslo,2024-01-01,5\n2,Oslo,2024-01-01,5\n',
            {},
            "homes.csv:22 has a quote that isn't closed",
        ),
        (format_csv(["City", *HEADER[1:]]), {}, "two columns named 'city'"),
        (format_csv(formatters={3: lambda cell: "1"}), {}, "'price' is constant"),
        (format_csv(rows=[]), {}, "has no rows with a value for 'price'"),
        ("\n", {}, "is empty"),
        (format_csv().replace("Köln", "Москва").encode("cp1251"), {}, "isn't UTF-8, UTF-16 or Windows-1252"),
        (format_csv().encode("utf-16-le"), {}, "Save it as CSV UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_invalid_table_error_states_the_cause(tmp_path, content, settings, message):
    with pytest.raises(SweepError, match=re.escape(message)):
        load_csv(tmp_path, content, **settings)


def test_sources_without_a_readable_table_are_rejected(tmp_path):
    for name in ("a.ods", "a.xlsx", "b.parquet", "c.csv", "e.csv.gz", "f.csv.xz", "g.zip", "h.csv.bz2", "i.csv.zst"):
        (tmp_path / name).write_text("x")
    messages = {"a.ods": "isn't a CSV", "d.csv": "No such", "": "train.csv", "g.zip": r"Can't open \S*g.zip"}
    for name in ("a.xlsx", "b.parquet", "e.csv.gz", "f.csv.xz", "h.csv.bz2", "i.csv.zst"):
        messages[name] = rf"^Can't read \S*{name}.*$"
    for name, message in messages.items():
        with pytest.raises(SweepError, match=message):
            load_tables(str(tmp_path / name), target="price", seed=0)
