"""A common interface to the sorted files of a directory or a zip archive."""

import difflib
import glob
import lzma
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path, PurePosixPath
from typing import IO

from raysweep.config.errors import SweepError

MAX_ZIP_BYTES = 500 * 10**9
MAX_ZIP_MEMBER_BYTES = 2 * 10**9

_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


@dataclass(frozen=True, kw_only=True)
class FileTree:
    source: str
    """The path of the directory or archive, for messages."""
    names: list[str]
    """Sorted relative paths with forward slashes, excluding those that `is_ignored_name` matches."""
    open_file: Callable[[str], IO[bytes]]

    def read_bytes(self, name: str, read_file: Callable[[IO[bytes]], bytes] = methodcaller("read")) -> bytes:
        """Return the content that `read_file` reads from the file, which is empty if the file can't be read."""
        try:
            with self.open_file(name) as file:
                return read_file(file)
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError):
            return b""


def is_ignored_name(component: str) -> bool:
    """Return whether a path component is hidden or is operating system metadata."""
    return (component.startswith(".") and component != "..") or component.lower() in _IGNORED_NAMES


def is_mistyped_path(source: str) -> bool:
    """Return whether the missing `source`, of the form "A/B", is meant as a local path and not as a Hub ID."""
    path = Path(source).expanduser()
    if len(path.parts) < 2:
        return False
    parents = [match.parent.name for match in Path().glob(f"*/{glob.escape(path.name)}")]
    return path.parent.exists() or bool(difflib.get_close_matches(str(path.parent), parents, cutoff=0.7))


def _normalize_unicode(name: str) -> str:
    # macOS stores "Ä" as two code points, so without NFC a class name would differ between macOS and Linux.
    return unicodedata.normalize("NFC", name)


def _decode_file_name(name: str, sibling_names: Collection[str]) -> str:
    """Return `name` as valid Unicode. A name that isn't UTF-8 usually comes from Windows."""
    name_bytes = os.fsencode(name)
    try:
        return _normalize_unicode(name_bytes.decode())
    except UnicodeDecodeError:
        decoded_name = name_bytes.decode("cp1252", "backslashreplace")
        return name_bytes.decode(errors="backslashreplace") if decoded_name in sibling_names else decoded_name


def list_directory_files(directory: Path) -> dict[str, Path]:
    """Return the files under `directory`, keyed and sorted by relative name. Symbolic links are followed."""
    return dict(sorted(_walk_directory(directory, "", frozenset())))


def _walk_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, Path]]:
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return
    try:
        entries = [entry for entry in os.scandir(directory) if not is_ignored_name(entry.name)]
    except OSError as error:
        raise SweepError(f"Can't list {directory}: {error.strerror}. Check its permissions.") from error
    sibling_names = {_normalize_unicode(entry.name) for entry in entries}
    for entry in entries:
        name, path = prefix + _decode_file_name(entry.name, sibling_names), directory / entry.name
        if path.is_dir():
            yield from _walk_directory(path, f"{name}/", ancestors | {resolved_directory})
        elif entry.is_symlink() or entry.is_file():  # Broken links are included, to be reported as unreadable.
            yield name, path


def make_directory_tree(directory: Path, paths: dict[str, Path]) -> FileTree:
    return FileTree(source=str(directory), names=list(paths), open_file=lambda name: paths[name].open("rb"))


@contextmanager
def open_zip_tree(path: Path) -> Iterator[FileTree]:
    """Open a zip archive. Members are never extracted, so their names can't cause a path traversal."""
    try:
        try:
            # macOS and Linux tools write UTF-8 names without setting the UTF-8 flag.
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(path)  # Code page 437, as the format specifies.
    except (OSError, UnicodeDecodeError, zipfile.BadZipFile) as error:
        raise SweepError(f"Can't open {path} as a zip: {error}. Copy or download it again.") from error
    with archive:
        members = {}
        for member in archive.infolist():
            name = _normalize_unicode(member.filename.replace("\\", "/"))
            parts = PurePosixPath(name.lstrip("/")).parts
            if not name.endswith("/") and not any(map(is_ignored_name, parts)):
                members["/".join(parts)] = member
        _check_members(path, list(members.values()))
        yield FileTree(source=str(path), names=sorted(members), open_file=lambda name: archive.open(members[name]))


def _check_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    supported_methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    sizes = [member.file_size for member in members]
    if sum(sizes) > MAX_ZIP_BYTES:
        problem = f"unpacks to {sum(sizes) / 1e9:,.0f} GB, over the limit of {MAX_ZIP_BYTES / 1e9:.0f} GB"
    elif max(sizes, default=0) > MAX_ZIP_MEMBER_BYTES:
        problem = f"contains a file larger than the limit of {MAX_ZIP_MEMBER_BYTES / 1e9:.0f} GB"
    elif any(member.flag_bits & 1 for member in members):
        problem = "is password-protected"
    elif any(member.compress_type not in supported_methods for member in members):
        problem = "uses a compression method that Python can't read"
    else:
        return
    raise SweepError(f"{path} {problem}. Unpack it and pass the directory.")
