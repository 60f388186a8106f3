"""Writes a small fake of each MTIL dataset, in the real dataset's file format."""

import hashlib
import json
import pickle
import struct

import numpy as np
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

EUROSAT_CLASSES = [
    "AnnualCrop",
    "Forest",
    "HerbaceousVegetation",
    "Highway",
    "Industrial",
    "Pasture",
    "PermanentCrop",
    "Residential",
    "River",
    "SeaLake",
]


def make_pixels(seed, *shape):
    return np.random.default_rng(list(str(seed).encode())).integers(256, size=shape, dtype=np.uint8)


def write_image(path, shape=(8, 8, 3)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_pixels("/".join(path.parts[-2:]), *shape)).save(path)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def compute_md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_aircraft(data_directory, monkeypatch):
    directory = data_directory / "fgvc-aircraft-2013b/data"
    variants = ["F/A-18", "707-320", "Cessna 172"]
    write_lines(directory / "variants.txt", variants)
    for split, image_ids in {"train": range(12), "val": range(12, 15), "test": range(15, 21)}.items():
        write_lines(
            directory / f"images_variant_{split}.txt", [f"{index:07} {variants[index % 3]}" for index in image_ids]
        )
        for index in image_ids:
            write_image(directory / f"images/{index:07}.jpg")


def write_caltech101(data_directory, monkeypatch):
    directory = data_directory / "caltech101/101_ObjectCategories"
    categories = ["BACKGROUND_Google", "Faces", "Faces_easy", "Leopards", "Motorbikes", "accordion"]
    for category in [*categories, *(f"kind_{index:02}" for index in range(96))]:
        write_image(directory / category / "image_0001.jpg", shape=(8, 8))  # some of the real ones are grayscale
    write_image(directory / "Faces/image_0002.jpg")


def write_cifar100(data_directory, monkeypatch, names=("apple", "aquarium_fish", "baby", "pickup_truck")):
    directory = data_directory / "cifar-100-python"
    directory.mkdir(parents=True)
    for split, images_per_class in {"train": 10, "test": 2}.items():
        labels = list(range(len(names))) * images_per_class
        content = {"data": make_pixels(split, len(labels), 3072), "fine_labels": labels, "coarse_labels": labels[::-1]}
        (directory / split).write_bytes(pickle.dumps(content))
        monkeypatch.setattr(datasets.CIFAR100, f"{split}_list", [[split, compute_md5(directory / split)]])
    (directory / "meta").write_bytes(pickle.dumps({"fine_label_names": list(names)}))
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", compute_md5(directory / "meta"))


def write_dtd(data_directory, monkeypatch):
    directory = data_directory / "dtd/dtd"
    for split, image_ids in {"train": range(6), "test": range(6, 8)}.items():
        files = [f"{name}/{name}_{index:04}.jpg" for name in ("polka-dotted", "banded") for index in image_ids]
        write_lines(directory / f"labels/{split}1.txt", files)
        for file in files:
            write_image(directory / "images" / file)


def write_eurosat(data_directory, monkeypatch):
    for name in EUROSAT_CLASSES:
        for index in (1, 2, 10):
            write_image(data_directory / f"eurosat/2750/{name}/{name}_{index}.jpg")


def write_flowers(data_directory, monkeypatch):
    directory = data_directory / "flowers-102"
    for index in range(1, 9):
        write_image(directory / f"jpg/image_{index:05}.jpg")
    savemat(directory / "imagelabels.mat", {"labels": np.array([1, 102, 77, 1] * 2, dtype=np.uint8)})
    savemat(directory / "setid.mat", {"trnid": [3, 1, 2], "valid": [4, 5], "tstid": [8, 6, 7]})
    for key, file in {"label": "imagelabels.mat", "setid": "setid.mat"}.items():
        monkeypatch.setitem(datasets.Flowers102._file_dict, key, (file, compute_md5(directory / file)))


def write_food(data_directory, monkeypatch):
    directory = data_directory / "food-101"
    for split, image_ids in {"train": range(6), "test": range(6, 8)}.items():
        files = {name: [f"{name}/{index}" for index in image_ids] for name in ("churros", "apple_pie")}
        write_lines(directory / f"meta/{split}.json", [json.dumps(files)])
        for file in files["churros"] + files["apple_pie"]:
            write_image(directory / f"images/{file}.jpg")


def write_mnist(data_directory, monkeypatch):
    directory = data_directory / "MNIST/raw"
    directory.mkdir(parents=True)
    for split, image_count in {"train": 40, "t10k": 10}.items():
        images = struct.pack(">4I", 0x803, image_count, 28, 28) + make_pixels(split, image_count, 28, 28).tobytes()
        labels = struct.pack(">2I", 0x801, image_count) + bytes(index % 10 for index in range(image_count))
        (directory / f"{split}-images-idx3-ubyte").write_bytes(images)
        (directory / f"{split}-labels-idx1-ubyte").write_bytes(labels)


def write_pets(data_directory, monkeypatch):
    directory = data_directory / "oxford-iiit-pet"
    for split, image_ids in {"trainval": range(6), "test": range(6, 8)}.items():
        lines = []
        for label, breed in enumerate(["Abyssinian", "american_bulldog"], start=1):
            for index in image_ids:
                lines.append(f"{breed}_{index} {label} {label} 1")
                write_image(directory / f"images/{breed}_{index}.jpg")
        write_lines(directory / f"annotations/{split}.txt", lines)


def write_cars(data_directory, monkeypatch):
    directory = data_directory / "stanford_cars"
    (directory / "devkit").mkdir(parents=True)
    names = np.array(["AM General Hummer SUV 2000", "Ram C/V Cargo Van Minivan 2012"], dtype=object)
    savemat(directory / "devkit/cars_meta.mat", {"class_names": names})
    for split, file in {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}.items():
        rows = [(1 + index % 2, f"{index:05}.jpg") for index in range(4)]
        savemat(directory / file, {"annotations": np.array(rows, dtype=[("class", object), ("fname", object)])})
        for _, image in rows:
            write_image(directory / f"cars_{split}" / image)


def write_sun397(data_directory, monkeypatch):
    names = ["/a/abbey", "/a/apartment_building/outdoor", "/b/bar"]
    write_lines(data_directory / "SUN397/ClassName.txt", names)
    for name in names:
        for letters in ("zq", "ab", "mm", "ca", "xy"):
            write_image(data_directory / f"SUN397{name}/sun_{letters}.jpg")


WRITERS = {
    "aircraft": write_aircraft,
    "caltech101": write_caltech101,
    "cifar100": write_cifar100,
    "dtd": write_dtd,
    "eurosat": write_eurosat,
    "flowers": write_flowers,
    "food": write_food,
    "mnist": write_mnist,
    "pets": write_pets,
    "cars": write_cars,
    "sun397": write_sun397,
}
