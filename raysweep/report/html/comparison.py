"""The page that `raysweep compare` writes."""

from collections.abc import Sequence
from itertools import cycle

from raysweep.report.comparison import (
    RunResult,
    build_results_table,
    build_settings_table,
    list_comparability_warnings,
)
from raysweep.report.html import colors
from raysweep.report.html.axes import ScoreAxis
from raysweep.report.html.charts import Chart, escape_label
from raysweep.report.html.rendering import render_page
from raysweep.report.html.timeline import build_running_best_trace, list_evaluation_points, select_time_unit
from raysweep.report.run import Run
from raysweep.report.trials import find_valid_score
from raysweep.storage.records import exclude_confirmation

RUN_COLORS = [colors.BLUE, colors.ORANGE, colors.GREEN, colors.PURPLE, colors.RED, colors.DARK_GRAY]
LINE_STYLES = [{"color": color, "dash": dash} for dash in ("solid", "dash", "dot") for color in RUN_COLORS]


def render_comparison(results: Sequence[RunResult]) -> bytes:
    runs = [result.run for result in results]
    scored_runs = [run for run in runs if list_evaluation_points(exclude_confirmation(run.records), run.objective)]
    return render_page(
        "comparison.html",
        script_names=["report.js"],
        results=results,
        warnings=list_comparability_warnings(runs),
        results_table=build_results_table(results),
        settings_table=build_settings_table(runs),
        charts=[
            _build_progress_chart([run for run in scored_runs if run.objective == objective])
            for objective in dict.fromkeys(run.objective for run in scored_runs)
        ],
    )


def _build_progress_chart(runs: Sequence[Run]) -> Chart:
    """Return the best score over time of each of `runs`, which have the same objective."""
    objective = runs[0].objective
    curves = [list_evaluation_points(exclude_confirmation(run.records), objective) for run in runs]
    unit_name, unit_seconds = select_time_unit(max(curve[-1][0] for curve in curves))
    axis = ScoreAxis.from_scores(
        (find_valid_score(record, objective) for run in runs for record in exclude_confirmation(run.records)),
        objective,
        [max((score for _, score in curve), key=lambda score: objective.sign * score) for curve in curves],
    )
    traces = []
    for run, curve, style in zip(runs, curves, cycle(LINE_STYLES)):
        points = [(seconds / unit_seconds, score) for seconds, score in curve]
        trace = build_running_best_trace(points, points[-1][0], axis)
        traces.append(
            trace
            | {
                "name": escape_label(run.location if len(run.location) <= 60 else f"…{run.location[-59:]}"),
                "mode": "lines+markers",
                "marker": {"size": 5},
                "line": trace["line"] | style | {"width": 2},
                "hoverinfo": "x+y+name",
            }
        )
    layout = {
        "xaxis": {"title": {"text": f"elapsed {unit_name}"}, "rangemode": "tozero"},
        "yaxis": axis.build_layout(f"validation {objective.metric}"),
        "showlegend": True,
    }
    return Chart(
        title=f"Best {objective.metric} so far",
        caption="The best single evaluation before the confirmation, which is optimistic.",
        figure={"data": traces, "layout": layout},
        height=380,
    )
