"""The interface through which the pipeline displays its progress and result."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from raysweep.storage.data_summary import DataSummary
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import TrialGroup, TrialRecord

TrialCallback = Callable[[TrialRecord, int], None]
"""Called with an updated record and the stage's planned trial count."""


class Reporter(Protocol):
    def print_line(self, text: str) -> None: ...

    def update_progress(self, label: str, completed: int, total: int) -> None: ...

    def print_data_summary(self, summary: DataSummary) -> None: ...

    def display_trials(
        self, group: TrialGroup, run: StoredRun, names: Sequence[str]
    ) -> AbstractContextManager[TrialCallback]:
        """Display the trials of `group`, with the hyperparameters `names`, until the context exits."""

    def print_result(self, run: StoredRun) -> None: ...
