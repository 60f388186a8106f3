"""Different runs are never pooled, and a note explains any difference that does not match the table's means."""

import pandas as pd
import pytest

import clbench
from clbench.reports.figures import writer
from simulation import write_run

WITH_PROVENANCE = "method,seed,faa,data_fingerprint,protocol,eval_split,version\n"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """`clbench.report` without figures. An input may be the text of a CSV file instead of its path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writer.FigureWriter, "_save_charts", lambda *_: [])

    def report(*inputs, out="report", **options):
        paths = []
        for index, source in enumerate(inputs):
            paths.append(f"{index}.csv" if "\n" in source else source)
            if "\n" in source:
                (tmp_path / paths[-1]).write_text(source)
        return clbench.report(paths, out=out, **options)

    return report


def make_fingerprints(code):
    return {"data": "data", "wild": None, "weights": "weights", "method": code}


def test_single_common_seed_is_not_paired(report):
    report("method,seed,faa\nlora,0,60\nlora,1,70\nlora,2,71\nzaf,0,63\n", baseline="lora")
    assert pd.read_csv("report/comparisons.csv").difference.item() == pytest.approx(63 - 67)


def test_note_reports_seeds_omitted_by_pairing(report, tmp_path):
    table = "method,seed,faa\nlora,0,60\nlora,1,61\nzaf,0,63\nzaf,1,65\n"
    report(table, baseline="lora")
    assert "that both have" not in (tmp_path / "report/comparisons.md").read_text()
    report(table + "lora,2,90\n", baseline="lora")
    assert "only the 2 seeds that both have" in (tmp_path / "report/comparisons.md").read_text()


def test_plugin_versions_stay_separate_in_sweep_and_accuracy_csv(report, tmp_path):
    for code, seed, lr in [("first", 0, 0.1), ("first", 0, 0.2), ("second", 1, 0.2)]:
        write_run(tmp_path / "runs", "lora+Mine", seed, changed={"lr": lr}, fingerprints=make_fingerprints(code))
    report("runs", by="lr")
    assert sorted(pd.read_csv("report/by_lr.csv").curve.value_counts()) == [1, 2]
    assert list(report("report/accuracy.csv", out="again").seeds) == [1, 1, 1]


def test_two_labels_get_separate_curves(report):
    report("method,label,lr,faa\nm,small,0.1,60\nm,big,0.1,80\nm,small,0.2,61\nm,big,0.2,81\n", by="lr")
    curves = pd.read_csv("report/by_lr.csv").groupby("curve").faa.apply(list)
    assert curves.to_dict() == {"m, big": [80, 81], "m, small": [60, 61]}


def test_file_with_provenance_is_still_validated_and_not_pooled(report):
    with pytest.raises(clbench.UserError, match="may be a fraction"):
        report(WITH_PROVENANCE + "x,0,0.85,data,fair,test,1\n")
    summary = report(WITH_PROVENANCE + "x,0,80,data,fair,test,1\n", WITH_PROVENANCE + "x,1,85,data,fair,test,1\n")
    assert list(summary.faa) == [80, 85]
    assert set(summary.comparability) == {"same data and protocol"}


def test_row_name_shows_setting_that_contradicts_conditions(report, tmp_path):
    write_run(tmp_path / "runs", "lora", changed={"epochs": 2})
    assert list(report("runs", "method,epochs,faa\nother,50,90\n").name) == ["lora", "other (epochs=50)"]


def test_run_column_distinguishes_runs_without_seeds(report):
    summary = report("method,run,faa,ffm\nlora,a,60,3\nlora,b,60,9\n")
    assert (summary.seeds.item(), summary.ffm.item()) == (2, 6)
    with pytest.raises(clbench.UserError, match="Distinguish them"):
        report("method,faa,ffm\nlora,60,3\nlora,60,9\n")
