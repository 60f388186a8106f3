"""User-supplied classification data, as a directory or as a table."""

import unicodedata
from pathlib import Path

import pytest

from clbench import UserError
from clbench.data.classes import Classes, LabelledImage
from clbench.data.sources import user_directory, user_file
from support import REAL_DATA_DIRECTORY, needs_real_data

PETS = ["pets/train/guinea_pig/1.jpg", "pets/train/cat/2.jpg", "pets/test/cat/3.jpg", "pets/test/guinea_pig/4.jpg"]
LAND = ["land/test/river/5.png", "land/test/forest/6.png"]
TABLE = "task,image,label,split\npets,1.jpg,dog,train\npets,2.jpg,cat,train\npets,3.jpg,cat,test\n"


def load_directory(root, *entries, prompts=None):
    """Creates `entries` as empty files, or as directories if they end in a slash, and loads `root`."""
    for entry in entries:
        (root / entry).parent.mkdir(parents=True, exist_ok=True)
        if entry.endswith("/"):
            (root / entry).mkdir()
        else:
            (root / entry).touch()
    if prompts is not None:
        (root / "prompts.csv").write_text(f"task,template\n{prompts}", encoding="utf-8")
    return user_directory.load(root, None)


def load_table(root, text, prompts=None):
    (root / "mine.csv").write_text(text, encoding="utf-8")
    if prompts is not None:
        (root / "prompts.csv").write_text(f"task,template\n{prompts}", encoding="utf-8")
    return user_file.load(root / "mine.csv", None)


def test_directory_defines_tasks_splits_and_classes(tmp_path):
    prompts = 'pets,"A {}, asleep."\nland,{} from above\npets,my {}\n'
    benchmark = load_directory(tmp_path, *PETS, *LAND, "pets/Val/guinea pig/7.JPEG", prompts=prompts)
    assert benchmark.objective == "classification"
    assert list(benchmark.tasks) == ["pets", "land"]
    assert benchmark.classes["pets"] == Classes(("cat", "guinea pig"), ("A {}, asleep.", "my {}"))
    assert benchmark.tasks["pets"]["train"] == [LabelledImage(PETS[1], "cat"), LabelledImage(PETS[0], "guinea pig")]
    assert benchmark.tasks["pets"]["validation"] == [LabelledImage("pets/Val/guinea pig/7.JPEG", "guinea pig")]
    assert benchmark.tasks["land"]["train"] == []


def test_tasks_are_sorted_naturally_without_prompts_csv(tmp_path):
    benchmark = load_directory(
        tmp_path, *(f"{task}/test/cat/1.jpg" for task in ("task10", "Task3", "task2", "my pets"))
    )
    assert list(benchmark.tasks) == ["my-pets", "task2", "Task3", "task10"]
    assert benchmark.classes["task2"].templates == ("a photo of a {}.",)


def test_result_is_independent_of_file_system_order(tmp_path, monkeypatch):
    expected = load_directory(tmp_path, *PETS, *LAND, "pets/train/cat/0.jpg")
    iterdir = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda directory: list(iterdir(directory))[::-1])
    actual = load_directory(tmp_path)
    assert (list(actual.tasks.items()), actual.classes) == (list(expected.tasks.items()), expected.classes)


def test_system_files_are_ignored(tmp_path):
    expected = load_directory(tmp_path, *PETS)
    system_files = [".DS_Store", "._1.jpg", "Thumbs.db", "desktop.ini", "README", "README.md", "1.jpg:Zone.Identifier"]
    system_files += ["__MACOSX/pets/train/cat/._2.jpg", ".ipynb_checkpoints/2-checkpoint.jpg"]
    levels = ["", "pets/", "pets/train/", "pets/train/cat/"]
    actual = load_directory(tmp_path, *(level + name for level in levels for name in system_files))
    assert (actual.tasks, actual.classes) == (expected.tasks, expected.classes)


