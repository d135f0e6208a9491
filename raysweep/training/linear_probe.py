"""A linear probe: L2-regularized logistic or least-squares regression on frozen features."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raysweep.models.serialization import Weights
from raysweep.targets.spec import TargetSpec

PENALTIES = tuple(4.0**exponent for exponent in range(7, -4, -1))
"""The coefficients of half the squared weights, relative to the summed loss. Each is 1/C in scikit-learn."""
BIAS_PENALTY = 0.01
"""Bounds the bias of a class that a sample lacks."""
MAX_ITERATIONS = 40
FOLD_COUNT = 4
MIN_RELATIVE_SCALE = 0.05
"""No feature is divided by less than this fraction of the mean standard deviation."""
CLASSIFICATION_CURVATURE = 0.02
"""The typical second derivative of the cross-entropy near the optimum. It affects only the speed of convergence."""

Examples = tuple[np.ndarray, np.ndarray]
"""Features and encoded targets."""


def predict_outputs(spec: TargetSpec, weights: Weights, features: np.ndarray) -> np.ndarray:
    """Return logits, or values in the target's units. As in a trial, `weights` predict standardized values."""
    outputs = functional.linear(torch.from_numpy(features), weights["weight"], weights["bias"]).numpy()
    return spec.mean + spec.scale * outputs[:, 0].astype(np.float64) if spec.is_regression else outputs


def fit_probe(
    spec: TargetSpec, train: Examples, validation: Examples, logit_adjustment: float = 0.0
) -> tuple[Weights, float]:
    """Return the weights of the `nn.Linear` with the lowest validation loss, and its penalty."""
    features, targets = map(np.concatenate, zip(train, validation, strict=True))
    is_held_out = np.arange(len(targets)) >= len(train[1])
    penalty, (weights,) = _Problem(spec, train[0], logit_adjustment).select_penalty(features, targets, [is_held_out])
    return weights, penalty


def refit_probe(spec: TargetSpec, train: Examples, penalty: float, logit_adjustment: float = 0.0) -> Weights:
    """Return the weights for `penalty`, which is one of `PENALTIES`."""
    problem = _Problem(spec, train[0], logit_adjustment)
    solutions = problem.iter_solutions(*problem.transform_examples(*train))
    return problem.build_weights(*next(islice(solutions, PENALTIES.index(penalty), None)))


def cross_validate_probe(
    spec: TargetSpec, examples: Examples, logit_adjustment: float = 0.0, groups: np.ndarray | None = None
) -> np.ndarray:
    """Return each example's output from a model that was fitted without its fold. `groups` needs two distinct IDs."""
    features, targets = examples
    folds = assign_folds(spec, targets, np.arange(len(targets)) if groups is None else groups)
    masks = [folds == fold for fold in np.unique(folds)]
    _, models = _Problem(spec, features, logit_adjustment).select_penalty(features, targets, masks)
    outputs = np.stack([predict_outputs(spec, model, features) for model in models])
    return np.asarray(outputs[folds, np.arange(len(folds))])


