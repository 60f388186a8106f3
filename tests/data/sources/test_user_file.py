import csv
import io
import json

import openpyxl
import pandas as pd
import pytest
from PIL import Image

from clbench import UserError
from clbench.cli import main
from clbench.data.sources import user_file
from clbench.data.triplets import assign_split_by_hash
from clbench.utils import spreadsheets, table_formats

HEADER = "task,image,positive,negative,split\n"
ROWS = [
    ["task", "image", "positive", "negative", "split"],
    ["object size", "a/1.png", "Big; red, café; table.", "NA", "train"],
    ["color", "a/2.png", "null; void", "007", "val"],
    ["object size", "b/1.png", 'A 12" cake; iced', "1,5", "TEST"],
]
EXPECTED = {
    "object-size": {
        "train": [("a/1.png", "Big; red, café; table.", "NA")],
        "validation": [],
        "test": [("b/1.png", 'A 12" cake; iced', "1,5")],
    },
    "color": {"train": [], "validation": [("a/2.png", "null; void", "007")], "test": []},
}


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def make_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


@pytest.fixture
def load(tmp_path):
    def load_content(content):
        (tmp_path / "my.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return user_file.load(tmp_path / "my.csv", None)

    return load_content


@pytest.mark.parametrize(
    "content",
    [
        format_csv(ROWS, lineterminator="\n"),
        format_csv(ROWS).encode("utf-8-sig"),
        format_csv([["My tasks, 2026"], [], *ROWS, [""] * 5], delimiter=";"),
        format_csv(ROWS, delimiter="\t").encode("utf-16"),
        format_csv([[f" {name.title()}" for name in ROWS[0]], *ROWS[1:]]),
        format_csv([*ROWS[:2], [], ROWS[0], *ROWS[2:]]),
        format_csv([[index or "", *reversed(row), ""] for index, row in enumerate(ROWS)]),
        format_csv(ROWS).replace("a/", ".\\a\\"),
    ],
)
def test_common_csv_dialects_are_equivalent(load, content):
    benchmark = load(content)
    assert (list(benchmark.tasks.items()), benchmark.split) == (list(EXPECTED.items()), "table")


def test_workbook_cells_are_read_as_displayed(tmp_path):
    workbook = make_workbook([["My tasks"], [], *ROWS])
    workbook.active["D5"].value, workbook.active["D5"].number_format = 7, "000"
    workbook.create_sheet("more")
    path = tmp_path / "my.xlsx"
    workbook.save(path)
    assert user_file.load(path, None).tasks == EXPECTED
    workbook["more"].append(ROWS[1])
    workbook.save(path)
    with pytest.raises(UserError, match="the sheets Sheet, more"):
        user_file.load(path, None)


def test_percentages_in_a_workbook_keep_their_scale(tmp_path):
    workbook = make_workbook([[0.908, 90.8, "#N/A"]])
    workbook.active["A1"].number_format, workbook.active["B1"].number_format = "0%", '0.0"%"'
    path = tmp_path / "matrix.xlsx"
    workbook.save(path)
    assert spreadsheets.read_cells(path) == {1: ["90.8%", "90.8", "#N/A"]}


def test_size_limit_applies_to_the_uncompressed_workbook(tmp_path, load, monkeypatch):
    monkeypatch.setattr(table_formats, "MAX_TABLE_BYTES", 20_000)
    path = tmp_path / "my.xlsx"
    make_workbook([["a" * 30_000]]).save(path)
    assert path.stat().st_size < 20_000
    for read in (lambda: spreadsheets.read_cells(path), lambda: load("a" * 30_000)):
        with pytest.raises(UserError, match="the limit for a table"):
            read()


def test_unsplit_rows_use_the_hash_unless_another_row_assigns_their_image(load):
    images = [f"{directory}/{index}.png" for directory in "ab" for index in range(30)]
    rows = HEADER + "".join(f"size,{image},big,small,\n" for image in images)

    def get_splits(benchmark):
        return {row.image: split for split, rows in benchmark.tasks["size"].items() for row in rows}

    hash_splits = {image: assign_split_by_hash(image) for image in images}
    assert (get_splits(load(rows)), load(rows).split) == (hash_splits, "hash")
    reassigned_image = next(image for image in images if hash_splits[image] == "train")
    benchmark = load(f"{rows}color,{reassigned_image},red,blue,dev\n")
    assert (get_splits(benchmark), benchmark.split) == (hash_splits | {reassigned_image: "validation"}, "table+hash")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "a header and no rows"),
        (",1.png,a,b,", "row 2: the task is empty"),
        ("t,1.png,a\0,b,", "it is not text"),
        ("t,,a,b,", "row 2: the image is empty"),
        ("t,1.png,a", "row 2: the negative is empty"),
        ("t,1.png, ,b,", "row 2: the positive is empty"),
        ("train,1.png,a,b,\ntest,2.png,a,b,", "the column task contains split names"),
        ("t,1.png,a,b,eval", "row 2: the split is 'eval'"),
        ("t,1.png,a,b,test\nt,2.png,a,b,", "row 3: the split is empty"),
        ("my task,1.png,a,b,\nMy-task,2.png,a,b,", "row 3: the task 'My-task' is 'my task' above"),
        ("t,1.png,a,b,\nt,2.png,big, red car,blue car,", "row 3: more cells"),
        ('t,1.png,a,b,\nt,2.png,"stop" sign,b,', "row 3: .*Check its quotes"),
        ("".join(f"t,{index}/rgb.png,a,b,\n" for index in range(20)), r"20 of 20 images are named rgb\.png"),
    ],
)
def test_invalid_table_is_rejected(load, rows, message):
    with pytest.raises(UserError, match=rf"my\.csv.*{message}"):
        load(HEADER + rows)


