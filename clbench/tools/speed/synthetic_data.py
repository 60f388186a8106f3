"""Synthetic data for `clbench speed`: a single noise image, and captions whose words are single letters."""

import string
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice, product
from typing import Any, ClassVar

from clbench.data.classes import Classes, LabelledImage
from clbench.data.images import ImageArrays
from clbench.data.selection import Task
from clbench.data.triplets import Triplet
from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.objectives.classification.classifier import Classifier
from clbench.utils.seeding import make_numpy_rng

IMAGE_NAME = "noise"


@dataclass(frozen=True)
class SyntheticBenchmark(ABC):
    """Generates a `Workload`'s data: a single noise image, and captions whose words are single letters."""

    objective: ClassVar[str]
    #: The length of every caption, including its start and end tokens.
    token_count: int = 8
    reference_caption_count: int = 0

    @abstractmethod
    def make_task(self, name: str, sample_count: int) -> Task: ...

    def make_eval_step(self, model: Backbone, objective: Any) -> Callable[[Batch], Any]:
        """Returns the function that evaluation calls on each batch."""
        return model

    def make_captions(self, count: int) -> tuple[str, ...]:
        """Returns `count` captions, which are distinct as far as `token_count` allows."""
        spellings = cycle(product(string.ascii_lowercase, repeat=self.token_count - 2))
        return tuple(" ".join(letters) for letters in islice(spellings, count))

    def make_triplets(self, count: int) -> list[Triplet]:
        captions = self.make_captions(2 * count)
        return [Triplet(IMAGE_NAME, *pair) for pair in zip(captions[:count], captions[count:], strict=True)]


class SyntheticTriplets(SyntheticBenchmark):
    objective = "matching"

    def make_task(self, name: str, sample_count: int) -> Task:
        triplets = self.make_triplets(sample_count)
        return Task(name, train=triplets, evaluation=triplets)


@dataclass(frozen=True)
class SyntheticMtil(SyntheticBenchmark):
    objective = "classification"
    reference_caption_count: int = 10_000
    class_count: int = 100

    def make_task(self, name: str, sample_count: int) -> Task:
        classes = Classes(self.make_captions(self.class_count), templates=("{}",))
        samples = [LabelledImage(IMAGE_NAME, label, name) for label in islice(cycle(classes.names), sample_count)]
        return Task(name, train=samples, evaluation=samples, classes=classes)

    def make_eval_step(self, model: Backbone, objective: Any) -> Callable[[Batch], Any]:
        classifier = Classifier(model, objective.classes)
        return lambda batch: classifier(batch, [0])


def make_noise_images(image_size: int | None) -> ImageArrays:
    """Returns a store with the image that all samples share. `image_size` is None for a text-only backbone."""
    shape = (image_size or 1, image_size or 1, 3)
    return ImageArrays({IMAGE_NAME: make_numpy_rng("speed").integers(256, size=shape, dtype="uint8")})
