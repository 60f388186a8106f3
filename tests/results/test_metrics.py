import math
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import clbench
from clbench.results.metrics import ALL_METRICS, FINAL_SPACE_METRICS, compute_all_metrics, compute_continual_metrics
from clbench.results.output_directory import read_run, refresh_tables
from clbench.utils.spreadsheets import write_csv
from simulation import write_run

#: The zero-shot row, four learned tasks and two held-out tasks.
EXAMPLE_MATRIX = np.array(
    [
        [50, 52, 54, 56, 30, 30],
        [80, 50, 40, 10, 31, 32],
        [90, 70, 46, 20, 33, 34],
        [60, 60, 100, 50, 35, 36],
        [50, 80, 70, 40, 20, 25],
    ],
    dtype=float,
)
#: Transfer, Average and Last of ZSCL's published matrices, by order and method.
MTIL_METRICS = {
    (1, "continual-ft"): (44.56, 55.85, 77.27),
    (1, "lwf"): (56.90, 64.70, 74.64),
    (1, "wise-ft"): (52.33, 60.72, 77.69),
    (1, "zscl"): (68.14, 75.39, 83.62),
    (2, "continual-ft"): (46.61, 56.17, 67.37),
    (2, "lwf"): (53.22, 62.18, 71.91),
    (2, "wise-ft"): (51.04, 61.53, 72.16),
    (2, "zscl"): (64.15, 74.52, 83.42),
}


def test_metrics_of_example_matrix():
    pairwise = np.array([60.0, 70, 80, 90, 0, 0])
    row_counts = np.tile([10.0, 10, 20, 60, 7, 7], (5, 1))
    assert compute_all_metrics(EXAMPLE_MATRIX, pairwise, row_counts=row_counts) == pytest.approx(
        {
            "faa": 60,
            "caa": (80 + 80 + 220 / 3 + 60) / 4,
            "ffm": (40 + 0 + 30) / 3,  # task 2 ends at its best, so its forgetting is 0, not negative
            "zero_shot_accuracy": 53,
            "future_accuracy": 36,
            "zero_shot_drift": 46 / 3,
            "transfer": (50 + 43 + 80 / 3) / 3,
            "average": 916 / 16,
            "learned": 72.5,
            "bwt": (-30 + 10 - 30) / 3,
            "fwt": (-2 - 8 - 6) / 3,
            "held_out_accuracy": 22.5,
            "pairwise_accuracy": 75,
            "pooled_last": 51,
            "pooled_average": 72.75,
        }
    )


def test_metrics_broadcast_over_batch_dimension():
    row_counts = np.tile(np.arange(1.0, 7), (5, 1))
    stacked = compute_all_metrics(
        np.stack([EXAMPLE_MATRIX, EXAMPLE_MATRIX / 2]), np.ones((2, 6)), row_counts=row_counts
    )
    for name, value in compute_all_metrics(EXAMPLE_MATRIX / 2, np.ones(6), row_counts=row_counts).items():
        assert stacked[name][1] == pytest.approx(value)


def test_only_the_final_space_metrics_read_the_final_space_matrix():
    row_counts = np.ones_like(EXAMPLE_MATRIX)
    metrics = compute_all_metrics(
        EXAMPLE_MATRIX, np.ones(6), final_space_matrix=EXAMPLE_MATRIX / 2, row_counts=row_counts
    )
    for name, value in compute_all_metrics(EXAMPLE_MATRIX, np.ones(6), row_counts=row_counts).items():
        assert metrics[name] == pytest.approx(value / 2 if name in FINAL_SPACE_METRICS else value)


def test_pooled_metrics_weigh_every_image_equally(tmp_path):
    path = Path(__file__).parent / "cases/results/unequal_tasks.csv"
    metrics = ["faa", "pooled_last", "pooled_average"]
    summary = clbench.report(path, out=tmp_path / "report", metrics=metrics)
    assert summary.loc[0, metrics].tolist() == pytest.approx([66, 75.14, 82.27], abs=0.005)
    assert "75.14" in (tmp_path / "report/summary.md").read_text()
    assert pd.read_csv(tmp_path / "report/runs.csv").pooled_average[0] == summary.pooled_average[0]

    pd.read_csv(path).drop(columns="n").to_csv(tmp_path / "without_counts.csv", index=False)
    assert clbench.metrics(tmp_path / "without_counts.csv", all=True).loc[0, metrics[1:]].isna().all()


def test_metric_with_missing_cell_is_nan():
    metrics = compute_continual_metrics(np.array([[np.nan, np.nan], [80, 90]]))
    assert metrics == pytest.approx({"faa": 85, "caa": math.nan, "ffm": math.nan}, nan_ok=True)
    upper_bound = compute_all_metrics(np.array([[50, 60], [np.nan, np.nan], [80, 90]]))
    assert [name for name, value in upper_bound.items() if not math.isnan(value)] == ["faa", "zero_shot_accuracy"]


@pytest.mark.parametrize(("order", "method"), MTIL_METRICS)
def test_published_mtil_matrices_reproduce_published_metrics(tmp_path, order, method):
    cells = pd.read_csv(files("clbench.reports.papers") / "published/mtil_matrices.csv")
    method_cells = cells[(cells.order == order) & (cells.method == method)]
    matrix = method_cells.pivot(index="after_task", columns="task", values="accuracy")
    matrix.to_csv(tmp_path / "matrix.csv", header=False, index=False)
    metrics = clbench.metrics(tmp_path / "matrix.csv", all=True, rows="after-task").iloc[0]
    assert metrics[["transfer", "average", "faa"]].tolist() == pytest.approx(MTIL_METRICS[order, method], abs=0.005)

    matrix.T.to_csv(tmp_path / "matrix.csv", header=False, index=False)
    with pytest.raises(clbench.UserError, match="may be transposed"):
        clbench.metrics(tmp_path / "matrix.csv")


def test_runs_csv_has_all_metrics_and_dropped_row_count(tmp_path):
    run_directory = write_run(
        tmp_path, held_out=1, dropped_rows={"equal captions": 2, "leaked": 3}, changed={"steps": 7}
    )
    refresh_tables(tmp_path)
    row = pd.read_csv(tmp_path / "runs.csv").iloc[0]
    last_row = pd.read_csv(run_directory / "accuracy.csv").query("after_task == 3")
    assert row[list(ALL_METRICS)].notna().all()
    assert row.faa == pytest.approx(last_row.accuracy[:3].mean())
    assert row.pairwise_accuracy == pytest.approx(last_row.pairwise_accuracy[:3].mean())
    assert row.held_out_accuracy == last_row.accuracy.iloc[3]
    assert row[["dropped_rows", "objective", "numerics"]].tolist() == [5, "matching", 2]
    assert (row.steps, row.steps_per_task) == (10, 7)


def test_classification_has_no_pairwise_accuracy(tmp_path):
    assert math.isnan(read_run(write_run(tmp_path, objective="classification"))["pairwise_accuracy"])


def test_write_csv_escapes_formulas(tmp_path):
    write_csv(pd.DataFrame({"name": ["=1+1", "@a", "a-b"], "score": [-1.5, 2, 3]}), tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text().split() == ["name,score", "'=1+1,-1.5", "'@a,2.0", "a-b,3.0"]