def test_explicit_splits_are_preserved_and_unsplit_rows_inherit_test_over_train(tmp_path, load):
    benchmark = load(HEADER + f"t,{tmp_path}/x/../1.png,a,b,test\nu,1.png,c,d,train\nv,1.png,e,f,")
    nonempty_splits = {
        task: [split for split, rows in splits.items() if rows] for task, splits in benchmark.tasks.items()
    }
    assert nonempty_splits == {"t": ["test"], "u": ["train"], "v": ["test"]}
    assert benchmark.tasks["t"]["test"] == [("1.png", "a", "b")]
    assert benchmark.hash_split_tasks == ("v",)


def test_captions_are_used_verbatim(load):
    captions = ["'-5 °C' on a SIGN (C#)!", " ".join(["word"] * 60)]
    benchmark = load(format_csv([ROWS[0], ["t", "1.png", *captions, "test"]]))
    assert benchmark.tasks["t"]["test"] == [("1.png", *captions)]
    assert (benchmark.augment, benchmark.cleans_captions) == (False, False)


@pytest.mark.parametrize("header", ["subset", "Partition", "label", "caption", "выборка", ""])
def test_split_column_is_detected_under_any_header(load, header):
    rows = [[header, *ROWS[0][:-1], "object"]]
    rows += [
        [row[-1], *row[:-1], object_name] for row, object_name in zip(ROWS[1:], ["train", "cat", "cake"], strict=True)
    ]
    benchmark = load(format_csv(rows))
    assert (benchmark.tasks, benchmark.split) == (EXPECTED, "table")


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("part", ["train", "eval", "eval"], "row 3: the split is 'eval' in the column 'part'"),
        ("part", ["train", "test", "tset"], "row 4: the split is 'tset'"),
        ("part", ["train2014", "val2014", "val2014"], "row 2: the split is 'train2014'"),
        ("split,fold", ["train,train", "test,test", "train,test"], "row 4: the columns split and fold name different"),
    ],
)
def test_invalid_split_column_is_rejected(load, header, cells, message):
    rows = [f"t,{index}.png,a,b,{cell}" for index, cell in enumerate(cells)]
    with pytest.raises(UserError, match=message):
        load("\n".join([f"task,image,positive,negative,{header}", *rows]))


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("кот", "cp1251"), ("café", "cp1252"), ("żółw", "cp1250"), ("红车", "gbk"), ("ねこ", "cp932")],
)
def test_a_code_page_is_never_guessed(load, word, encoding):
    text = f"{HEADER}t,1.png,{word},b,test\n"
    with pytest.raises(UserError, match=r"line 2: invalid UTF-8.*CSV UTF-8"):
        load(text.encode(encoding))
    for unicode_encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert load(text.encode(unicode_encoding)).tasks["t"]["test"][0].positive == word


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("my.json", lambda frame, path: frame.to_json(path, orient="records", indent=2)),
        ("my.json", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("my.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True, force_ascii=False)),
        ("my.parquet", lambda frame, path: frame.astype({"Task": "category"}).to_parquet(path)),
    ],
)
def test_json_and_parquet_give_the_same_benchmark(tmp_path, name, write):
    frame = pd.DataFrame(ROWS[1:], columns=[header.title() for header in ROWS[0]])
    write(frame.assign(boxes=[[1, 2], [], None], score=[0.5, None, 1]), tmp_path / name)
    assert list(user_file.load(tmp_path / name, None).tasks.items()) == list(EXPECTED.items())


