"""Resolution of the file names, paths and URLs in a label file to the images of a dataset."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from urllib.parse import unquote

from raysweep.data.integer_text import normalize_integer_label
from raysweep.data.split_names import find_table_split

_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")
"""Label Studio adds this prefix to the name of each uploaded file."""


class ImageIndex:
    """Case-insensitive lookup of images by any trailing components of their path, with or without the extension."""

    def __init__(self, image_names: list[str], directory_splits: dict[str, str]) -> None:
        self.directory_splits = directory_splits
        self.names_by_subpath: dict[str, list[str]] = defaultdict(list)
        for name in image_names:
            for path in {name, name.removesuffix(PurePosixPath(name).suffix)}:
                for subpath in _list_trailing_subpaths(path.casefold()):
                    self.names_by_subpath[subpath].append(name)

    def find_images(self, reference: str, label_file: str, split: str | None = None) -> list[str]:
        """Return the images that `reference` matches. Ambiguity is resolved by split, then by directory."""
        path = reference.replace("\\", "/").removeprefix("./")
        directory = label_file[: label_file.rfind("/") + 1]
        matches = self.names_by_subpath.get(path.casefold()) or self.names_by_subpath.get(
            normalize_integer_label(path), []
        )
        # The path may start in an ancestor of the label file's directory.
        if not matches and "/" in path and self._has_file_name(path):
            keys = [(directory + subpath).casefold() for subpath in _list_trailing_subpaths(path)]
            matches = [name for key in keys for name in self.names_by_subpath.get(key, []) if name.casefold() == key]
        if len(matches) > 1 and (split := split or find_table_split(label_file)):
            matches = [name for name in matches if self.directory_splits.get(name) == split] or matches
        if len(matches) > 1:
            matches = [name for name in matches if name.startswith(directory)] or matches
        if len(matches) > 1:
            matches = [name for name in matches if name == directory + path] or matches
        return matches

    def shorten_reference(self, reference: str) -> str:
        """Return the longest trailing part of another system's path or URL that matches an image, or else ""."""
        if "/" not in (path := reference.replace("\\", "/")):
            return ""
        # Label Studio passes a local file as "?d=PATH". Other queries hold signatures.
        url_path = unquote(path.replace("?d=", "/").partition("?")[0])
        uploaded_name = _UPLOAD_PREFIX_PATTERN.sub("", url_path.rpartition("/")[2])
        paths = filter(self._has_file_name, (path, url_path, uploaded_name))
        subpaths = [subpath for known_path in paths for subpath in _list_trailing_subpaths(known_path)]
        # Without an extension, the end of a date or of a profile's URL could match a numbered image.
        return next((part for part in subpaths if "." in part and part.casefold() in self.names_by_subpath), "")

    def _has_file_name(self, path: str) -> bool:
        """No subpath matches unless the last component does, which rules out a column of other URLs quickly."""
        return path.rpartition("/")[2].casefold() in self.names_by_subpath


def _list_trailing_subpaths(path: str) -> list[str]:
    components = path.split("/")
    return ["/".join(components[start:]) for start in range(len(components))]
