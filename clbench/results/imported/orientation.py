"""Reads the orientation of an accuracy matrix from its labels. The values are not used."""

import re

from clbench.results.imported.grids import Grid

#: Each row holds the accuracies after one task was learned.
AFTER_TASK = "after-task"
#: Each row holds the accuracies on one tested task.
TASK = "task"
ORIENTATIONS = (AFTER_TASK, TASK)
_TRANSPOSED = {AFTER_TASK: TASK, TASK: AFTER_TASK}
#: "step 1", "session 1" and "train 1" are excluded, because they may also name a tested task or its split.
_LABEL_PATTERNS = {
    AFTER_TASK: re.compile(r"\b(after|train(ed)? on)(?![a-z])"),
    TASK: re.compile(r"\b(test(ed)?|eval(uated)?) on(?![a-z])"),
}
#: The halves of a corner such as "train \ test". On its own, "test" may name the split.
_AXIS_PATTERNS = {
    AFTER_TASK: re.compile(r"(after|train(ed|ing)?|learned)( on)?( tasks?)?"),
    TASK: re.compile(r"(test(ed|ing)?|eval(uated|uation)?)( on)?( tasks?)?"),
}
_ZERO_SHOT_LABEL_PATTERN = re.compile(r"zero.?shot|pre.?trained|untrained|before.*", re.IGNORECASE)


def is_zero_shot_label(label: str) -> bool:
    return _ZERO_SHOT_LABEL_PATTERN.fullmatch(label) is not None


def find_stated_orientations(grid: Grid) -> dict[str, str]:
    """Returns each orientation that the labels state, with a description of the label that states it."""
    orientations = {}
    for orientation, pattern in _LABEL_PATTERNS.items():
        if _match_all_labels(pattern, grid.row_labels):
            orientations[orientation] = f"the row label {grid.row_labels[-1]!r}"
        if _match_all_labels(pattern, grid.column_labels):
            orientations[_TRANSPOSED[orientation]] = f"the column label {grid.column_labels[-1]!r}"
        if _match_corner_label(grid.corner_label, orientation):
            orientations[orientation] = f"the corner label {grid.corner_label!r}"
    if is_zero_shot_label(grid.row_labels[0]):
        orientations[AFTER_TASK] = f"the row label {grid.row_labels[0]!r}"
    return orientations


def _match_all_labels(pattern: re.Pattern[str], labels: list[str]) -> bool:
    task_labels = [label for label in labels if not is_zero_shot_label(label)]
    return bool(task_labels) and all(pattern.search(_normalize_label(label)) for label in task_labels)


def _match_corner_label(corner: str, orientation: str) -> bool:
    """The corner either names the row axis, or has the form "row axis \\ column axis"."""
    row_axis, *column_axes = map(_normalize_label, re.split(r"[\\/|]", corner, maxsplit=1))
    if not _AXIS_PATTERNS[orientation].fullmatch(row_axis):
        return False
    names_both_axes = any(map(_AXIS_PATTERNS[_TRANSPOSED[orientation]].fullmatch, column_axes))
    return names_both_axes or _LABEL_PATTERNS[orientation].search(row_axis) is not None


def _normalize_label(label: str) -> str:
    return re.sub(r"[\W_]+", " ", label).strip().lower()
