"""A corrupt file in a run directory or in `unfinished/` is reported by name, and never read as a result."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import clbench
from clbench.results import run_state, store
from clbench.results.discovery import collect_runs
from clbench.results.output_directory import list_run_directories, read_run, refresh_tables
from simulation import write_run

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "stored/format1"
TABLES = ("accuracy.csv", "triplets.csv", "scores.csv", "losses.csv")
FILES = (*TABLES, "run.json", "adapters.safetensors")


def delete_file(path):
    path.unlink()


def truncate_to_zero(path):
    path.write_bytes(b"")


def truncate_to_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def truncate_last_bytes(path):
    path.write_bytes(path.read_bytes()[:-3])


def drop_last_row(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def reverse_rows(path):
    header, *rows = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([header, *reversed(rows)]))


CORRUPTIONS = [
    (name, corrupt)
    for name in FILES
    for corrupt in (delete_file, truncate_to_zero, truncate_to_half, truncate_last_bytes)
]
CORRUPTIONS += [(name, corrupt) for name in TABLES for corrupt in (drop_last_row, reverse_rows)]


@pytest.fixture(params=["format 1", "format 2"])
def run_directory(request, tmp_path):
    if request.param == "format 2":
        return write_run(tmp_path / "runs")
    return list_run_directories(shutil.copytree(FORMAT1_DIRECTORY, tmp_path / "runs"))[0]


@pytest.fixture
def failed_state(tmp_path):
    """Returns the state of a failed run, in an output directory that also has a finished run."""
    output_directory = tmp_path / "runs"
    record = store.read_record(write_run(output_directory)).model_copy(
        update={"run": "other", "accuracy": [], "files": {}}
    )
    run_state.register_runs(output_directory, [record])
    state = run_state.RunState(output_directory, "other")
    state.write_json(run_state.PROGRESS_FILE, {"activity": "task 1", "completed": 3, "total": 10})
    state.write_json(run_state.FAILURE_FILE, "It broke.")
    return state


@pytest.mark.parametrize(("name", "corrupt"), CORRUPTIONS)
def test_corrupt_file_is_reported(run_directory, name, corrupt):
    corrupt(run_directory / name)
    status = clbench.status(run_directory.parent)
    assert status.state.tolist() == ["damaged"]
    assert str(run_directory / name) in status.detail.item()
    for read in (
        lambda: read_run(run_directory),
        lambda: collect_runs([run_directory.parent]),
        lambda: collect_runs([run_directory]),
    ):
        with pytest.raises(clbench.UserError, match=name):
            read()


def test_copy_with_new_mtimes_is_valid(run_directory, tmp_path):
    shutil.copytree(run_directory, tmp_path / "copy" / run_directory.name, copy_function=shutil.copyfile)
    assert clbench.status(tmp_path / "copy").state.tolist() == ["done"]


def test_reordered_score_column_is_reported(run_directory):
    scores = pd.read_csv(run_directory / "scores.csv")
    scores["positive_score"] = sorted(scores.positive_score)
    scores.to_csv(run_directory / "scores.csv", index=False)
    with pytest.raises(clbench.UserError, match=r"scores\.csv"):
        store.read_scores(run_directory, store.read_record(run_directory))


def test_record_with_missing_cell_is_reported(run_directory):
    record = store.read_record(run_directory)
    store.write_record(record.model_copy(update={"accuracy": record.accuracy[:-1]}), run_directory)
    with pytest.raises(clbench.UserError, match=r"run\.json has an accuracy matrix that does not match"):
        read_run(run_directory)


def test_scores_reproduce_recorded_accuracies(run_directory):
    record = store.read_record(run_directory)
    means = (
        100 * store.read_scores(run_directory, record).groupby(["after_task", "task"])[["right", "pair_right"]].mean()
    )
    assert means.right.tolist() == pytest.approx([cell.accuracy for cell in record.accuracy])
    assert means.pair_right.tolist() == pytest.approx([cell.pairwise_accuracy for cell in record.accuracy])
    assert store.read_samples(run_directory, record).groupby("task").size().tolist() == [
        task.evaluation for task in record.tasks
    ]


def test_failed_run_is_listed_as_unfinished(failed_state):
    refresh_tables(failed_state.output_directory)
    assert pd.read_csv(failed_state.output_directory / "failures.csv").cause.tolist() == ["It broke."]
    assert clbench.status(failed_state.output_directory).state.tolist() == ["done", "failed"]
    assert [run.is_finished for run in collect_runs([failed_state.output_directory])] == [True, False]


@pytest.mark.parametrize("content", [b"", b'{"activ', b"[1]"])
@pytest.mark.parametrize(
    "file_name", [run_state.INITIAL_RECORD_FILE, run_state.PROGRESS_FILE, run_state.FAILURE_FILE, run_state.JOB_FILE]
)
def test_corrupt_state_file_is_reported_and_recreated(failed_state, file_name, content, capsys):
    record = failed_state.read_initial_record()
    (failed_state.directory / file_name).write_bytes(content)
    status = clbench.status(failed_state.output_directory)
    assert status.state.tolist() == ["done", "damaged"]
    assert file_name in status.detail[1]
    with pytest.raises(clbench.UserError, match=file_name):
        collect_runs([failed_state.output_directory])

    refresh_tables(failed_state.output_directory)
    run_state.register_runs(failed_state.output_directory, [record])
    assert file_name in capsys.readouterr().err
    assert failed_state.is_pending
    assert not failed_state.find_corrupt_files()


def test_missing_initial_record_is_reported(failed_state):
    (failed_state.directory / run_state.INITIAL_RECORD_FILE).unlink()
    assert "planned.json is missing" in clbench.status(failed_state.output_directory).detail[1]


def test_tuning_trials_are_not_collected_with_results(tmp_path):
    write_run(tmp_path)
    write_run(tmp_path / "trials", changed={"eval_split": "validation"})
    (tmp_path / "tuning.csv").write_text("method,trial,eval_split\n")
    assert [run["eval_split"] for run in collect_runs([tmp_path])] == ["test"]
    assert [run["eval_split"] for run in collect_runs([tmp_path / "trials"])] == ["validation"]


def test_names_round_trip_as_strings(tmp_path):
    record = store.read_record(write_run(tmp_path, objective="classification"))
    names = ["007", "NA", "-1.jpg"]
    samples = pd.DataFrame({"task": 1, "sample": range(3), "image": names, "label": names})
    scores = pd.DataFrame({"predicted": names, "predicted_task": names, "right": 1})
    store.write_run(tmp_path / "named", record, samples, scores, pd.DataFrame({"step": [1]}), b"weights")
    record = store.read_record(tmp_path / "named")
    assert store.read_samples(tmp_path / "named", record).values.tolist() == samples.values.tolist()
    assert store.read_scores(tmp_path / "named", record).values.tolist() == scores.values.tolist()
