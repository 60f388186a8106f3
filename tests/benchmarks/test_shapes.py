"""The synthetic classification benchmark is learnable, shows forgetting and has correct labels."""

from collections import Counter

import numpy as np

import clbench
from clbench.data.sources.synthetic_scenes import COLORS
from clbench_benchmarks import shapes


def test_tasks_are_learnable_and_lora_forgets_them(tmp_path):
    runs = clbench.run(benchmark="shapes", backbone="tiny", method="lora", out=tmp_path)
    assert runs.learned.item() > 85
    assert runs.ffm.item() > 10


def test_images_are_unique_and_classes_are_balanced():
    benchmark = shapes.load()
    images = [row.image for row in benchmark.wild["clean"]]
    for task, splits in benchmark.tasks.items():
        for split, rows in splits.items():
            images += [row.image for row in rows]
            if (task, split) == ("known-color", "train"):
                assert rows == []
                continue
            names = benchmark.classes[task].names
            assert Counter(row.label for row in rows) == dict.fromkeys(names, shapes.SPLIT_SIZES[split] / len(names))
    assert len({benchmark.images.open(image).tobytes() for image in images}) == len(images)


def test_labels_match_the_pixels():
    benchmark = shapes.load()
    for row in benchmark.tasks["color"]["test"]:
        pixels = np.asarray(benchmark.images.open(row.image))
        assert (pixels == COLORS[row.label]).all(-1).any()
