"""A large wild source is sampled before its images are read, and no file of a wild directory is lost silently."""

import numpy as np
import pytest
from PIL import Image

from clbench import UserError
from clbench.data import images
from clbench.data.benchmark import Benchmark
from clbench.data.classes import Classes, LabelledImage
from clbench.data.filtering import row_filters
from clbench.data.images import ImageArrays, compute_image_fingerprint
from clbench.data.triplets import subsample_deterministically
from clbench.data.wild.selection import select_wild
from clbench.objectives.registry import select_tasks
from clbench.planning.plan import make_plan
from clbench.planning.preparation import prepare_runs
from clbench.planning.request import make_request
from clbench.planning.stages import _count_wild_draws
from clbench.settings import PROTOCOLS, make_settings
from clbench.training.sampler import TrainBatchSampler
from support import make_small_blip

WILD_NAMES = [f"{index:03}.png" for index in range(300)]
HEIC_HEADER = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def make_noise(seed):
    return np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def large_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wild")
    for seed, name in enumerate(WILD_NAMES):
        Image.fromarray(make_noise(seed)).save(directory / name)
    return directory


@pytest.fixture
def select_wild_from(tmp_path):
    (tmp_path / "captions.csv").write_text("caption\na bus\na cat\n")

    def select(directory, values, test_seed=1000, max_draw_count=None):
        arrays = {"red": make_noise(1001), "blue": make_noise(1002), "test": make_noise(test_seed)}
        train = [LabelledImage("red", "red"), LabelledImage("blue", "blue")]
        tasks = {"color": {"train": train, "test": [LabelledImage("test", "red")]}}
        classes = {"color": Classes(("red", "blue"))}
        benchmark = Benchmark(tasks, ImageArrays(arrays), "drawn", objective="classification", classes=classes)
        settings = make_settings(values | {"wild.source": directory, "wild.captions": tmp_path / "captions.csv"})
        selection = select_tasks(benchmark, settings, make_small_blip())
        return select_wild(benchmark, [train], settings, selection, max_draw_count), selection

    return select


@pytest.fixture
def hashed_names(monkeypatch):
    names = []
    file_digest = images.compute_file_digest
    monkeypatch.setattr(images, "compute_file_digest", lambda path: names.append(path.name) or file_digest(path))
    return names


def get_names(wild):
    return [row.image for row in wild.rows[0]]


def test_a_sampled_table_keeps_all_its_captions_for_reference_distillation(large_directory, tmp_path):
    rows = [f"{large_directory / name},caption {name}" for name in WILD_NAMES]
    (tmp_path / "wild.csv").write_text("\n".join(["image,caption", *rows]))
    values = {"wild.source": tmp_path / "wild.csv", "tasks": "state", "max_train": 4, "max_eval": 2, "epochs": 1}
    request = {"benchmark": "shapes", "backbone": "tiny", "method": "zaf", "set": values, "out": tmp_path / "out"}
    (run,) = prepare_runs(make_plan(make_request(request)), None)
    assert len(run.sampler.wild.rows[0]) == 4
    assert len(run.sampler.get_wild_captions(0)) == len(WILD_NAMES)


def test_wild_rows_from_a_task_with_one_class(tmp_path):
    values = {"wild.source": "current", "tasks": "state", "class_groups": 2, "labels": "seen", "max_train": 4}
    request = {"benchmark": "shapes", "backbone": "tiny", "method": "zaf", "set": values, "out": tmp_path}
    (run,) = prepare_runs(make_plan(make_request(request)), None)
    assert {row.positive for row in run.sampler.wild.rows[0]} == set(run.tasks[0].classes.get_prompts())


@pytest.mark.parametrize(("values", "expected_count"), [({}, 5), ({"wild.size": 9}, 9), (PROTOCOLS["paper"], 5)])
def test_only_the_sample_is_read(select_wild_from, large_directory, hashed_names, values, expected_count):
    wild, selection = select_wild_from(large_directory, values, max_draw_count=5)
    compute_image_fingerprint(wild.images, get_names(wild))
    assert get_names(wild) == sorted(hashed_names) == subsample_deterministically(WILD_NAMES, expected_count)
    assert selection.wild_source_row_count == len(WILD_NAMES)


def test_leak_in_the_sample_is_replaced_and_counted(select_wild_from, large_directory, hashed_names):
    leaked_name = subsample_deterministically(WILD_NAMES, 5)[0]
    wild, selection = select_wild_from(large_directory, {"wild.size": 5}, test_seed=WILD_NAMES.index(leaked_name))
    assert sorted(hashed_names) == subsample_deterministically(WILD_NAMES, 6)
    assert get_names(wild) == [name for name in subsample_deterministically(WILD_NAMES, 6) if name != leaked_name]
    assert selection.dropped_rows == {row_filters.WILD_LEAKED: 1}


@pytest.mark.parametrize("values", [{"epochs": 3}, {"steps": 2, "closing_step": True, "first_batch_factor": 2}])
def test_draw_count_equals_the_rows_of_all_steps(values):
    sampler = TrainBatchSampler(make_settings(values | {"batch_size": 4, "drop_last": False}), seed=0)
    stages = [range(30), range(3)]
    epochs = [epoch for stage, rows in enumerate(stages) for epoch in sampler.get_batch_sizes(stage, len(rows), False)]
    assert _count_wild_draws(sampler, stages) == sum(map(sum, epochs))


def test_undecodable_files_in_a_wild_directory_are_rejected_or_counted(select_wild_from, tmp_path):
    directory = tmp_path / "wild"
    directory.mkdir()
    (directory / "archive.tar").write_bytes(bytes(512))
    with pytest.raises(UserError, match=r"no file with an image suffix, only archive\.tar"):
        select_wild_from(directory, {})

    Image.fromarray(make_noise(0)).save(directory / "a.png")
    (directory / "IMG_1.HEIC").write_bytes(HEIC_HEADER)
    wild, _ = select_wild_from(directory, {})
    with pytest.raises(UserError, match=r"IMG_1\.HEIC.*HEIC file.*convert it"):
        compute_image_fingerprint(wild.images, get_names(wild))
    wild, selection = select_wild_from(directory, {"skip_bad_images": True}, max_draw_count=1)
    assert get_names(wild) == ["a.png"]
    assert selection.dropped_rows == {row_filters.WILD_NOT_IMAGE: 1, row_filters.WILD_BAD_IMAGE: 1}
