"""The check that a command's output file replaces neither one of its inputs nor a file of a run."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.report.dataframes import get_table_format
from raysweep.storage.reader import ERROR_ANALYSIS_FILE, METADATA_FILE, REFIT_DIRECTORY, RUN_ENTRIES, read_run
from raysweep.storage.store import Store

PROTECTED_ENTRIES = {*RUN_ENTRIES, "backup", REFIT_DIRECTORY, ERROR_ANALYSIS_FILE}
OUTPUT_COLUMNS = [["input", "label"], ["input", "value"], ["trial", "stage"]]
"""The first columns of the tables that `predict` and `export` write."""


def check_output_file(file: str, run_location: str, inputs: Sequence[str] = ()) -> None:
    """Raise if `file` belongs to a run, or is one of `inputs` or of the run's training data under any name."""
    output, run_store = Store.from_location(file), Store.from_location(run_location)
    _reject_run_file(output, run_store)
    path = Path(output.root)
    if not output.is_local or not path.is_file():
        return
    run = read_run(run_store)
    training_data = run.metadata.experiment.data if run else None
    for location in filter(None, [*inputs, training_data, run_store.root if run_store.is_local else None]):
        source = Path(location).expanduser()
        # A directory can hold the output of an earlier invocation, which is not an input.
        if _find_aliases(path, source) and not (source.is_dir() and _is_earlier_output(path)):
            relation = "a file in" if source.is_dir() else "the same file as"
            raise SweepError(f"The output file {file} is {relation} the input {location}. Choose another path.")


def check_page_file(file: str, run_locations: Sequence[str]) -> None:
    """Raise unless `file` is an HTML file that belongs to no run."""
    output = Store.from_location(file)
    if PurePosixPath(output.root).suffix.lower() not in (".html", ".htm"):
        raise SweepError(f"--out must be a file with the extension .html, not {output.location!r}.")
    for location in run_locations:
        _reject_run_file(output, Store.from_location(location))


def _reject_run_file(output: Store, run_store: Store) -> None:
    if _is_run_file(output, run_store):
        raise SweepError(f"The output file {output.location} belongs to a run. Choose another path.")


def _is_run_file(output: Store, run_store: Store) -> bool:
    """Return whether `output` is in a protected entry of the run in `run_store` or, if it is local, of any run."""
    if not output.is_local:
        relative = PurePosixPath(os.path.relpath(f"/{output.root}", f"/{run_store.root}"))
        return not run_store.is_local and not PROTECTED_ENTRIES.isdisjoint(relative.parts[:1])
    path = Path(output.root)
    for candidate in (path.parent.resolve() / path.name, path.resolve()):
        for entry in (candidate, *candidate.parents):
            if entry.name in PROTECTED_ENTRIES and (entry.parent / "backup" / METADATA_FILE).is_file():
                return True
    entries = [Path(run_store.get_path(name)) for name in PROTECTED_ENTRIES] if run_store.is_local else []
    return path.is_file() and any(_find_aliases(path, entry) for entry in entries)


def _find_aliases(file: Path, source: Path) -> list[Path]:
    """Return the paths at or under `source` that are `file`, or a symbolic or hard link to it."""
    return [path for path in _walk_files(source, set()) if path.samefile(file)]


def _walk_files(path: Path, visited_directories: set[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and os.access(path, os.R_OK | os.X_OK) and path.resolve() not in visited_directories:
        visited_directories.add(path.resolve())
        for child in path.iterdir():
            yield from _walk_files(child, visited_directories)


def _is_earlier_output(path: Path) -> bool:
    if path.suffix.lower() == ".onnx":  # No command reads these.
        return True
    read_table = {".csv": pd.read_csv, ".json": pd.read_json, ".parquet": pd.read_parquet}[get_table_format(path)]
    try:
        return list(read_table(path).columns[:2]) in OUTPUT_COLUMNS
    except ValueError:
        return False
