"""Confidence intervals and significance tests, over seeds and over test images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

CONFIDENCE = 0.95
RESAMPLE_COUNT = 1000
_UPPER_QUANTILE = (1 + CONFIDENCE) / 2
_RESAMPLE_CHUNK_SIZE = 100


class Estimate(NamedTuple):
    """A value with its confidence interval. Fields that cannot be estimated are NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan
    #: Two-sided, against a true value of zero.
    p: float = math.nan


def compute_std(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def compute_t_interval(values: np.ndarray) -> Estimate:
    """Returns Student's t interval for the mean. If `values` are per-seed differences, this is the paired t-test."""
    mean = float(values.mean()) if len(values) else math.nan
    if not _has_variance(values):
        return Estimate(mean)
    return _compute_t_test(mean, math.sqrt(_compute_variance_of_mean(values)), len(values) - 1)


def compute_welch_interval(first: np.ndarray, second: np.ndarray) -> Estimate:
    """Returns Welch's t-test for the difference of two means, for unpaired runs."""
    difference = float(first.mean() - second.mean())
    if not (_has_variance(first) and _has_variance(second)):
        return Estimate(difference)
    first_variance = _compute_variance_of_mean(first)
    second_variance = _compute_variance_of_mean(second)
    variance = first_variance + second_variance
    degrees_of_freedom = variance**2 / (first_variance**2 / (len(first) - 1) + second_variance**2 / (len(second) - 1))
    return _compute_t_test(difference, math.sqrt(variance), degrees_of_freedom)


def compute_bootstrap_interval(value: float, resampled: np.ndarray) -> Estimate:
    """Returns a normal interval around `value`, using the standard deviation of `resampled` as the standard error.

    A percentile interval would be biased upward, because FFM contains a maximum.
    """
    if not _has_variance(resampled):
        return Estimate(value)
    standard_error = resampled.std(ddof=1)
    margin = special.ndtri(_UPPER_QUANTILE) * standard_error
    return Estimate(value, value - margin, value + margin, 2 * special.ndtr(-abs(value) / standard_error))


class ImageBootstrap:
    """A cluster bootstrap over test images, with the same resamples for every run and task.

    `tasks` (zero-based) and `images` have one entry per evaluated row. An image's rows are sampled together.
    """

    def __init__(self, tasks: np.ndarray, images: Sequence[str] | pd.Series) -> None:
        image_indices, unique_images = pd.factorize(np.asarray(images))
        image_count = len(unique_images)
        generator = np.random.default_rng(0)
        weights = np.zeros((RESAMPLE_COUNT, image_count), dtype=np.uint8)
        if image_count > 1:  # The variance cannot be estimated from a single image.
            for start in range(0, RESAMPLE_COUNT, _RESAMPLE_CHUNK_SIZE):
                for offset, indices in enumerate(
                    generator.integers(image_count, size=(_RESAMPLE_CHUNK_SIZE, image_count))
                ):
                    weights[start + offset] = np.bincount(indices, minlength=image_count)

        self._row_indices = [np.flatnonzero(tasks == task) for task in range(tasks.max() + 1)]
        #: Per task, the multiplicity of each row in each resample, of shape (resamples, rows).
        self._row_weights = [weights[:, image_indices[rows]] for rows in self._row_indices]
        self._weight_sums = [task_weights.sum(axis=1) for task_weights in self._row_weights]

    def compute_accuracies(self, correct: np.ndarray) -> np.ndarray:
        """Maps `correct` in [0, 1], of shape (..., rows), to percentages of shape (resamples, ..., tasks).

        The result is NaN where a resample has no rows of a task.
        """
        flat_correct = correct.reshape(-1, correct.shape[-1]).astype(np.float32)
        columns = []
        for rows, weights, weight_sums in zip(self._row_indices, self._row_weights, self._weight_sums, strict=True):
            sums = weights.astype(np.float32) @ flat_correct[:, rows].T
            with np.errstate(invalid="ignore"):
                columns.append(100 * sums.astype(float) / weight_sums[:, None])
        return np.stack(columns, axis=-1).reshape(RESAMPLE_COUNT, *correct.shape[:-1], len(columns))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Returns the Holm-corrected `p_values`. NaN entries do not count as tests."""
    test_count = np.isfinite(p_values).sum()
    order = np.argsort(p_values)[:test_count]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(test_count, 0, -1)).clip(max=1)
    return corrected


def _compute_t_test(value: float, standard_error: float, degrees_of_freedom: float) -> Estimate:
    """Equivalent to the t-tests in `scipy.stats`, which take a millisecond per call."""
    margin = special.stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * standard_error
    return Estimate(
        value, value - margin, value + margin, 2 * special.stdtr(degrees_of_freedom, -abs(value) / standard_error)
    )


def _compute_variance_of_mean(values: np.ndarray) -> float:
    return float(values.var(ddof=1)) / len(values)


def _has_variance(values: np.ndarray) -> bool:
    """Returns False for a single value, for equal values, and if any value is NaN."""
    return len(values) > 1 and bool(np.ptp(values) > 1e-9)
