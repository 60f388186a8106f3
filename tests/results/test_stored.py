"""Run directories written by released versions remain readable. Add one for each new format, and never edit one."""

from pathlib import Path

import pandas as pd
import pytest

import clbench
from clbench.reports.analysis.forgotten import find_forgotten_examples
from clbench.reports.figures import writer
from clbench.results.imported.result_files import read_result_file
from clbench.results.metrics import POOLED_METRICS
from clbench.results.output_directory import read_finished_runs
from clbench.results.record import FORMAT_VERSION

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
OUTPUT_DIRECTORIES = sorted(path.parent for path in STORED_DIRECTORY.glob("*/runs.csv"))


def test_every_format_has_a_stored_run():
    formats = {run.record.format_version for directory in OUTPUT_DIRECTORIES for run in read_finished_runs(directory)}
    assert formats == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("directory", OUTPUT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_run_reproduces_its_tables(tmp_path, directory, monkeypatch):
    monkeypatch.setattr(writer.FigureWriter, "_save_charts", lambda *_: [])
    summary = clbench.report(directory, out=tmp_path)
    for name in ("runs.csv", "accuracy.csv"):
        expected_table = pd.read_csv(directory / name)
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / name)[expected_table.columns], expected_table)
    assert summary.faa_images_low.notna().all()  # requires the per-sample scores
    assert set(clbench.status(directory).state) == {"done"}


def test_format1_run_has_metrics_added_later():
    (run,) = read_finished_runs(STORED_DIRECTORY / "format1")
    assert run["transfer"] == pytest.approx((47.5 + (55 + 52.5) / 2) / 2)
    assert run["pairwise_accuracy"] == pytest.approx((70 + 50 + 65) / 3)
    assert (run["objective"], run["numerics"], run["dropped_rows"]) == ("matching", 1, None)


@pytest.mark.parametrize("file_name", ["runs.csv", "accuracy.csv"])
def test_table_with_labels_seen_has_forgetting_only_over_final_label_space(tmp_path, file_name):
    (stored_run,) = read_finished_runs(STORED_DIRECTORY / "format3")
    (imported_run,) = read_result_file(STORED_DIRECTORY / "format3" / file_name)
    assert imported_run["ffm"] == pytest.approx(stored_run["ffm"])

    table = pd.read_csv(STORED_DIRECTORY / "format3" / file_name)
    table.drop(columns=["final_space_accuracy", *POOLED_METRICS], errors="ignore").to_csv(tmp_path / file_name)
    (format2_run,) = read_result_file(tmp_path / file_name)
    assert format2_run["faa"] == pytest.approx(stored_run["faa"])
    assert pd.isna([format2_run.get_number(name) for name in ("ffm", "bwt", "fwt", "zero_shot_accuracy")]).all()


def test_inspect_scores_examples_over_final_label_space():
    (run,) = read_finished_runs(STORED_DIRECTORY / "format3")
    forgotten = find_forgotten_examples(run.directory, run.record)
    expected_counts = [run.final_space_matrix[task + 1, task] * 12 / 100 for task in range(3)]
    assert list(forgotten.initial_correct_counts.values()) == pytest.approx(expected_counts)
    assert run.matrix[1, 0] != run.final_space_matrix[1, 0]
