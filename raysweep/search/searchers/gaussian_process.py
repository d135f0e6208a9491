"""Gaussian-process regression with a Matern 5/2 kernel, for at most a few hundred points.

scikit-learn's regressor spends several times longer in its kernel objects and its validation than in the arithmetic.
"""

import math

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

NOISE_VARIANCE = 0.15
"""The observation noise, as a fraction of the prior variance, which is 1."""
PRIOR_LOG_STD = 0.7
"""The prior standard deviation of a log length scale. Without a prior, few points leave it undetermined."""
OPTIMIZER_ITERATIONS = 3


class GaussianProcess:
    def __init__(self, features: np.ndarray, targets: np.ndarray, length_scales: np.ndarray) -> None:
        self.length_scales, self.targets = length_scales, targets
        self.scaled_features = features / length_scales
        self.distances = self._compute_distances(features)
        covariance = _compute_covariance(self.distances) + NOISE_VARIANCE * np.eye(len(features))
        cholesky, _ = lapack.dpotrf(covariance, lower=True)  # The noise makes it positive definite.
        self.inverse_cholesky, _ = lapack.dtrtri(cholesky, lower=True)
        self.weights = self.inverse_cholesky.T @ (self.inverse_cholesky @ targets)

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation, without the noise."""
        covariance = _compute_covariance(self._compute_distances(features))
        variance = 1 - np.square(covariance @ self.inverse_cholesky.T).sum(axis=1)
        return covariance @ self.weights, np.sqrt(variance)

    def compute_negative_log_likelihood(self) -> tuple[float, np.ndarray]:
        """Return the value, up to a constant, and its gradient with respect to the log length scales."""
        value = self.targets @ self.weights / 2 - np.log(self.inverse_cholesky.diagonal()).sum()
        residual = self.inverse_cholesky.T @ self.inverse_cholesky - np.outer(self.weights, self.weights)
        slopes = residual * (5 / 3) * (1 + self.distances) * np.exp(-self.distances)
        points = self.scaled_features
        return value, slopes.sum(axis=1) @ points**2 - (points * (slopes @ points)).sum(axis=0)

    def _compute_distances(self, features: np.ndarray) -> np.ndarray:
        distances: np.ndarray = math.sqrt(5) * cdist(features / self.length_scales, self.scaled_features)
        return distances


def fit_length_scales(features: np.ndarray, targets: np.ndarray, prior_median: float) -> np.ndarray:
    """Return the maximum a posteriori length scales, under a log-normal prior."""

    def compute_negative_log_posterior(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        process = GaussianProcess(features, targets, prior_median * np.exp(offsets))
        value, gradient = process.compute_negative_log_likelihood()
        return value + offsets @ offsets / (2 * PRIOR_LOG_STD**2), gradient + offsets / PRIOR_LOG_STD**2

    start, options = np.zeros(features.shape[1]), {"maxiter": OPTIMIZER_ITERATIONS}
    result = minimize(compute_negative_log_posterior, start, jac=True, method="L-BFGS-B", options=options)
    length_scales: np.ndarray = prior_median * np.exp(result.x)
    return length_scales


def _compute_covariance(distances: np.ndarray) -> np.ndarray:
    covariance: np.ndarray = (1 + distances + distances**2 / 3) * np.exp(-distances)
    return covariance
