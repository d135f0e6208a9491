"""The parallel coordinates chart. parallel.js draws it with line traces, because plotly's `parcoords` needs WebGL."""

from collections.abc import Sequence

from raysweep.report.html.axes import HyperparameterAxis, ScoreAxis, list_tick_values
from raysweep.report.html.charts import Chart, PlotlyDict, escape_label
from raysweep.report.html.colors import RED, SCORE_COLORS
from raysweep.report.trials import find_valid_score, list_varying_names
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import TrialRecord, exclude_confirmation

INACTIVE_POSITION = -0.1
"""The position of an inactive hyperparameter on its axis. Active values are within [0, 1]."""


def build_parallel_coordinates_chart(run: StoredRun) -> Chart | None:
    objective, space = run.objective, run.metadata.experiment.space
    records = [record for record in exclude_confirmation(run.records) if record.history or record.has_error]
    records = [record for record in records if record.stage != "select"]
    if len(records) < 2 or not space:
        return None
    varying_names = list_varying_names([record.display_config for record in records], space)
    names = [name for name in varying_names if name in records[0].config]
    scores = [find_valid_score(record, objective) for record in records]
    score_axis = ScoreAxis.from_scores(scores, objective)
    score_positions = [score_axis.to_unit(score_axis.clip_score(score)) for score in scores]
    score_ticks = [] if set(scores) == {None} else _list_unit_ticks(score_axis)
    axes = [
        *(_serialize_axis(HyperparameterAxis.from_records(name, records, space.get(name)), records) for name in names),
        *([] if run.is_one_shot else [_serialize_epochs_axis(records)]),
        {
            "title": escape_label(objective.metric, 24),
            "ticks": score_ticks + [(0, "worse")] * (0 in score_positions),
            "positions": [round(position, 4) for position in score_positions],
        },
    ]
    figure = {
        "axes": axes,
        "trials": [record.trial for record in records],
        "colors": [RED, *SCORE_COLORS],
        # Squaring the position increases the color resolution among the best scores.
        "colorIndices": [
            0 if record.has_error else 1 + round(position**2 * (len(SCORE_COLORS) - 1))
            for record, position in zip(records, score_positions, strict=True)
        ],
    }
    caption = (
        "One line per trial, ending at its best validation score: higher and darker is better"
        + (", and red lines diverged or failed." if None in scores else ".")
        + " Drag along an axis to filter by a range."
    )
    return Chart(title="Parallel coordinates", caption=caption, figure=figure, height=400)


def _list_unit_ticks(axis: ScoreAxis | HyperparameterAxis) -> list[tuple[float, str]]:
    return [(axis.to_unit(coordinate), label) for coordinate, label in axis.list_ticks()]


def _serialize_epochs_axis(records: Sequence[TrialRecord]) -> PlotlyDict:
    max_epochs = max(max(record.max_epochs, record.epochs) for record in records)
    return {
        "title": "epochs trained",
        "ticks": [(epochs / max_epochs, f"{epochs:g}") for epochs in list_tick_values(0, max_epochs)],
        "positions": [round(record.epochs / max_epochs, 4) for record in records],
    }


def _serialize_axis(axis: HyperparameterAxis, records: Sequence[TrialRecord]) -> PlotlyDict:
    coordinates = [axis.get_coordinate(record) for record in records]
    return {
        "title": axis.format_title(24),
        "ticks": _list_unit_ticks(axis) + [(INACTIVE_POSITION, "n/a")] * (None in coordinates),
        "positions": [INACTIVE_POSITION if value is None else round(axis.to_unit(value), 4) for value in coordinates],
    }
