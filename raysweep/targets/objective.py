"""The choices that depend on the loaded targets: the default metric, its direction and the logit adjustment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from raysweep.config.domains import uniform
from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment
from raysweep.config.objective import CLASS_AVERAGED_METRICS, MetricFunction, Mode, get_function_metric_name
from raysweep.config.settings import get_field_types, get_field_values
from raysweep.targets.spec import TargetSpec, compute_constant_logits

LOGIT_ADJUSTMENTS = {"balanced_accuracy": 1.0, "macro_f1": 0.5, "matthews_corrcoef": 0.5}
"""The default by metric. 1 is optimal for balanced accuracy if the model is calibrated. The others weigh precision."""
ADJUSTMENT_FIELD = "logit_adjustment"
ADJUSTMENT_SEARCH_RADIUS = 0.5


def select_default_metric(spec: TargetSpec, validation_targets: np.ndarray) -> tuple[str, list[str]]:
    """Return the metric to optimize if the user names none, and notes."""
    if spec.problem_type != "classification" or not spec.is_imbalanced:
        return spec.metric_names[0], []
    if name := _find_only_class(spec, validation_targets):
        return "accuracy", [
            f"Every validation example has the class {name!r}, so the metric is accuracy, and no other class affects "
            "the selection. Add examples of the rare classes."
        ]
    return "balanced_accuracy", [
        f"The largest class has {spec.imbalance_ratio:.3g} times the training examples of the smallest, so the metric "
        "is balanced_accuracy, the mean recall of the classes. To weight examples equally, pass --metric accuracy."
    ]


def check_metric_is_defined(spec: TargetSpec, metric_name: str, targets_by_split: Mapping[str, np.ndarray]) -> None:
    """Raise `SweepError` if the metric compares classes, but one of the splits has only one."""
    for split, targets in targets_by_split.items():
        if metric_name in CLASS_AVERAGED_METRICS and (name := _find_only_class(spec, targets)):
            raise SweepError(
                f"The metric {metric_name!r} needs two classes, but every {split} example has the class {name!r}. "
                "Add examples of the other classes, or pass --metric accuracy."
            )


def _find_only_class(spec: TargetSpec, targets: np.ndarray) -> str | None:
    return spec.classes[targets[0]] if spec.problem_type == "classification" and not np.ptp(targets) else None


def infer_mode(spec: TargetSpec, function: MetricFunction, targets: np.ndarray) -> Mode:
    """Return the direction in which `function` moves from predicting other examples' `targets` to the right ones."""
    name = get_function_metric_name(function)
    metric = spec.add_metric(function).get_metric(name)
    perfect_outputs = targets
    if not spec.is_regression:
        indicators = targets if targets.ndim > 1 else targets[:, None] == np.arange(spec.output_width)
        perfect_outputs = compute_constant_logits(spec.problem_type, indicators.astype(float))
    try:
        perfect_score = metric(perfect_outputs, targets)
        shifted_score = metric(np.roll(perfect_outputs, 1, axis=0), targets)
    except SweepError as error:
        raise SweepError(f"{error} (This call infers its direction. To skip it, pass mode='min' or 'max'.)") from error
    if perfect_score == shifted_score:
        raise SweepError(
            f"The metric function {name!r} gives right and wrong predictions the same score, so its direction is "
            "unknown. Pass mode='min' or mode='max'."
        )
    return "max" if perfect_score > shifted_score else "min"


def get_default_adjustment(spec: TargetSpec, metric_name: str) -> float:
    return LOGIT_ADJUSTMENTS.get(metric_name, 0.0) if spec.is_imbalanced else 0.0


def add_adjustment_search(experiment: Experiment[Any], default: float) -> tuple[Experiment[Any], list[str]]:
    """Search `logit_adjustment` around `default`, if the configuration has that field and leaves it unset."""
    if ADJUSTMENT_FIELD in experiment.pinned or get_field_values(experiment.space).get(ADJUSTMENT_FIELD) is not None:
        return experiment, []
    prefix = "The loss compensates for the class imbalance with logit_adjustment"
    if ADJUSTMENT_FIELD not in get_field_types(experiment.space):
        return experiment, [f"{prefix}={default:g}."]
    if experiment.searcher == "grid":  # Another dimension would multiply the number of trials.
        return experiment.with_settings({ADJUSTMENT_FIELD: default}), [f"{prefix}={default:g}."]
    low, high = default - ADJUSTMENT_SEARCH_RADIUS, default + ADJUSTMENT_SEARCH_RADIUS
    defaults = experiment.search_space.build_config(experiment.default_values | {ADJUSTMENT_FIELD: default})
    space = replace(experiment.space, **{ADJUSTMENT_FIELD: uniform(low, high, step=0.25)})
    experiment = replace(experiment, space=space, defaults=defaults if experiment.has_defaults else None)
    return experiment, [f"{prefix}, searched from {low:g} to {high:g}."]
