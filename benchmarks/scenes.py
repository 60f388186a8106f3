"""Five concepts in synthetic images of two objects; needs no files."""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.images import ImageArrays
from clbench.data.sources.synthetic_scenes import VOCABULARY, SceneGenerator, format_caption, sample_word_pair
from clbench.data.triplets import Triplet
from clbench.utils.seeding import make_numpy_rng

TASKS = ("state", "size", "spatial", "pattern", "color")
SPLIT_SIZES = {"train": 288, "validation": 200, "test": 400}
WILD_SAMPLE_COUNT = 2000


def load(data: Path | None = None) -> Benchmark:
    """Ignores `data`. The tasks are a copy, which the caller may modify."""
    benchmark = _build_benchmark()
    return replace(benchmark, tasks=deepcopy(benchmark.tasks))


def _generate_triplet(generator: SceneGenerator, concept: str) -> Triplet:
    name, scene = generator.generate_scene()
    true_word, false_word = sample_word_pair(scene, concept, generator.rng)
    return Triplet(name, format_caption(scene, concept, true_word), format_caption(scene, concept, false_word))


@cache
def _build_benchmark() -> Benchmark:
    generator = SceneGenerator("scene", seed=0)
    tasks: dict[str, dict[str, list[Triplet]]] = {task: {} for task in TASKS}
    for task in TASKS:
        for split, sample_count in SPLIT_SIZES.items():
            tasks[task][split] = [_generate_triplet(generator, task) for _ in range(sample_count)]

    caption_rng = make_numpy_rng("scenes", "wild")
    wild_names = [generator.generate_scene()[0] for _ in range(WILD_SAMPLE_COUNT)]
    wild = [Triplet(name, *VOCABULARY.sample_caption_pair(caption_rng)) for name in wild_names]

    return Benchmark(
        tasks=tasks,
        images=ImageArrays(generator.arrays),
        split="drawn",
        wild={"released": wild, "clean": wild},
        words=VOCABULARY,
        augment=False,  # a crop, flip or change of contrast could falsify a caption about size, position or color
    )
