"""The sample of a matching benchmark, and helpers that clean, split and subsample rows."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from clbench.utils.seeding import make_numpy_rng

SPLITS = ("train", "validation", "test")
MAX_WORDS = 40
_PUNCTUATION = re.compile(r'[.!"()*#:;~]')


class Triplet(NamedTuple):
    """An image name, a matching caption and a non-matching one. In wild data, the two captions are unlabeled."""

    image: str
    positive: str
    negative: str


def clean_caption(caption: str) -> str:
    """Applies VL-CheckList's preprocessing: lower case, no `_PUNCTUATION`, and truncation to `MAX_WORDS`."""
    words = _PUNCTUATION.sub(" ", caption.lower()).split()
    return " ".join(words[:MAX_WORDS])


def clean_triplet(row: Triplet) -> Triplet:
    return Triplet(row.image, clean_caption(row.positive), clean_caption(row.negative))


def assign_split_by_hash(image: str) -> str:
    """Splits 80/10/10 by the file name alone, so that `image` has the same split in every task."""
    digest = hashlib.sha256(PurePosixPath(image).name.encode()).digest()
    bucket = int.from_bytes(digest[:8], "big") % 10
    return {8: "validation", 9: "test"}.get(bucket, "train")


def subsample_deterministically[Row](rows: Sequence[Row], size: int | None) -> list[Row]:
    """Returns `size` random rows in their original order, or all of them if `size` is None.

    The sample is independent of the run's seed, and a smaller sample is a subset of a larger one.
    """
    indices = make_numpy_rng("sample").permutation(len(rows))[:size]
    return [rows[index] for index in sorted(indices.tolist())]
