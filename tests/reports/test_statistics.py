import numpy as np
import pytest
from scipy import stats

from clbench.reports.analysis.statistics import (
    ImageBootstrap,
    apply_holm_correction,
    compute_bootstrap_interval,
    compute_t_interval,
    compute_welch_interval,
)
from clbench.results.metrics import PRIMARY_METRICS, compute_continual_metrics

TRUTH = np.array([[90, 50, 50], [80, 88, 50], [70, 78, 92]], dtype=float)


def test_t_interval_matches_worked_example():
    # Mean 2, standard error 1/sqrt(3); t with 2 degrees of freedom has the closed form p = 1 - t/sqrt(2 + t^2).
    margin, t = 4.302653 / 3**0.5, 2 * 3**0.5
    assert compute_t_interval(np.array([1.0, 2, 3])) == pytest.approx(
        (2, 2 - margin, 2 + margin, 1 - t / (2 + t**2) ** 0.5)
    )


@pytest.mark.parametrize("values", [[5.0], [5.0, 5.0]])
def test_zero_variance_gives_no_interval(values):
    assert compute_t_interval(np.array(values)) == pytest.approx((5, np.nan, np.nan, np.nan), nan_ok=True)


def test_holm_correction_matches_worked_example():
    corrected = apply_holm_correction(np.array([0.04, np.nan, 0.01, 0.03, 0.6]))
    assert corrected.tolist() == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.6], nan_ok=True)


def test_seed_intervals_have_95_percent_coverage():
    generator, covered = np.random.default_rng(0), []
    for _ in range(1000):
        seed_effect = generator.normal(0, 3, 5)
        first, second, unpaired = (
            72 + seed_effect + generator.normal(0, 1, 5),
            70 + seed_effect,
            generator.normal(70, 2, 8),
        )
        estimates = [
            (72, compute_t_interval(first)),
            (2, compute_t_interval(first - second)),
            (2, compute_welch_interval(first, unpaired)),
        ]
        covered.append([estimate.low <= truth <= estimate.high for truth, estimate in estimates])
    assert np.mean(covered, axis=0).tolist() == pytest.approx([0.95] * 3, abs=0.02)


def test_image_intervals_have_95_percent_coverage():
    """Each image has four triplets per task and one difficulty for all of them, so the triplets are correlated."""
    generator, covered = np.random.default_rng(0), []
    images, tasks = np.tile(np.arange(120).repeat(4), 3), np.arange(3).repeat(480)
    truths = np.stack([TRUTH, TRUTH - np.array([[2], [4], [9]])])
    expected = compute_continual_metrics(truths)
    bootstrap = ImageBootstrap(tasks, images)
    for _ in range(300):
        difficulty = np.where(
            generator.random((2, 3, 1440)) < 0.7, generator.random(120)[images], generator.random((2, 3, 1440))
        )
        correct = 100 * difficulty < truths[..., tasks]
        measured = compute_continual_metrics(100 * correct.reshape(2, 3, 3, -1).mean(-1))
        resampled, row = compute_continual_metrics(bootstrap.compute_accuracies(correct)), []
        for name in PRIMARY_METRICS:
            for weights in ([1, 0], [1, -1]):
                estimate = compute_bootstrap_interval(weights @ measured[name], resampled[name] @ weights)
                row.append(estimate.low <= weights @ expected[name] <= estimate.high)
        covered.append(row)
    assert np.mean(covered, axis=0).tolist() == pytest.approx([0.95] * 6, abs=0.035)


def test_a_task_with_too_few_images_gives_no_image_interval():
    bootstrap = ImageBootstrap(np.array([0] * 50 + [1]), np.arange(51))
    correct = np.random.default_rng(0).integers(2, size=(2, 51))
    resampled = compute_continual_metrics(bootstrap.compute_accuracies(correct))["faa"]
    assert np.isnan(compute_bootstrap_interval(50, resampled).low)


def test_t_tests_match_scipy():
    first, second = np.array([70.1, 72.4, 69.0]), np.array([60.2, 66.0, 71.5, 58.8, 63.1])
    welch = stats.ttest_ind(first, second, equal_var=False)
    assert compute_welch_interval(first, second)[1:] == pytest.approx((*welch.confidence_interval(), welch.pvalue))
    paired = stats.ttest_rel(first, second[:3])
    assert compute_t_interval(first - second[:3])[1:] == pytest.approx((*paired.confidence_interval(), paired.pvalue))
