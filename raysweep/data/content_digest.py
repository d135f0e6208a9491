"""A digest of the content of a file or a directory tree that user code reads directly."""

import hashlib
from pathlib import Path

from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import compute_digest
from raysweep.data.files import list_directory_files
from raysweep.storage.reader import METADATA_FILE


def compute_content_digest(path: Path, progress: ProgressCallback) -> str:
    """Hidden files, bytecode and run directories below `path` are excluded, because a sweep itself writes them."""
    files = list_directory_files(path) if path.is_dir() else {"": path}
    run_prefixes = tuple(
        name.removesuffix(f"backup/{METADATA_FILE}") for name in files if name.endswith(f"/backup/{METADATA_FILE}")
    )
    names = [
        name
        for name, file in files.items()
        if file.is_file() and file.suffix != ".pyc" and not name.startswith(run_prefixes)
    ]
    digests = {}
    for name in names:
        with files[name].open("rb") as stream:
            digests[name] = hashlib.file_digest(stream, "sha256").hexdigest()
        progress("Hashing --data", len(digests), len(names))
    return compute_digest(digests)
