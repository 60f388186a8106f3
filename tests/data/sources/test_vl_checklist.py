"""The VL-CheckList benchmarks: task files, splits and caption cleaning."""

import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest

from clbench import UserError
from clbench.data.sources.vl_checklist import read_triplets
from clbench.data.triplets import assign_split_by_hash, clean_caption, subsample_deterministically
from clbench.objectives.registry import select_tasks
from clbench.settings import Settings
from clbench_benchmarks import vaw_5, vg_7, vg_vaw_7
from support import REAL_DATA_DIRECTORY, make_small_blip, needs_real_data, write_task_file

STATE_FILE = "data/Attribute/vg/state.json"


def test_captions_are_cleaned():
    assert clean_caption(' A "Wet"  floor(s).\tIt\'s #1: ~ok*;!, no?\n') == "a wet floor s it's 1 ok , no?"
    assert clean_caption(" ".join(map(str, range(50)))).split()[-1] == "39"


def test_hash_split_depends_only_on_the_file_name():
    # The SHA-256 of "abc" starts with ba7816bf8f01cfea, which is 4 modulo 10.
    assert assign_split_by_hash("VG_100K/abc") == assign_split_by_hash("abc") == "train"
    counts = Counter(assign_split_by_hash(f"{index}.jpg") for index in range(20_000))
    assert [counts[split] for split in ("train", "validation", "test")] == pytest.approx([16_000, 2000, 2000], rel=0.05)


@needs_real_data
def test_real_vg_7_has_the_known_counts(tmp_path):
    data_directory = shutil.copytree(
        REAL_DATA_DIRECTORY / "vl-checklist", tmp_path / "data", copy_function=shutil.copyfile
    )
    resaved = json.dumps(json.loads((data_directory / "zero_shot.json").read_text()), indent=1)
    (data_directory / "zero_shot.json").write_text(resaved, encoding="utf-8-sig", newline="\r\n")
    benchmark = vg_7.load(data_directory)
    assert [len(rows) for rows in benchmark.tasks["state"].values()] == [771, 83, 87]
    assert sum(len(rows) for task in benchmark.tasks.values() for rows in task.values()) == 62_950
    assert {source: len(rows) for source, rows in benchmark.wild.items()} == {"released": 21_006, "clean": 3807}


def test_benchmarks_order_and_pool_their_files(data):
    def get_source_files(benchmark):
        return {name: {row.negative[4:] for row in task["train"]} for name, task in benchmark.load(data).tasks.items()}

    vg, vaw, pooled = map(get_source_files, (vg_7, vaw_5, vg_vaw_7))
    assert list(vg) == list(pooled) == ["state", "action", "size", "spatial", "material", "relation-action", "color"]
    assert list(vaw) == ["state", "action", "size", "material", "color"]
    assert pooled["action"] == {"attribute/vg/action", "attribute/vaw/action"} == vg["action"] | vaw["action"]
    assert pooled["relation-action"] == vg["relation-action"] == {"relation/vg/action"}


def test_released_split_takes_precedence_over_the_hash(data):
    hashed_benchmark = vg_7.load(data)
    reassigned_row = hashed_benchmark.tasks["state"]["train"][0]
    (data / "data/split_file.pickle").write_bytes(pickle.dumps({"image_splits": {reassigned_row.image: 2}}))
    benchmark = vg_7.load(data)
    assert (hashed_benchmark.split, benchmark.split) == ("hash", "released+hash")
    assert set(benchmark.tasks["state"]["test"]) == {reassigned_row, *hashed_benchmark.tasks["state"]["test"]}
    assert {row.image for row in benchmark.wild["clean"]} == {row.image for row in benchmark.tasks["state"]["train"]}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("data/split_file.pickle", pickle.dumps(Counter()), "collections.Counter"),
        ("data/split_file.pickle", pickle.dumps({"image_splits": {"a": 3}}), "0, 1 or 2"),
        (STATE_FILE, b'[["a.jpg", {"POS": ["x"], ', "state.json is not valid JSON"),
        (STATE_FILE, b'[["a.jpg", {"POS": ["x"], "NEG": []}]]', "state.json, row 1"),
        (STATE_FILE, b"[]", "'state' has no test triplets"),
    ],
)
def test_invalid_file_error_names_the_file(data, file, content, message):
    (data / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        select_tasks(vg_7.load(data), Settings(), make_small_blip())


def test_caption_lists_are_paired_by_index(tmp_path):
    path = tmp_path / "task.json"
    path.write_text('[["a.jpg", {"POS": ["A", "b"], "NEG": ["c", "d"]}]]')
    assert read_triplets(path) == [("a.jpg", "a", "c"), ("a.jpg", "b", "d")]


@pytest.mark.parametrize(("keep_equal_captions", "expected_row_count"), [(False, 2), (True, 3)])
def test_equal_captions_are_dropped_by_default_and_duplicate_rows_are_not(
    data, keep_equal_captions, expected_row_count
):
    rows = [(f"{index}.jpg", "wet", negative) for index in range(40) for negative in ("dry", "dry", "Wet.")]
    write_task_file(data / STATE_FILE, rows)
    task = select_tasks(
        vg_7.load(data), Settings(keep_equal_captions=keep_equal_captions, tasks="state"), make_small_blip()
    ).tasks[0]
    assert set(Counter(row.image for row in task.train + task.evaluation).values()) == {expected_row_count}


def test_subsampling_is_deterministic_nested_and_uniform():
    rows = list(range(1000))
    sample = subsample_deterministically(rows, 100)
    assert len(sample) == 100
    assert 400 < np.mean(sample) < 600
    assert set(subsample_deterministically(rows, 10)) < set(sample)
    assert subsample_deterministically(rows, None) == subsample_deterministically(rows, 5000) == rows


def test_task_file_over_the_size_limit_is_rejected(data, monkeypatch):
    monkeypatch.setattr("clbench.data.sources.vl_checklist.MAX_FILE_BYTES", 100)
    with pytest.raises(UserError, match=r"state\.json is over"):
        vg_7.load(data)
