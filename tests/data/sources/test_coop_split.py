"""CoOp's split JSON."""

import json

import pytest

from clbench import UserError
from clbench.data.sources import user_file
from dataset_files import encode_image, get_class_names, get_labels, write_files

SPLITS = {
    "train": [["a/1.png", 10, "great_pyrenees"], ["b/2.png", 2, "pug"]],
    "val": [],
    "test": [["b/3.png", 2, "pug"], ["a/4.png", 10, "great_pyrenees"]],
}


def write_dataset(root, split_file, image_root, splits=SPLITS):
    images = {f"{image_root}/{entry[0]}": encode_image("red") for entries in SPLITS.values() for entry in entries}
    return write_files(root, {split_file: json.dumps(splits, indent=1), **images}) / split_file


def test_a_split_file_is_one_task_with_its_classes_in_label_order(tmp_path):
    write_files(tmp_path, {"cat_to_name.json": '{"1": "another name"}'})
    benchmark = user_file.load(write_dataset(tmp_path, "split_coop.json", "."), None)
    assert list(benchmark.tasks) == ["split_coop"]
    assert get_class_names(benchmark) == ("pug", "great pyrenees")
    assert get_labels(benchmark, "train") == ["great pyrenees", "pug"]
    assert [row.image for row in benchmark.tasks["split_coop"]["test"]] == ["b/3.png", "a/4.png"]


@pytest.mark.parametrize(
    ("split_file", "image_root", "data"),
    [
        ("eurosat/split_zhou_EuroSAT.json", "eurosat/2750", None),
        ("cars/split_zhou_StanfordCars.json", "cars", None),
        ("flowers/renamed.json", "flowers/jpg", None),
        ("splits/split_zhou_Caltech101.json", "root/caltech-101/101_ObjectCategories", "root"),
        ("splits/split_zhou_SUN397.json", "sun/SUN397", "sun"),
        ("splits/mine.json", "photos", "photos"),
        ("pets/split_zhou_OxfordPets.json", "pets/images", "another-benchmarks-data"),
    ],
)
def test_image_root_follows_the_coop_layout_or_the_data_option(tmp_path, split_file, image_root, data):
    benchmark = user_file.load(write_dataset(tmp_path, split_file, image_root), data and tmp_path / data)
    assert benchmark.images.directory == tmp_path / image_root


def test_unknown_or_ambiguous_image_root_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"a/1\.png, which are not under .* as --data"):
        user_file.load(write_dataset(tmp_path, "split.json", "photos"), None)
    write_dataset(tmp_path, "split.json", "images")
    path = write_dataset(tmp_path, "split.json", "jpg")
    with pytest.raises(UserError, match="Pass one of them as --data"):
        user_file.load(path, None)
    assert user_file.load(path, tmp_path / "jpg").images.directory == tmp_path / "jpg"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val": [["a/1.png", 10]]}, "entry 1 of 'val'"),
        ({"extra": []}, "'extra' is not a list named train, val or test"),
        ({"val": [["5.png", 3, "pug"]]}, "both named 'pug'"),
        ({"val": [["5.png", 2, "beagle"]]}, "the class id 2 is named 'beagle'"),
        ({"val": [["5.png", -1, "other"]]}, "placeholder"),
        ({"train": [], "test": []}, "only empty splits"),
    ],
)
def test_invalid_split_file_is_rejected(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        user_file.load(write_dataset(tmp_path, "split.json", ".", SPLITS | changes), None)
