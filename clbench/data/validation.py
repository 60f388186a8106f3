"""The checks of `clbench data check` that apply to every objective.

An image is identified by its pixel digest, or by its name if it is unreadable. Leaks are detected as in a run, so they
include resized and re-encoded copies.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from clbench.data.benchmark import Benchmark
from clbench.data.filtering.leaks import LeakDetector
from clbench.data.images import IMAGE_ERRORS, MISSING, UNREADABLE, ImageStore, get_decoding_error, get_pixel_digests
from clbench.data.images.cropped_store import get_source_name
from clbench.data.triplets import SPLITS, Triplet, clean_triplet
from clbench.data.wild.files import read_wild_file

#: Counts and lists by name, all JSON-serializable.
CheckResults = dict[str, Any]


class DataChecker(ABC):
    """Reads all images of `benchmark`. Each objective subclasses it to check its own samples."""

    #: The result that holds the total number of samples. It is unique to the objective.
    sample_count_key: ClassVar[str]
    #: The printed description of each result of `check_samples`.
    check_descriptions: ClassVar[dict[str, str]] = {}
    requires_wild_captions: ClassVar[bool] = True

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        self.rows_by_task: dict[str, list[Any]] = {}
        self.rows_by_split: dict[str, list[Any]] = {split: [] for split in SPLITS}
        for task, splits in benchmark.tasks.items():
            self.rows_by_task[task] = [row for split in SPLITS for row in splits.get(split, [])]
            for split in SPLITS:
                self.rows_by_split[split] += splits.get(split, [])
        self.rows = [row for rows in self.rows_by_task.values() for row in rows]

        self.released_wild_rows = benchmark.wild.get("released", [])
        image_names = _get_image_names(self.rows + self.released_wild_rows)
        self.pixel_digests = get_pixel_digests(benchmark.images, image_names)
        self.image_ids = _get_image_ids(self.pixel_digests)
        held_out_names = _get_image_names(self.rows_by_split["validation"] + self.rows_by_split["test"])
        self.leak_detector = LeakDetector(benchmark.images, held_out_names, by_pixels=True)

    def check(self, wild_path: Path | None = None) -> CheckResults:
        """`wild_path` is a table or a directory to check in place of the benchmark's wild set."""
        row_counts = {}
        for task, splits in self.benchmark.tasks.items():
            row_counts[task] = {split: len(splits.get(split, [])) for split in SPLITS}
        return {
            "tasks": row_counts,
            "split": self.benchmark.split,
            **_find_bad_images(self.benchmark.images, self.pixel_digests),
            self.sample_count_key: len(self.rows),
            **self.check_samples(),
            **self._check_duplicate_images(),
            **(self._check_benchmark_wild() if wild_path is None else self._check_wild_file(wild_path)),
        }

    @abstractmethod
    def check_samples(self) -> CheckResults:
        """Returns the results that are specific to the objective."""

    @staticmethod
    def get_task_statistics(results: CheckResults) -> dict[str, dict[str, int]]:
        """Returns further columns of the printed table of task sizes, each with a count for every task."""
        return {}

    def check_wild_rows(
        self, rows: list[Triplet], image_ids: Mapping[str, str], leaked_names: set[str]
    ) -> CheckResults:
        leaked_count = sum(row.image in leaked_names for row in rows)
        return {"wild_rows": len(rows), "wild_rows_on_held_out_images": leaked_count}

    def count_duplicate_rows(self) -> int:
        return sum(len(rows) - len(set(rows)) for rows in self.rows_by_task.values())

    def _check_duplicate_images(self) -> CheckResults:
        names_by_id = defaultdict(list)
        for name, image_id in self.image_ids.items():
            names_by_id[image_id].append(name)
        splits_by_id = defaultdict(set)
        for split, rows in self.rows_by_split.items():
            for row in rows:
                splits_by_id[self.image_ids[row.image]].add(split)
        train, validation, test = (self.rows_by_split[split] for split in SPLITS)
        images = self.benchmark.images
        train_leaks = self.leak_detector.find_leaks(images, _get_image_names(train))
        test_detector = LeakDetector(images, _get_image_names(test), by_pixels=True)
        validation_leaks = test_detector.find_leaks(images, _get_image_names(validation))
        return {
            "identical_images": [names for names in names_by_id.values() if len(names) > 1],
            "images_in_two_splits": [names for key, names in names_by_id.items() if len(splits_by_id[key]) > 1],
            "near_duplicate_images": [
                [name, original]
                for name, original in sorted({*train_leaks.items(), *validation_leaks.items()})
                # The original of a crop is an uncropped image, which need not be in any row.
                if get_source_name(name) != original and self.image_ids[name] != self.image_ids.get(original)
            ],
            "training_rows_on_held_out_images": sum(row.image in train_leaks for row in train),
            "validation_rows_on_test_images": sum(row.image in validation_leaks for row in validation),
        }

    def _check_benchmark_wild(self) -> CheckResults:
        clean_rows = self.benchmark.wild.get("clean", [])
        image_names = _get_image_names(self.released_wild_rows + clean_rows)
        leaked_names = self.leak_detector.find_leaked_names(self.benchmark.images, image_names)
        results = self.check_wild_rows(self.released_wild_rows, self.image_ids, leaked_names)
        return results | {"clean_wild_rows": sum(row.image not in leaked_names for row in clean_rows)}

    def _check_wild_file(self, path: Path) -> CheckResults:
        rows, images, held_out_names, ignored_files = read_wild_file(path, self.requires_wild_captions)
        if self.benchmark.cleans_captions:
            rows = [clean_triplet(row) for row in rows]
        pixel_digests = get_pixel_digests(images, _get_image_names(rows))
        leaked_names = self.leak_detector.find_leaked_names(images, pixel_digests)
        excluded_names = leaked_names | held_out_names
        bad_images = _find_bad_images(images, pixel_digests)
        return {
            **self.check_wild_rows(rows, _get_image_ids(pixel_digests), leaked_names),
            "clean_wild_rows": sum(row.image not in excluded_names for row in rows),
            "held_out_wild_images": sorted(leaked_names),
            "ignored_wild_files": list(ignored_files),
            "missing_wild_images": bad_images["missing_images"],
            "unreadable_wild_images": bad_images["unreadable_images"],
            "unreadable_wild_because": bad_images["unreadable_because"],
        }


def _get_image_names(rows: Iterable[Any]) -> set[str]:
    return {row.image for row in rows}


def _get_image_ids(pixel_digests: Mapping[str, str]) -> dict[str, str]:
    return {name: name if digest in IMAGE_ERRORS else digest for name, digest in pixel_digests.items()}


def _find_bad_images(images: ImageStore, pixel_digests: Mapping[str, str]) -> CheckResults:
    unreadable_names = [name for name, digest in pixel_digests.items() if digest == UNREADABLE]
    return {
        "missing_images": [name for name, digest in pixel_digests.items() if digest == MISSING],
        "unreadable_images": unreadable_names,
        "unreadable_because": {name: get_decoding_error(images, name) for name in unreadable_names},
    }
