"""`clbench metrics` on matrices saved by other tools and spreadsheets."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import clbench
from clbench.cli import main
from simulation import write_run

CASES_DIRECTORY = Path(__file__).parent / "cases/matrices"
MATRIX_CSV = """\
90.8,65.5,54.3,59.9,61.8,60.8,70.2
81.5,89.8,51.8,51.9,58.8,79.9,56.5
62.0,67.7,86.6,50.1,57.0,52.9,58.1
52.8,53.2,56.7,98.1,51.0,52.1,50.3
62.6,67.3,62.0,70.4,94.9,57.2,62.6
51.7,60.3,51.3,65.3,72.8,97.0,50.8
67.7,66.1,59.3,55.6,88.6,77.6,93.0
"""
MATRIX = pd.read_csv(io.StringIO(MATRIX_CSV), header=None)
LOWER_TRIANGLE = MATRIX.where(np.tri(7, dtype=bool))
LABELED_MATRIX = LOWER_TRIANGLE.set_axis(list("abcdefg"), axis=1).set_axis([f"after {task}" for task in range(1, 8)])
EXPECTED_METRICS = pytest.approx([72.56, 74.88, 23.72], abs=0.005)
AVALANCHE_HEADER = "eval_exp,training_exp,eval_accuracy,eval_loss,forgetting\n"


def serialize_with_numpy(matrix, **options):
    buffer = io.BytesIO()
    np.savetxt(buffer, matrix, **options)
    return buffer.getvalue()


@pytest.fixture
def metrics(tmp_path):
    def compute_from_text(text, **options):
        (tmp_path / "matrix.csv").write_text(text)
        return clbench.metrics(tmp_path / "matrix.csv", **options).iloc[0]

    return compute_from_text


@pytest.mark.parametrize(
    "content",
    [
        LOWER_TRIANGLE.to_csv(header=False, index=False).encode(),
        "\n".join(",".join(line.split(",")[:row]) for row, line in enumerate(MATRIX_CSV.split(), 1)).encode(),
        LABELED_MATRIX.to_csv(na_rep="-", float_format="%.1f%%").encode(),
        ("Précision\n\n" + LABELED_MATRIX.to_csv(sep=";", decimal=",")).replace("\n", "\r\n").encode(),
        LABELED_MATRIX.to_csv().encode("utf-8-sig"),
        LABELED_MATRIX.to_csv(index_label=False).encode(),
        MATRIX.set_axis(list("abcdefg"), axis=1).set_axis(list("abcdefg")).to_csv(index_label="train\\test").encode(),
        serialize_with_numpy(LOWER_TRIANGLE, fmt="%6.1f", header="Accuracy of run 12, seed 3", footer="done"),
        serialize_with_numpy(LOWER_TRIANGLE.fillna(0), delimiter=",", header="a,b,c,d,e,f,g"),
        str(LOWER_TRIANGLE.fillna(0).to_numpy()).encode(),
        LABELED_MATRIX.to_string().encode(),
    ],
)
def test_common_matrix_formats_are_read(tmp_path, content, capsys):
    matrix_path = tmp_path / "matrix.csv"
    matrix_path.write_bytes(content)
    assert main(["metrics", str(matrix_path)]) == 0
    header, values = capsys.readouterr().out.split()
    assert header == "faa,caa,ffm"
    assert [float(value) for value in values.split(",")] == EXPECTED_METRICS


@pytest.mark.parametrize(("rows", "matrix"), [("after-task", MATRIX), ("task", MATRIX.T), ("task", LOWER_TRIANGLE.T)])
@pytest.mark.parametrize(
    "serialize",
    [
        lambda matrix: matrix.to_csv(header=False, index=False).encode(),
        lambda matrix: ("Accuracy, in percent\n" + matrix.to_csv(header=False, index=False)).encode(),
        lambda matrix: matrix.to_csv().encode(),
        lambda matrix: matrix.to_csv(sep="\t", header=list("1234567"), index=False).encode("utf-16"),
        lambda matrix: matrix.to_csv(header=list("1234567")).encode(),
        serialize_with_numpy,
    ],
)
def test_an_unlabeled_matrix_requires_rows(tmp_path, capsys, serialize, rows, matrix):
    path = tmp_path / "matrix.csv"
    path.write_bytes(serialize(matrix))
    assert main(["metrics", str(path)]) == 2
    assert "Pass --rows after-task" in " ".join(capsys.readouterr().err.split())
    assert main(["metrics", str(path), "--rows", rows]) == 0
    assert [float(value) for value in capsys.readouterr().out.split()[1].split(",")] == EXPECTED_METRICS


@pytest.mark.parametrize(("rows", "expected"), [("after-task", [188 / 3, 9]), ("task", [176 / 3, 15])])
def test_rows_selects_the_orientation(rows, expected):
    metrics = clbench.metrics(CASES_DIRECTORY / "unlabeled_full.csv", rows=rows).iloc[0]
    assert metrics[["faa", "ffm"]].tolist() == pytest.approx(expected)


def test_the_values_never_override_rows(metrics):
    generator = np.random.default_rng(0)
    for matrix in generator.integers(5, 100, size=(30, 4, 4)):
        for rows, saved_matrix in (("after-task", matrix), ("task", matrix.T)):
            assert metrics(serialize_with_numpy(saved_matrix).decode(), rows=rows).faa == pytest.approx(
                matrix[-1].mean()
            )


@pytest.mark.parametrize(
    ("text", "rows", "message"),
    [
        ("after 1,90,50\nafter 2,30,80\n", "task", "the row label 'after 2'.*but --rows task"),
        (",after 1,after 2\na,90,50\nb,30,80\n", "after-task", "--rows after-task.*but the column label 'after 2'"),
        (",after 1,after 2\nafter 1,90,50\nafter 2,30,80\n", None, "conflicting orientations"),
        ("90,\n70,80\n", "task", "task 1 after task 2 is empty"),
        ("90,50\n,70\n", "after-task", "task 1 after task 2 is empty"),
        ("90,50,50\n80,85,50\n0,0,0\n", "after-task", "unfinished"),
        (",a,b\na,90,50,70\nb,70,80,75\n,80,65,72\n", "after-task", "row 4 has no label"),
        (",t1,t2,Total2\nbase,50,50,50\nt1,90,50,70\nt2,80,90,85\n", "after-task", "different task orders"),
        (AVALANCHE_HEADER + "0,0,0.9,1,0\n", "task", "Omit --rows task"),
        ("90,50\n70,80\n", "after_task", "Did you mean 'after-task'"),
    ],
)
def test_a_file_that_contradicts_rows_is_rejected(metrics, text, rows, message):
    with pytest.raises(clbench.UserError, match=message):
        metrics(text, rows=rows)


def test_matrix_is_read_from_workbook(tmp_path):
    LABELED_MATRIX.to_excel(tmp_path / "matrix.xlsx", startrow=2, startcol=1)
    assert clbench.metrics(tmp_path / "matrix.xlsx").iloc[0].tolist() == EXPECTED_METRICS


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("savetxt.txt", [221 / 3, (90 + 79 + 221 / 3) / 3, 21.5]),
        ("by_column_labeled.csv", [80, (90 + 85 + 80) / 3, 15]),
        ("avalanche_final.csv", [0.725, np.nan, np.nan]),
        ("avalanche_full.csv", [0.79, 0.845, 0.2]),
    ],
)
def test_files_from_other_tools_are_read(name, expected):
    assert clbench.metrics(CASES_DIRECTORY / name).iloc[0].tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("by_column.csv", "may be transposed"),
        ("unlabeled_full.csv", "does not state its orientation"),
        ("base_and_mean.csv", "'Acc' is not a task"),
        ("mixed_units.csv", "0.8 may be a fraction, while 90% is a percentage"),
    ],
)
def test_ambiguous_file_exits_with_error(name, message, capsys):
    assert main(["metrics", str(CASES_DIRECTORY / name)]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("text", "faa"),
    [
        ("0.9,0\n0.7,0.8\n", 0.75),
        ("90%,\n0.5%,80%\n", 40.25),
        ("98,0,0\n0,97,0\n0,0,99\n", 33),
        ("after_task,1,2\n1,90,50\n2,30,80\n", 55),
        (",tested on a,tested on b\na,90,50\nb,30,80\n", 55),
        ("zero-shot,40,45\n,90,50\n,30,80\n", 55),
        (",acc_after_1,acc_after_2\na,90,40\nb,50,80\n", 60),
        ("test\\train,a,b\na,90,40\nb,50,80\n", 60),
        ("evaluated on,a,b\na,90,40\nb,50,80\n", 60),
        ("after_task,task,Accuracy (%)\n1,1,90\n2,1,0.5\n2,2,80\n", 40.25),
        ("after 1,90,50\nafter 2,30,80\n", 55),
        ("trained on,a,b\na,90,50\nb,30,80\n", 55),
        (",a,b,c\nafter a,90,50,41\nafter b,70,80,33\nafter c,80,65,37\n", 182 / 3),
        ("88\n", 88),
    ],
)
def test_unambiguous_matrix_is_read(metrics, text, faa):
    assert metrics(text).faa == pytest.approx(faa)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no numbers"),
        ("90,50\n8O,70\n", "'8O'"),
        ("90,50\n800,70\n", "'800'"),
        (",color,state\nstate,50,90\ncolor,80,70\n", "different task orders"),
        # Transposed.
        ("90,70,60\n,88,75\n,,86\n", "may be transposed"),
        ("90,70,60\n88,75\n86\n", "transposed"),
        ("0.9 0.7 0.6\nnan 0.88 0.75\nnan nan 0.86\n", "may be transposed"),
        ("[[90. 70. 60.]\n [ 0. 88. 75.]\n [ 0.  0. 86.]]\n", "may be transposed"),
        ("90,80,70\n50,90,80\n50,50,90\n", "may be transposed"),
        (MATRIX.T.to_csv(), "may be transposed"),
        (",step 1,step 2\na,90,40\nb,50,90\n", "does not state its orientation"),
        (",session 1,session 2\nsession 1,90,40\nsession 2,50,90\n", "does not state its orientation"),
        ("test,a,b\na,90,40\nb,50,90\n", "does not state its orientation"),
        ("train/test accuracy,a,b\na,90,40\nb,50,90\n", "does not state its orientation"),
        (",train_acc_1,train_acc_2\n1,90,40\n2,50,90\n", "does not state its orientation"),
        ("afternoon,90,40\nafterglow,50,90\n", "does not state its orientation"),
        ("20,22,21,19\n40,45,44,41\n60,62,65,63\n85,84,86,90\n", "may be transposed"),
        # Unfinished.
        ("90,50,50\n80,90,50\n", "may be unfinished"),
        ("90,0,0\n80,85,0\n0,0,0\n", "unfinished"),
        ("90,0,0\n80,85,0\n70,75,0\n", "unfinished"),
        ("90,nan,nan\n80,85,nan\nnan,nan,nan\n", "unfinished"),
        ("a,b,c\n90,,\n80,85,\n,,\n", "unfinished"),
        ("a,90,,\nb,80,85,\nc,,,\n", "unfinished"),
        # Means, and a row from before training.
        ("50,50\n90,50\n80,70\n", "3 rows of accuracies and 2 columns"),
        ("after_task,1,2\n0,50,50\n1,90,55\n2,70,80\n", "3 rows of accuracies and 2 columns"),
        (",a,b,Mean\na,90,50,70\nb,70,80,75\nMean,80,65,72\n", "'Mean' is not a task"),
        ("90,50,70\n70,80,75\n80,65,72.5\n", "column 3 of the accuracies is the mean"),
        ("50,50,50,50\n90,50,50,63.3\n80,90,50,73.3\n70,80,90,80\n", "column 4 of the accuracies is the mean"),
        ("50,52,54,52\n90,50,50,90\n80,90,50,85\n70,80,90,80\n", "column 4 of the accuracies is the mean"),
        ("52,50,52,54\n63.3,90,50,50\n73.3,80,90,50\n80,70,80,90\n", "column 1 of the accuracies is the mean"),
        ("90,50,41\n70,80,33\n80,65,37\n", "row 3 of the accuracies is the mean"),
        # Units.
        ("90,0\n0.7,0.8\n", "may be a fraction"),
        ("0.9,50\n0.7,80\n", "may be a fraction"),
        # Avalanche's logs.
        (AVALANCHE_HEADER + "0,0,0.9,1,0\n1,0,0.5,1,0\n", "unfinished"),
        (AVALANCHE_HEADER + "0,0,0.9,1,0\n1,1,0.8,1,0\n", "no accuracy on task 1 after task 2"),
        (AVALANCHE_HEADER + "0,0,0.9,1,0\n0,0,0.8,1,0\n", "second accuracy"),
        (AVALANCHE_HEADER + "0,0,0,1.2,0\n", "accuracy_metrics"),
        (AVALANCHE_HEADER + "0,1,0.5,1,0\n1,1,0.9,1,0\n0,0,0.9,1,0\n1,0,0.6,1,0\n", "not learned in the order"),
        ("training_exp,epoch,training_accuracy,val_accuracy,training_loss,val_loss\n0,0,0.5,0,1,0\n", "training log"),
    ],
)
def test_invalid_or_ambiguous_matrix_is_rejected(metrics, text, message):
    with pytest.raises(clbench.UserError, match=message):
        metrics(text)


def test_zeros_above_diagonal_yield_no_transfer_metrics(metrics):
    all_metrics = metrics("90,0\n70,80\n", all=True).dropna()
    assert all_metrics.to_dict() == {"faa": 75, "caa": 82.5, "ffm": 20, "learned": 85, "bwt": -20}


def test_zero_shot_row_enables_forward_transfer(metrics):
    assert metrics(",a,b\nzero-shot,40,45\na,90,50\nb,70,80\n", all=True)[["faa", "fwt"]].tolist() == [75, 5]
    transposed = metrics(",zero-shot,after a,after b\na,40,90,70\nb,45,50,80\n", all=True)
    assert transposed[["faa", "fwt"]].tolist() == [75, 5]
    log = AVALANCHE_HEADER + "0,None,0.4,1,0\n1,None,0.45,1,0\n0,0,0.9,1,0\n1,0,0.5,1,0\n0,1,0.7,1,0\n1,1,0.8,1,0\n"
    assert metrics(log, all=True)[["faa", "fwt"]].tolist() == pytest.approx([0.75, 0.05])


def test_metrics_are_computed_from_accuracy_csv_of_run_directory(tmp_path):
    run_directory = write_run(tmp_path)
    last_row = pd.read_csv(run_directory / "accuracy.csv").query("after_task == 4")
    assert clbench.metrics(run_directory / "accuracy.csv").faa.item() == pytest.approx(last_row.accuracy.mean())

    pd.read_csv(run_directory / "accuracy.csv").assign(accuracy=0.5).to_csv(run_directory / "accuracy.csv", index=False)
    assert clbench.metrics(run_directory / "accuracy.csv").faa.item() == 0.5
