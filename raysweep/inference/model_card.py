"""The README of an exported model."""

import json
import re
from dataclasses import dataclass
from typing import Any

from raysweep.report.formatting import SELECTION_NOTE, format_exported_model, format_headline_uncertainty
from raysweep.storage.metadata import RunMetadata
from raysweep.storage.summary import RunSummary


@dataclass(frozen=True, kw_only=True)
class RefitDetails:
    example_count: int
    stop_epochs: float
    temperature: float


def format_model_card(metadata: RunMetadata, summary: RunSummary, temperature: float) -> str:
    best, test = summary.best, summary.best.test or {}
    rows = [
        f"| {name} | {value:.4g} | {f'{test[name]:.4g}' if name in test else 'not measured'} |"
        for name, value in best.validation.items()
    ]
    weights = "the mean of those of each" if best.averaged_trials else "those of the"
    sections = [
        f"# {format_exported_model(best).capitalize()} of a raysweep run",
        summary.verdict,
        f"## Scores\n\nThe weights are {weights} trial's best validation {summary.metric}."
        if metadata.experiment.task_type != "LoopTask"
        else "## Scores\n\nThe trial's code wrote these files. The validation scores are those of its best report.",
        "\n".join(["| Metric | Validation (used for selection) | Test |", "|---|---|---|", *rows]),
        *_format_calibration(temperature, "on the validation split. Only the test scores above include this step"),
        *_format_settings(metadata, summary, {}),
    ]
    return "\n\n".join(sections) + "\n"


def format_refit_card(metadata: RunMetadata, summary: RunSummary, details: RefitDetails) -> str:
    headline, objective = summary.headline, metadata.experiment.objective
    caveat = "" if headline.split == "test" else f" Validation was {SELECTION_NOTE}, so it is optimistic."
    overrides = {"examples": {"train": details.example_count}, "trained_epochs": details.stop_epochs}
    sections = [
        f"# Refit of trial {summary.best.trial} of a raysweep run",
        f"The winning configuration, trained on all {details.example_count:,} labeled examples: those of "
        f"{', '.join(metadata.data.sizes)}.",
        "## Score",
        "**This model was not evaluated, because no labeled data is left. Its score is the sweep's estimate**, "
        f"from the same configuration without the held-out examples: {headline.split} "
        f"{summary.metric} {objective.format_score(headline.mean)} "
        f"({format_headline_uncertainty(headline, objective)}).{caveat}",
        "Don't score it on the run's validation or test examples, which it was trained on.",
        *_format_calibration(details.temperature, "for the sweep's model, on the validation split"),
        *_format_settings(metadata, summary, overrides),
        "Then run `raysweep refit RUN`.",
    ]
    return "\n\n".join(sections) + "\n"


def _format_calibration(temperature: float, origin: str) -> list[str]:
    if temperature == 1:
        return []
    return [
        "## Calibration",
        f"The output layer is divided by a temperature of {temperature:.3g}, which changes the probabilities but no "
        f"label. It was fitted {origin}.",
    ]


def _format_settings(metadata: RunMetadata, summary: RunSummary, overrides: dict[str, Any]) -> list[str]:
    best, experiment = summary.best, metadata.experiment
    settings = {
        "experiment": experiment.name,
        "task": {"type": experiment.task_type} | experiment.task_settings,
        "data": experiment.data,
        "examples": metadata.example_counts,
        "hyperparameters": best.config,
        "epochs": best.epochs,
        "seed": best.seed,
    }
    return [
        "## Settings",
        _format_code_block(json.dumps(settings | overrides, indent=2, ensure_ascii=False), "json"),
        "## Reproducing it",
        _format_code_block(metadata.command, "sh" if metadata.command.startswith("raysweep ") else "python"),
    ]


def _format_code_block(text: str, language: str) -> str:
    """Return a Markdown code block whose fence is longer than any run of backticks in `text`."""
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
