"""The section on the select step: each backbone's score against the number of examples."""

from dataclasses import dataclass
from itertools import cycle

from raysweep.report.html import colors
from raysweep.report.html.charts import Chart, escape_label
from raysweep.report.model_selection import build_models_table
from raysweep.report.table import DisplayTable
from raysweep.storage.reader import StoredRun

LINE_COLORS = (colors.BLUE, colors.ORANGE, colors.GREEN, colors.PURPLE, colors.RED, colors.DARK_GRAY)


@dataclass(frozen=True, kw_only=True)
class BackbonesSection:
    table: DisplayTable
    chart: Chart | None


def build_backbones_section(run: StoredRun) -> BackbonesSection | None:
    selection, objective = run.metadata.progress.selection, run.objective
    if selection is None:
        return None
    traces = []
    for entry, color in zip(selection.models, cycle(LINE_COLORS), strict=False):
        points = {
            rung.example_count: score.metrics[objective.metric]
            for rung in selection.rungs
            for score in rung.scores
            if score.name == entry.name
        }
        if points:
            line = {"color": color, "width": 3 if entry.name == selection.winner else 1.5}
            name = escape_label(entry.name)
            traces.append(
                {"name": name, "mode": "lines+markers", "x": [*points], "y": [*points.values()], "line": line}
            )
    counts = [rung.example_count for rung in selection.rungs]
    y_axis = {"title": {"text": escape_label(f"cross-validated {objective.metric}")}}
    layout = {
        "xaxis": {"title": {"text": "training examples"}, "type": "log", "tickvals": counts},
        "yaxis": y_axis | ({"tickformat": ".1%"} if objective.is_fraction else {}),
    }
    chart = Chart(title="Score against examples", figure={"data": traces, "layout": layout}) if traces else None
    return BackbonesSection(table=build_models_table(selection, objective), chart=chart)
