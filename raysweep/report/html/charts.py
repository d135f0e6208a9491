"""The elements common to all charts. Figures are plotly.js dicts, because plotly's Python classes validate slowly."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raysweep.report.formatting import format_assignments, format_count
from raysweep.report.html.colors import GRAY
from raysweep.report.trials import find_score, get_reported_status
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import TrialRecord

PlotlyDict = dict[str, Any]

ERROR_LABEL = "diverged or failed"


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str = ""
    caption: str = ""
    figure: PlotlyDict
    """`data` and `layout`. report.js converts a trace's `trials` and optional `notes` to hover text."""
    height: int = 340


def escape_label(value: object, max_length: int = 60) -> str:
    """Truncate and escape `value`. Plotly interprets a subset of HTML, including links, in every label."""
    text = str(value)
    return html.escape(text if len(text) <= max_length else text[: max_length - 1] + "…", quote=False)


def format_hover_label(record: TrialRecord, run: StoredRun, *, is_live: bool, has_epochs: bool) -> str:
    score, status = find_score(record, run.objective), get_reported_status(record, is_live=is_live)
    lines = [
        f"{record.group.label}, {status}" + (f" at {format_count(record.epochs, 'epoch')}" if has_epochs else ""),
        *([] if score is None else [f"best {run.objective.metric} {run.objective.format_score(score)}"]),
        *format_assignments({name: record.display_config.get(name) for name in run.metadata.experiment.space}, " = "),
        *([record.error] if record.error else []),
    ]
    return "<br>".join([f"<b>Trial {record.trial}</b>", *map(escape_label, lines)])


def build_marker_trace(
    label: str, records: Sequence[TrialRecord], x: Sequence[Any], y: Sequence[Any], **marker: Any
) -> PlotlyDict:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": escape_label(label),
        "x": x,
        "y": y,
        "trials": [record.trial for record in records],
        "marker": marker,
        "cliponaxis": False,
    }


def get_marker_size(marker_count: int) -> int:
    return 9 if marker_count <= 100 else 5


def build_vertical_line(x: float) -> PlotlyDict:
    line = {"color": GRAY, "width": 1, "dash": "dot"}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line, "layer": "below"}


def build_top_annotation(x: float, text: str) -> PlotlyDict:
    """Return an annotation above the plot area."""
    return {"x": x, "y": 1, "yref": "paper", "yanchor": "bottom", "text": text}
