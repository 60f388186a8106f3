"""Format-2 classification metrics are corrected where the stored files allow it, and are NaN otherwise."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import clbench
from clbench.reports.analysis.bootstrap import compute_bootstrap_metrics
from clbench.reports.analysis.comparison_groups import group_runs
from clbench.reports.figures import charts, heatmaps, writer
from clbench.reports.papers.mtil_table import build_mtil_table
from clbench.results.format2 import has_unmerged_classes
from clbench.results.metrics import FINAL_SPACE_METRICS
from clbench.results.output_directory import read_finished_runs
from clbench.results.store import read_scores
from simulation import write_run

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
FORMAT2_DIRECTORY = STORED_DIRECTORY / "format2_label_spaces"


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    monkeypatch.setattr(writer.FigureWriter, "_save_charts", lambda *_: [])


def test_a_trained_run_keeps_its_matrix_and_has_no_metric_across_label_spaces(tmp_path):
    summary = clbench.report(FORMAT2_DIRECTORY / "seen", out=tmp_path).iloc[0]
    released = pd.read_csv(FORMAT2_DIRECTORY / "seen/runs.csv").iloc[0]
    for metric in FINAL_SPACE_METRICS:
        assert not math.isnan(released[metric])
        assert summary[[metric, f"{metric}_images_low"]].isna().all()
    for metric in ("faa", "caa", "learned", "held_out_accuracy"):
        assert summary[metric] == pytest.approx(released[metric])
    assert summary.pooled_last_images_low < summary.pooled_last == pytest.approx(released.faa)


def test_an_untrained_run_takes_its_final_space_accuracies_from_its_last_row(tmp_path):
    summary = clbench.report(FORMAT2_DIRECTORY / "seen_untrained", out=tmp_path).iloc[0]
    assert pd.read_csv(FORMAT2_DIRECTORY / "seen_untrained/runs.csv").ffm[0] > 20
    assert summary[["ffm", "bwt", "fwt"]].tolist() == [0, 0, 0]
    assert summary.zero_shot_accuracy == summary.faa
    assert summary.zero_shot_accuracy_images_low == pytest.approx(summary.faa_images_low)


def test_prediction_of_equal_class_is_correct(tmp_path):
    directory = FORMAT2_DIRECTORY / "equal_classes"
    assert pd.read_csv(directory / "runs.csv").faa[0] == pytest.approx(200 / 3)
    summary = clbench.report(directory, out=tmp_path).iloc[0]
    assert summary[["faa", "caa", "pooled_last"]].tolist() == [100, 100, 100]
    assert clbench.status(directory).detail.tolist() == ["FAA 100.00"]

    (run,) = read_finished_runs(directory)
    # Task 2 has all the classes of task 1, so only its label space never changes.
    np.testing.assert_array_equal(run.final_space_matrix, [[np.nan, 100], [np.nan, 100], [100, 100]])
    scores = read_scores(run.directory, run.record).query("task == 2")
    assert set(scores.predicted_task) == {"outdoor"}
    assert scores.margin.isna().mean() == pytest.approx(2 / 3)
    assert not has_unmerged_classes(run.record.model_copy(update={"protocol": "paper"}))


def test_reports_compare_cells_over_the_final_label_space():
    (run,) = read_finished_runs(STORED_DIRECTORY / "format3")
    scores = pd.read_csv(run.directory / "scores.csv")
    expected_matrix = 100 * scores.groupby(["after_task", "task"]).final_space_right.mean().unstack().to_numpy()
    groups = group_runs([run])
    assert expected_matrix[0, :3].mean() < run.matrix[0, :3].mean() - 10
    assert run["zero_shot_accuracy"] == pytest.approx(expected_matrix[0, :3].mean())
    assert compute_bootstrap_metrics(groups)[run]["zero_shot_accuracy"].mean() == pytest.approx(
        run["zero_shot_accuracy"], abs=1
    )
    assert build_mtil_table(groups).rows[0].cells[-1].value == pytest.approx(run["zero_shot_accuracy"])
    np.testing.assert_allclose(charts._compute_held_out_accuracy(run), expected_matrix[:, 3])
    _, final_space_panel = heatmaps._build_panels(groups[0], include_seeds=False)
    np.testing.assert_allclose(final_space_panel.matrix, expected_matrix)


def test_runs_that_treat_equal_classes_differently_are_not_compared(tmp_path):
    write_run(tmp_path, changed={"labels": "all"})
    write_run(tmp_path, changed={"labels": "all", "keep_equal_classes": True})
    assert len(group_runs(read_finished_runs(tmp_path))) == 2
