"""The images of the report. They are files beside report.html, so that sharing the page does not share them."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from raysweep.storage.store import Store

THUMBNAIL_DIRECTORY = "report_images"
THUMBNAIL_NAME = re.compile(r"thumbnail-[0-9a-f]{16}\.jpg")


@dataclass(frozen=True)
class Thumbnail:
    jpeg: bytes

    @property
    def path(self) -> str:
        """Relative to report.html. It has a digest, so a copy of an earlier page never shows a different image."""
        return f"{THUMBNAIL_DIRECTORY}/thumbnail-{hashlib.sha256(self.jpeg).hexdigest()[:16]}.jpg"


def write_thumbnails(store: Store, thumbnails: Sequence[Thumbnail]) -> None:
    for thumbnail in set(thumbnails):
        store.write_bytes(thumbnail.path, thumbnail.jpeg)


def delete_thumbnails_except(store: Store, thumbnails: Sequence[Thumbnail]) -> None:
    names = filter(THUMBNAIL_NAME.fullmatch, store.list_names(THUMBNAIL_DIRECTORY))
    for path in {f"{THUMBNAIL_DIRECTORY}/{name}" for name in names} - {thumbnail.path for thumbnail in thumbnails}:
        store.delete_file(path)
