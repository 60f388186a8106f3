"""Row selection: leaks, equal captions, subsampling, class groups and evaluation-only tasks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from clbench import UserError
from clbench.data.benchmark import Benchmark
from clbench.data.classes import Classes, LabelledImage
from clbench.data.filtering import row_filters
from clbench.data.images import ImageArrays
from clbench.data.sources import user_file
from clbench.data.triplets import Triplet, assign_split_by_hash
from clbench.data.wild.selection import select_wild
from clbench.objectives.registry import select_tasks
from clbench.settings import PROTOCOLS, make_settings
from support import make_small_blip

LABELS = ("red", "blue", "wet", "dry", "cat")


def make_noise(seed):
    return np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype="uint8")


def select_rows(benchmark, values=None, text_only=False):
    backbone = make_small_blip()
    if text_only:
        backbone.image_size = None
    return select_tasks(benchmark, make_settings(values or {}), backbone)


def get_names(rows):
    return [row.image for row in rows]


@pytest.fixture
def load_table(tmp_path):
    """Returns a function that loads rows `task,image,split` as a benchmark, beside the images 0.png to 11.png."""
    for index in range(12):
        Image.fromarray(make_noise(index)).save(tmp_path / f"{index}.png")

    def load(*rows, captions="red cat,blue cat"):
        lines = ["task,image,split,positive,negative"]
        lines += [row if row.count(",") == 4 else f"{row},{captions}" for row in rows]
        (tmp_path / "my.csv").write_text("\n".join(lines))
        return user_file.load(tmp_path / "my.csv", None)

    return load


def make_labeled_benchmark(sizes=None, **changes):
    """`sizes` maps each task and split to the number of images per class. `changes` replace benchmark fields."""
    sizes = sizes or {"pets": {"train": 4, "validation": 1, "test": 2}}
    arrays, tasks = {}, {}
    for task, split_sizes in sizes.items():
        tasks[task] = {}
        for split, count in split_sizes.items():
            rows = [
                LabelledImage(f"{task}/{split}/{label}/{index}", label) for index in range(count) for label in LABELS
            ]
            for row in rows:
                arrays[row.image] = make_noise(len(arrays))
            tasks[task][split] = rows
    classes = dict.fromkeys(tasks, Classes(LABELS))
    return replace(
        Benchmark(tasks, ImageArrays(arrays), "drawn", objective="classification", classes=classes), **changes
    )


def test_lossless_copy_of_a_held_out_image_of_any_task_is_dropped_from_training(load_table, tmp_path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", "saved again")
    Image.fromarray(make_noise(0)).save(tmp_path / "tagged.png", pnginfo=metadata)
    Image.fromarray(make_noise(1)).save(tmp_path / "copy.bmp")
    Image.fromarray(make_noise(2)).convert("RGBA").save(tmp_path / "copy.webp", lossless=True)
    benchmark = load_table(
        *(f"a,{index}.png,train" for index in range(5)),
        *("a,tagged.png,test", "a,copy.bmp,validation", "b,5.png,train", "b,copy.webp,test", "b,3.png,test"),
    )
    fair = select_rows(benchmark, {"max_eval": 1})
    assert (get_names(fair.tasks[0].train), fair.dropped_rows) == (["4.png"], {row_filters.TRAIN_LEAKED: 4})
    assert get_names(select_rows(benchmark, {"tasks": "a"}).tasks[0].train) == ["2.png", "3.png", "4.png"]
    assert get_names(select_rows(benchmark, text_only=True).tasks[0].train) == ["0.png", "1.png", "2.png", "4.png"]
    paper = select_rows(benchmark, PROTOCOLS["paper"])
    assert (len(paper.tasks[0].train), paper.dropped_rows) == (5, {})


def test_missing_file_is_matched_by_name(load_table):
    selection = select_rows(
        load_table("a,missing.png,train", "a,other.png,train", "a,missing.png,validation", "a,0.png,test")
    )
    assert get_names(selection.tasks[0].train) == ["other.png"]


def test_rows_are_dropped_before_subsampling(load_table):
    valid_rows = [*(f"a,{index}.png,train" for index in range(1, 11)), "a,0.png,test"]
    mixed_rows = ["a,0.png,train", "a,11.png,train,red zebra,red horse", "a,11.png,test,Red,red", *valid_rows]
    filtered, expected = (
        select_rows(load_table(*rows), {"max_train": 4, "max_eval": 1}) for rows in (mixed_rows, valid_rows)
    )
    assert filtered.tasks == expected.tasks
    assert filtered.dropped_rows == {row_filters.TRAIN_LEAKED: 1, row_filters.SAME_TOKENS: 2}


def test_captions_that_are_equal_after_truncation_are_dropped(load_table):
    prefix = "red cat " * 40
    benchmark = load_table("a,0.png,train", "a,1.png,test", f"a,2.png,test,{prefix}wet,{prefix}dry")
    assert select_rows(benchmark).dropped_rows == {row_filters.SAME_TOKENS: 1}
    assert len(select_rows(benchmark, {"keep_equal_captions": True}).tasks[0].evaluation) == 2


def test_the_rows_of_skipped_images_are_counted(load_table, tmp_path):
    (tmp_path / "1.png").write_bytes(b"")
    benchmark = load_table("a,0.png,train", "a,1.png,train", "a,1.png,train", "a,2.png,test", "a,missing.png,test")
    selection = select_rows(benchmark, {"skip_bad_images": True})
    assert (selection.dropped_rows, selection.bad_images.names) == (
        {row_filters.BAD_IMAGE: 3},
        {"1.png", "missing.png"},
    )


@pytest.mark.parametrize(
    ("rows", "values", "message"),
    [
        (["a,0.png,train", "a,0.png,test"], {}, "'a' has no training rows left"),
        (["a,0.png,train,红,蓝", "a,1.png,test"], {}, "'a' has no train triplet that can be scored"),
        (["a,0.png,train", "a,1.png,test,红,蓝"], {}, "'a' has no test triplet that can be scored"),
        (["a,0.png,train", "a,1.png,test"], {"eval_split": "validation"}, "'a' has no validation triplets"),
        (["a,0.png,test"], {}, "No task has training rows: a.*epochs=0"),
        (["a,0.png,test"], {"epochs": 0, "eval_split": "validation"}, "Task 'a' has no validation triplets"),
        (["a,0.png,train", "a,1.png,test"], {"shots": 1}, "shots is for classification"),
        (["a,0.png,train", "a,1.png,test"], {"class_groups": 2}, "class_groups is for classification"),
        (["a,0.png,train", "a,1.png,test"], {"labels": "seen"}, "labels is for classification"),
        (["a,0.png,train", "a,1.png,test"], {"wild.captions": "c.csv"}, "wild.captions is for classification"),
    ],
)
def test_invalid_matching_data_or_settings_are_rejected(load_table, rows, values, message):
    with pytest.raises(UserError, match=message):
        select_rows(load_table(*rows), values)


def test_task_without_training_rows_after_the_hash_split_is_rejected(load_table):
    image = next(name for name in map("{}.jpg".format, range(99)) if assign_split_by_hash(name) == "test")
    with pytest.raises(UserError, match="'b' has no train triplets, because the split by file name"):
        select_rows(load_table("a,0.png,train", "a,1.png,test", f"b,{image},"))


def test_evaluation_only_task_comes_last_and_is_skipped_on_the_validation_split(load_table):
    benchmark = load_table(
        "eval-only,0.png,test", "a,0.png,train", "a,1.png,train", "a,2.png,validation", "a,3.png,test"
    )
    learned_task, evaluation_task = select_rows(benchmark).tasks
    assert (learned_task.name, learned_task.is_learned) == ("a", True)
    assert (evaluation_task.name, evaluation_task.is_learned, evaluation_task.train) == ("eval-only", False, [])
    validation_selection = select_rows(benchmark, {"eval_split": "validation"})
    assert [(task.name, task.train) for task in validation_selection.tasks] == [("a", learned_task.train)]
    assert validation_selection.dropped_rows == {row_filters.MISSING_SPLIT: 1, row_filters.TRAIN_LEAKED: 1}
    assert [task.is_learned for task in select_rows(benchmark, {"epochs": 0, "tasks": "eval-only"}).tasks] == [True]


def test_class_groups_are_ordered_and_selectable_by_name():
    benchmark = make_labeled_benchmark(
        {"pets": {"train": 2, "test": 1}, "toys": {"train": 2, "test": 1}}, orders={"back": ["toys"]}
    )
    first, second = select_rows(benchmark, {"class_groups": 2, "tasks": "pets"}).tasks
    assert (first.name, first.classes.names) == ("pets-1", ("red", "blue", "wet"))
    assert Counter((row.task, row.label) for row in second.train) == {("pets-2", "dry"): 2, ("pets-2", "cat"): 2}
    assert {(row.task, row.label) for row in second.evaluation} == {("pets-2", "dry"), ("pets-2", "cat")}
    for tasks, expected in [("toys-2,pets-1", "toys-2 pets-1"), ("back", "toys-1 toys-2 pets-1 pets-2")]:
        assert [
            task.name for task in select_rows(benchmark, {"class_groups": 2, "tasks": tasks}).tasks
        ] == expected.split()


def test_few_shot_samples_are_nested_and_drawn_after_leak_removal():
    benchmark = make_labeled_benchmark()
    benchmark.images.arrays["pets/train/cat/0"] = benchmark.images.arrays["pets/test/red/0"]
    two_shot, three_shot, nine_shot = (select_rows(benchmark, {"shots": shots}).tasks[0].train for shots in (2, 3, 9))
    assert Counter(row.label for row in three_shot) == dict.fromkeys(LABELS, 3)
    assert set(two_shot) < set(three_shot) < set(nine_shot)
    assert Counter(row.label for row in nine_shot) == dict.fromkeys(LABELS, 4) | {"cat": 3}


@pytest.mark.parametrize(
    ("is_held_out", "hold_out", "expected_count"), [(True, True, 20), (True, False, 25), (False, False, 20)]
)
def test_hold_out_false_only_restores_rows_split_from_training(is_held_out, hold_out, expected_count):
    selection = select_rows(make_labeled_benchmark(validation_is_held_out=is_held_out), {"hold_out": hold_out})
    assert (len(selection.tasks[0].train), selection.dropped_rows) == (expected_count, {})


def test_only_the_selected_tasks_are_loaded():
    class PetsOnlyMapping(Mapping):
        def __init__(self, mapping):
            self.mapping = mapping

        def __getitem__(self, task):
            assert task == "pets"
            return self.mapping[task]

        def __iter__(self):
            return iter(["cars", "pets"])

        def __len__(self):
            return 2

    benchmark = make_labeled_benchmark()
    lazy_benchmark = replace(
        benchmark, tasks=PetsOnlyMapping(benchmark.tasks), classes=PetsOnlyMapping(benchmark.classes)
    )
    for values in ({"tasks": "pets"}, {"tasks": "pets-2", "class_groups": 2}):
        assert select_rows(lazy_benchmark, values).tasks == select_rows(benchmark, values).tasks
        assert select_rows(lazy_benchmark, values).sample_count == 35


def test_class_needs_training_images_but_no_test_images():
    benchmark = make_labeled_benchmark()
    splits = benchmark.tasks["pets"]
    splits["test"] = [row for row in splits["test"] if row.label != "cat"]
    assert select_rows(benchmark).tasks[0].classes.names == LABELS
    splits["train"] = [row for row in splits["train"] if row.label != "dry"]
    with pytest.raises(UserError, match=r"classes that have no training image.*: dry"):
        select_rows(benchmark)


@pytest.mark.parametrize(
    ("classes", "values", "message"),
    [
        (Classes((*LABELS, "Cat")), {}, "'cat' and 'Cat' become the same tokens"),
        (Classes((*LABELS, "Cat")), {"class_groups": 2, "tasks": "pets-1"}, "'cat' and 'Cat' become the same tokens"),
        (Classes(LABELS, ("{}", "on " * 70 + "{}")), {}, "'red' and 'blue' become the same tokens"),
        (Classes(LABELS, ("a {}", "a photo of a {name}")), {}, "the template 'a photo of a {name}', which lacks {}"),
        (Classes(LABELS[1:]), {}, "labels that are not among its classes: red"),
        (Classes(LABELS), {"class_groups": 3}, "fewer than two of its 5 classes"),
        (Classes(LABELS), {"class_groups": 2, "tasks": "pets-3"}, "Unknown task 'pets-3'"),
        (Classes(LABELS), {"hold_out": False, "eval_split": "validation"}, "Set hold_out=true"),
    ],
)
def test_invalid_classes_or_settings_are_rejected(classes, values, message):
    with pytest.raises(UserError, match=message):
        select_rows(make_labeled_benchmark(classes={"pets": classes}, validation_is_held_out=True), values)


def select_wild_rows(benchmark, values, text_only=False):
    """Returns the wild data and the counts of dropped rows."""
    selection = select_rows(benchmark, values, text_only)
    stages = [task.train for task in selection.tasks if task.is_learned]
    return select_wild(benchmark, stages, make_settings(values), selection), selection.dropped_rows


@pytest.mark.parametrize(
    ("text_only", "expected_names"), [(False, ["unique.png"]), (True, ["copy.tiff", "unique.png"])]
)
def test_leaks_in_an_external_wild_table_are_dropped_and_counted_once(load_table, tmp_path, text_only, expected_names):
    benchmark = load_table("a,0.png,train", "a,1.png,test", "b,2.png,train", "b,3.png,test")
    (tmp_path / "wild").mkdir()
    Image.fromarray(make_noise(3)).save(tmp_path / "wild/copy.tiff")
    Image.fromarray(make_noise(20)).save(tmp_path / "wild/unique.png")
    path = tmp_path / "wild/wild.csv"
    path.write_text("image,caption\n../1.png,A\ncopy.tiff,B\nunique.png,C#.\n")
    wild, dropped_rows = select_wild_rows(benchmark, {"wild.source": path, "wild.size": len(expected_names)}, text_only)
    assert [get_names(rows) for rows in wild.rows] == [expected_names, expected_names]
    assert (wild.rows[0][-1].positive, dropped_rows) == ("C#.", {row_filters.WILD_LEAKED: 3 - len(expected_names)})
    assert len(select_wild_rows(benchmark, {"wild.source": path, "keep_leaked_rows": True}, text_only)[0].rows[0]) == 3
    assert (
        select_wild_rows(replace(benchmark, cleans_captions=True), {"wild.source": path})[0].rows[0][-1].positive == "c"
    )


def test_held_out_rows_and_bad_images_of_a_wild_table_are_counted(load_table, tmp_path):
    path = tmp_path / "wild.csv"
    path.write_text("image,caption,subset\n5.png,a,train\n6.png,b,test\nmissing.png,c,train\n")
    wild, dropped_rows = select_wild_rows(
        load_table("a,0.png,train", "a,1.png,test"), {"wild.source": path, "skip_bad_images": True}
    )
    assert get_names(wild.rows[0]) == ["5.png"]
    assert dropped_rows == {row_filters.WILD_NOT_TRAINING: 1, row_filters.WILD_BAD_IMAGE: 1}


def test_leaks_are_dropped_from_built_in_wild_sets(load_table):
    released = [Triplet(f"{index}.png", "a", "b") for index in range(1, 6)]
    benchmark = replace(load_table("a,0.png,train", "a,1.png,test"), wild={"released": released, "clean": released[:3]})
    assert select_wild_rows(benchmark, {})[1] == {row_filters.WILD_NOT_CLEAN: 2, row_filters.WILD_LEAKED: 1}
    assert select_wild_rows(benchmark, {"wild.source": "released"})[0].rows == [released[1:]]
    assert select_wild_rows(benchmark, PROTOCOLS["paper"])[0].rows == [released]
    with pytest.raises(UserError, match="Every image of the wild set 'clean'"):
        select_wild_rows(replace(benchmark, wild={"clean": released[:1]}), {})


def test_current_source_samples_task_prompts_independently_of_the_label():
    benchmark = make_labeled_benchmark({"pets": {"train": 40, "test": 1}, "toys": {"train": 2, "test": 1}})
    benchmark.classes["toys"] = Classes(LABELS, ("on {}", "under {}"))
    pets, toys = select_wild_rows(benchmark, {"wild.source": "current"})[0].rows
    assert {caption for row in toys for caption in row[1:]} <= {f"on {label}" for label in LABELS}
    assert get_names(pets) == get_names(benchmark.tasks["pets"]["train"])
    assert all(row.positive != row.negative for row in pets)
    is_true_label = [row.positive == f"a photo of a {row.image.split('/')[2]}." for row in pets]
    assert np.mean(is_true_label) == pytest.approx(1 / len(LABELS), abs=0.1)
    assert get_names(select_wild_rows(benchmark, {"wild.source": "ungrammatical"})[0].rows[1]) == get_names(toys)


def test_wild_directory_requires_a_caption_table(tmp_path):
    benchmark = make_labeled_benchmark()
    directory = tmp_path / "reference"
    (directory / "n01").mkdir(parents=True)
    Image.fromarray(make_noise(500)).save(directory / "n01/a.JPEG")
    Image.fromarray(benchmark.images.arrays["pets/test/cat/1"]).save(directory / "leak.png")
    for ignored_name in (".DS_Store", "n01/._a.JPEG", "README.txt"):
        (directory / ignored_name).write_text("not an image")
    (tmp_path / "captions.csv").write_text('Caption\nA bus.\n"snow, at night"\n')
    wild, dropped_rows = select_wild_rows(
        benchmark, {"wild.source": directory, "wild.captions": tmp_path / "captions.csv"}
    )
    assert (wild.rows, wild.captions) == ([[("n01/a.JPEG", "", "")]], ("A bus.", "snow, at night"))
    assert dropped_rows == {row_filters.WILD_LEAKED: 1}
    with pytest.raises(UserError, match=r"is a directory.*wild\.captions"):
        select_wild_rows(benchmark, {"wild.source": directory})
