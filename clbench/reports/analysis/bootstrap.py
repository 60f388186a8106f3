"""Recomputes each stored run's metrics on bootstrap resamples of its test images."""

from pathlib import Path

import numpy as np

from clbench.reports.analysis.comparison_groups import ComparisonGroup
from clbench.reports.analysis.statistics import RESAMPLE_COUNT, ImageBootstrap
from clbench.results.metrics import compute_all_metrics
from clbench.results.record import RunRecord
from clbench.results.runs import Run, build_matrix
from clbench.results.store import read_samples, read_scores

#: Maps each run that has a run directory to its metrics, each of shape (resamples,).
BootstrapMetrics = dict[Run, dict[str, np.ndarray]]


def compute_bootstrap_metrics(groups: list[ComparisonGroup]) -> BootstrapMetrics:
    """Returns the resampled metrics of every run that has a run directory. A group's runs share the resamples."""
    resamples: BootstrapMetrics = {}
    for group in groups:
        bootstrap = None
        for run in (run for seed_group in group.seed_groups for run in seed_group.finished_runs):
            if run.directory is None or run.record is None:
                continue
            if bootstrap is None:
                samples = read_samples(run.directory, run.record)
                bootstrap = ImageBootstrap(samples["task"].to_numpy() - 1, samples["image"])
            metrics = _resample_run_metrics(run.directory, run.record, bootstrap)
            resamples[run] = {name: values for name, values in metrics.items() if not np.isnan(run.get_number(name))}
    return resamples


def compute_bootstrap_mean(runs: list[Run], metric: str, resamples: BootstrapMetrics) -> np.ndarray:
    """Returns the mean of `metric` over `runs`, of shape (resamples,), or an empty array if any run lacks it."""
    if not runs or any(metric not in resamples.get(run, {}) for run in runs):
        return np.empty(0)
    return np.mean([resamples[run][metric] for run in runs], axis=0)


def _resample_run_metrics(run_directory: Path, record: RunRecord, bootstrap: ImageBootstrap) -> dict[str, np.ndarray]:
    scores = read_scores(run_directory, record)
    evaluated_rows = scores["after_task"].unique()

    def resample_matrix(column: str) -> np.ndarray:
        matrix = np.full((RESAMPLE_COUNT, 1 + record.learned_task_count, len(record.tasks)), np.nan)
        correct = scores[column].to_numpy().reshape(len(evaluated_rows), -1)
        matrix[:, evaluated_rows] = bootstrap.compute_accuracies(correct)
        return matrix

    pairwise = None
    if "pair_right" in scores:
        is_last = scores["after_task"].to_numpy() == record.learned_task_count
        pairwise = bootstrap.compute_accuracies(scores["pair_right"].to_numpy()[is_last])
    return compute_all_metrics(
        resample_matrix("right"),
        pairwise,
        final_space_matrix=resample_matrix("final_space_right") if "final_space_right" in scores else None,
        row_counts=build_matrix(record.accuracy, "n"),
    )
