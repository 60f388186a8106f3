"""`mtil`, `x-tail` and `cifar100` on small fakes in each dataset's real format."""

import pickle
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import random_split
from torchvision import datasets

import clbench
from clbench import UserError
from clbench.data.images import MISSING, UNREADABLE
from clbench.objectives.classification.selection import load_task_splits
from clbench.settings import make_settings
from clbench_benchmarks import cifar100, mtil, x_tail
from small_datasets import WRITERS


def make_split_factory(dataset_class, train_split="train"):
    return lambda data: (dataset_class(data, split=train_split), dataset_class(data, split="test"))


def make_train_flag_factory(dataset_class):
    return lambda data: (dataset_class(data, train=True), dataset_class(data, train=False))


def split_80_20(dataset):
    train_size = int(0.8 * len(dataset))
    return random_split(dataset, [train_size, len(dataset) - train_size], torch.Generator().manual_seed(42))


def load_sorted_sun397(data):
    dataset = datasets.SUN397(data)
    return torch.utils.data.Subset(
        dataset, sorted(range(len(dataset)), key=lambda index: str(dataset._image_files[index]))
    )


#: For each task, a function that builds MTIL's train and test datasets, and the first class names.
EXPECTED = {
    "aircraft": (make_split_factory(datasets.FGVCAircraft), ("F/A-18", "707-320", "Cessna 172")),
    "caltech101": (lambda data: split_80_20(datasets.Caltech101(data)), ("off-center face", "centered face")),
    "cifar100": (make_train_flag_factory(datasets.CIFAR100), ("apple", "aquarium fish")),
    "dtd": (make_split_factory(datasets.DTD), ("banded", "polka-dotted")),
    "eurosat": (lambda data: split_80_20(datasets.EuroSAT(data)), ("annual crop land", "forest")),
    "flowers": (make_split_factory(datasets.Flowers102), ("pink primrose",)),
    "food": (make_split_factory(datasets.Food101), ("apple pie", "churros")),
    "mnist": (make_train_flag_factory(datasets.MNIST), ("0 - zero", "1 - one")),
    "pets": (make_split_factory(datasets.OxfordIIITPet, train_split="trainval"), ("Abyssinian", "American Bulldog")),
    "cars": (
        make_split_factory(datasets.StanfordCars),
        ("AM General Hummer SUV 2000", "Ram C/V Cargo Van Minivan 2012"),
    ),
    "sun397": (lambda data: split_80_20(load_sorted_sun397(data)), ("abbey", "apartment building/outdoor", "bar")),
}


