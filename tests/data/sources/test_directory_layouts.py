"""Directories without a task level, and the error hints for inputs that are not datasets."""

import io
import shutil
import tarfile
from collections import Counter

import pytest

from clbench import UserError
from clbench.data.sources import user_directory, user_file
from dataset_files import encode_image, get_class_names, get_labels, write_files

SPLIT_LAYOUT = dict.fromkeys(
    [f"{split}/{name}/0.png" for split in ("train", "test") for name in ("circle", "star")], ""
)
CLASS_LAYOUT = {"circle/0.png": "", "star/0.png": ""}


def load_directory(root, files):
    return user_directory.load(write_files(root / "my figures", files), None)


def test_split_and_class_directories_are_one_task_named_after_the_directory(tmp_path):
    benchmark = load_directory(tmp_path, SPLIT_LAYOUT | {"prompts.csv": "task,template\nmy figures,my {}"})
    assert list(benchmark.tasks) == ["my-figures"]
    assert benchmark.classes["my-figures"].get_prompts() == ["my circle", "my star"]
    assert [row.image for row in benchmark.tasks["my-figures"]["test"]] == ["test/circle/0.png", "test/star/0.png"]


def test_class_directories_get_a_stratified_split(tmp_path):
    counts = {"bus": 50, "train": 3, "van": 1}  # A class may have the name of a split.
    files = {f"{name}/{index}.png": "" for name, count in counts.items() for index in range(count)}
    benchmark = load_directory(tmp_path, files)
    assert Counter(get_labels(benchmark, "train")) == {"bus": 40, "train": 1, "van": 1}
    assert (
        Counter(get_labels(benchmark, "validation")) == Counter(get_labels(benchmark, "test")) == {"bus": 5, "train": 1}
    )
    assert sorted(row.image for rows in benchmark.tasks["my-figures"].values() for row in rows) == sorted(files)


def test_a_task_may_have_the_name_of_a_split(tmp_path):
    assert list(load_directory(tmp_path, {f"train/{name}": "" for name in SPLIT_LAYOUT}).tasks) == ["train"]


@pytest.mark.parametrize(
    "text",
    ["file_name,label\ncircle/0.png,Circle", "file_name,label,author\ncircle/0.png,0,me\nstar/0.png,1,me", "a,b\n1,2"],
)
def test_metadata_that_agrees_with_the_directories_is_accepted(tmp_path, text):
    assert get_class_names(load_directory(tmp_path, SPLIT_LAYOUT | {"test/metadata.csv": text})) == ("circle", "star")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SPLIT_LAYOUT | {"test/metadata.csv": "file_name,label\ncircle/0.png,star"}, "the label 'star'"),
        (SPLIT_LAYOUT | {"metadata.jsonl": '{"file_name": "test/star/0.png", "bbox": [0, 0, 2, 2]}'}, "boxes in bbox"),
        (SPLIT_LAYOUT | {"metadata.csv": "file_name,split\ntest/star/0.png,train"}, "in the split train"),
        (SPLIT_LAYOUT | {"extra/star/0.png": ""}, "extra: expected a split directory"),
        (SPLIT_LAYOUT | {"val.tar": ""}, "val.tar is an archive"),
        (CLASS_LAYOUT | {"train_test_split.txt": ""}, "train_test_split.txt would be ignored"),
        (CLASS_LAYOUT | {"test_list.txt": ""}, "test_list.txt would be ignored"),
        ({"train/0.png": "", "test/0.png": "", "train/metadata.csv": ""}, "file_name becomes image"),
        ({"seg_train/0.png": "", "seg_test/0.png": ""}, "no class directories. Arrange"),
        ({"images/0.png": "", "masks/0.png": "", "table.csv": ""}, r"\(table.csv\), pass it as --benchmark"),
        ({"0.png": ""}, "no class directories. Arrange"),
        ({"test/0.tar": "", "classnames.txt": ""}, "archives, such as test/0.tar. Extract"),
        ({"art/cat/0.png": "", "photo/cat/0.png": ""}, r"\(art, photo\) is not train"),
        ({"images/0.png": "", "split_zhou_OxfordPets.json": ""}, "Pass its split file"),
        ({"dataset_dict.json": "", "train/data.arrow": ""}, "to_parquet"),
    ],
)
def test_unsupported_directory_error_has_a_specific_hint(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load_directory(tmp_path, files)


def make_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0.png"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.tar", make_tar(), "an archive.* Extract it"),
        ("data.csv.gz", b"\x1f\x8b", "an archive.* Extract it"),
        ("data", make_tar(), "an archive: extract it"),
        ("data.npz", b"PK", "serialized arrays"),
        ("data.xls", b"\xd0\xcf", r"Save it as \.xlsx"),
        ("data.png", encode_image("red"), "is an image"),
        ("data.bin", b"\x80\x02\x00\xff" * 9, "not text.* Pass a table"),
        ("data.parquet", b"PAR1", "corrupt"),
        ("data.xlsx", b"task,image,label", "corrupt"),
        ("data.json", '{\n"images": []\n}', "it is one JSON object"),
        ("data.csv", "path,class\n0.png,cat", r"rename the columns if its first row \(path,class\)"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("data") else "",
)
def test_non_table_file_error_has_no_encoding_hint(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as error:
        user_file.load(write_files(tmp_path, {name: content}) / name, None)
    assert "UTF-8" not in str(error.value)


def test_a_zip_is_recognized_under_a_tables_suffix(tmp_path):
    archive = shutil.make_archive(tmp_path / "data", "zip", write_files(tmp_path / "images", CLASS_LAYOUT))
    with pytest.raises(UserError, match="an archive: extract it"):
        user_file.load(shutil.move(archive, tmp_path / "data.csv"), None)
