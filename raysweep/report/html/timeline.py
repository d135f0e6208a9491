"""The chart of scores against the run's elapsed time."""

from collections.abc import Sequence
from itertools import cycle

from raysweep.config.objective import Objective
from raysweep.report.formatting import format_duration
from raysweep.report.html import colors
from raysweep.report.html.axes import ScoreAxis
from raysweep.report.html.charts import (
    ERROR_LABEL,
    Chart,
    PlotlyDict,
    build_marker_trace,
    build_top_annotation,
    build_vertical_line,
    escape_label,
    get_marker_size,
)
from raysweep.report.trials import find_valid_score, get_status_category
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import TrialGroup, TrialRecord, exclude_confirmation

SERIES_STYLES = {
    "probe": ("linear probe", colors.BLACK),
    "defaults": ("defaults", colors.ORANGE),
    "initial": ("initial design", colors.DARK_GRAY),
    "warm_start": ("warm start", colors.TEAL),
    "model": ("model proposals", colors.BLUE),
    "carried": ("from an earlier stage", colors.PURPLE),
    "confirm": ("confirmation", colors.GREEN),
    "error": (ERROR_LABEL, colors.RED),
}
"""The label and color for each result of `_get_series_key`."""


def build_timeline_chart(run: StoredRun) -> Chart | None:
    objective = run.objective
    records = [record for record in run.records if record.history or record.has_error]
    scores = {record.trial: find_valid_score(record, objective) for record in records}
    if all(score is None for score in scores.values()):
        return None
    elapsed_seconds = {record.trial: _get_result_seconds(record, objective) for record in records}
    unit_name, unit_seconds = select_time_unit(max(elapsed_seconds.values()))
    times = {trial: seconds / unit_seconds for trial, seconds in elapsed_seconds.items()}
    # Confirmation scores have a low variance: in the outlier test, they would turn most search scores into outliers.
    search_records = exclude_confirmation(records)
    confirmation_scores = [
        score for record in records if record.stage == "confirm" and (score := scores[record.trial]) is not None
    ]
    axis = ScoreAxis.from_scores((scores[record.trial] for record in search_records), objective, confirmation_scores)
    points = [(seconds / unit_seconds, score) for seconds, score in list_evaluation_points(search_records, objective)]
    traces = [build_running_best_trace(points, max(times.values()), axis)]
    for key, (label, color) in SERIES_STYLES.items():
        if series_records := [record for record in records if _get_series_key(record) == key]:
            trace = build_marker_trace(
                label,
                series_records,
                [times[record.trial] for record in series_records],
                [axis.clip_score(scores[record.trial]) for record in series_records],
                color=color,
                symbol=[_get_symbol(record, axis) for record in series_records],
                size=get_marker_size(len(records)),
            )
            traces.append(trace)
    layout = {
        "xaxis": {"title": {"text": f"elapsed {unit_name}"}},
        "yaxis": axis.build_layout(f"validation {objective.metric}"),
        **_build_group_boundaries(records, unit_seconds),
    }
    caption = (
        "One marker per trial at its best score, unfilled if it was pruned or interrupted. "
        "The line includes every evaluation."
    )
    start_seconds = min((segment.start for record in records for segment in record.segments), default=0.0)
    if start_seconds > 60:
        caption += f" Preparation took the first {format_duration(start_seconds)}."
    return Chart(
        title="Score over time",
        caption=caption + axis.describe_outliers(scores.values()),
        figure={"data": traces, "layout": layout},
        height=380,
    )


def list_evaluation_points(records: Sequence[TrialRecord], objective: Objective) -> list[tuple[float, float]]:
    """Return the run's elapsed seconds and the score at each evaluation of a trial without an error, in time order."""
    evaluations = [evaluation for record in records if not record.has_error for evaluation in record.history]
    return sorted((evaluation.clock, evaluation.metrics[objective.metric]) for evaluation in evaluations)


def _get_series_key(record: TrialRecord) -> str:
    return "error" if record.has_error else "confirm" if record.stage == "confirm" else record.origin


def _get_symbol(record: TrialRecord, axis: ScoreAxis) -> str:
    symbol = axis.get_symbol(find_valid_score(record, axis.objective))
    return f"{symbol}-open" if get_status_category(record) in ("pruned", "unfinished") else symbol


def _get_result_seconds(record: TrialRecord, objective: Objective) -> float:
    """Return the run's elapsed seconds at the trial's best evaluation, or at its error."""
    best = None if record.has_error else record.get_best_evaluation(objective)
    return best.clock if best else max((segment.end for segment in record.segments), default=0.0)


def select_time_unit(max_seconds: float) -> tuple[str, int]:
    if max_seconds > 3 * 3600:
        return "hours", 3600
    return ("minutes", 60) if max_seconds > 3 * 60 else ("seconds", 1)


def build_running_best_trace(points: Sequence[tuple[float, float]], end_time: float, axis: ScoreAxis) -> PlotlyDict:
    """Return a step line through the best score so far. `points` are (time, score) pairs, sorted by time."""
    improvements: list[tuple[float, float]] = []
    for time, score in points:
        if not improvements or axis.objective.sign * (score - improvements[-1][1]) > 0:
            improvements.append((time, score))
    improvements += [(end_time, score) for _, score in improvements[-1:]]
    return {
        "name": "best so far in the search",
        "mode": "lines",
        "x": [time for time, _ in improvements],
        "y": [axis.clip_score(score) for _, score in improvements],
        "line": {"shape": "hv", "color": colors.BLACK, "width": 1.5},
        "hoverinfo": "skip",
    }


def _build_group_boundaries(records: Sequence[TrialRecord], unit_seconds: int) -> PlotlyDict:
    """Return the layout entries for a labeled line at the start of each trial group, if there are several groups."""
    segment_starts = [(segment.start, record.group) for record in records for segment in record.segments]
    start_times: dict[TrialGroup, float] = {}
    for start, group in sorted(segment_starts, key=lambda entry: entry[0]):
        start_times.setdefault(group, start / unit_seconds)
    if len(start_times) < 2:
        return {}
    # Alternate between two offsets, so that the labels of short groups do not overlap.
    y_offsets = cycle([0, 14] if len(start_times) > 2 else [0])
    return {
        "shapes": [build_vertical_line(time) for time in start_times.values()],
        "annotations": [
            build_top_annotation(time, escape_label(group.label, 24)) | {"xanchor": "left", "yshift": next(y_offsets)}
            for group, time in start_times.items()
        ],
        "margin": {"t": 34},
    }
