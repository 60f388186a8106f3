"""Leak detection: resized and re-encoded copies match, and images that are only similar don't."""

import hashlib
import io
from functools import cache
from itertools import combinations
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import clbench
from clbench import UserError
from clbench.cli import main
from clbench.data.filtering import near_duplicates, row_filters
from clbench.data.filtering.image_comparison import is_near_duplicate
from clbench.data.filtering.leaks import LeakDetector
from clbench.data.images.pixel_cache import PixelCache
from clbench.data.sources import synthetic_scenes
from clbench.data.wild.selection import select_wild
from clbench.objectives.registry import select_tasks
from clbench.planning.sources import find_source
from clbench.settings import PROTOCOLS, make_settings
from support import REAL_DATA_DIRECTORY, needs_real_data

CASES = Path(__file__).parent / "leak_cases"


class DictImageStore(dict):
    """An `ImageStore` of PIL images."""

    def open(self, name):
        return self[name]

    def digests(self, names):
        return {
            name: hashlib.sha256(repr(self[name].size).encode() + self[name].tobytes()).hexdigest() for name in names
        }


def find_leaks(references, queries):
    references, queries = DictImageStore(references), DictImageStore(queries)
    return LeakDetector(references, references, by_pixels=True).find_leaks(queries, queries)


def reencode(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return Image.open(buffer).convert("RGB")


def interpolate(image, mode):
    values = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(values, (37, 45), mode=mode)
    return Image.fromarray(resized[0].permute(1, 2, 0).round().byte().numpy())


def make_texture(seed, contrast=30.0):
    """Returns noise at several scales, whose spectrum resembles that of a photograph."""
    generator = np.random.default_rng(seed)
    values = np.full((64, 80, 3), 120.0)
    for cell_count, amplitude in [(3, 1), (9, 0.6), (27, 0.3)]:
        for channels, weight in [(slice(0, 3), 1), (slice(0, 1), 0.3), (slice(2, 3), 0.3)]:
            noise = Image.fromarray(generator.normal(size=(cell_count, cell_count)).astype(np.float32))
            values[..., channels] += contrast * amplitude * weight * np.asarray(noise.resize((80, 64)))[..., None]
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def make_scene(seed):
    return Image.fromarray(synthetic_scenes.render_scene(synthetic_scenes.sample_scene(Random(seed))))


def make_digit_one(top_x=112, stroke_width=22):
    image = Image.new("RGB", (224, 224))
    ImageDraw.Draw(image).line([(top_x, 32), (112, 192)], "white", stroke_width)
    return image.resize((28, 28), Image.Resampling.BILINEAR)


@cache
def load_backbone():
    return find_source("backbone", "tiny").load(make_settings({}))


def select_rows(benchmark, values=None):
    return select_tasks(benchmark, make_settings(values or {}), load_backbone())


def load_benchmark(name):
    return find_source("benchmark", str(name)).load(None)


TRANSFORMS = {
    "jpeg": lambda image: reencode(image, "JPEG", quality=75),
    "webp": lambda image: reencode(image, "WEBP"),
    "gif": lambda image: reencode(image, "GIF"),
    "dithered": lambda image: image.convert("P").convert("RGB"),
    "downscaled": lambda image: image.resize((32, 32), Image.Resampling.LANCZOS),
    "nearest": lambda image: image.resize((40, 36), Image.Resampling.NEAREST),
    "upscaled": lambda image: image.resize((224, 224), Image.Resampling.BILINEAR),
    "resized back": lambda image: image.resize((image.width // 2, image.height // 2)).resize(image.size),
    "resized, then jpeg": lambda image: reencode(image.resize((36, 36)), "JPEG", quality=75),
    "jpeg, then resized": lambda image: reencode(image, "JPEG", quality=85).resize((96, 96)),
    "torch bilinear": lambda image: interpolate(image, "bilinear"),
    "torch nearest": lambda image: interpolate(image, "nearest"),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_copy_matches_its_original_in_either_role(transform):
    originals = {"texture": make_texture(0), "other": make_texture(1), "scene": make_scene(0), "one": make_digit_one()}
    copies = {name: transform(image) for name, image in originals.items()}
    expected = {name: name for name in originals}
    assert find_leaks(originals, copies) == find_leaks(copies, originals) == expected


@pytest.mark.parametrize("shape", synthetic_scenes.SHAPES)
def test_scenes_that_differ_in_one_attribute_do_not_match(shape):
    # Small blue objects have the least contrast in luma.
    first = synthetic_scenes.SceneObject(shape, "solid", "small", "striped", "blue", "above", top=0, left=16)
    second = synthetic_scenes.SceneObject("circle", "solid", "large", "plain", "white", "below", top=16, left=16)
    changes = [{}, {"state": "hollow"}, {"pattern": "checked"}, {"pattern": "plain"}, {"color": "purple"}, {"left": 17}]
    scenes = [Image.fromarray(synthetic_scenes.render_scene((first._replace(**change), second))) for change in changes]
    assert not any(is_near_duplicate(*pair) for pair in combinations(scenes, 2))


def test_similar_digits_do_not_match():
    digits = [make_digit_one(), make_digit_one(top_x=114), make_digit_one(stroke_width=26)]
    assert not any(is_near_duplicate(*pair) for pair in combinations(digits, 2))


@pytest.mark.parametrize("transform_name", ["jpeg", "upscaled"])
def test_one_small_changed_object_prevents_a_match(transform_name):
    original, edited = make_texture(0), make_texture(0)
    ImageDraw.Draw(edited).rectangle((30, 30, 33, 33), "white")
    assert not is_near_duplicate(original, TRANSFORMS[transform_name](edited))


@pytest.mark.parametrize("transform_name", ["jpeg", "downscaled"])
def test_low_contrast_tiles_match_only_their_copies(transform_name):
    tiles = {str(seed): make_texture(seed, contrast=0.8) for seed in range(6)}
    copies = {name: TRANSFORMS[transform_name](tile) for name, tile in tiles.items()}
    assert find_leaks({name: tiles[name] for name in "012"}, copies) == {name: name for name in "012"}


def test_flat_images_match_only_in_the_same_color():
    queries = {"resized": Image.new("RGB", (20, 30), (90,) * 3), "brighter": Image.new("RGB", (32, 32), (92,) * 3)}
    assert find_leaks({"gray": Image.new("RGB", (32, 32), (90,) * 3)}, queries) == {"resized": "gray"}


def test_comparison_count_is_bounded_and_results_are_cached(monkeypatch, tmp_path):
    generator = np.random.default_rng(0)
    # Fine noise averages out, so all thumbnails are nearly equal.
    noise = generator.integers(118, 139, size=(60, 32, 32, 3), dtype=np.uint8)
    references = {str(index): Image.fromarray(noise[index]) for index in range(50)}
    queries = {str(index): Image.fromarray(noise[index]) for index in range(50, 60)}
    queries["copy"] = references["7"].resize((64, 64))
    compared_pairs = []

    def record_comparison(*pair):
        compared_pairs.append(pair)
        return is_near_duplicate(*pair)

    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(near_duplicates, "is_near_duplicate", record_comparison)
    monkeypatch.setattr(near_duplicates, "near_duplicate_cache", PixelCache("pairs"))
    assert find_leaks(references, queries) == {"copy": "7"}
    assert len(queries) < len(compared_pairs) <= near_duplicates.MAX_CANDIDATE_COUNT * len(queries)

    compared_pairs.clear()
    monkeypatch.setattr(near_duplicates, "near_duplicate_cache", PixelCache("pairs"))  # as in a new process
    renamed_references = {f"renamed-{name}": image for name, image in reversed(references.items())}
    assert find_leaks(renamed_references, queries) == {"copy": "renamed-7"}
    assert compared_pairs == []


@needs_real_data
def test_five_domains_has_no_leaks():
    report = clbench.check_data(benchmark=str(REAL_DATA_DIRECTORY / "five-domains"))
    assert report["training_rows_on_held_out_images"] == report["validation_rows_on_test_images"] == 0


@pytest.mark.parametrize("name", ["scenes", "shapes"])
def test_synthetic_benchmarks_have_no_leaks(name):
    benchmark = load_benchmark(name)
    selection = select_rows(benchmark, {"eval_split": "validation"})
    wild = select_wild(benchmark, [[]], make_settings({}), selection, max_draw_count=1)
    assert wild.rows == [benchmark.wild["clean"]]
    assert selection.dropped_rows == {}


def test_reencoded_training_images_are_dropped_as_data_check_reports():
    path = CASES / "reencoded-leak"
    selection = select_rows(load_benchmark(path), {"epochs": 1})
    assert selection.dropped_rows == {row_filters.TRAIN_LEAKED: 4}
    assert all(row.image.endswith(".png") for row in selection.tasks[0].train)
    assert select_rows(load_benchmark(path), PROTOCOLS["paper"]).dropped_rows == {}

    report = clbench.check_data(benchmark=str(path))
    assert report["training_rows_on_held_out_images"] == 4
    assert report["near_duplicate_images"] == [
        [f"figures/train/{label}/copy{index}.jpg", f"figures/test/{label}/{index}.png"]
        for label in ("circle", "star")
        for index in range(2)
    ]


@pytest.mark.parametrize("epochs", [0, 1])
def test_validation_split_of_only_test_images_is_rejected(epochs):
    benchmark = load_benchmark(CASES / "validation-is-test")
    values = {"eval_split": "validation", "epochs": epochs}
    with pytest.raises(UserError, match="'figures' has no validation rows left"):
        select_rows(benchmark, values)
    assert len(select_rows(benchmark, values | {"keep_leaked_rows": True}).tasks[0].evaluation) == 4
    assert len(select_rows(benchmark, {"epochs": epochs}).tasks[0].evaluation) == 4


def test_tune_rejects_validation_split_of_only_test_images(tmp_path, capsys):
    (tmp_path / "table.csv").write_text(
        "task,image,positive,negative,split\n"
        "color,0.png,red circle,blue circle,train\n"
        "color,copy.jpg,red circle,blue circle,validation\n"
        "color,1.png,red circle,blue circle,test\n"
    )
    make_texture(0).save(tmp_path / "0.png")
    make_texture(1).save(tmp_path / "1.png")
    make_texture(1).save(tmp_path / "copy.jpg")
    arguments = ["--benchmark", str(tmp_path / "table.csv"), "--backbone", "tiny", "--method", "lora"]
    assert main(["tune", *arguments, "--out", str(tmp_path / "out")]) == 2
    assert "no validation rows left" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("epochs", [0, 1])
def test_validation_copies_of_any_tasks_test_images_are_dropped_before_the_cap(tmp_path, epochs):
    for seed in range(6):
        make_texture(seed).save(tmp_path / f"{seed}.png")
    make_texture(5).resize((48, 48)).save(tmp_path / "copy.jpg")
    rows = ["a,0.png,train", "a,1.png,validation", "a,2.png,validation", "a,copy.jpg,validation", "a,2.png,test"]
    rows += ["b,3.png,train", "b,4.png,validation", "b,5.png,test"]
    path = tmp_path / "table.csv"
    path.write_text("task,image,split,positive,negative\n" + "".join(f"{row},red cat,blue cat\n" for row in rows))
    selection = select_rows(load_benchmark(path), {"eval_split": "validation", "epochs": epochs, "max_eval": 1})
    assert [row.image for row in selection.tasks[0].evaluation] == ["1.png"]
    assert selection.dropped_rows == {row_filters.VALIDATION_LEAKED: 2}
    assert clbench.check_data(benchmark=str(path))["validation_rows_on_test_images"] == 2
