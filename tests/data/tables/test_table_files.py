import pandas as pd
import pyarrow as pa
import pytest

from raysweep.config.errors import SweepError
from raysweep.data.csv_lines import detect_delimiter
from raysweep.data.tables.dataset import load_tables

FRAME = pd.DataFrame(
    {
        "city": ["Köln", "Logroño", "Tromsø"] * 10,
        "area": [round(1.001 + 0.01 * row, 3) for row in range(30)],
        "sold": pd.date_range("2024-01-01", periods=30),
        "target": [row * row % 17 for row in range(30)],
    }
)


def load_path(path, **settings):
    return load_tables(str(path), target="target", seed=0, **settings)


@pytest.fixture(scope="module")
def fingerprint(tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "table.csv"
    FRAME.to_csv(path, index=False)
    return load_path(path).summary.fingerprint


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip"])
def test_compressed_csv_is_read(tmp_path, fingerprint, suffix):
    FRAME.to_csv(tmp_path / f"train.csv{suffix}", index=False)
    assert load_path(tmp_path).summary.fingerprint == fingerprint


def test_zstandard_csv_is_read(tmp_path, fingerprint):
    with pa.output_stream(tmp_path / "table.csv.zst") as file:
        file.write(FRAME.to_csv(index=False).encode())
    assert load_path(tmp_path).summary.fingerprint == fingerprint


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excel_text_encodings_are_read(tmp_path, fingerprint, encoding):
    FRAME.to_csv(tmp_path / "table.txt", index=False, encoding=encoding)
    data = load_path(tmp_path)
    assert data.summary.fingerprint == fingerprint
    assert data.features[1].categories == ["köln", "logroño", "tromsø"]
    assert ("as Windows-1252" in data.summary.notes[0]) == (encoding == "cp1252")


def test_worksheet_with_the_target_is_read(tmp_path, fingerprint):
    with pd.ExcelWriter(tmp_path / "table.xlsx") as writer:
        pd.DataFrame({"About": ["Sales of 2024"]}).to_excel(writer, sheet_name="Notes", index=False)
        FRAME.to_excel(writer, sheet_name="Sales", index=False, startrow=2, startcol=1)
    summary = load_path(tmp_path).summary
    assert summary.fingerprint == fingerprint
    assert summary.notes[0] == f"Read worksheet 'Sales' of {tmp_path}/table.xlsx, and skipped 'Notes'."

    with pd.ExcelWriter(tmp_path / "table.xlsx", mode="a") as writer:
        FRAME.to_excel(writer, sheet_name="2025", index=False)
    with pytest.raises(SweepError, match="several worksheets with the required columns: 'Sales', '2025'"):
        load_path(tmp_path)


@pytest.mark.parametrize("row", [3, 29])
def test_long_cell_is_read(tmp_path, fingerprint, row):
    shapes = ["0 0, 1 1" * (200_000 if index == row else 1) for index in range(30)]
    FRAME.assign(shape=shapes).to_csv(tmp_path / "table.csv", index=False)
    assert load_path(tmp_path, ignore="shape").summary.fingerprint == fingerprint


def test_spaces_before_quotes_and_irregular_trailing_delimiters_are_accepted(tmp_path, fingerprint):
    lines = [
        f'{area}, "{city}", {sold:%Y-%m-%d}, {target}{"," * (row % 3)}\n'
        for row, city, area, sold, target in FRAME.itertuples()
    ]
    (tmp_path / "table.csv").write_text('area, "city", sold, target\n' + "".join(lines), encoding="utf-8")
    assert load_path(tmp_path).summary.fingerprint == fingerprint


def test_line_reader_decodes_text_and_reports_stray_quotes_of_the_detected_delimiter():
    def read_lines(content):
        def score_lines(parsed_lines):
            if lines := list(parsed_lines):
                yield (len(lines[0].cells),), [line.cells for line in lines]

        return detect_delimiter(content, "labels.csv", score_lines)

    content = 'label;file\n"Müsli\nbar";1.jpg\n'.encode("cp1252")
    assert read_lines(content) == (";", [["label", "file"], ["Müsli\nbar", "1.jpg"]])
    with pytest.raises(SweepError, match=r"labels\.csv:2 has a quote .* lines 2 to 3"):
        read_lines(b'file;label\n1.jpg;"cat\n2.jpg;dog\n')


def write_tables(directory, names):
    for index, name in enumerate(names):
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        frame = FRAME.assign(target=FRAME["target"] + 20 * index)
        (frame.to_parquet if name.endswith(".parquet") else frame.to_csv)(path, index=False)


def test_shards_are_joined_and_other_files_are_reported(tmp_path):
    shards = ["train-00000-of-00002-ab12.parquet", "train-00001-of-00002-cd34.parquet", "val/a.csv", "val/b.csv"]
    write_tables(tmp_path, [*shards, "test.parquet", "test_ood.parquet", "train_val.parquet", "test.csv.gz", "a.json"])
    summary = load_path(tmp_path).summary
    assert summary.sizes == {"train": 60, "validation": 60, "test": 30}
    assert summary.notes == [
        "Skipped tables with no split name in their path: test_ood.parquet, train_val.parquet.",
        "Skipped workbooks and archives, in favor of CSV or Parquet files: test.csv.gz.",
        "Skipped files that aren't tables: a.json.",
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["red/train-00000-of-00001.parquet", "white/train-00000-of-00001.parquet"],
        ["train.csv", "train.parquet"],
        ["eval.parquet", "test.parquet", "train.parquet"],
        ["test/test.parquet", "test/test_ood.parquet", "train/train.parquet"],
    ],
)
def test_distinct_tables_of_one_split_are_not_merged(tmp_path, names):
    write_tables(tmp_path, names)
    with pytest.raises(SweepError, match=f"tables that aren't parts of one: {names[0]}, {names[1]}"):
        load_path(tmp_path)


def test_dataset_card_selects_the_default_configuration(tmp_path):
    write_tables(tmp_path, ["red/train.parquet", "white/fit.parquet", "white/holdout.parquet"])
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: red\n  data_files: red/*\n- config_name: white\n  default: true\n  data_files:\n"
        "  - {split: train, path: white/fit*}\n  - {split: test, path: white/holdout*}\n---\n"
    )
    data = load_path(tmp_path)
    assert data.targets[data.splits["test"]].tolist() == (FRAME["target"] + 40).tolist()
    assert data.targets.min() == 20
    assert data.summary.notes[0] == "Skipped tables of other splits or configurations in README.md: red/train.parquet."
