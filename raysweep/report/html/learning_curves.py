"""A chart of learning curves and rungs for each trial group."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from raysweep.report.confirmation import get_candidate_results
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
from raysweep.report.trials import get_status_category
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import EPOCH_TOLERANCE, TrialGroup, TrialRecord, rank_completed


@dataclass(frozen=True, kw_only=True)
class CurveSeries:
    """The trials of one legend entry."""

    label: str
    color: str
    records: Sequence[TrialRecord]
    line_width: float = 1.2
    end_symbol: str = "circle"


def build_learning_curve_charts(run: StoredRun) -> list[Chart]:
    groups = dict.fromkeys(record.group for record in run.records if record.history and not record.is_probe)
    return [] if run.is_one_shot else [_build_chart(run, group) for group in groups]


def _build_chart(run: StoredRun, group: TrialGroup) -> Chart:
    objective, metric, stage = run.objective, run.objective.metric, run.metadata.progress.find_stage(group)
    assert stage is not None
    records = [record for record in run.get_group_records(group) if record.history]
    completed = rank_completed(records, objective)
    # Extend the axis of the best scores to the early evaluations of the completed trials.
    history_scores = (evaluation.metrics[metric] for record in completed or records for evaluation in record.history)
    history_axis = ScoreAxis.from_scores(history_scores, objective)
    axis = ScoreAxis.from_scores((record.get_score(objective) for record in records), objective, [history_axis.worst])
    marker_size = get_marker_size(len(records)) - 1
    traces = []
    for series in (
        _group_by_candidate(run, records) if group.kind == "confirm" else _group_by_status(records, completed)
    ):
        if series.records:
            traces += [_build_line_trace(series, metric), _build_endpoint_trace(series, axis, marker_size)]
    lengths = {record.max_epochs for record in records}
    shared_rungs = stage.rungs[:-1] if len(lengths) == 1 else ()  # A rung is a fraction of each trial's own length.
    rung_epochs = sorted({_find_evaluation_epochs(records, rung * min(lengths)) for rung in shared_rungs})
    max_epochs = max(max(record.max_epochs, record.epochs) for record in records)
    layout = {
        "xaxis": {"title": {"text": "epochs"}, "range": [0, 1.03 * max_epochs]},
        "yaxis": axis.build_layout(f"validation {metric}"),
        "shapes": [build_vertical_line(epochs) for epochs in rung_epochs],
        "annotations": [build_top_annotation(epochs, f"rung {number}") for number, epochs in enumerate(rung_epochs, 1)],
        "margin": {"t": 22},
        "showlegend": True,
    }
    has_rungs = len(stage.rungs) > 1
    caption = "The best trials at each rung are promoted; a cross marks where a trial stopped." if has_rungs else ""
    return Chart(
        title=f"Learning curves: {group.label}",
        caption=caption + axis.describe_outliers(record.history[-1].metrics[metric] for record in records),
        figure={"data": traces, "layout": layout},
    )


def _find_evaluation_epochs(records: Sequence[TrialRecord], rung_epochs: float) -> float:
    """Return the epochs of the first evaluation at or after `rung_epochs`. A `LoopTask` can report after a rung."""
    evaluated = (evaluation.epochs for record in records for evaluation in record.history)
    return min((epochs for epochs in evaluated if epochs >= rung_epochs - EPOCH_TOLERANCE), default=rung_epochs)


def _group_by_status(records: Sequence[TrialRecord], ranking: Sequence[TrialRecord]) -> list[CurveSeries]:
    """Return a series per status category, and a separate one for the first trial of `ranking`."""
    best = ranking[:1]
    series = [
        CurveSeries(
            label=ERROR_LABEL if category == "error" else category,
            color=color,
            records=[record for record in records if record not in best and get_status_category(record) == category],
            end_symbol="x" if category in ("pruned", "error") else "circle",
        )
        for category, color in colors.STATUS_COLORS.items()
    ]
    return series + [
        CurveSeries(label=f"best: trial {record.trial}", color=colors.BLACK, records=[record], line_width=2.5)
        for record in best
    ]


def _group_by_candidate(run: StoredRun, records: Sequence[TrialRecord]) -> list[CurveSeries]:
    palette = cycle([colors.BLUE, colors.GREEN, colors.PURPLE, colors.BLACK])
    results = get_candidate_results(run)
    series = [
        CurveSeries(
            label=result.candidate.label,
            color=colors.ORANGE if result.candidate.kind == "defaults" else next(palette),
            records=result.records,
        )
        for result in results
    ]
    candidate_trials = {record.trial for result in results for record in result.records}
    other_records = [record for record in records if record.trial not in candidate_trials]
    return [CurveSeries(label="others", color=colors.GRAY, records=other_records), *series]


def _build_line_trace(series: CurveSeries, metric: str) -> PlotlyDict:
    """Return one trace in which None separates the trials. A trace per trial takes seconds to render."""
    points = [(record.trial, evaluation) for record in series.records for evaluation in (*record.history, None)]
    return {
        "mode": "lines",
        "legendgroup": escape_label(series.label),
        "showlegend": False,
        "x": [evaluation and round(evaluation.epochs, 4) for _, evaluation in points],
        "y": [evaluation and float(f"{evaluation.metrics[metric]:.6g}") for _, evaluation in points],
        "trials": [trial for trial, _ in points],
        "line": {"color": series.color, "width": series.line_width},
        "opacity": 0.8 if len(series.records) < 50 else 0.4,
    }


def _build_endpoint_trace(series: CurveSeries, axis: ScoreAxis, marker_size: int) -> PlotlyDict:
    """Return a marker at each trial's last evaluation, since a trial with one evaluation has no line."""
    evaluations = [record.history[-1] for record in series.records]
    scores = [evaluation.metrics[axis.objective.metric] for evaluation in evaluations]
    trace = build_marker_trace(
        series.label,
        series.records,
        [evaluation.epochs for evaluation in evaluations],
        [axis.clip_score(score) for score in scores],
        color=series.color,
        symbol=[series.end_symbol if axis.is_in_range(score) else axis.get_symbol(score) for score in scores],
        size=marker_size,
    )
    return trace | {"legendgroup": escape_label(series.label)}