def assign_folds(spec: TargetSpec, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each example's fold. The folds keep each group whole, and are stratified as far as that allows.

    scikit-learn's `StratifiedGroupKFold` rejects regression targets, and samples with few examples per class.
    """
    strata = spec.get_strata(targets, np.arange(len(targets)))
    strata = np.unique(targets if strata is None else strata, return_inverse=True)[1]
    folds, counts = np.full(len(targets), -1), np.zeros((FOLD_COUNT, strata.max() + 1), dtype=int)
    for index in np.argsort(strata, kind="stable"):
        if folds[index] < 0:
            is_member = groups == groups[index]
            folds[is_member] = fold = np.lexsort((counts.sum(axis=1), counts[:, strata[index]]))[0]
            np.add.at(counts[fold], strata[is_member], 1)
    return folds


def compute_squared_errors(
    spec: TargetSpec, outputs: np.ndarray, targets: np.ndarray, *, is_class_averaged: bool = False
) -> np.ndarray:
    """Return each example's Brier score or, for regression, its squared error in units of the target's variance.

    With `is_class_averaged`, the errors of each class or label are weighted by the inverse of its count in `targets`.
    """
    if spec.is_regression:
        return np.asarray(np.square((outputs - targets) / spec.scale))
    indicators = targets if targets.ndim == 2 else targets[:, None] == np.arange(spec.output_width)
    errors = np.square(spec.compute_probabilities(outputs) - indicators)
    if is_class_averaged and (counts := spec.count_classes(targets)).any():
        weights = counts[counts > 0].mean() / np.where(counts > 0, counts, np.inf)
        errors *= weights if targets.ndim == 2 else weights[targets, None]
    return np.asarray(errors.sum(axis=1))


class _Problem:
    """Standardizes the features and rotates them to their principal axes, where a diagonal preconditioner works."""

    def __init__(self, spec: TargetSpec, features: np.ndarray, logit_adjustment: float) -> None:
        self.spec, self.logit_adjustment = spec, logit_adjustment
        values = torch.from_numpy(features).float()
        deviations, self.means = torch.std_mean(values, dim=0, correction=0)
        scales = deviations.clamp(min=MIN_RELATIVE_SCALE * float(deviations.mean()) or 1.0)
        standardized = (values - self.means) / scales
        variances, axes = torch.linalg.eigh((standardized.T @ standardized).double() / len(values))
        self.variances = variances[-len(values) :].clamp(min=0).float()
        self.projection = axes[:, -len(values) :].float() / scales[:, None]

    def transform_examples(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        labels = torch.from_numpy(targets)
        if self.spec.is_regression:
            labels = ((labels - self.spec.mean) / self.spec.scale).float()
        return (torch.from_numpy(features).float() - self.means) @ self.projection, labels

    def select_penalty(
        self, features: np.ndarray, targets: np.ndarray, held_out_masks: Sequence[np.ndarray]
    ) -> tuple[float, list[Weights]]:
        """Return the penalty with the lowest loss on the held-out examples, and the model for each mask."""
        inputs, labels = self.transform_examples(features, targets)
        paths = [self.iter_solutions(inputs[~mask], labels[~mask]) for mask in held_out_masks]
        losses, solutions = [], []
        for fold_solutions in zip(*paths, strict=True):
            pairs = zip(held_out_masks, fold_solutions, strict=True)
            losses.append(sum(float(self._sum_loss(inputs[mask], labels[mask], *fit)) for mask, fit in pairs))
            solutions.append(fold_solutions)
            if np.argmin(losses) < len(losses) - 2:
                break
        best_index = int(np.argmin(losses))
        return PENALTIES[best_index], [self.build_weights(*fit) for fit in solutions[best_index]]

    def _sum_loss(self, inputs: Tensor, labels: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        spec = replace(self.spec, scale=1.0)
        return labels.numel() * spec.compute_loss(
            inputs @ weight + bias, labels, logit_adjustment=self.logit_adjustment
        )

    def iter_solutions(self, inputs: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the weight and bias for each of `PENALTIES`. Each solution is the starting point of the next."""
        solution = torch.zeros(inputs.shape[1] + 1, self.spec.output_width)
        for penalty in PENALTIES:
            solution = self._minimize_loss(inputs, labels, penalty, solution)
            yield solution[:-1], solution[-1]

    def _minimize_loss(self, inputs: Tensor, labels: Tensor, penalty: float, start: Tensor) -> Tensor:
        """The last row of `start` and of the result is the bias."""
        penalties = torch.tensor([penalty] * inputs.shape[1] + [BIAS_PENALTY])[:, None]
        curvature = len(inputs) * (2.0 if self.spec.is_regression else CLASSIFICATION_CURVATURE)
        scales = (curvature * torch.cat([self.variances, torch.ones(1)])[:, None] + penalties).rsqrt()
        variables = (start / scales).contiguous().requires_grad_()
        optimizer = torch.optim.LBFGS(
            [variables], max_iter=MAX_ITERATIONS, tolerance_grad=1e-3, history_size=10, line_search_fn="strong_wolfe"
        )

        def compute_objective() -> Tensor:
            optimizer.zero_grad()
            solution = variables * scales
            loss = self._sum_loss(inputs, labels, solution[:-1], solution[-1]) + (penalties * solution**2).sum() / 2
            loss.backward()
            return loss

        optimizer.step(compute_objective)
        return variables.detach() * scales

    def build_weights(self, weight: Tensor, bias: Tensor) -> Weights:
        weight = self.projection @ weight
        bias = bias - self.means @ weight
        return {"weight": weight.T.contiguous(), "bias": bias}
