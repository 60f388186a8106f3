"""Four classification tasks on synthetic images, and one that is only evaluated; needs no files."""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from clbench.data.benchmark import Benchmark
from clbench.data.classes import Classes, LabelledImage
from clbench.data.images import ImageArrays
from clbench.data.sources.synthetic_scenes import CONCEPTS, SYNONYMS, VOCABULARY, SceneGenerator
from clbench.data.triplets import Triplet
from clbench.utils.seeding import make_numpy_rng


class TaskSpec(NamedTuple):
    """A task classifies `concept` for the object with `shape`. Each image also shows a distractor object."""

    concept: str
    shape: str
    #: If false, the task is only evaluated, with the class names that `tiny` was pretrained on.
    is_trained: bool = True


TASK_SPECS = {
    "state": TaskSpec("state", "square"),
    "pattern": TaskSpec("pattern", "circle"),
    "size": TaskSpec("size", "triangle"),
    "color": TaskSpec("color", "cross"),
    "known-color": TaskSpec("color", "square", is_trained=False),
}
TASKS = tuple(TASK_SPECS)
ORDERS = {"order1": TASKS, "order2": ("color", "size", "pattern", "state", "known-color")}
#: These are multiples of every task's class count, so that the classes are balanced.
SPLIT_SIZES = {"train": 192, "validation": 120, "test": 120}
WILD_SAMPLE_COUNT = 500


def load(data: Path | None = None) -> Benchmark:
    """Ignores `data`. The tasks and classes are copies, which the caller may modify."""
    benchmark = _build_benchmark()
    return replace(benchmark, tasks=deepcopy(benchmark.tasks), classes=dict(benchmark.classes))


@cache
def _build_benchmark() -> Benchmark:
    generator = SceneGenerator("shapes", seed="shapes")
    tasks = {}
    classes = {}
    for task, spec in TASK_SPECS.items():
        names = {word: word if spec.is_trained else SYNONYMS[word] for word in CONCEPTS[spec.concept]}
        classes[task] = Classes(tuple(names.values()), (f"{{}} {spec.shape}", f"a {{}} {spec.shape}"))
        tasks[task] = {split: _generate_samples(generator, spec, names, split) for split in SPLIT_SIZES}
    caption_rng = make_numpy_rng("shapes", "wild")
    wild_names = [generator.generate_scene()[0] for _ in range(WILD_SAMPLE_COUNT)]
    wild = [Triplet(name, *VOCABULARY.sample_caption_pair(caption_rng)) for name in wild_names]
    return Benchmark(
        tasks,
        ImageArrays(generator.arrays),
        split="drawn",
        wild={"released": wild, "clean": wild},
        words=VOCABULARY,
        objective="classification",
        classes=classes,
        orders=ORDERS,
    )


def _generate_samples(
    generator: SceneGenerator, spec: TaskSpec, names: dict[str, str], split: str
) -> list[LabelledImage]:
    """`names` maps each word of the concept to its class name."""
    if split == "train" and not spec.is_trained:
        return []
    rows = []
    for _ in range(SPLIT_SIZES[split] // len(names)):
        for word, name in names.items():
            image, _scene = generator.generate_scene(shape=spec.shape, **{spec.concept: word})
            rows.append(LabelledImage(image, name))
    return rows
