"""File access under a local or remote directory."""

import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs

from raysweep.config.errors import SweepError


def encode_json(content: Any) -> bytes:
    """A file name that is not UTF-8 contains surrogates, which become JSON escapes."""
    return json.dumps(content, indent=1, ensure_ascii=False).encode(errors="backslashreplace")


def _make_temporary_name(name: str) -> str:
    """Return an unused name in the directory of `name`."""
    directory, slash, _ = name.rpartition("/")
    return f"{directory}{slash}.{uuid.uuid4().hex}.partial"


def _replace_local_file(path: str, content: bytes) -> None:
    """Each trial makes several small writes, so this avoids system calls that are needed only after an error."""
    temporary = Path(_make_temporary_name(path))
    try:
        try:
            temporary.write_bytes(content)
        except FileNotFoundError:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(content)
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


@dataclass(frozen=True)
class Store:
    filesystem: fs.FileSystem
    root: str
    location: str
    """The path or URI as the user gave it, for messages."""

    @staticmethod
    def from_location(location: str | os.PathLike[str]) -> "Store":
        text = os.fspath(location)
        if "://" not in text:
            return Store(fs.LocalFileSystem(), Path(text).expanduser().absolute().as_posix(), text)
        if re.match(r"s3://[^/]*:.*@", text):  # The URI appears in messages and in submitted jobs.
            raise SweepError(
                "The URI must not contain credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
            )
        try:
            filesystem, root = fs.FileSystem.from_uri(text)
        except (OSError, ValueError) as error:
            raise SweepError(f"Can't open {text.partition('?')[0]}: {error}") from error
        if filesystem.type_name == "s3":  # One request per small write instead of three. No URI option enables this.
            rebuild, (options,) = filesystem.__reduce__()
            filesystem = rebuild(options | {"allow_delayed_open": True})
        return Store(filesystem, root.rstrip("/"), text.partition("?")[0])

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def get_path(self, name: str) -> str:
        return f"{self.root}/{name}".rstrip("/")

    def get_size(self, name: str) -> int | None:
        file_info = self.filesystem.get_file_info(self.get_path(name))
        return int(file_info.size) if file_info.is_file else None

    def has_entry(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(self.get_path(name)).type != fs.FileType.NotFound)

    def list_names(self, directory: str = "") -> list[str]:
        selector = fs.FileSelector(self.get_path(directory), allow_not_found=True)
        return sorted(file_info.base_name for file_info in self.filesystem.get_file_info(selector))

    def read_bytes(self, name: str) -> bytes:
        with self.filesystem.open_input_stream(self.get_path(name), compression=None) as stream:
            return bytes(stream.read())

    def read_json(self, name: str) -> Any:
        """Return the parsed file, or None if it is missing or truncated."""
        try:
            return json.loads(self.read_bytes(name))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def write_bytes(self, name: str, content: bytes) -> None:
        """Replace `name` atomically."""
        if self.is_local:
            _replace_local_file(self.get_path(name), content)
            return
        with tempfile.TemporaryDirectory(prefix="raysweep-") as directory:
            (source := Path(directory, "content")).write_bytes(content)
            self._upload_file(source, self.get_path(name))

    def write_json(self, name: str, content: Any) -> None:
        self.write_bytes(name, encode_json(content))

    def replace_files(self, sources: Mapping[str, Path]) -> None:
        """Copy the local `sources` to their names in the store. No file is replaced until all are transferred."""
        with ExitStack() as stack:
            temporaries = {name: stack.enter_context(self._reserve_temporary_path(name)) for name in sources}
            for name, source in sources.items():
                self._upload_file(source, temporaries[name])
            for name, temporary in temporaries.items():
                self.filesystem.move(temporary, self.get_path(name))

    def write_marker(self) -> str:
        """Write a uniquely named empty file and return its name, to test that another machine shares the store."""
        name = f".marker-{uuid.uuid4().hex}"
        try:
            self.write_bytes(name, b"")
        except OSError as error:
            raise SweepError(f"Can't write to {self.location}: {' '.join(str(error).split())}") from error
        return name

    def delete_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.get_path(name))

    def _upload_file(self, source: Path, path: str) -> None:
        # An object store commits a stream when it is closed, even after an exception. This copy is a single native
        # call, which KeyboardInterrupt cannot end midway.
        fs.copy_files(str(source), path, destination_filesystem=self.filesystem)

    @contextmanager
    def _reserve_temporary_path(self, name: str) -> Iterator[str]:
        """Yield an unused path in the directory of `name`, and delete the file afterwards unless it was moved."""
        temporary_name = _make_temporary_name(name)
        if self.is_local:
            Path(self.get_path(name)).parent.mkdir(parents=True, exist_ok=True)
        try:
            yield self.get_path(temporary_name)
        finally:
            self.delete_file(temporary_name)