def test_json_numbers_are_read_verbatim(tmp_path):
    path = tmp_path / "my.json"
    path.write_text('[{"task": 1, "image": "1.png", "positive": 1.50, "negative": 1.5, "split": "test"}]')
    assert user_file.load(path, None).tasks["1"]["test"] == [("1.png", "1.50", "1.5")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[["a.jpg", {"POS": ["x"], "NEG": ["y"]}]]', "row 1 is not an object"),
        ('{"images": [], "annotations": []}', "its keys are images, annotations"),
        ('{\n "data": []\n}', "it is one JSON object"),
        ('{\n "train": [\n1 2]\n}', "line 3, column 3"),
        ('{"task": {"0": "t"}, "image": {"0": "a"}, "label": {"0": "b"}}', "task is not a string or number"),
        ('[{"task": "t", "image": "a", "positive": ["x"], "negative": "y"}]', "positive is not a string or number"),
        ('[{"task": "t", "image": "a", "label": "x", "label": "y"}]', "the key label twice"),
        ('[{"task": "t",\n "image": "a"', "line 2"),
        ("[]", "its keys are none"),
    ],
)
def test_unsupported_json_error_lists_the_expected_columns(tmp_path, text, message):
    path = tmp_path / "my.json"
    path.write_text(text)
    with pytest.raises(UserError, match=f"the columns task,image,positive,negative or task,image,label .*{message}"):
        user_file.load(path, None)


def test_corrupt_parquet_error_names_the_file(tmp_path):
    path = tmp_path / "my.parquet"
    path.write_text(HEADER)
    with pytest.raises(UserError, match=r"my\.parquet cannot be read"):
        user_file.load(path, None)


def test_data_check_finds_images_beside_the_table(tmp_path, load, capsys):
    load(format_csv(ROWS))
    for directory in "ab":
        (tmp_path / directory).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / directory / "1.png")
    assert main(["data", "check", "--benchmark", str(tmp_path / "my.csv"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["triplets"], report["missing_images"]) == (3, ["a/2.png"])
    assert report["images_in_two_splits"] == [["a/1.png", "b/1.png"]]


def test_renaming_tasks_changes_the_run_id(quick_run, data):
    def run_table(first_task, second_task):
        rows = [
            f"{task},images/VG_100K/{index}.jpg,{positive},dry"
            for task, positive in [(first_task, "a"), (second_task, "b")]
            for index in range(40)
        ]
        (data / "my tasks.csv").write_text("\n".join(["task,image,positive,negative", *rows]))
        return quick_run("zaf", benchmark=data / "my tasks.csv", set={"tasks": None, "epochs": 1}).iloc[0]

    original, renamed = run_table("x", "y"), run_table("y", "x")
    assert (original.benchmark, original["wild.source"], original.steps) == ("my tasks", "generated", 6)
    assert original.run != renamed.run
