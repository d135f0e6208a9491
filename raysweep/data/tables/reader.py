"""Reading of one table from a file, by its suffix. Cell values are parsed by `columns`."""

import bz2
import codecs
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path, PurePath

import pandas as pd
import pyarrow as pa

from raysweep.config.errors import SweepError
from raysweep.data.column_names import normalize_column_name
from raysweep.data.files import open_zip_tree
from raysweep.data.tables.csv_table import parse_csv
from raysweep.data.tables.source_table import SourceTable, convert_frame
from raysweep.data.tables.workbook import read_workbook
from raysweep.data.text_decoding import WINDOWS_1252, decode_text

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
PARQUET_SUFFIX = ".parquet"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def _read_zip_member(path: Path) -> bytes:
    with open_zip_tree(path) as tree:
        if len(tree.names) != 1 or not tree.names[0].lower().endswith(TEXT_SUFFIXES):
            raise SweepError(f"{path} doesn't consist of exactly one CSV file. Unpack it and pass the directory.")
        with tree.open_file(tree.names[0]) as file:
            return file.read()


_DECOMPRESSORS: dict[str, Callable[[Path], bytes]] = {
    ".gz": lambda path: gzip.decompress(path.read_bytes()),
    ".bz2": lambda path: bz2.decompress(path.read_bytes()),
    ".xz": lambda path: lzma.decompress(path.read_bytes()),
    ".zst": lambda path: pa.input_stream(path, compression="zstd").read(),
    ".zip": _read_zip_member,
}
_READ_ERRORS = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def remove_compression_suffix(name: str) -> str:
    suffix = PurePath(name).suffix
    return name.removesuffix(suffix) if suffix.lower() in _DECOMPRESSORS else name


def is_table_file(name: str) -> bool:
    """Return whether `name` has the suffix of a workbook, a Parquet file, or a text table that may be compressed."""
    is_text = remove_compression_suffix(name).lower().endswith(TEXT_SUFFIXES)
    return is_text or name.lower().endswith((PARQUET_SUFFIX, *WORKBOOK_SUFFIXES))


def read_table(
    file: str, expected_columns: Collection[str], decimal: str | None = None, *, keep_empty_rows: bool = False
) -> SourceTable:
    """Read a table. `expected_columns` distinguishes the header from title lines before it."""
    path = Path(file).expanduser()
    suffix = path.suffix.lower()
    if not is_table_file(file) and suffix != ".zip":
        raise SweepError(f"{file} isn't a CSV, TSV, .xlsx or Parquet file. Save the table in one of these formats.")
    expected_keys = {normalize_column_name(name) for name in expected_columns}
    if suffix in WORKBOOK_SUFFIXES:
        return replace(read_workbook(path, file, expected_keys, keep_empty_rows=keep_empty_rows), decimal=decimal)
    try:
        if suffix == PARQUET_SUFFIX:
            return replace(convert_frame(pd.read_parquet(path), file), decimal=decimal)
        content = _DECOMPRESSORS.get(suffix, Path.read_bytes)(path)
        text, encoding = decode_text(content, file)
    except _READ_ERRORS as error:
        raise SweepError(f"Can't read {file}: {' '.join(str(error).split())}. Check the path and the file.") from error
    content = content.removeprefix(codecs.BOM_UTF8) if encoding == "utf_8" else text.encode()
    table = parse_csv(text, content, file, expected_keys, keep_empty_rows=keep_empty_rows)
    encoding_notes = [f"Read {file} as Windows-1252, because it isn't UTF-8."] if encoding == WINDOWS_1252 else []
    return replace(table, decimal=decimal, notes=encoding_notes + table.notes)
