"""scikit-learn's gradient boosting on encoded rows, as a baseline."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from raysweep.data.tables.dataset import TableData
from raysweep.data.tables.encoding import NO_CATEGORY
from raysweep.targets.spec import compute_constant_logits

MAX_ITERATIONS = 500
MAX_CATEGORIES = 255
"""scikit-learn's limit per feature."""


def predict_with_gradient_boosting(data: TableData) -> dict[str, np.ndarray]:
    """Fit on train, stopping early on validation. Return the logits or the values of each held-out split."""
    matrix = _build_feature_matrix(data)
    held_out_rows = np.concatenate([rows for split, rows in data.splits.items() if split != "train"])
    train_rows, validation_rows = data.splits["train"], data.splits["validation"]
    spec = data.target_spec

    def fit_and_predict(targets: np.ndarray) -> np.ndarray:
        estimator_class = HistGradientBoostingRegressor if spec.is_regression else HistGradientBoostingClassifier
        estimator = estimator_class(
            max_iter=MAX_ITERATIONS,
            early_stopping=True,
            categorical_features=[feature.column.kind == "category" for feature in data.features],
            random_state=0,
        )
        estimator.fit(
            matrix[train_rows], targets[train_rows], X_val=matrix[validation_rows], y_val=targets[validation_rows]
        )
        predict = estimator.predict if spec.is_regression else estimator.decision_function
        return np.asarray(predict(matrix[held_out_rows]))

    outputs = np.zeros(len(matrix) if spec.is_regression else (len(matrix), spec.output_width))
    if spec.is_regression:
        # Early stopping has an absolute tolerance, so the target is standardized.
        outputs[held_out_rows] = fit_and_predict((data.targets - spec.mean) / spec.scale) * spec.scale + spec.mean
    elif spec.problem_type == "multilabel":
        outputs[:] = compute_constant_logits("multilabel", np.array(spec.frequencies))
        for label in np.flatnonzero(np.ptp(data.targets[train_rows], axis=0)):
            outputs[held_out_rows, label] = fit_and_predict(data.targets[:, label])
    elif spec.output_width == 2:
        outputs[held_out_rows, 1] = fit_and_predict(data.targets)
    else:
        outputs[held_out_rows] = fit_and_predict(data.targets)
    return {split: outputs[rows] for split, rows in data.splits.items() if split != "train"}


def _build_feature_matrix(data: TableData) -> np.ndarray:
    """Return numbers and category codes, with NaN for an empty number and for a rare or unknown category."""
    matrix = data.numbers.astype(np.float64)
    for index, feature in enumerate(data.features):
        codes = data.codes[:, index]
        if feature.column.kind != "category":
            is_empty = codes != NO_CATEGORY
            # scikit-learn can't bin a column that has only NaN in train.
            matrix[is_empty, index] = 0 if is_empty[data.splits["train"]].all() else np.nan
            continue
        train_codes, counts = np.unique(codes[data.splits["train"]], return_counts=True)
        frequent_codes = train_codes[np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]]
        matrix[:, index] = np.where(np.isin(codes, frequent_codes), codes, np.nan)
    return matrix
