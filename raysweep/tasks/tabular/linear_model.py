"""Ridge or logistic regression on encoded rows: a baseline, and the transformer's linear path."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import log_loss

from raysweep.data.tables.dataset import TableData
from raysweep.data.tables.encoding import NO_CATEGORY, count_codes
from raysweep.targets.spec import compute_constant_logits

ALPHAS = np.logspace(-3, 5, 17)
MAX_DECOMPOSITION_COST = 4e9
"""Leave-one-out validation decomposes the design matrix, at a cost of rows * columns * min(rows, columns)."""
HOLDOUT_INTERVAL = 5
LOGISTIC_PENALTIES = np.logspace(3, -3, 13)
MAX_CROSS_VALIDATION_COST = 1e6
"""Above this many rows * features * classes, the penalty of logistic regression is selected on one fold."""
MAX_LOGISTIC_ITERATIONS = 200

DesignMatrix: TypeAlias = np.ndarray | sparse.csr_array
Coefficients = tuple[np.ndarray, np.ndarray]
"""The weights [columns] and the intercept. For a classifier, both have a last axis of classes."""


@dataclass(frozen=True, kw_only=True)
class LinearModel:
    name: str
    number_weights: np.ndarray
    code_weights: np.ndarray
    intercept: np.ndarray
    penalties: Sequence[float]
    """The penalty of the logistic regression or, for multi-label, of each one. Empty for ridge regression."""

    def predict_outputs(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        code_sums = sum(self.code_weights[feature_codes] for feature_codes in codes.T)
        return np.asarray(numbers @ self.number_weights + code_sums + self.intercept)


def fit_linear_model(data: TableData, penalties: Sequence[float] = ()) -> LinearModel:
    """Fit on the training rows. Without the `penalties` of an earlier fit, select them by cross-validation."""
    spec, matrix, targets = data.target_spec, _build_design_matrix(data), data.targets[data.splits["train"]]
    if spec.is_regression:
        weights, intercept = _fit_ridge(matrix, targets - spec.mean)
        intercept = intercept + spec.mean
    else:
        is_large = len(targets) * len(data.features) * spec.output_width > MAX_CROSS_VALIDATION_COST
        fold_count = 1 if is_large else HOLDOUT_INTERVAL
        # On separable classes, weak penalties converge slowly. Cross-validation scores the unconverged fit.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            penalties = penalties or [
                _select_penalty(matrix, labels, fold_count) for labels in np.atleast_2d(targets.T)
            ]
            if spec.problem_type == "multilabel":
                weights, intercept = _fit_labels(matrix, targets, penalties)
            else:
                weights, intercept = _fit_classes(matrix, targets, penalties[0])
    number_weights, code_weights = np.split(weights, [len(data.features)])
    return LinearModel(
        name="ridge regression" if spec.is_regression else "logistic regression",
        number_weights=number_weights,
        code_weights=np.insert(code_weights, NO_CATEGORY, 0.0, axis=0),
        intercept=np.asarray(intercept),
        penalties=penalties,
    )


def _build_design_matrix(data: TableData) -> DesignMatrix:
    """Return the training rows' numbers and one-hot codes. The matrix is sparse if there are codes."""
    train_rows = data.splits["train"]
    numbers, codes = data.numbers[train_rows].astype(np.float64), data.codes[train_rows]
    has_category = codes != NO_CATEGORY
    if not has_category.any():
        return numbers
    coordinates = (has_category.nonzero()[0], codes[has_category] - 1)
    shape = (len(train_rows), count_codes(data.features) - 1)
    one_hot = sparse.csr_array((np.ones(has_category.sum()), coordinates), shape=shape)
    return sparse.hstack([sparse.csr_array(numbers), one_hot], format="csr")


def _fit_ridge(matrix: DesignMatrix, targets: np.ndarray) -> Coefficients:
    if sparse.issparse(matrix) and math.prod(matrix.shape) * min(matrix.shape) > MAX_DECOMPOSITION_COST:
        estimator = _fit_iteratively(matrix, targets)
    else:
        estimator = RidgeCV(alphas=ALPHAS).fit(matrix, targets)
    return estimator.coef_, estimator.intercept_


def _select_penalty(matrix: DesignMatrix, labels: np.ndarray, fold_count: int) -> float:
    """Return the penalty of logistic regression with the lowest loss on the first `fold_count` folds."""
    # The folds are stratified. The first row of each class is in none, so that every fit has every class.
    folds = np.argsort(np.argsort(labels, kind="stable")) % HOLDOUT_INTERVAL
    classes, first_rows = np.unique(labels, return_index=True)
    folds[first_rows] = -1
    estimators = {
        fold: LogisticRegression(max_iter=MAX_LOGISTIC_ITERATIONS, warm_start=True)
        for fold in range(fold_count)
        if fold in folds
    }
    if not estimators or len(classes) < 2:
        return 1.0
    losses: dict[float, float] = {}
    for penalty in LOGISTIC_PENALTIES:
        losses[penalty] = 0.0
        for fold, estimator in estimators.items():
            is_holdout = folds == fold
            estimator.set_params(C=1 / penalty).fit(matrix[~is_holdout], labels[~is_holdout])
            probabilities = estimator.predict_proba(matrix[is_holdout])
            losses[penalty] += log_loss(labels[is_holdout], probabilities, labels=classes, normalize=False)
        if losses[penalty] > 1.01 * min(losses.values()):
            break
    return min(losses, key=losses.__getitem__)


def _fit_classes(matrix: DesignMatrix, labels: np.ndarray, penalty: float) -> Coefficients:
    """Fit multinomial logistic regression. Every class index up to the largest must occur in `labels`."""
    estimator = LogisticRegression(C=1 / penalty, max_iter=MAX_LOGISTIC_ITERATIONS).fit(matrix, labels)
    factors = np.array([-0.5, 0.5]) if labels.max() == 1 else 1  # scikit-learn has one logit for two classes.
    return estimator.coef_.T * factors, estimator.intercept_ * factors


def _fit_labels(matrix: DesignMatrix, indicators: np.ndarray, penalties: Sequence[float]) -> Coefficients:
    """Fit one logistic regression per label. A label that is constant gets only an intercept."""
    weights = np.zeros((matrix.shape[1], indicators.shape[1]))
    intercept = compute_constant_logits("multilabel", indicators.mean(axis=0))
    for label in np.flatnonzero(np.ptp(indicators, axis=0)).tolist():
        class_weights, class_intercepts = _fit_classes(matrix, indicators[:, label], penalties[label])
        weights[:, label], intercept[label] = class_weights @ [-1, 1], class_intercepts @ [-1, 1]
    return weights, intercept


def _fit_iteratively(design_matrix: sparse.csr_array, targets: np.ndarray) -> Ridge:
    """Fit by conjugate gradients, selecting the penalty on every `HOLDOUT_INTERVAL`th row."""
    is_holdout = np.arange(len(targets)) % HOLDOUT_INTERVAL == 0
    fit_matrix, holdout_matrix = design_matrix[~is_holdout], design_matrix[is_holdout]
    errors: dict[float, float] = {}
    for alpha in ALPHAS[::-1]:  # Smaller penalties take more iterations, so stop once the error rises.
        estimator = Ridge(alpha=alpha, solver="sparse_cg").fit(fit_matrix, targets[~is_holdout])
        errors[alpha] = np.square(estimator.predict(holdout_matrix) - targets[is_holdout]).mean()
        if errors[alpha] > 1.01 * min(errors.values()):
            break
    return Ridge(alpha=min(errors, key=errors.__getitem__), solver="sparse_cg").fit(design_matrix, targets)
