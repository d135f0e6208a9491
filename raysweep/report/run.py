"""The result object that `raysweep.run` and `raysweep.load` return."""

import os
from dataclasses import dataclass
from typing import Any

import pandas as pd

from raysweep.report.dataframes import build_history_frame, build_trials_frame
from raysweep.storage.lock import is_run_locked
from raysweep.storage.reader import SUMMARY_FILE, StoredRun, load_run


@dataclass(kw_only=True, repr=False)
class Run(StoredRun):
    is_live: bool = False
    """Whether a process was running the sweep when it was loaded."""
    full_location: str = ""
    """`location` with the query of a URI, which can name the S3 endpoint."""

    @classmethod
    def from_location(cls, location: str | os.PathLike[str]) -> "Run":
        run = load_run(location)
        return cls(**vars(run), is_live=is_run_locked(run.store), full_location=os.fspath(location))

    @property
    def summary(self) -> dict[str, Any] | None:
        """The content of summary.json. None until a model has been selected."""
        summary: dict[str, Any] | None = self.store.read_json(SUMMARY_FILE)
        return summary

    @property
    def trials(self) -> pd.DataFrame:
        """One row per trial."""
        return build_trials_frame(self.records, self.objective, is_live=self.is_live)

    @property
    def history(self) -> pd.DataFrame:
        """One row per evaluation."""
        return build_history_frame(self.records)

    def __fspath__(self) -> str:
        """Makes a run acceptable wherever its location is, as in `warm_start=run`."""
        return self.full_location or self.location

    def _repr_html_(self) -> str:
        from raysweep.report.html.notebook import render_notebook_summary

        return render_notebook_summary(self, is_live=self.is_live)

    def __repr__(self) -> str:
        return f"Run({self.location!r}, {len(self.records)} trials)"
