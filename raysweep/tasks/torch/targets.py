"""The problem type and the classes of a user's PyTorch datasets."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from raysweep.config.errors import SweepError
from raysweep.config.objective import ProblemType
from raysweep.targets.spec import TargetSpec


def build_target_spec(
    targets_by_split: Mapping[str, np.ndarray], problem_type: ProblemType | None, class_names: Sequence[str] | None
) -> tuple[TargetSpec, list[str]]:
    """Return the spec, without statistics, and notes. Raise `SweepError` if a target doesn't fit the problem type."""
    if not all(np.isfinite(targets).all() for targets in targets_by_split.values()):
        raise SweepError("Some targets are NaN or infinite. Remove those examples.")
    train_targets, notes = targets_by_split["train"], []
    if problem_type is None:
        problem_type, reason = _infer_problem_type(train_targets)
        if reason:
            notes.append(f"The problem type is {problem_type}, because {reason}. To change it, set problem_type.")
    if problem_type == "regression":
        return TargetSpec(problem_type=problem_type), notes

    class_count = train_targets.shape[1] if train_targets.ndim > 1 else int(train_targets.max()) + 1
    classes = tuple(map(str, range(class_count) if class_names is None else class_names))
    for split, targets in targets_by_split.items():
        if problem_type == "multilabel" or targets.ndim > 1:
            _check_indicators(split, targets, problem_type, len(classes))
        elif invalid_labels := set(np.unique(targets).tolist()) - set(range(len(classes))):
            raise SweepError(
                f"The {split} split has label {min(invalid_labels)}, but the classes are 0 to {len(classes) - 1}."
            )
    return TargetSpec(problem_type=problem_type, classes=classes), notes


def encode_batch_targets(spec: TargetSpec, targets: Tensor) -> Tensor:
    """Return class indices as int64, and label vectors and values as float32."""
    if spec.problem_type != "classification":
        return targets.float()
    return targets.long() if targets.ndim == 1 else targets.float().argmax(1)


def _infer_problem_type(targets: np.ndarray) -> tuple[ProblemType, str | None]:
    if targets.ndim == 1 and targets.dtype.kind in "iub":
        return "classification", None
    if _are_indicators(targets):
        if (targets.sum(axis=1) == 1).all():
            return "classification", "the targets are one-hot vectors"
        return "multilabel", "the targets are vectors of 0 and 1"
    are_probabilities = targets.ndim == 2 and targets.shape[1] > 1 and np.allclose(targets.sum(axis=1), 1)
    if (targets % 1).any() and not are_probabilities:
        return "regression", "the targets are not integers"
    raise SweepError(
        f"Can't infer the problem type from {targets.dtype} targets of shape {targets.shape}. Use integer class "
        "indices, or set problem_type to 'classification', 'multilabel' or 'regression'."
    )


def _are_indicators(targets: np.ndarray) -> bool:
    return targets.ndim == 2 and targets.shape[1] > 1 and bool(np.isin(targets, (0, 1)).all())


def _check_indicators(split: str, targets: np.ndarray, problem_type: ProblemType, class_count: int) -> None:
    is_valid = _are_indicators(targets) and targets.shape[1] == class_count
    expected = f"a vector with a 0 or 1 for each of the {class_count} classes"
    if problem_type == "classification":
        is_valid, expected = is_valid and (targets.sum(axis=1) == 1).all(), "a class index or a one-hot vector"
    if not is_valid:
        raise SweepError(f"With problem_type={problem_type}, each {split} target must be {expected}.")