@pytest.mark.parametrize("task", mtil.TASKS)
def test_a_task_has_the_images_and_labels_that_torchvision_yields(tmp_path, monkeypatch, task):
    WRITERS[task](tmp_path, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", lambda *_: pytest.fail("Listing the labels decoded an image."))
        benchmark = mtil.load(tmp_path)
        splits = benchmark.tasks[task]
    make_datasets, first_names = EXPECTED[task]
    names = benchmark.classes[task].names
    assert names[: len(first_names)] == first_names

    worker_store = pickle.loads(pickle.dumps(benchmark.images))
    actual_splits = (splits["train"] + splits["validation"], splits["test"])
    for rows, reference_dataset in zip(actual_splits, make_datasets(tmp_path), strict=True):
        expected = sorted((image.convert("RGB").tobytes(), names[label]) for image, label in reference_dataset)
        assert sorted((worker_store.open(row.image).tobytes(), row.label) for row in rows) == expected
    assert len(splits["validation"]) == len(actual_splits[0]) // 10
    assert len(pickle.dumps(benchmark.images)) < 500

    images = [row.image for rows in actual_splits for row in rows]
    digests = benchmark.images.digests(images)
    assert len(set(digests.values()) - {MISSING, UNREADABLE}) == len(images)
    assert worker_store.digests(images) == digests


def test_validation_split_is_a_stratified_tenth(tmp_path, monkeypatch):
    WRITERS["cifar100"](tmp_path, monkeypatch)
    benchmark = cifar100.load(tmp_path)
    held_out = Counter(row.label for row in benchmark.tasks["cifar100"]["validation"])
    assert held_out == dict.fromkeys(benchmark.classes["cifar100"].names, 1)
    assert benchmark.validation_is_held_out


def test_sun397_split_is_independent_of_file_system_order(tmp_path, monkeypatch):
    WRITERS["sun397"](tmp_path, monkeypatch)
    expected = mtil.load(tmp_path).tasks["sun397"]
    rglob = Path.rglob
    monkeypatch.setattr(Path, "rglob", lambda *arguments: list(rglob(*arguments))[::-1])
    assert mtil.load(tmp_path).tasks["sun397"] == expected


@pytest.mark.parametrize(
    ("task", "stray_file"),
    [
        ("caltech101", "caltech101/101_ObjectCategories/Faces/Thumbs.db"),
        ("eurosat", "eurosat/2750/Forest/._Forest_1.jpg"),
        ("sun397", "SUN397/b/bar/._sun_ab.jpg"),
    ],
)
def test_a_stray_file_does_not_shift_the_split(tmp_path, monkeypatch, task, stray_file):
    WRITERS[task](tmp_path, monkeypatch)
    expected = mtil.load(tmp_path).tasks[task]
    (tmp_path / stray_file).write_bytes(b"stray")
    assert mtil.load(tmp_path).tasks[task] == expected


@pytest.mark.parametrize(
    ("task", "removed_directory", "message"),
    [
        ("caltech101", "caltech101/101_ObjectCategories/Leopards", "100 classes, expected 101"),
        ("eurosat", "eurosat/2750/Forest", "9 classes, expected 10"),
        ("sun397", "SUN397/b", "no image of the class bar"),
        ("food", "food-101/meta", r"can't be read as Food101.*meta/train\.json"),
        ("cars", "stanford_cars", r"no longer online.*stanford_cars with cars_train/.*cars_test_annos_withlabels\.mat"),
        ("mnist", "MNIST", "MNIST does not exist.*clbench data fetch"),
    ],
)
def test_incomplete_dataset_is_rejected(tmp_path, monkeypatch, task, removed_directory, message):
    WRITERS[task](tmp_path, monkeypatch)
    shutil.rmtree(tmp_path / removed_directory)
    with pytest.raises(UserError, match=message):
        mtil.load(tmp_path).tasks[task]


def test_modified_pickle_fails_its_checksum(tmp_path, monkeypatch):
    WRITERS["cifar100"](tmp_path, monkeypatch)
    shutil.copy(tmp_path / "cifar-100-python/test", tmp_path / "cifar-100-python/train")
    with pytest.raises(UserError, match="corrupted"):
        cifar100.load(tmp_path).tasks["cifar100"]


def test_unexpected_dataset_size_prints_a_warning(tmp_path, monkeypatch, capsys):
    WRITERS["eurosat"](tmp_path, monkeypatch)
    mtil.load(tmp_path).tasks["eurosat"]
    assert "expected 27,000 images, got 30" in capsys.readouterr().err


def test_task_names_and_orders_neither_read_nor_create_files(tmp_path):
    benchmark = mtil.load(tmp_path)
    assert "cars" in benchmark.tasks
    assert list(benchmark.tasks) == list(benchmark.orders["order1"]) == list(EXPECTED)
    expected_order = "cars food mnist pets flowers sun397 aircraft caltech101 dtd eurosat cifar100"
    assert " ".join(benchmark.orders["order2"]) == expected_order
    with pytest.raises(UserError, match="does not exist"):
        benchmark.tasks["caltech101"]
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="needs --data"):
        mtil.load(None)


def test_x_tail_uses_mtil_samples_with_the_default_template(tmp_path, monkeypatch):
    WRITERS["dtd"](tmp_path, monkeypatch)
    few_shot, full = x_tail.load(tmp_path), mtil.load(tmp_path)
    assert set(full.tasks) - set(few_shot.tasks) == {"cifar100"}
    assert few_shot.tasks["dtd"] == full.tasks["dtd"]
    assert few_shot.classes["dtd"].templates == ("a photo of a {}.",)
    assert full.classes["dtd"].templates[0] == "a photo of a {} texture."
    assert len(full.classes["dtd"].templates) == 8


def test_mtil_needs_only_the_datasets_of_the_selected_tasks(tmp_path, monkeypatch):
    for task in ("mnist", "pets"):
        WRITERS[task](tmp_path, monkeypatch)
    settings = {"tasks": "mnist,pets", "steps": 2, "warmup_steps": 1, "batch_size": 8}
    clbench.run(benchmark="mtil", backbone="tiny", method="lora", data=tmp_path, out=tmp_path / "out", set=settings)
    samples = pd.read_csv(next((tmp_path / "out").rglob("samples.csv")))
    assert list(samples.image[:10]) == [f"mnist/test#{index}" for index in range(10)]
    assert list(samples.label[10:]) == ["Abyssinian"] * 2 + ["American Bulldog"] * 2


def test_cifar100_is_split_into_ten_class_groups(tmp_path, monkeypatch):
    WRITERS["cifar100"](tmp_path, monkeypatch, names=[f"kind_{index}" for index in range(20)])
    tasks = load_task_splits(cifar100.load(tmp_path), make_settings(cifar100.DEFAULTS))
    groups = [{row.label for row in task.splits["test"]} for task in tasks]
    assert groups == [{f"kind {index}", f"kind {index + 1}"} for index in range(0, 20, 2)]
