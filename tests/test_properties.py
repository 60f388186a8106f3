"""Property-based tests of the metrics, the data split and the settings parser, with deterministic examples."""

import math
from statistics import fmean

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from clbench import UserError
from clbench.data.sources import user_file
from clbench.data.triplets import assign_split_by_hash, clean_caption, subsample_deterministically
from clbench.results.format1 import compute_correct_fraction
from clbench.results.metrics import compute_all_metrics, compute_continual_metrics
from clbench.settings import Settings, flatten, make_settings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=[*HealthCheck])
matrices = st.integers(2, 7).flatmap(lambda tasks: arrays(float, (tasks, tasks), elements=st.floats(0, 100)))
scores = arrays(int, st.tuples(st.integers(1, 20), st.just(2)), elements=st.integers(-3, 3))
names = st.text("abc012_", min_size=1, max_size=6)


@seeded
@given(matrices)
def test_metrics_equal_their_definitions_and_ignore_future_tasks(matrix):
    rows, tasks = matrix.tolist(), range(len(matrix))
    expected = {
        "faa": fmean(rows[-1]),
        "caa": fmean(fmean(rows[i][j] for j in tasks if j <= i) for i in tasks),
        "ffm": fmean(max(rows[i][j] for i in tasks if i >= j) - rows[-1][j] for j in tasks[:-1]),
    }
    past = np.where(np.tri(len(matrix)), matrix, np.nan)
    assert compute_continual_metrics(matrix) == pytest.approx(expected)
    assert compute_continual_metrics(past) == pytest.approx(expected)


@seeded
@given(matrices)
def test_forgetting_is_non_negative_and_zero_if_no_task_degrades(matrix):
    assert compute_continual_metrics(matrix)["ffm"] >= 0
    assert compute_continual_metrics(np.sort(matrix, axis=0))["ffm"] == 0


@seeded
@given(matrices, st.data())
def test_missing_past_cell_gives_nan(matrix, data):
    learned = data.draw(st.integers(1, len(matrix) - 1))
    matrix[learned, data.draw(st.integers(0, learned - 1))] = np.nan
    nan_metrics = [name for name, value in compute_continual_metrics(matrix).items() if math.isnan(value)]
    is_last_row = learned == len(matrix) - 1
    assert nan_metrics == (["faa", "caa", "ffm"] if is_last_row else ["caa", "ffm"])


@seeded
@given(scores)
def test_swapping_the_captions_inverts_correctness(scores):
    first, second = scores.T
    assert (compute_correct_fraction(first, second) + compute_correct_fraction(second, first) == 1).all()


@seeded
@given(matrices)
def test_held_out_tasks_change_no_other_metric(square):
    matrix = np.vstack([square[-1], square])
    with_held_out = compute_all_metrics(np.column_stack([matrix, matrix[:, 0]]))
    expected = compute_all_metrics(matrix) | {"held_out_accuracy": matrix[-1, 0]}
    assert with_held_out == pytest.approx(expected, nan_ok=True)


@seeded
@given(rows=st.lists(st.tuples(st.sampled_from("xyz"), st.sampled_from(["", "a/", "b\\"]), names), min_size=1))
def test_split_keeps_every_row_and_depends_only_on_the_file_name(tmp_path_factory, rows):
    lines = (f"{task},{prefix}{name}.jpg,{name},row {index}" for index, (task, prefix, name) in enumerate(rows))
    path = tmp_path_factory.getbasetemp() / "split.csv"
    path.write_text("task,image,positive,negative\n" + "\n".join(lines))
    tasks = user_file.load(path, None).tasks
    actual = [(row.negative, task, split) for task in tasks for split in tasks[task] for row in tasks[task][split]]
    expected = [
        (f"row {index}", task, assign_split_by_hash(f"{name}.jpg")) for index, (task, _, name) in enumerate(rows)
    ]
    assert sorted(actual) == sorted(expected)
    assert list(tasks) == list(dict.fromkeys(task for task, *_ in rows))


@seeded
@given(st.integers(0, 200), st.integers(1, 200), st.integers(0, 50))
def test_smaller_subsample_is_a_subset_of_a_larger_one(rows, size, extra):
    smaller, larger = (subsample_deterministically(range(rows), cap) for cap in (size, size + extra))
    assert len(smaller) == min(rows, size)
    assert smaller == sorted(set(smaller) & set(larger))


@seeded
@given(st.text() | st.text('aB .!"()*#:;~\t\n', max_size=30).map(lambda text: text * 30))
def test_clean_caption_is_idempotent(caption):
    cleaned = clean_caption(caption)
    assert clean_caption(cleaned) == cleaned


@seeded
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "epochs": st.integers(0, 10**6),
            "lr": st.floats(0, 10, exclude_min=True),
            "drop_last": st.booleans(),
            "max_train": st.none() | st.integers(1, 10**6),
            "tasks": st.lists(names, min_size=1).map(tuple),
            "eval_split": st.sampled_from(["test", "validation"]),
            "wild.size": st.none() | st.integers(1, 10**6),
        },
    )
)
def test_setting_parsed_from_string_has_its_value_and_changes_no_other(values):
    as_strings = {key: ",".join(value) if key == "tasks" else str(value) for key, value in values.items()}
    assert flatten(make_settings(as_strings)) == flatten(Settings()) | values
    assert flatten(make_settings(values)) == flatten(Settings()) | values


@seeded
@given(
    st.sampled_from(["batch_size", "lr", "wild.size"]),
    st.text("0123456789-+.,e ") | st.floats().map(str) | st.sampled_from(["nan", "inf", "0", "-1", "true"]),
)
def test_any_string_gives_a_positive_number_or_an_error_that_names_the_setting(key, text):
    try:
        result = flatten(make_settings({key: text}))[key]
    except UserError as error:
        result = str(error)
    if isinstance(result, str):
        assert f"{key}={text}" in result
    else:
        assert result == float(text)
        assert result > 0
        assert math.isfinite(result)