@pytest.mark.parametrize("name", ["photo", "photo.heic", ".photo.jpg", "readme.png", "photo.jpg.part"])
def test_every_possible_image_file_is_a_sample(tmp_path, name):
    benchmark = load_directory(tmp_path, *PETS, f"pets/test/cat/{name}")
    assert LabelledImage(f"pets/test/cat/{name}", "cat") in benchmark.tasks["pets"]["test"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("9.jpg", "expected a task directory"),
        ("pets/9.jpg", "expected a split directory"),
        ("pets/train/9.jpg", "expected a class directory"),
        ("pets/train/cat/more/9.jpg", "expected an image file"),
        ("train/cat/9.jpg", "cat: expected a split directory"),
        ("pets/extra/cat/9.jpg", "train, validation or test"),
        ("pets/training/cat/9.jpg", "both map to the split 'train'"),
        ("pets/train/guinea pig/9.jpg", "both map to the class"),
        ("pets/val/Cat/9.jpg", "differ only in case"),
        ("pets/train/dog/", "contains no image"),
        ("pets/train/dog/.DS_Store", "contains no image"),
        ("pets/train/_/9.jpg", "empty class name"),
        ("pets/val/", "contains no class directory"),
        ("land/", "contains no split directory"),
        ("prompts.xlsx", "would not be read"),
        ("prompts.csv.txt", "would not be read"),
        ("prompts.txt", "would not be read"),
        ("prompts.parquet", "would not be read"),
    ],
)
def test_invalid_directory_layout_is_rejected(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        load_directory(tmp_path, *PETS, entry)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ("pets,a {}\n", "no row for the task 'land'"),
        ("Pets,a {}\nland,a {}\n", "no row for the task 'pets'"),
        ("pets,a {}\nland,a {}\nsea,a {}\n", "'sea', which has no images"),
        ("pets,a {}\nland,\n", "row 3: the template is empty"),
        ("pets,a {}\npets,a {}\nland,a {}\n", "row 3: .* has a duplicate template"),
        ("pets,a {}, asleep\nland,a {}\n", "row 2: more cells"),
    ],
)
def test_prompts_csv_that_mismatches_the_directory_is_rejected(tmp_path, prompts, message):
    with pytest.raises(UserError, match=message):
        load_directory(tmp_path, *PETS, *LAND, prompts=prompts)


def test_nfd_and_nfc_names_are_the_same_class(tmp_path):
    composed = "cr\N{LATIN SMALL LETTER E WITH CIRCUMFLEX}pe"
    decomposed = unicodedata.normalize("NFD", composed)
    benchmark = load_directory(tmp_path, f"food/train/{decomposed}/1.jpg", f"food/test/{composed}/2.jpg")
    assert benchmark.classes["food"].names == (composed,)


@needs_real_data
def test_five_domains_has_the_documented_tasks_and_sizes():
    benchmark = user_directory.load(REAL_DATA_DIRECTORY / "five-domains", None)
    sizes = {task: [len(rows) for rows in splits.values()] for task, splits in benchmark.tasks.items()}
    assert list(sizes) == ["satellite", "fruit", "signs", "clothing", "digits", "objects"]
    assert sizes.pop("objects") == [0, 0, 120]
    assert list(sizes.values()) == [[160, 40, 120]] * 5
    assert "sea or lake" in benchmark.classes["satellite"].names


def test_table_preserves_row_order_and_label_text(tmp_path):
    extra_rows = "land,4.jpg,St._Helens (WA),test\nland,5.jpg,007,test\nland,3.jpg,NA,test\n"
    benchmark = load_table(tmp_path, TABLE + extra_rows, prompts="land,{} from above\npets,My\N{NO-BREAK SPACE}{}.\n")
    assert benchmark.objective == "classification"
    assert list(benchmark.tasks) == ["pets", "land"]
    assert benchmark.tasks["pets"]["train"] == [LabelledImage("1.jpg", "dog"), LabelledImage("2.jpg", "cat")]
    assert benchmark.classes == {
        "pets": Classes(("cat", "dog"), ("My {}.",)),
        "land": Classes(("007", "NA", "St._Helens (WA)"), ("{} from above",)),
    }


@pytest.mark.parametrize(
    ("text", "prompts", "message"),
    [
        (TABLE + "pets,4.jpg,,test\n", None, "row 5: the label is empty"),
        (TABLE + "pets,4.jpg,Cat,test\n", None, "'Cat' and 'cat', which differ only in case"),
        (TABLE + "pets,./3.jpg,dog,test\n", None, "row 5: 3.jpg is labeled 'dog', but 'cat' in row 4"),
        ("task,image,label,template\npets,1.jpg,cat,my {}\n", None, "'template' would not be read"),
        (TABLE, "pet,a {}\n", "no row for the task 'pets'; it names pet"),
        (TABLE, "PETS,a {}\npets,my {}\n", "'PETS', which has no images"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, text, prompts, message):
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, text, prompts)
