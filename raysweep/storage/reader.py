"""Reading a run directory."""

import os
from dataclasses import dataclass
from typing import Any

from raysweep.config.errors import SweepError
from raysweep.config.objective import Objective
from raysweep.storage.metadata import FORMAT_VERSION, RunMetadata
from raysweep.storage.migrations import migrate_metadata, migrate_record, migrate_summary
from raysweep.storage.records import TrialGroup, TrialRecord
from raysweep.storage.serialization import parse_dataclass
from raysweep.storage.store import Store
from raysweep.storage.summary import RunSummary

METADATA_FILE = "run.json"
SUMMARY_FILE = "summary.json"
TRIALS_FILE = "trials.csv"
REPORT_FILE = "report.html"
REFIT_DIRECTORY = "refit"
ERROR_ANALYSIS_FILE = "mistakes.json"
RUN_ENTRIES = {
    METADATA_FILE,
    SUMMARY_FILE,
    TRIALS_FILE,
    REPORT_FILE,
    "model",
    "trials",
    "checkpoints",
    "tensorboard",
}


@dataclass(kw_only=True, repr=False)
class StoredRun:
    store: Store
    metadata: RunMetadata
    records: list[TrialRecord]

    @property
    def location(self) -> str:
        return self.store.location

    @property
    def objective(self) -> Objective:
        return self.metadata.experiment.objective

    @property
    def recorded_seconds(self) -> float:
        """The run's elapsed seconds at its last write."""
        ends = [segment.end for record in self.records for segment in record.segments]
        return max([self.metadata.progress.elapsed_seconds, *ends])

    @property
    def is_one_shot(self) -> bool:
        """Whether the run's trials are those of a function that gives a single score, and so have no epochs."""
        return self.metadata.experiment.task_type == "LoopTask" and all(
            record.epochs <= 1 and len(record.history) <= 1 for record in self.records
        )

    def get_group_records(self, group: TrialGroup) -> list[TrialRecord]:
        return [record for record in self.records if record.group == group]

    def read_summary(self) -> RunSummary | None:
        content = self.store.read_json(SUMMARY_FILE)
        return parse_dataclass(RunSummary, migrate_summary(content)) if content else None

    def read_final_summary(self) -> RunSummary | None:
        """Return None while the run is unfinished, or is being extended beyond the summarized request."""
        summary = self.read_summary()
        return summary if summary and summary.finished and summary.request == self.metadata.request else None


def _read_with_backup(store: Store, name: str) -> Any:
    return store.read_json(name) or store.read_json(f"backup/{name}")


def read_run(store: Store) -> StoredRun | None:
    """Return the run in `store`, or None if it has no readable metadata."""
    metadata = read_metadata(store)
    return StoredRun(store=store, metadata=metadata, records=read_records(store)) if metadata else None


def read_metadata(store: Store) -> RunMetadata | None:
    content = _read_with_backup(store, METADATA_FILE)
    if not isinstance(content, dict) or "format_version" not in content:
        return None
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise SweepError(f"{store.location} was written by a newer raysweep (format {version}). Upgrade to read it.")
    return parse_dataclass(RunMetadata, migrate_metadata(content))


def read_records(store: Store) -> list[TrialRecord]:
    names = {name for directory in ("trials", "backup/trials") for name in store.list_names(directory)}
    contents = (_read_with_backup(store, f"trials/{name}") for name in names if name.endswith(".json"))
    records = [parse_dataclass(TrialRecord, migrate_record(content)) for content in contents if content]
    return sorted(records, key=lambda record: record.trial)


def load_run(location: str | os.PathLike[str]) -> StoredRun:
    """Read the finished or unfinished run at a path or URI."""
    store = Store.from_location(location)
    run = read_run(store)
    if run is None:
        raise SweepError(f"{store.location} is not a raysweep run: it has no readable {METADATA_FILE}.")
    return run
