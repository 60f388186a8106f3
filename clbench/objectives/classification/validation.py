"""The checks of `clbench data check` for labeled images."""

from collections import Counter
from typing import ClassVar

from clbench.data.classes import LabelledImage
from clbench.data.triplets import SPLITS
from clbench.data.validation import CheckResults, DataChecker
from clbench.utils.grouping import group_by


class ClassificationDataChecker(DataChecker):
    sample_count_key = "labelled_images"
    check_descriptions: ClassVar = {
        "duplicate_rows": "rows that repeat an earlier one in their task",
        "classes_without_training_images": "classes of a learned task that have no training image",
        "classes_without_test_images": "classes that have no test image",
        "templates_without_a_class": "templates that lack {}",
        "images_under_two_labels": "images that have two labels in one task",
    }
    requires_wild_captions = False

    def check_samples(self) -> CheckResults:
        image_counts = {}
        untrained_classes, untested_classes, invalid_templates, label_conflicts = [], [], [], []
        for task, splits in self.benchmark.tasks.items():
            classes = self.benchmark.classes[task]
            counts = Counter((row.label, split) for split in SPLITS for row in splits.get(split, []))
            image_counts[task] = {name: {split: counts[name, split] for split in SPLITS} for name in classes.names}
            for name in image_counts[task]:
                if splits.get("train") and not counts[name, "train"]:
                    untrained_classes.append(f"{task}: {name}")
                if not counts[name, "test"]:
                    untested_classes.append(f"{task}: {name}")
            invalid_templates += [f"{task}: {template}" for template in classes.templates if "{}" not in template]
            label_conflicts += self._find_label_conflicts(self.rows_by_task[task])
        return {
            "classes": image_counts,
            "duplicate_rows": self.count_duplicate_rows(),
            "classes_without_training_images": untrained_classes,
            "classes_without_test_images": untested_classes,
            "templates_without_a_class": invalid_templates,
            "images_under_two_labels": label_conflicts,
            "unreadable_tasks": {},  # Reported even if empty. `audit_data` fills it.
        }

    @staticmethod
    def get_task_statistics(results: CheckResults) -> dict[str, dict[str, int]]:
        return {"classes": {task: len(classes) for task, classes in results["classes"].items()}}

    def _find_label_conflicts(self, task_rows: list[LabelledImage]) -> list[list[str]]:
        """Returns the names and labels of each image that has several labels."""
        rows_by_image = group_by(dict.fromkeys(task_rows), lambda row: self.image_ids[row.image])
        conflicts = [rows for rows in rows_by_image if len({row.label for row in rows}) > 1]
        return [[f"{row.image} ({row.label})" for row in sorted(rows)] for rows in conflicts]
