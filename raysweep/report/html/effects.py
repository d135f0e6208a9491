"""The effects of the hyperparameters within a trial group: importance, slice and contour charts at a common rung."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from raysweep.report.formatting import format_count, format_value
from raysweep.report.html import colors
from raysweep.report.html.axes import HyperparameterAxis, ScoreAxis
from raysweep.report.html.charts import Chart, build_marker_trace, escape_label, get_marker_size
from raysweep.report.importance import (
    MIN_IMPORTANCE_TRIALS,
    HyperparameterEffect,
    ImportanceResult,
    build_rung_sample,
    compute_importance,
    is_ordered,
)
from raysweep.report.trials import get_status_category
from raysweep.storage.metadata import StageMetadata
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import SEARCH_GROUP, TrialRecord

MIN_SLICE_TRIALS = 3
MAX_CONTOUR_HYPERPARAMETERS = 3
CONTOUR_GRID_SIZE = 33
STATUS_CAPTIONS = {
    "completed": "Blue: completed.",
    "pruned": "Gray: pruned.",
    "unfinished": "Orange: unfinished.",
    "error": "Red crosses: diverged or failed.",
}


@dataclass(frozen=True, kw_only=True)
class EffectsSection:
    title: str
    description: str
    warning: str | None
    importance_chart: Chart | None
    slices_caption: str
    slice_charts: list[Chart]
    contour_charts: list[Chart]


@dataclass(frozen=True, kw_only=True)
class PlottedScores:
    """The scores of a `RungSample`, with their axis."""

    records: list[TrialRecord]
    scores: list[float | None]
    axis: ScoreAxis
    rung_label: str

    def format_hover_notes(self, indices: Iterable[int]) -> list[str]:
        scores, objective = (self.scores[index] for index in indices), self.axis.objective
        return ["" if score is None else f"{self.rung_label}: {objective.format_score(score)}" for score in scores]


def build_effects_sections(run: StoredRun) -> list[EffectsSection]:
    """Return a section for each group before the confirmation that has at least `MIN_SLICE_TRIALS` trials."""
    stages = [stage for stage in run.metadata.progress.stages if stage.group.kind != "confirm"]
    return [section for stage in stages if (section := _build_section(run, stage))]


def _build_section(run: StoredRun, stage: StageMetadata) -> EffectsSection | None:
    objective, space = run.objective, stage.space
    sample = build_rung_sample(run.get_group_records(stage.group), objective, stage.rungs)
    scores = [metrics[objective.metric] if metrics else None for metrics in sample.metrics]
    if not space or len(scores) < MIN_SLICE_TRIALS or set(scores) == {None}:
        return None
    plotted = PlottedScores(
        records=sample.records,
        scores=scores,
        axis=ScoreAxis.from_scores(scores, objective),
        rung_label="at full length" if sample.fraction == 1 else f"at rung {stage.rungs.index(sample.fraction) + 1}",
    )
    importance = compute_importance(sample, space, objective) if len(space) > 1 else None
    warning = importance.warning if importance else None
    if len(space) > 1 and len(scores) < MIN_IMPORTANCE_TRIALS:
        warning = f"{len(scores)} trials are too few to estimate importance."
    ranked_names = [effect.name for effect in importance.effects] if importance else []
    axes = {
        name: HyperparameterAxis.from_records(name, sample.records, space[name])
        for name in dict.fromkeys([*ranked_names, *space])
    }
    contour_axes = [axes[name] for name in ranked_names if is_ordered(space[name])][:MAX_CONTOUR_HYPERPARAMETERS]
    categories = set(map(get_status_category, sample.records))
    status_caption = " ".join(caption for category, caption in STATUS_CAPTIONS.items() if category in categories)
    group_name = "the search" if stage.group == SEARCH_GROUP else f"“{stage.group.label}”"
    return EffectsSection(
        title=f"Hyperparameter effects in {group_name}",
        description=_describe_comparison(plotted, sample.fraction),
        warning=warning,
        importance_chart=_build_importance_chart(importance, plotted.rung_label) if importance else None,
        slices_caption=status_caption + plotted.axis.describe_outliers(scores),
        slice_charts=[chart for axis in axes.values() if (chart := _build_slice_chart(plotted, axis))],
        contour_charts=[
            chart for pair in combinations(contour_axes, 2) if (chart := _build_contour_chart(plotted, *pair))
        ],
    )


def _describe_comparison(plotted: PlottedScores, rung_fraction: float) -> str:
    description = f"All {format_count(len(plotted.scores), 'trial')} are compared {plotted.rung_label}"
    if rung_fraction < 1:
        description += f", after {rung_fraction:.0%} of training, so that pruned trials are comparable"
        description += ". This favors configurations that converge quickly"
    return description + (". Diverged and failed trials are ranked last." if None in plotted.scores else ".")


def _get_bar_style(effect: HyperparameterEffect) -> tuple[str, str]:
    """Return the label and the color that show the direction of `effect`."""
    if effect.correlation is None:
        best_value = escape_label(format_value(effect.best_value) or None, 24)
        return f"categorical; best mean rank: {best_value}", colors.DARK_GRAY
    correlation = f"correlation {effect.correlation:+z.2f}"
    if not effect.is_significant:
        return f"{correlation}: not significant", colors.GRAY
    if effect.correlation > 0:
        return f"{correlation}: higher scored better", colors.BLUE
    return f"{correlation}: lower scored better", colors.ORANGE


def _build_importance_chart(result: ImportanceResult, rung_label: str) -> Chart:
    importances = [effect.importance for effect in result.effects]
    bar_indices = list(range(len(result.effects)))
    labels, bar_colors = zip(*map(_get_bar_style, result.effects), strict=True)
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": importances,
        "y": bar_indices,
        "marker": {"color": bar_colors},
        "hoverinfo": "skip",
        "text": [f"<b>{importance:.0%}</b>   {label}" for importance, label in zip(importances, labels, strict=True)],
        "textposition": "outside",
        "cliponaxis": False,
        "constraintext": "none",
    }
    layout = {
        "xaxis": {"visible": False, "range": [0, max(importances) or 1], "fixedrange": True},
        "yaxis": {
            "tickvals": bar_indices,
            "ticktext": [escape_label(effect.name, 40) + " " for effect in result.effects],
            "autorange": "reversed",
            "showgrid": False,
            "fixedrange": True,
        },
        "margin": {"r": 350, "t": 4, "b": 4},
        "bargap": 0.35,
    }
    caption = (
        "Normalized permutation importance in a random forest that predicts each trial's rank (out-of-bag R² "
        f"{result.r_squared:.2f}). The Spearman correlation is positive if higher values scored better, and can be "
        "near zero if the optimum is in the middle of the range."
    )
    return Chart(
        title=f"Importance {rung_label}",
        caption=caption,
        figure={"data": [trace], "layout": layout},
        height=12 + 34 * len(bar_indices),
    )


def _build_slice_chart(plotted: PlottedScores, x_axis: HyperparameterAxis) -> Chart | None:
    records, score_axis = plotted.records, plotted.axis
    coordinates = [x_axis.get_coordinate(record) for record in records]
    traces = []
    for category, color in colors.STATUS_COLORS.items():
        indices = [
            index
            for index, record in enumerate(records)
            if get_status_category(record) == category and coordinates[index] is not None
        ]
        if not indices:
            continue
        trace = build_marker_trace(
            category,
            [records[index] for index in indices],
            [coordinates[index] for index in indices],
            [score_axis.clip_score(plotted.scores[index]) for index in indices],
            color=color,
            symbol=[score_axis.get_symbol(plotted.scores[index]) for index in indices],
            size=get_marker_size(len(records)),
            opacity=0.85,
        )
        traces.append(trace | {"notes": plotted.format_hover_notes(indices)})
    layout = {
        "xaxis": x_axis.build_layout(),
        "yaxis": score_axis.build_layout(f"{score_axis.objective.metric} {plotted.rung_label}"),
        "showlegend": False,
    }
    return Chart(figure={"data": traces, "layout": layout}, height=260) if traces else None


def _build_contour_chart(
    plotted: PlottedScores, x_axis: HyperparameterAxis, y_axis: HyperparameterAxis
) -> Chart | None:
    records, score_axis = plotted.records, plotted.axis
    coordinates = {
        index: (x, y)
        for index, record in enumerate(records)
        if (x := x_axis.get_coordinate(record)) is not None and (y := y_axis.get_coordinate(record)) is not None
    }
    if len(coordinates) < MIN_IMPORTANCE_TRIALS:
        return None
    indices, grid = list(coordinates), np.linspace(0, 1, CONTOUR_GRID_SIZE)
    points = [(x_axis.to_unit(x), y_axis.to_unit(y)) for x, y in coordinates.values()]
    # Gaussian kernel regression stays within the range of the scores, whereas interpolating noisy scores overshoots.
    category_bandwidths = [0.4 / axis.high for axis in (x_axis, y_axis) if axis.categories]
    bandwidth = max(0.4 * len(points) ** (-1 / 3), *category_bandwidths, 0.06)
    squared_distances = cdist(np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2), points, "sqeuclidean")
    weights = softmax(-squared_distances / (2 * bandwidth**2), axis=1)
    surface = weights @ [score_axis.clip_score(plotted.scores[index]) for index in indices]
    palette = colors.SCORE_COLORS[:: score_axis.objective.sign]
    contour_trace = {
        "type": "contour",
        "x": x_axis.from_unit(grid).tolist(),
        "y": y_axis.from_unit(grid).tolist(),
        "z": surface.reshape(CONTOUR_GRID_SIZE, -1).tolist(),
        "colorscale": [(index / (len(palette) - 1), color) for index, color in enumerate(palette)],
        "line": {"width": 0.5, "color": "rgba(255,255,255,0.5)"},
        # All pairs use the same color range, so that a pair without an effect has a uniform color.
        "zmin": min(score_axis.clip_coordinate, score_axis.best),
        "zmax": max(score_axis.clip_coordinate, score_axis.best),
        "ncontours": 16,
        "colorbar": {"thickness": 8, "outlinewidth": 0, "xpad": 2, "tickformat": score_axis.tick_format, "nticks": 6},
        "hoverinfo": "skip",
    }
    marker_trace = build_marker_trace(
        "trials",
        [records[index] for index in indices],
        *zip(*coordinates.values(), strict=True),
        color="white",
        line={"color": colors.BLACK, "width": 1},
        size=get_marker_size(len(records)) - 2,
        symbol=["x" if records[index].has_error else "circle" for index in indices],
    ) | {"notes": plotted.format_hover_notes(indices)}
    layout = {"xaxis": x_axis.build_layout(margin=0), "yaxis": y_axis.build_layout(margin=0), "showlegend": False}
    return Chart(figure={"data": [contour_trace, marker_trace], "layout": layout}, height=300)
