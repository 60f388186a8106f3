"""The checks of `clbench data check` for triplets."""

from collections.abc import Mapping
from typing import ClassVar

from clbench.data.triplets import Triplet
from clbench.data.validation import CheckResults, DataChecker


class MatchingDataChecker(DataChecker):
    sample_count_key = "triplets"
    check_descriptions: ClassVar = {
        "duplicate_triplets": "triplets that repeat an earlier one in their task",
        "equal_captions": "triplets whose two captions are equal",
        "contradictory_captions": "captions labeled both true and false for one image",
    }

    def check_samples(self) -> CheckResults:
        contrastive_rows = [row for row in self.rows if row.positive != row.negative]
        positives = {(self.image_ids[row.image], row.positive) for row in contrastive_rows}
        negatives = {(self.image_ids[row.image], row.negative) for row in contrastive_rows}
        return {
            "duplicate_triplets": self.count_duplicate_rows(),
            "equal_captions": len(self.rows) - len(contrastive_rows),
            "contradictory_captions": len(positives & negatives),
        }

    def check_wild_rows(
        self, rows: list[Triplet], image_ids: Mapping[str, str], leaked_names: set[str]
    ) -> CheckResults:
        task_rows = {row._replace(image=self.image_ids[row.image]) for row in self.rows}
        overlap_count = sum(row._replace(image=image_ids[row.image]) in task_rows for row in rows)
        return super().check_wild_rows(rows, image_ids, leaked_names) | {"wild_rows_in_tasks": overlap_count}
