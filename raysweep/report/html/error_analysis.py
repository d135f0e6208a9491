"""The section that displays mistakes.json: the exported model's predictions, compared with the targets."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raysweep.report.formatting import format_list
from raysweep.report.html.charts import Chart, PlotlyDict, build_vertical_line, escape_label
from raysweep.report.html.colors import BLUE, GRAY, ORANGE, RED
from raysweep.report.html.thumbnails import Thumbnail
from raysweep.report.table import DisplayCell, DisplayRow, DisplayTable

MAX_MATRIX_CLASSES = 30
CLASS_METRICS = ("precision", "recall", "f1")

ConfusionEntries = Sequence[Sequence[int]]
"""The nonzero cells of a confusion matrix, each as (target, predicted label, count)."""


@dataclass(frozen=True, kw_only=True)
class GalleryItem:
    name: str
    thumbnail: Thumbnail | None
    """None if the example is not an image."""
    target: str
    prediction: str | None = None


@dataclass(frozen=True, kw_only=True)
class ErrorAnalysisSection:
    split: str
    chart: Chart
    residual_chart: Chart | None = None
    class_table: DisplayTable | None = None
    samples: Sequence[GalleryItem] = ()
    errors: Sequence[GalleryItem] = ()
    errors_title: str = "Most confident errors"
    errors_caption: str

    @property
    def thumbnails(self) -> list[Thumbnail]:
        return [item.thumbnail for item in (*self.errors, *self.samples) if item.thumbnail]


def build_error_analysis_section(analysis: Mapping[str, Any]) -> ErrorAnalysisSection:
    """`analysis` is the content of mistakes.json, whose keys depend on the problem type."""
    if "classes" not in analysis:
        return _build_regression_section(analysis)
    if "label_counts" in analysis:
        return _build_multilabel_section(analysis)
    classes = analysis["classes"]
    return ErrorAnalysisSection(
        split=analysis["split"],
        chart=_build_confusion_chart(classes, analysis["confusion"]),
        class_table=_build_class_table(classes, analysis["per_class"]),
        samples=[_build_item(item, classes[item["label"]]) for item in analysis["samples"] if item["jpeg"]],
        errors=[
            _build_item(item, classes[item["label"]], f"{classes[item['predicted']]}, {item['probability']:.0%}")
            for item in analysis["mistakes"]
        ],
        errors_caption="The misclassified examples with the highest probability, each with its true class first.",
    )


def _build_multilabel_section(analysis: Mapping[str, Any]) -> ErrorAnalysisSection:
    classes = analysis["classes"]

    def format_labels(labels: Sequence[int]) -> str:
        return format_list([classes[label] for label in labels]) or "no label"

    return ErrorAnalysisSection(
        split=analysis["split"],
        chart=_build_label_chart(classes, analysis["label_counts"]),
        class_table=_build_class_table(classes, analysis["per_class"]),
        errors=[
            _build_item(item, format_labels(item["labels"]), format_labels(item["predicted"]))
            for item in analysis["mistakes"]
        ],
        errors_caption="The examples with the most confidently wrong label, each with its true labels first.",
    )


def _build_regression_section(analysis: Mapping[str, Any]) -> ErrorAnalysisSection:
    return ErrorAnalysisSection(
        split=analysis["split"],
        chart=_build_regression_chart(analysis["targets"], analysis["predictions"]),
        residual_chart=_build_residual_chart(analysis["targets"], analysis["predictions"]),
        errors=[
            _build_item(item, f"{item['target']:.5g}", f"{item['predicted']:.5g}")
            for item in analysis.get("mistakes", ())
        ],
        errors_title="Largest errors",
        errors_caption="The examples with the largest absolute error, each with its target first.",
    )


def _build_item(example: Mapping[str, Any], target: str, prediction: str | None = None) -> GalleryItem:
    thumbnail = Thumbnail(base64.b64decode(example["jpeg"])) if example["jpeg"] else None
    return GalleryItem(name=example["name"], thumbnail=thumbnail, target=target, prediction=prediction)


def _build_label_chart(classes: Sequence[str], counts: Mapping[str, list[int]]) -> Chart:
    """Return a stacked bar per label, for the labels with the most errors."""
    error_counts = list(map(sum, zip(counts["false_negatives"], counts["false_positives"], strict=True)))
    labels = sorted(range(len(classes)), key=lambda label: -error_counts[label])[:MAX_MATRIX_CLASSES]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": key.replace("_", " "),
            "x": [counts[key][label] for label in labels],
            "y": list(range(len(labels))),
            "marker": {"color": color},
            "hovertemplate": f"%{{x}} {key.replace('_', ' ')}<extra></extra>",
        }
        for key, color in {"true_positives": BLUE, "false_negatives": ORANGE, "false_positives": RED}.items()
    ]
    layout = {
        "barmode": "stack",
        "legend": {"traceorder": "normal"},
        "xaxis": {"title": {"text": "examples"}},
        "yaxis": _build_class_axis("label", [classes[label] for label in labels]) | {"autorange": "reversed"},
    }
    selection = f" The {len(labels)} of {len(classes):,} labels with the most errors." * (len(labels) < len(classes))
    return Chart(
        title="Errors by label",
        caption=f"A label is predicted if its probability exceeds 0.5.{selection}",
        figure={"data": traces, "layout": layout},
        height=min(220 + 18 * len(labels), 680),
    )


def _build_residual_chart(targets: list[float], predictions: list[float]) -> Chart:
    trace = {
        "type": "histogram",
        "x": [prediction - target for target, prediction in zip(targets, predictions, strict=True)],
        "marker": {"color": BLUE},
        "hovertemplate": "%{y} with an error of %{x}<extra></extra>",
    }
    layout = {
        "xaxis": {"title": {"text": "predicted - target"}},
        "yaxis": {"title": {"text": "examples"}},
        "shapes": [build_vertical_line(0) | {"layer": "above"}],
        "bargap": 0.05,
        "showlegend": False,
    }
    return Chart(
        title="Distribution of errors",
        caption="Right of the dotted line, the prediction is too high.",
        figure={"data": [trace], "layout": layout},
        height=420,
    )


def _build_regression_chart(targets: list[float], predictions: list[float]) -> Chart:
    bounds = [min(targets), max(targets)]
    identity_trace = {
        "mode": "lines",
        "x": bounds,
        "y": bounds,
        "line": {"color": GRAY, "dash": "dot", "width": 1},
        "hoverinfo": "skip",
    }
    marker_trace = {
        "mode": "markers",
        "x": targets,
        "y": predictions,
        "marker": {"color": BLUE, "opacity": 0.6},
        "hovertemplate": "target %{x:.5~g}<br>predicted %{y:.5~g}<extra></extra>",
    }
    layout = {"xaxis": {"title": {"text": "target"}}, "yaxis": {"title": {"text": "predicted"}}, "showlegend": False}
    return Chart(
        title="Predictions against targets",
        caption="On the dotted line, the prediction equals the target.",
        figure={"data": [identity_trace, marker_trace], "layout": layout},
        height=420,
    )


def _build_class_table(classes: Sequence[str], per_class: Mapping[str, list[float]]) -> DisplayTable:
    """Return a row per class, sorted by ascending F1. Classes without examples are last and have no scores."""
    support = per_class["support"]
    rows = []
    for label in sorted(range(len(classes)), key=lambda label: (not support[label], per_class["f1"][label])):
        scores = [per_class[name][label] for name in CLASS_METRICS]
        cells = [DisplayCell(f"{score:.1%}", score) if support[label] else DisplayCell("") for score in scores]
        rows.append(DisplayRow([DisplayCell(classes[label]), *cells, DisplayCell.from_value(int(support[label]))]))
    return DisplayTable(["class", *CLASS_METRICS, "examples"], rows)


def _select_confused_labels(confusion: ConfusionEntries) -> list[int]:
    """Return the target and predicted labels of the largest off-diagonal entries, up to `MAX_MATRIX_CLASSES`."""
    entries = sorted(confusion, key=lambda entry: (entry[0] == entry[1], -entry[2]))
    return sorted(list(dict.fromkeys(label for entry in entries for label in entry[:2]))[:MAX_MATRIX_CLASSES])


def _build_confusion_chart(classes: Sequence[str], confusion: ConfusionEntries) -> Chart:
    is_truncated = len(classes) > MAX_MATRIX_CLASSES
    labels = _select_confused_labels(confusion) if is_truncated else range(len(classes))
    index_by_label = {label: index for index, label in enumerate(labels)}
    row_names = [classes[label] for label in labels]
    column_names = row_names + ["any other"] * is_truncated
    counts: Counter[tuple[int, int]] = Counter()
    for target, predicted, count in confusion:
        if target in index_by_label:
            counts[index_by_label[target], index_by_label.get(predicted, len(labels))] += count

    def build_heatmap(color_scale: tuple[str, str], *, is_diagonal: bool) -> PlotlyDict:
        matrix = [
            [counts[y, x] if (x == y) == is_diagonal and counts[y, x] else None for x in range(len(column_names))]
            for y in range(len(row_names))
        ]
        return {
            "type": "heatmap",
            "z": matrix,
            "zmin": 0,
            "zmax": max([3, *(count for row in matrix for count in row if count)]),
            "text": [[str(count or "") for count in row] for row in matrix],
            "texttemplate": "%{text}",
            "textfont": {"size": 11 if len(row_names) <= 20 else 9},
            "hovertext": [
                [
                    f"{count} of {escape_label(row_name)} predicted as {escape_label(column_name)}" if count else ""
                    for column_name, count in zip(column_names, row, strict=True)
                ]
                for row_name, row in zip(row_names, matrix, strict=True)
            ],
            "hoverinfo": "text",
            "hoverongaps": False,
            "colorscale": list(enumerate(color_scale)),
            "showscale": False,
            "xgap": 1,
            "ygap": 1,
        }

    # On one color scale with the diagonal, the much smaller off-diagonal counts would be indistinguishable.
    traces = [build_heatmap(("#dce8fa", BLUE), is_diagonal=True), build_heatmap(("#fdeceb", RED), is_diagonal=False)]
    layout = {
        "xaxis": _build_class_axis("predicted", column_names) | {"tickangle": -45 if len(column_names) > 5 else "auto"},
        "yaxis": _build_class_axis("true class", row_names) | {"autorange": "reversed"},
    }
    caption = f"The {len(labels)} most confused of {len(classes):,} classes." if is_truncated else "Counts of examples."
    return Chart(
        title="Confusion matrix",
        caption=caption,
        figure={"data": traces, "layout": layout},
        height=min(240 + 18 * len(row_names), 680),
    )


def _build_class_axis(title: str, class_names: Sequence[str]) -> PlotlyDict:
    return {
        "title": {"text": title},
        "tickvals": list(range(len(class_names))),
        "ticktext": [escape_label(name, 20) for name in class_names],
        "tickfont": {"size": 11},
        "ticks": "",
        "ticklabeloverflow": "allow",
    }
