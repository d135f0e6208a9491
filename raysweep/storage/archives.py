"""Directories as uncompressed zip files in a store, where each is replaced atomically and deleted with one request."""

import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from pyarrow import fs

from raysweep.config.errors import SweepError
from raysweep.storage.store import Store


def write_archive(store: Store, name: str, sources: Mapping[str, Path], *, staging_directory: Path) -> None:
    """Store each existing file or directory of `sources` under its key."""
    with tempfile.NamedTemporaryFile(dir=staging_directory) as file:
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            for prefix, source in sources.items():
                for path in filter(Path.is_file, [source, *sorted(source.rglob("*"))]):
                    archive.write(path, PurePosixPath(prefix, path.relative_to(source)))
        file.flush()
        store.replace_files({name: Path(file.name)})


def extract_archive(store: Store, name: str, directory: Path) -> bool:
    """Extract the archive into `directory`. Return False if it is missing, and raise SweepError if it is damaged."""
    if not store.has_entry(name):
        return False
    with ExitStack() as stack:
        path = store.get_path(name)
        if not store.is_local:
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="raysweep-"))
            fs.copy_files(path, copy.name, source_filesystem=store.filesystem)
            path = copy.name
        try:
            stack.enter_context(zipfile.ZipFile(path)).extractall(directory)
        except zipfile.BadZipFile as error:
            raise SweepError(f"{store.location}/{name} is damaged: {error}. Delete it to retrain its trial.") from error
    return True
