"""`clbench report` on other tools' result files."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import clbench
from clbench.reports.analysis.comparison_groups import group_runs
from clbench.reports.figures import writer
from clbench.results.discovery import collect_runs
from simulation import write_run

CASES_DIRECTORY = Path(__file__).parent / "cases"
HEADER = "method,seed,after_task,task,accuracy\n"
MATRIX_CSV = HEADER + "mine,0,1,1,70\nmine,0,2,1,80\nmine,0,2,2,90.5\n"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Calls `clbench.report` without saving figures."""
    monkeypatch.setattr(writer.FigureWriter, "_save_charts", lambda *_: [])
    return lambda *inputs, **options: clbench.report(inputs, out=tmp_path / "report", **options)


@pytest.fixture
def write_table(tmp_path):
    def write(text, name="imported.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def count_seeds_by_group(*paths):
    """Returns the size of each seed group in each comparison group."""
    return sorted(
        sorted(len(seed_group.finished_runs) for seed_group in group.seed_groups)
        for group in group_runs(collect_runs(paths))
    )


def test_equal_values_in_two_files_are_not_merged(report):
    summary = report(CASES_DIRECTORY / "results/lab_a.csv", CASES_DIRECTORY / "results/lab_b.csv")
    assert summary.seeds.tolist() == [3, 3]
    assert summary.faa.tolist() == pytest.approx([71.03, 63.70], abs=0.005)


def test_equal_value_does_not_merge_row_with_matrix_or_run_directory(write_table, tmp_path):
    row = write_table("method,seed,faa\nmine,0,85.25\n", "lab.csv")
    assert count_seeds_by_group(row, write_table(MATRIX_CSV)) == [[1, 1]]
    faa = collect_runs([write_run(tmp_path / "runs")])[0]["faa"]
    assert count_seeds_by_group(tmp_path / "runs", write_table(f"method,seed,faa\nlora,0,{faa}\nlora,1,50\n")) == [
        [1, 2]
    ]


def test_file_passed_twice_is_read_once(write_table, tmp_path):
    (tmp_path / "directory").mkdir()
    assert count_seeds_by_group(write_table(MATRIX_CSV), tmp_path / "directory/../imported.csv") == [[1]]


def test_runs_on_different_datasets_are_not_compared(report):
    with pytest.raises(clbench.UserError, match=r"No other run shares the data.*differ from others in dataset"):
        report(CASES_DIRECTORY / "results/other_dataset.csv", baseline="lora")
    assert report(CASES_DIRECTORY / "results/other_dataset.csv").group.tolist() == ["dataset=vaw-5", "dataset=vg-7"]


@pytest.mark.parametrize(
    "column",
    [
        "corpus",
        "Datensatz",
        "data.name",
        "order",
        "split",
        "max_eval",
        "tasks",
        "shots",
        "objective",
        "source",
        "version",
    ],
)
def test_any_unknown_column_separates_groups(write_table, column):
    path = write_table(f"method,{column},seed,faa\nlora,5,0,60\nlora,5,1,61\nzaf,7,0,90\nzaf,7,1,92\nlwf,7,0,80\n")
    assert count_seeds_by_group(path) == [[1, 2], [2]]
    assert len({group.title for group in group_runs(collect_runs([path]))}) == 2


@pytest.mark.parametrize("column", ["lr", "epochs", "lora.rank", "ema-lora.alpha", "mine.weight"])
def test_training_setting_does_not_separate_groups(write_table, column):
    assert count_seeds_by_group(write_table(f"method,{column},seed,faa\nmine,5,0,60\nmine,7,0,61\n")) == [[1, 1]]


def test_files_with_equal_source_column_are_not_pooled(write_table):
    first, second = (
        write_table(f"method,source,seed,faa\nmine,web,{seed},6{seed}\n", f"{seed}.csv") for seed in (0, 1)
    )
    assert count_seeds_by_group(first, second) == [[1, 1]]


def test_conflicting_runs_do_not_both_join_underspecified_group(write_table):
    rows = "method,benchmark,split,tasks,faa\na,vg,test,,60\nb,vg,,5,61\nc,vg,,7,62\n"
    assert count_seeds_by_group(write_table(rows)) == [[1], [1, 1]]


def test_blank_cell_does_not_separate_groups(write_table):
    assert count_seeds_by_group(write_table("method,rank,seed,faa\nlora,4,0,60\nfull,,0,61\n")) == [[1, 1]]


def test_seeds_with_different_tasks_are_separated(report):
    summary = report(CASES_DIRECTORY / "results/other_tasks.csv")
    assert dict(zip(summary.group, summary.faa, strict=True)) == {"tasks=state,size": 85, "tasks=color,material": 55}


@pytest.mark.parametrize(("column", "first", "second"), [("dataset", "ab", "ac"), ("n", (9, 9), (9, 20))])
def test_seeds_with_different_task_data_are_separated(write_table, column, first, second):
    rows = [
        f"lora,{seed},{after_task},{task},80,{values[task - 1]}\n"
        for seed, values in enumerate([first, second])
        for after_task, task in [(1, 1), (2, 1), (2, 2)]
    ]
    assert count_seeds_by_group(write_table(HEADER.replace("\n", f",{column}\n") + "".join(rows))) == [[1], [1]]


def test_extra_column_separates_matrices(report, write_table):
    summary = report(CASES_DIRECTORY / "results/with_lr.csv")
    assert dict(zip(summary.name, summary.faa, strict=True)) == {"lora (lr=0.1)": 85, "lora (lr=0.01)": 81}
    with_loss = pd.read_csv(CASES_DIRECTORY / "results/with_lr.csv").assign(loss=range(6))
    assert count_seeds_by_group(write_table(with_loss.to_csv(index=False))) == [[1, 1]]


@pytest.mark.parametrize(
    ("column", "value", "is_comparable"),
    [
        ("tasks", '"a,b"', False),
        ("tasks", "a b c d", True),
        ("tasks", "7", False),
        ("max_eval", "20", False),
        ("max_eval", "none", True),
        ("dataset", "vg-7", False),
        ("dataset", "scenes", True),
        ("split", "val", False),
        ("lr", "0.1", True),
    ],
)
def test_imported_row_is_comparable_only_on_same_data(write_table, tmp_path, column, value, is_comparable):
    write_run(tmp_path / "runs")
    imported_path = write_table(f"method,benchmark,backbone,{column},faa\nmine,scenes,tiny,{value},99\n")
    assert count_seeds_by_group(tmp_path / "runs", imported_path) == ([[1, 1]] if is_comparable else [[1], [1]])


def test_imported_row_on_other_data_is_excluded_from_table1_improvement(report, write_table, tmp_path):
    for method, mean_accuracy in {"lora": 60, "zaf": 80}.items():
        write_run(tmp_path / "runs", method, mean_accuracy=mean_accuracy)
    imported_path = write_table("method,benchmark,backbone,protocol,max_eval,faa\nmine,scenes,tiny,fair,20,99\n")
    summary = report(tmp_path / "runs", imported_path, ours="zaf").set_index("method")
    assert summary.group["mine"] != summary.group["zaf"]
    table1 = pd.read_csv(tmp_path / "report/table1.csv")
    improvements = table1[table1.method == "Improvement"].filter(like="FAA").iloc[:, 0].dropna()
    assert improvements.tolist() == pytest.approx([summary.faa["zaf"] - summary.faa["lora"]])


def test_avalanche_log_is_reported_in_percent(report, tmp_path):
    summary = report(CASES_DIRECTORY / "matrices/avalanche_full.csv")
    assert summary[["method", "faa", "ffm"]].values.tolist() == [["avalanche_full", 79, 20]]
    (tmp_path / "logs/naive").mkdir(parents=True)
    shutil.copy(CASES_DIRECTORY / "matrices/avalanche_final.csv", tmp_path / "logs/naive/eval_results.csv")
    assert [(run["method"], run["faa"]) for run in collect_runs([tmp_path / "logs"])] == [("naive", 72.5)]


def test_metrics_are_recomputed_from_sibling_matrix(report, write_table, tmp_path):
    write_table("method,seed,faa,ffm,train_seconds\nmine,0,85.3,-10,5\n", "runs.csv")
    write_table(MATRIX_CSV, "accuracy.csv")
    assert report(tmp_path)[["seeds", "faa", "caa", "ffm"]].values.tolist() == [[1, 85.25, 77.625, 0]]
    write_table("method,seed,faa\nmine,0,60\n", "runs.csv")
    with pytest.raises(clbench.UserError, match="Pass only one of them"):
        collect_runs([tmp_path])


def test_report_and_its_source_file_are_deduplicated(report, tmp_path):
    report(CASES_DIRECTORY / "results/with_lr.csv")
    assert len(collect_runs([tmp_path / "report", CASES_DIRECTORY / "results/with_lr.csv"])) == 2


def test_spreadsheet_export_is_read(tmp_path):
    text = "Our results\r\n\r\n" + MATRIX_CSV.replace(",", ";").replace(".", ",").replace("after_task", "After Task")
    (tmp_path / "imported.csv").write_text(text, encoding="utf-8-sig")
    assert [run["faa"] for run in collect_runs([tmp_path / "imported.csv"])] == [85.25]


def test_learned_tasks_column_marks_held_out_tasks(write_table):
    rows = "mine,0,1,1,90,1\nmine,0,1,2,40,1\n"
    (run,) = collect_runs([write_table(HEADER.replace("\n", ",learned_tasks\n") + rows)])
    assert (run["faa"], run["held_out_accuracy"]) == (90, 40)


@pytest.mark.parametrize(
    ("text", "expected_bwt"),
    [
        ("method,faa,bwt,unit\na,61,-0.3,percent\n", -0.3),
        ("method,faa,bwt,Unit\na,0.61,-0.3,Fraction\n", -30),
        ("method,faa,bwt,unit\na,61%,-0.3,fraction\n", -30),
        ("method,faa,bwt\na,61,-0.3%\n", -0.3),
        ("Method;FAA (%);BWT [%]\na;61;-0,3\n", -0.3),
        ("method,faa,bwt\na,61,\N{MINUS SIGN}3.5\n", -3.5),
        ("method,faa,bwt\na,61,\N{EN DASH}3.5\n", -3.5),
        ("method,faa,bwt\na,61,0\n", 0),
    ],
)
def test_values_are_converted_from_declared_unit(write_table, text, expected_bwt):
    (run,) = collect_runs([write_table(text)])
    assert (run["faa"], run["bwt"], run.settings) == (61, expected_bwt, {})


def test_the_tables_of_a_report_are_in_percent_but_an_appended_row_needs_a_unit(report, write_table, tmp_path):
    report(write_table("method,after_task,task,accuracy,n,unit\na,1,1,0.008,500,fraction\n"))
    for name in ("runs.csv", "accuracy.csv"):
        assert [run["faa"] for run in collect_runs([tmp_path / "report" / name])] == [0.8]
    assert collect_runs([tmp_path / "report/accuracy.csv"])[0].cells[0].n == 500

    appended_row = pd.DataFrame([{"method": "b", "faa": 60, "ffm": 0.3}])
    edited_table = pd.concat([pd.read_csv(tmp_path / "report/runs.csv"), appended_row])
    with pytest.raises(clbench.UserError, match=r"row 3: ffm is 0\.3"):
        collect_runs([write_table(edited_table.to_csv(index=False))])


def test_percent_sign_disambiguates_small_accuracy(write_table):
    assert collect_runs([write_table(MATRIX_CSV.replace(",80", ",0.5%"))])[0]["faa"] == 45.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((CASES_DIRECTORY / "results/mixed_units.csv").read_text(), "row 2: caa is 0.81, which may be a fraction"),
        (
            (CASES_DIRECTORY / "results/ffm_fraction.csv").read_text(),
            r"row 4: ffm is 0.31, which may be a fraction \(31%\)",
        ),
        ("method,faa,bwt\na,60,-0.3\n", "bwt is -0.3, which may be a fraction"),
        ("method,faa,bwt\na,60,\N{MINUS SIGN}0.3\n", "bwt is -0.3, which may be a fraction"),
        ("method,faa (%),ffm\na,60,0.3\n", "ffm is 0.3, which may be a fraction"),
        ("method,faa,ffm,unit\na,60,0.3,percent\nb,60,0.3,\n", "row 3: ffm is 0.3, which may be a fraction"),
        ("method,faa,ffm,unit\na,60,0.3,fraction\n", "faa is 60, but unit is 'fraction'"),
        ("method,faa,unit\na,60,points\n", "unit is 'points'"),
        ("method,faa,faa (%)\na,60,61\n", "faa occurs twice"),
        ("method,faa\na,0.9\n", "State the unit"),
        ("method,seed,faa\na,0,0.72\na,1,72\n", "State the unit"),
        (MATRIX_CSV.replace(",70", ",0.7"), "State the unit"),
        ((CASES_DIRECTORY / "results/mean_row.csv").read_text(), "may be their mean"),
        ("method,label,seed,faa\na,,0,70\na,,1,74\na,both,,72\n", "may be their mean"),
        ("method,seed,faa\na,0,70\na,1,74\na,mean,72\n", "row of means"),
        ("method,faa\na,70\nb,74\nAverage,72\n", "row of means"),
        ("method,seed,faa\na,0,70\na,1,74\na (avg),,72\n", "row of means"),
        ("method,seeds,faa,faa_sd\na,3,70,1.5\n", "contains means"),
        ("method,faa\na,90\nb,high\n", "row 3: faa is 'high'"),
        ("method,faa\na,90\nb,\n", "row 3: faa is empty"),
        ("method,faa\na,90\nb,0\n", "unfinished"),
        ("method,seed,faa\na,0,90\na,0,80\n", "2 runs of a with seed=0"),
        ('method,faa,train_seconds\na,90,"1,234"\n', "thousands or decimals"),
        ("method;faa;steps\nlora;70,5;12.000\n", "row 2.*may mark thousands"),
        (MATRIX_CSV + "mine,0,2,2,50\n", "row 5: mine has a second accuracy"),
        (MATRIX_CSV.replace("mine,0,2,1,80\n", ""), "no accuracy on task 1 after task 2"),
        (MATRIX_CSV + "mine,0,2,3,50\n", "may be unfinished"),
        (MATRIX_CSV + "mine,0,3,1,\nmine,0,3,2,nan\nmine,0,3,3,\n", "unfinished"),
        (MATRIX_CSV + "mine,0,3,1,0\nmine,0,3,2,0\nmine,0,3,3,0\n", "unfinished"),
        (MATRIX_CSV.replace("0,1,1", "0,0,0"), "tasks counted from 1"),
        (MATRIX_CSV + "mine,1,1,1,70\n", "numbers of tasks differ"),
        ("name,score\na,90\n", "no header row"),
    ],
)
def test_invalid_or_ambiguous_file_is_rejected(write_table, text, message):
    with pytest.raises(clbench.UserError, match=message):
        group_runs(collect_runs([write_table(text)]))


def test_fraction_file_is_rejected_with_percentage_file(write_table):
    with pytest.raises(clbench.UserError, match=r"second\.csv, row 2"):
        collect_runs([write_table(MATRIX_CSV), write_table("method,faa\nb,0.8\n", "second.csv")])
