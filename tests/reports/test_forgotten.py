import pandas as pd
import pytest
from PIL import Image

from clbench.errors import UserError
from clbench.reports.analysis.forgotten import build_forgotten_table, find_forgotten_examples
from clbench.reports.html.inspection import MAX_EXAMPLES, validate_output_directory, write_inspection
from clbench.results import store
from simulation import write_run

SPECIAL_CHARACTERS = '"><script>alert(1)</script>'


def find_forgotten_in_histories(tmp_path, histories):
    """Simulates a run with one example per (task, correctness in matrix rows 0 to 3), and returns what it forgot."""
    record = store.read_record(write_run(tmp_path, held_out=1, objective="classification"))
    samples, scores = [], []
    for index, (task, history) in enumerate(histories):
        samples.append(
            {"task": task, "sample": index, "image": f"{index}{SPECIAL_CHARACTERS}.jpg", "label": SPECIAL_CHARACTERS}
        )
        for after_task, correct in enumerate(history):
            prediction = {"predicted": f"answer {after_task}", "right": correct}
            scores.append({"after_task": after_task, "task": task, "sample": index} | prediction)
    run_directory = tmp_path / "synthetic run"
    store.write_run(
        run_directory, record, pd.DataFrame(samples), pd.DataFrame(scores), pd.DataFrame({"step": [1]}), b"w"
    )
    return find_forgotten_examples(run_directory, store.read_record(run_directory))


def test_forgotten_examples_name_the_task_that_broke_them(tmp_path):
    histories = [
        (1, [0, 1, 0, 0]),  # Task b breaks it.
        (1, [0, 1, 1, 0.5]),  # Partial credit counts as incorrect.
        (1, [0, 1, 0, 1]),  # It recovers.
        (1, [1, 0, 1, 0]),  # It was incorrect just after its task.
        (2, [0, 0, 1, 0]),
        (3, [1, 1, 1, 0]),  # The last task cannot be forgotten.
        (4, [1, 1, 1, 0]),  # This task is held out.
    ]
    forgotten = find_forgotten_in_histories(tmp_path, histories)
    assert forgotten.examples[["sample", "task_name", "broken_by", "predicted"]].values.tolist() == [
        [0, "a", "b", "answer 3"],
        [1, "a", "c", "answer 3"],
        [4, "b", "c", "answer 3"],
    ]
    rows = [list(map(str, row.cells)) for row in build_forgotten_table(forgotten).rows]
    assert rows == [["3", "2", "66.7", "1", "1"], ["1", "1", "100.0", "", "1"]]


def test_page_escapes_names_and_shows_a_bounded_sample(tmp_path):
    forgotten = find_forgotten_in_histories(tmp_path, [(1, [0, 1, 0, 0])] * 1000)
    assert write_inspection(forgotten, tmp_path / "out", lambda _: Image.new("RGB", (4, 3)), "hint") == 0
    page = (tmp_path / "out/inspect.html").read_text()
    assert page.count("<img") == MAX_EXAMPLES
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert pd.read_csv(tmp_path / "out/forgotten.csv").label.tolist() == [SPECIAL_CHARACTERS] * 1000


def test_empty_inspection_may_be_overwritten_but_user_file_may_not(tmp_path):
    write_inspection(find_forgotten_in_histories(tmp_path, [(1, [1, 1, 1, 1])]), tmp_path / "out", lambda _: None, "")
    assert pd.read_csv(tmp_path / "out/forgotten.csv").empty
    validate_output_directory(tmp_path / "out")
    (tmp_path / "out/inspect.html").write_text("mine")
    with pytest.raises(UserError, match="would be replaced"):
        validate_output_directory(tmp_path / "out")


def test_upper_bound_run_is_rejected(tmp_path):
    run_directory = write_run(tmp_path, "joint")
    with pytest.raises(UserError, match="does not learn tasks sequentially"):
        find_forgotten_examples(run_directory, store.read_record(run_directory))
