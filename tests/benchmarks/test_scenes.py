"""The synthetic matching benchmark is learnable, shows forgetting and has correct captions."""

from random import Random

import numpy as np

import clbench
from clbench.data.sources.synthetic_scenes import CELL_SIZE, COLORS, render_scene, sample_scene
from clbench_benchmarks import scenes


def test_tasks_are_learnable_and_lora_forgets_them(tmp_path):
    runs = clbench.run(benchmark="scenes", backbone="tiny", method=["independent", "lora"], out=tmp_path)
    independent, lora = runs.itertuples()
    assert independent.faa > 85
    assert lora.ffm > 10


def test_text_only_backbone_scores_at_chance(tmp_path):
    runs = clbench.run(benchmark="scenes", backbone="captions", method="independent", out=tmp_path)
    assert runs.faa.item() < 55


def test_images_are_unique_and_not_augmented():
    benchmark = scenes.load()
    rows = [row for task in benchmark.tasks.values() for split in task.values() for row in split]
    images = [benchmark.images.open(row.image).tobytes() for row in rows + benchmark.wild["clean"]]
    assert len(set(images)) == len(images)
    assert not benchmark.augment


def test_captions_match_the_pixels():
    benchmark = scenes.load()
    for image, positive, _ in benchmark.tasks["color"]["test"]:
        pixels = np.asarray(benchmark.images.open(image))
        assert (pixels == COLORS[positive.split()[0]]).all(-1).any()
    expected_offsets = {"left of": (0, -1), "right of": (0, 1), "above": (-1, 0), "below": (1, 0)}
    rng = Random(0)
    for first, second in (sample_scene(rng) for _ in range(200)):
        first_center, second_center = (
            np.argwhere(render_scene([scene_object]).any(-1)).mean(0) for scene_object in (first, second)
        )
        assert tuple(((first_center - second_center) / CELL_SIZE).round()) == expected_offsets[first.spatial]
