"""The `Reporter` of the command line: live displays on a terminal, plain lines when the output is piped."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from raysweep.config.columns import get_column_name
from raysweep.report.confirmation_table import build_confirmation_table, describe_reused_trials
from raysweep.report.formatting import (
    SELECTION_NOTE,
    format_assignments,
    format_duration,
    format_headline_uncertainty,
    format_list,
    format_split_sizes,
    format_value,
    format_winner,
)
from raysweep.report.table import DisplayTable
from raysweep.storage.data_summary import DataSummary
from raysweep.storage.reader import REPORT_FILE, TRIALS_FILE, StoredRun
from raysweep.storage.records import TrialGroup, TrialRecord, rank_trials
from raysweep.sweep.reporter import TrialCallback

PROGRESS_INTERVAL_SECONDS = 30
"""The minimum interval between progress lines when the output is piped."""
FIRST_PROGRESS_DELAY_SECONDS = 10
MIN_REPORTED_DURATION_SECONDS = 2
MAX_LISTED_CLASSES = 30
STATUS_STYLES = {"running": "cyan", "completed": "green", "diverged": "yellow", "failed": "red"}


def _escape_text(text: str) -> Text:
    """Return `text` as literal text. Class and file names can contain markup and escape sequences."""
    return Text("".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text))


def _create_table(columns: Sequence[str], title: str) -> Table:
    title, *headers = (_escape_text(text).plain for text in (title, *columns))
    return Table(*headers, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


@dataclass(kw_only=True)
class _TrialGroupView:
    """Formats the current records of one trial group."""

    run: StoredRun
    group: TrialGroup
    hyperparameter_names: Sequence[str]
    planned_count: int = 0

    def format_status_counts(self) -> str:
        counts = Counter(record.status for record in self.run.get_group_records(self.group))
        return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))

    def format_trial_line(self, record: TrialRecord) -> str:
        score = self._format_score(record)
        position = "" if self.run.is_one_shot else f" at epoch {record.epochs:.3g}"
        parts = [
            f"{self.group.label}: trial {record.trial} {record.status}{position}, {format_duration(record.seconds)}",
            " ".join(format_assignments({name: record.display_config[name] for name in self.hyperparameter_names})),
            record.error or (score and f"{self.run.objective.metric} {score}"),
        ]
        return "; ".join(filter(None, parts))

    def build_table(self, max_row_count: int) -> Table:
        """Return a table of the running trials, followed by the other trials in rank order."""
        records = self.run.get_group_records(self.group)
        ordered_records = [record for record in records if record.status == "running"]
        ordered_records += [record for record in rank_trials(records, self.run.objective) if record.status != "running"]
        has_epochs = not self.run.is_one_shot
        table = _create_table(
            [
                "trial",
                "status",
                *["epochs"] * has_epochs,
                "time",
                *map(get_column_name, self.hyperparameter_names),
                self.run.objective.metric,
            ],
            f"{self.group.label}: {len(records)} of {self.planned_count} trials ({self.format_status_counts()})",
        )
        for record in ordered_records[:max_row_count]:
            values = [
                record.trial,
                record.status,
                *[f"{record.epochs:.3g}"] * has_epochs,
                format_duration(record.seconds),
            ]
            values += [*(record.display_config[name] for name in self.hyperparameter_names), self._format_score(record)]
            cells = [_escape_text(format_value(value)) for value in values]
            table.add_row(*cells, style=STATUS_STYLES.get(record.status, "dim"))
        return table

    def _format_score(self, record: TrialRecord) -> str:
        return self.run.objective.format_score(record.get_score(self.run.objective)) if record.history else ""


class Terminal:
    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False, emoji=False)
        self.is_live = self.console.is_terminal and not self.console.is_dumb_terminal
        if not self.is_live:
            self.console.width = 200
        self._next_line_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
        columns = BarColumn(24), TextColumn("{task.fields[line]}", markup=False)
        self._progress = Progress(
            *columns, console=self.console, transient=True, disable=not self.is_live, speed_estimate_period=math.inf
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_progress()

    def print_line(self, text: str, style: str = "") -> None:
        self.console.print(_escape_text(text), style=style, soft_wrap=True)

    def print_table(self, content: DisplayTable, title: str = "") -> None:
        table = _create_table(content.columns, title)
        for column in table.columns:
            column.overflow = "fold"  # The default truncates a long path or value.
        for row in content.rows:
            table.add_row(*(_escape_text(cell.text) for cell in row.cells))
        self.console.print(table)

    def _is_progress_line_due(self) -> bool:
        return time.monotonic() >= self._next_line_time

    def _print_progress_line(self, text: str) -> None:
        self._next_line_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
        self.print_line(text)

    def update_progress(self, label: str, completed: int, total: int) -> None:
        if [task.description for task in self._progress.tasks] != [label]:
            self._stop_progress()
            self._progress.add_task(label, completed=completed, total=total, line="")
            self._progress.start()
            self._next_line_time = time.monotonic() + FIRST_PROGRESS_DELAY_SECONDS
        (task,) = self._progress.tasks
        self._progress.update(task.id, completed=completed)
        if task.finished:
            self._stop_progress()
            if task.elapsed and task.elapsed > MIN_REPORTED_DURATION_SECONDS:
                self.print_line(f"{label}: done in {format_duration(task.elapsed)}.")
            return
        line = f"{label}: {completed:,} of {total:,}"
        if task.time_remaining is not None:
            line += f", about {format_duration(task.time_remaining)} remaining"
        self._progress.update(task.id, line=_escape_text(line).plain)
        if not self.is_live and self._is_progress_line_due():
            self._print_progress_line(line)

    def _stop_progress(self) -> None:
        self._progress.stop()
        for task_id in self._progress.task_ids:
            self._progress.remove_task(task_id)

    def print_data_summary(self, summary: DataSummary) -> None:
        if summary.sizes:
            class_count = f"; {len(summary.classes)} classes" if summary.classes else ""
            self.print_line(f"Data: {format_split_sizes(summary.sizes)}{class_count}.")
        if summary.class_counts:
            rows = zip(summary.classes, *summary.class_counts.values(), strict=True)
            entries = [f"{name} {'/'.join(map(str, counts))}" for name, *counts in rows]
            self.print_line(f"By class: {format_list(entries, MAX_LISTED_CLASSES)}.", "dim")
        for note in summary.notes:
            self.print_line(note)

    @contextmanager
    def display_trials(self, group: TrialGroup, run: StoredRun, names: Sequence[str]) -> Iterator[TrialCallback]:
        view = _TrialGroupView(run=run, group=group, hyperparameter_names=names)

        def handle_update(record: TrialRecord, planned_count: int) -> None:
            view.planned_count = planned_count
            needs_plain_line = record.is_finished or (record.epochs > 0 and self._is_progress_line_due())
            # The live table has no column for the error message.
            if record.status == "failed" or (not self.is_live and needs_plain_line):
                self._print_progress_line(view.format_trial_line(record))

        def render_view() -> Table | Text:
            return view.build_table(max(self.console.height - 8, 5)) if view.planned_count else Text()

        if self.is_live:
            with Live(get_renderable=render_view, console=self.console, refresh_per_second=2):
                yield handle_update
        else:
            yield handle_update
            if view.planned_count:
                self.print_line(f"{group.label}: {view.format_status_counts()}.")

    def print_result(self, run: StoredRun) -> None:
        summary, objective = run.read_summary(), run.objective
        assert summary is not None
        best, metric, headline = summary.best, objective.metric, summary.headline
        if summary.confirmation:
            confirmation = build_confirmation_table(
                summary.confirmation, summary.winning_candidate, objective, is_compact=True
            )
            self.print_table(confirmation, f"\nConfirmation: {metric} on new seeds, mean ± standard deviation")
            if reuse_note := describe_reused_trials(summary.confirmation):
                self.print_line(reuse_note, "dim")
        config = ", ".join(format_assignments(best.config))
        length = "" if run.is_one_shot or best.config.get("epochs") else f"; {best.epochs:g} epochs"
        self.print_line(f"\nWinner: {format_winner(summary)} ({config}{length})")
        validation_score = objective.format_score(best.validation[metric])
        test_suffix = f", test {objective.format_score(best.test[metric])}" if best.test else ""
        self.print_line(f"Its {metric}: validation {validation_score} ({SELECTION_NOTE}){test_suffix}.")
        for name, splits in summary.baselines.items():
            scores = [
                f"{split} {objective.format_score(metrics[metric])}"
                for split, metrics in splits.items()
                if metric in metrics
            ]
            self.print_line(f"{name.capitalize()}: {', '.join(scores) or f'{metric} is undefined'}.")
        seed_count = len(headline.scores)
        label = f"{headline.split.capitalize()} {metric}"
        if seed_count > 1:
            label = f"Mean {headline.split} {metric} over {seed_count} seeds"
        uncertainty = format_headline_uncertainty(headline, objective)
        self.print_line(f"{label}: {objective.format_score(headline.mean)} ({uncertainty}).", "bold")
        self.print_line(summary.verdict, "bold")
        if summary.scaling_gain:
            self.print_line(summary.scaling_gain.sentence)
        files = [name for name in (REPORT_FILE, TRIALS_FILE, "model", "tensorboard") if run.store.has_entry(name)]
        duration = format_duration(summary.seconds)
        self.print_line(f"Total time: {duration}. Output in {run.location}: {', '.join(files)}.")
