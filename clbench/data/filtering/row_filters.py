"""Drops rows from a run, and counts them by reason."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from clbench.data.images import IMAGE_ERRORS, ImageStore
from clbench.errors import UserError

# The keys of `dropped_rows`, which run.json stores. Each completes the phrase "12 rows ...".
SAME_TOKENS = "whose two captions become the same tokens"
TRAIN_LEAKED = "for training whose image is also a validation or test image"
VALIDATION_LEAKED = "for validation whose image is also a test image"
BAD_IMAGE = "whose image is missing or unreadable"
MISSING_SPLIT = "of tasks that are only evaluated and lack the evaluated split"
WILD_LEAKED = "of wild data whose image is also a validation or test image"
WILD_BAD_IMAGE = "of wild data whose image is missing or unreadable"
WILD_NOT_IMAGE = "of the wild directory whose file has no image suffix"
WILD_NOT_CLEAN = "of the wild file that wild.source=clean leaves out"
WILD_NOT_TRAINING = "of the wild table that it marks as validation or test"


def record_dropped_rows(dropped_rows: dict[str, int], reason: str, count: int) -> None:
    """Adds `count` to `dropped_rows[reason]`. A count of 0 creates no entry."""
    if count:
        dropped_rows[reason] = dropped_rows.get(reason, 0) + count


def drop_rows(
    rows: list[Any], is_dropped: Callable[[Any], bool], reason: str, dropped_rows: dict[str, int]
) -> list[Any]:
    """Returns the rows for which `is_dropped` is false, and counts the others in `dropped_rows[reason]`."""
    remaining_rows = [row for row in rows if not is_dropped(row)]
    record_dropped_rows(dropped_rows, reason, len(rows) - len(remaining_rows))
    return remaining_rows


@dataclass
class BadImageFilter:
    """Implements the setting `skip_bad_images`. `names` accumulates the missing and unreadable images of one run."""

    is_enabled: bool = False
    names: set[str] = field(default_factory=set)

    def find_bad_images(self, rows: list[Any], images: ImageStore, description: str) -> set[str]:
        """Returns the images of `rows` to skip. Raises UserError, naming `description`, if none is readable."""
        if not self.is_enabled:
            return set()
        digests = images.digests(sorted({row.image for row in rows}))
        bad_names = {name for name, digest in digests.items() if digest in IMAGE_ERRORS}
        if len(bad_names) == len(digests):
            raise UserError(f"{description} has no readable image in {images}. Run 'clbench data check' for details.")
        self.names |= bad_names
        return bad_names
