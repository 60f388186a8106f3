import json
import shutil

from PIL import Image

import clbench
from clbench.cli import main
from clbench.data.triplets import assign_split_by_hash
from clbench.tools.audit import audit_data, build_audit_tables
from support import REAL_DATA_DIRECTORY, needs_real_data, write_task_file


def test_every_data_error_is_reported_with_exit_status_0(data, capsys):
    names = [f"VG_100K/{number}.jpg" for number in range(40)]
    train, missing, corrupt, *_ = (name for name in names if assign_split_by_hash(name) == "train")
    test = next(name for name in names if assign_split_by_hash(name) == "test")
    shutil.copy(data / "images" / train, data / "images" / test)
    (data / "images" / missing).unlink()
    (data / "images" / corrupt).write_bytes(b"")
    (data / "data/Attribute/vaw/color.json").unlink()
    rows = [(train, "wet", "dry"), (train, "Wet.", "dry"), (train, "dry", "old"), (test, "red", "red")]
    write_task_file(data / "data/Attribute/vaw/state.json", rows)
    write_task_file(data / "zero_shot.json", [rows[0], (test, "a", "b"), (missing, "a", "b")])

    assert main(["data", "check", "--data", str(data), "--benchmark", "vaw-5", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results.pop("tasks")["state"] == {"train": 3, "validation": 0, "test": 1}
    assert results == {
        **{"triplets": 124, "split": "hash", "missing_files": ["data/Attribute/vaw/color.json"]},
        **{"missing_images": [missing], "unreadable_images": [corrupt], "unreadable_because": {corrupt: "it is empty"}},
        **{"duplicate_triplets": 1, "equal_captions": 1, "contradictory_captions": 1},
        **{"identical_images": [sorted([train, test])], "images_in_two_splits": [sorted([train, test])]},
        **{"wild_rows": 3, "wild_rows_in_tasks": 1, "wild_rows_on_held_out_images": 2, "clean_wild_rows": 1},
        "training_rows_on_held_out_images": 6,
        "validation_rows_on_test_images": 0,
        "near_duplicate_images": [],
        "backbones": {},
    }
    assert main(["data", "check", "--data", str(data)]) == 0
    assert f"unreadable_images: {corrupt} (it is empty)" in capsys.readouterr().out


@needs_real_data
def test_the_released_wild_set_leaks_from_the_tasks():
    results = clbench.check_data(REAL_DATA_DIRECTORY / "vl-checklist")
    assert (results["wild_rows_in_tasks"], results["wild_rows"]) == (9805, 21_006)


@needs_real_data
def test_the_sample_has_two_pairs_of_identical_photographs():
    results = clbench.check_data(REAL_DATA_DIRECTORY / "vg-sample")
    assert (results["triplets"], len(results["identical_images"]), results["missing_images"]) == (2318, 2, [])


def test_backbone_loading_errors_are_reported(data, capsys, tmp_path):
    assert main(["data", "check", "--data", str(data), "--backbone", "captions", str(tmp_path), "--json"]) == 0
    errors = json.loads(capsys.readouterr().out)["backbones"]
    assert errors["captions"] is None
    assert str(tmp_path) in errors[tmp_path.name]


def save_solid_images(directory, **colors):
    for name, color in colors.items():
        Image.new("RGB", (4, 4), color).save(directory / name.replace("_", "."))


def test_a_user_wild_table_is_checked_by_pixel_digest(tmp_path):
    (tmp_path / "wild").mkdir()
    save_solid_images(tmp_path, a_png="red", b_png="blue")
    save_solid_images(tmp_path / "wild", a_bmp="red", copy_tiff="blue", b_png="green")
    (tmp_path / "my.csv").write_text("task,image,positive,negative,split\nt,a.png,x,y,train\nt,b.png,x,y,test\n")
    rows = ["image,positive,negative", "a.bmp,x,y", "copy.tiff,p,q", "b.png,x,y", "gone.png,p,q"]
    (tmp_path / "wild/wild.csv").write_text("\n".join(rows))
    results = audit_data(None, [str(tmp_path / "my.csv")], tmp_path / "wild/wild.csv")
    assert {key: value for key, value in results.items() if "wild" in key and value} == {
        "wild_rows": 4,
        "wild_rows_in_tasks": 1,
        "wild_rows_on_held_out_images": 1,
        "clean_wild_rows": 3,
        "held_out_wild_images": ["copy.tiff"],
        "missing_wild_images": ["gone.png"],
    }


def test_a_classification_table_is_audited(tmp_path):
    save_solid_images(tmp_path, a_png="red", b_png="blue", c_png="green", a_bmp="red")
    rows = ["t,a.png,cat,train", "t,b.png,dog,train", "t,b.png,dog,train", "t,c.png,fox,train"]
    rows += ["t,a.bmp,dog,test", "t,c.png,fox,test"]
    (tmp_path / "my.csv").write_text("\n".join(["task,image,label,split", *rows]))
    (tmp_path / "prompts.csv").write_text("task,template\nt,a {}\nt,a photo\n")
    results = audit_data(None, [str(tmp_path / "my.csv")])
    assert results["classes"]["t"]["dog"] == {"train": 2, "validation": 0, "test": 1}
    assert (results["labelled_images"], results["duplicate_rows"], results["training_rows_on_held_out_images"]) == (
        6,
        2,
        2,
    )
    assert results["images_in_two_splits"] == [["a.bmp", "a.png"], ["c.png"]]
    assert results["images_under_two_labels"] == [["a.bmp (dog)", "a.png (cat)"]]
    assert (results["classes_without_test_images"], results["templates_without_a_class"]) == (
        ["t: cat"],
        ["t: a photo"],
    )
    sizes_table, results_table = build_audit_tables(results | {"backbones": {}})
    assert sizes_table.rows[0].cells == ["3", "4", "0", "2"]
    assert "images_under_two_labels: a.bmp (dog) = a.png (cat)" in results_table.notes


def test_a_missing_dataset_is_reported(tmp_path):
    results = audit_data(tmp_path, ["cifar100"])
    assert (list(results["unreadable_tasks"]), results["labelled_images"]) == (["cifar100"], 0)
