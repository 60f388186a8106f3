"""Selects a run's wild data, unlabeled images and captions, from the source that `wild.source` names."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from clbench.data.benchmark import Benchmark
from clbench.data.filtering import row_filters
from clbench.data.filtering.row_filters import drop_rows, record_dropped_rows
from clbench.data.images import ImageStore
from clbench.data.selection import Selection
from clbench.data.triplets import Triplet, clean_triplet, subsample_deterministically
from clbench.data.wild.caption_generator import CaptionVocabulary
from clbench.data.wild.files import read_wild_captions, read_wild_file
from clbench.errors import UserError, format_truncated_list, make_unknown_name_error
from clbench.settings import Settings
from clbench.utils.paths import exists, is_dir
from clbench.utils.seeding import make_numpy_rng

SOURCES = ("released", "clean", "generated", "ungrammatical", "current")
_TASK_DERIVED_SOURCES = ("generated", "ungrammatical", "current")
#: A wild source of up to this many rows is validated in full. A larger one is subsampled first.
MAX_SMALL_SOURCE_ROWS = 256


@dataclass(frozen=True)
class WildData:
    #: The rows of each training stage. They are Triplets with unlabeled captions, for every objective.
    rows: list[list[Triplet]]
    images: ImageStore
    #: The unpaired captions of the setting `wild.captions`. The captions in `rows` are then empty.
    captions: tuple[str, ...] = ()
    #: Every caption of a table whose rows were subsampled only to avoid reading all its images.
    source_captions: tuple[str, ...] = ()


def select_wild(
    benchmark: Benchmark,
    stages: list[list[Any]],
    settings: Settings,
    selection: Selection,
    max_draw_count: int | None = None,
) -> WildData:
    """Returns the wild data for the training samples in `stages`, and counts the dropped rows in `selection`.

    `max_draw_count` is the total number of wild rows sampled over all steps of the run. It is the default
    `wild.size` for a large table or directory.
    """
    source, sample_size = settings.wild.source, settings.wild.size
    if source in _TASK_DERIVED_SOURCES:
        images = benchmark.images
        rows_by_stage = []
        for samples in stages:  # Leaks and bad images were already dropped from these.
            if source == "current":
                rows = selection.build_wild_rows(samples, selection.tasks)
            else:
                rows = _generate_wild_rows(samples, benchmark.words, grammatical=source == "generated")
            rows_by_stage.append(subsample_deterministically(rows, sample_size))
    else:
        source_rows, images = _read_source(benchmark, settings, selection)
        if sample_size is None and source not in benchmark.wild and len(source_rows) > MAX_SMALL_SOURCE_ROWS:
            sample_size = max_draw_count
        if not source_rows:
            raise UserError(f"The wild set '{source}' is empty. Choose another wild.source.")
        rows = _select_usable_rows(source_rows, sample_size, images, settings, selection) if stages else []
        rows_by_stage = [rows] * len(stages)
        if settings.wild.size is None and selection.wild_source_row_count and settings.wild.captions is None:
            captions = dict.fromkeys(caption for row in source_rows for caption in (row.positive, row.negative))
            return WildData(rows_by_stage, images, source_captions=tuple(captions))

    if settings.wild.captions is None:
        return WildData(rows_by_stage, images)
    uncaptioned_rows = [[Triplet(row.image, "", "") for row in rows] for rows in rows_by_stage]
    return WildData(uncaptioned_rows, images, read_wild_captions(settings.wild.captions))


def shuffle_captions(rows: list[Triplet], group_size: int | None, rng: np.random.Generator) -> list[Triplet]:
    """Shuffles the positive and the negative captions independently, within each `group_size` consecutive rows."""
    group_size = group_size or len(rows)
    shuffled_rows = []
    for start in range(0, len(rows), group_size):
        group = rows[start : start + group_size]
        positive_indices = rng.permutation(len(group))
        negative_indices = rng.permutation(len(group))
        for row, positive_index, negative_index in zip(group, positive_indices, negative_indices, strict=True):
            shuffled_rows.append(Triplet(row.image, group[positive_index].positive, group[negative_index].negative))
    return shuffled_rows


def _generate_wild_rows(samples: list[Any], vocabulary: CaptionVocabulary, grammatical: bool) -> list[Triplet]:
    rows = []
    for index, sample in enumerate(samples):
        # Each row has a separate RNG, so that both word orders use the same words and no two tasks share captions.
        rng = make_numpy_rng("generated", sample.image, index)
        rows.append(Triplet(sample.image, *vocabulary.sample_caption_pair(rng, grammatical)))
    return rows


def _read_source(benchmark: Benchmark, settings: Settings, selection: Selection) -> tuple[list[Triplet], ImageStore]:
    """Returns the rows and the images of a wild set that all stages share."""
    source = settings.wild.source
    if source in benchmark.wild:
        if source == "clean" and "released" in benchmark.wild:
            dropped_count = len(benchmark.wild["released"]) - len(benchmark.wild["clean"])
            record_dropped_rows(selection.dropped_rows, row_filters.WILD_NOT_CLEAN, dropped_count)
        return benchmark.wild[source], benchmark.images
    if source in SOURCES:
        raise UserError(
            f"wild.source={source} needs the benchmark's wild file, zero_shot.json. "
            "Get it with 'clbench data fetch', or set wild.source=generated."
        )
    path = Path(source)
    if not (path.suffix or exists(path)):
        raise make_unknown_name_error("wild.source (or path of a table or directory)", source, SOURCES)
    return _read_user_source(path, benchmark, settings, selection)


def _read_user_source(
    path: Path, benchmark: Benchmark, settings: Settings, selection: Selection
) -> tuple[list[Triplet], ImageStore]:
    needs_captions = settings.wild.captions is None
    if is_dir(path) and needs_captions:
        raise UserError(
            f"wild.source={path} is a directory, whose images have no captions. Name a table with the columns "
            "image,caption, or for classification set wild.captions to a table with a column caption."
        )
    rows, images, held_out, ignored_files = read_wild_file(path, needs_captions)
    if ignored_files and not rows:
        raise UserError(
            f"wild.source={path} has no file with an image suffix, only {format_truncated_list(ignored_files)}. "
            "Extract any archives, and convert other formats to JPEG or PNG."
        )
    record_dropped_rows(selection.dropped_rows, row_filters.WILD_NOT_IMAGE, len(ignored_files))
    if not settings.keep_leaked_rows:
        rows = drop_rows(rows, lambda row: row.image in held_out, row_filters.WILD_NOT_TRAINING, selection.dropped_rows)
    if benchmark.cleans_captions:  # The model must see only cleaned captions, as in training and inference.
        rows = [clean_triplet(row) for row in rows]
    return rows, images


def _select_usable_rows(
    rows: list[Triplet], sample_size: int | None, images: ImageStore, settings: Settings, selection: Selection
) -> list[Triplet]:
    """Returns a sample of `sample_size` rows, without leaks or bad images."""
    if sample_size is not None and len(rows) > max(sample_size, MAX_SMALL_SOURCE_ROWS):
        selection.wild_source_row_count = len(rows)
        rows = _sample_without_leaks(rows, sample_size, images, selection)
    else:
        leaked_names = _find_leaked_images(rows, images, selection)
        rows = drop_rows(rows, lambda row: row.image in leaked_names, row_filters.WILD_LEAKED, selection.dropped_rows)
        rows = subsample_deterministically(rows, sample_size)
    if not rows:
        raise UserError(
            f"Every image of the wild set '{settings.wild.source}' is also a validation or test image. "
            "Choose another wild.source."
        )
    bad_names = selection.bad_images.find_bad_images(rows, images, "The wild set")
    return drop_rows(rows, lambda row: row.image in bad_names, row_filters.WILD_BAD_IMAGE, selection.dropped_rows)


def _sample_without_leaks(
    rows: list[Triplet], sample_size: int, images: ImageStore, selection: Selection
) -> list[Triplet]:
    """Like `subsample_deterministically`, but replaces each leak by the next row. It reads only the sampled images."""
    shuffled_indices = iter(make_numpy_rng("sample").permutation(len(rows)).tolist())
    sampled_indices: list[int] = []
    while indices := list(islice(shuffled_indices, sample_size - len(sampled_indices))):
        leaked_names = _find_leaked_images([rows[index] for index in indices], images, selection)
        clean_indices = [index for index in indices if rows[index].image not in leaked_names]
        record_dropped_rows(selection.dropped_rows, row_filters.WILD_LEAKED, len(indices) - len(clean_indices))
        sampled_indices += clean_indices
    return [rows[index] for index in sorted(sampled_indices)]


def _find_leaked_images(rows: list[Triplet], images: ImageStore, selection: Selection) -> set[str]:
    if selection.leak_detector is None:
        return set()
    return selection.leak_detector.find_leaked_names(images, [row.image for row in rows])
