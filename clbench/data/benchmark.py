"""The object that a benchmark's `load` function returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clbench import paper
from clbench.data.classes import Classes
from clbench.data.images import ImageStore
from clbench.data.triplets import Triplet
from clbench.data.wild.caption_generator import PHOTO_VOCABULARY, CaptionVocabulary

#: A named tuple whose first field is `image`, an image name. The objective defines the other fields.
Sample = Any


@dataclass(frozen=True)
class Benchmark:
    """A sequence of tasks, with their images and metadata."""

    #: Each task's samples by split, in training order. A task with no training rows is only evaluated.
    #: The mapping may load tasks lazily, so that a run needs only the files of the tasks that it uses.
    tasks: Mapping[str, dict[str, list[Sample]]]
    images: ImageStore
    #: The rule that assigned images to splits, for `run.json`.
    split: str
    #: The benchmark's wild sets, `released` and `clean`, if it has them.
    wild: dict[str, list[Triplet]] = field(default_factory=dict)
    #: The vocabulary of generated wild captions.
    words: CaptionVocabulary = PHOTO_VOCABULARY
    #: Makes `augment=paper` the default.
    augment: bool = False
    #: An `Objective.name`. The samples are `Triplet`s for "matching", and `LabelledImage`s for "classification".
    objective: str = "matching"
    #: For classification, each task's classes.
    classes: Mapping[str, Classes] = field(default_factory=dict)
    #: The task orders that the setting `tasks` can name.
    orders: Mapping[str, Sequence[str]] = field(default_factory=lambda: paper.TASK_ORDERS)
    #: Whether the validation rows come from the dataset's training split, into which `hold_out=false` merges them.
    validation_is_held_out: bool = False
    #: Whether the captions were preprocessed with `clean_caption`, which the predictor must then also apply.
    cleans_captions: bool = False
    #: The tasks that were split by hash. One without training rows is an error, not an evaluation-only task.
    hash_split_tasks: Collection[str] = ()
    #: The splits that are empty because the dataset withholds all their labels.
    unlabeled_splits: Collection[str] = ()
