"""Writing a run directory. Only the driver writes metadata and records, while it holds the run's lock."""

import errno
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from raysweep.config.errors import SweepError
from raysweep.storage.checkpoints import delete_outputs, delete_stale_checkpoints
from raysweep.storage.lock import lock_run
from raysweep.storage.metadata import RunMetadata
from raysweep.storage.reader import (
    METADATA_FILE,
    RUN_ENTRIES,
    SUMMARY_FILE,
    StoredRun,
    read_records,
    read_run,
)
from raysweep.storage.records import TrialRecord
from raysweep.storage.serialization import dump_dataclass
from raysweep.storage.store import Store, encode_json
from raysweep.storage.summary import RunSummary
from raysweep.storage.tensorboard import write_events

MIN_FREE_BYTES = 2**20
TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.partial|\.marker-[0-9a-f]{32}")
"""Matches the temporary files of a `Store`, which remain only if their process was killed."""


@dataclass(kw_only=True, repr=False)
class RunWriter(StoredRun):
    time_origin: float = 0.0
    """The Unix time that elapsed seconds are measured from. It excludes the time between invocations."""

    def get_elapsed_seconds(self) -> float:
        return time.time() - self.time_origin

    def save_metadata(self) -> None:
        self.metadata.progress.elapsed_seconds = self.get_elapsed_seconds()
        self._save_with_backup(METADATA_FILE, dump_dataclass(self.metadata))

    def save_record(self, record: TrialRecord) -> None:
        self._save_with_backup(_get_record_name(record), dump_dataclass(record))

    def save_summary(self, summary: RunSummary) -> None:
        self.store.write_json(SUMMARY_FILE, dump_dataclass(replace(summary, seconds=self.get_elapsed_seconds())))

    def save_events(self, record: TrialRecord) -> None:
        write_events(self.store, record, self.objective, start_time=self.metadata.progress.start_time)

    def reload_records(self) -> None:
        """Discard unsaved changes to the records."""
        self.records[:] = read_records(self.store)

    def repair_run_directory(self) -> None:
        """Delete the temporary files of a killed process, and restore each damaged file from its other copy."""
        store = self.store
        for directory in ("", "backup/", "trials/", "backup/trials/", "checkpoints/", "model/"):
            for name in filter(TEMPORARY_NAME.fullmatch, store.list_names(directory)):
                store.delete_file(directory + name)
        delete_stale_checkpoints(store, self.records, self.metadata)
        for name in (METADATA_FILE, *map(_get_record_name, self.records)):
            content, backup = store.read_json(name), store.read_json(f"backup/{name}")
            if content != backup:
                self._save_with_backup(name, content or backup)

    def _save_with_backup(self, name: str, content: Any) -> None:
        """Write the backup first, so that it is never older than a primary copy that a reader has seen."""
        encoded = encode_json(content)
        for copy_name in (f"backup/{name}", name):
            self.store.write_bytes(copy_name, encoded)


def _get_record_name(record: TrialRecord) -> str:
    return f"trials/{record.trial:04d}.json"


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def _convert_disk_full_errors(store: Store) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # When the temporary directory is full, Ray's processes exit or time out without reporting ENOSPC.
        if not is_disk_full(error) and shutil.disk_usage(tempfile.gettempdir()).free >= MIN_FREE_BYTES:
            raise
        raise SweepError(
            f"No space left on the disk of {store.location} or of {tempfile.gettempdir()}. "
            "Free disk space, then rerun the command to resume."
        ) from error


def find_existing_run(store: Store, metadata: RunMetadata) -> StoredRun | None:
    """Return the run to resume, if any. Raise if `store` holds a different run or files that a run would overwrite."""
    run = read_run(store)
    if run is None:
        if conflicts := RUN_ENTRIES.intersection(store.list_names()):
            raise SweepError(
                f"{store.location} already holds {min(conflicts)} but is not a raysweep run. Choose another --out."
            )
        return None
    stored, identity = run.metadata.identity, metadata.identity
    differences = [
        f"{name} was {stored.get(name, 'not set')}, now {identity.get(name, 'not set')}"
        for name in dict.fromkeys([*stored, *identity])
        if stored.get(name) != identity.get(name)
    ]
    if (stored_digests := run.metadata.input_digests) is not None and metadata.input_digests is not None:
        changed = stored_digests.items() ^ metadata.input_digests.items()
        differences += [f"{name} has changed" for name in sorted({name for name, _ in changed})]
    if differences:
        raise make_mismatch_error(store, differences)
    return run


def make_mismatch_error(store: Store, differences: list[str]) -> SweepError:
    return SweepError(f"{store.location} holds a different sweep: {'; '.join(differences)}. Choose another --out.")


@contextmanager
def open_run_writer(store: Store, metadata: RunMetadata, *, dry_run: bool) -> Iterator[RunWriter]:
    """Create or resume the run that `metadata` describes. With `dry_run`, neither lock nor repair it."""
    with _convert_disk_full_errors(store), nullcontext() if dry_run else lock_run(store):
        writer = RunWriter(store=store, metadata=metadata, records=[], time_origin=metadata.progress.start_time)
        if run := find_existing_run(store, metadata):
            writer.metadata, writer.records = replace(metadata, progress=run.metadata.progress), run.records
            writer.time_origin -= run.recorded_seconds
            if not dry_run:
                writer.repair_run_directory()
                if metadata.scoring_digest != run.metadata.scoring_digest:
                    delete_outputs(store)
        yield writer
