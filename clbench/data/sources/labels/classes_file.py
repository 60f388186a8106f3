"""Reads `classes.csv`, and rejects other files of class names that would be ignored."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from clbench.data.sources.dataset_source import DatasetSource, read_sidecar_text
from clbench.data.sources.labels.class_identifiers import normalize_label
from clbench.data.sources.tables.columns import get_required_cell, normalize_task_name
from clbench.errors import UserError, format_truncated_list
from clbench.utils.spreadsheets import read_optional_rows

CLASSES_FILE = "classes.csv"
_COLUMNS = ("label", "name")
#: Matches a file name without its suffixes and punctuation, such as CLIP-benchmark's en_classnames.json.
_NAME_FILE_STEM = re.compile(
    r".*(classes|(class|label|category)(names?|index|list|labels|map|mapping)|synset|(id|idx|cat)(2|to)(label|name|class)).*"
    r"|labels|categories|words"
)
_IMAGE_FILE_NAME = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?)\b", re.IGNORECASE)
_HEADER_WORDS = {"class", "classes", "classname", "classnames", "id", "index", "label", "labels", "name", "names"}


class ClassesFile:
    """The names in the `classes.csv` of `source`, if it has one. An optional column `task` limits a row to one task."""

    def __init__(self, source: DatasetSource, tasks: Collection[str]) -> None:
        paths = [path for path in source.sidecar_files if path.parent == source.directory and _is_classes_file(path)]
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1]} differ only in case. Remove one.")
        self.path = paths[0] if paths else source.directory / CLASSES_FILE
        self._source = source
        self._is_used = False
        #: By task and normalized label. Rows without a task are under "".
        self._names: dict[str, dict[str, str]] = defaultdict(dict)
        if paths:
            self._read_rows(tasks)

    def find_names(self, task: str, declared_names: Mapping[str, str]) -> dict[str, str]:
        """Returns the name of each label in `declared_names`, or {} if the file has no row for any of them.

        The file may identify the classes by their labels or by their declared names.
        """
        names = self._names[""] | self._names[task]
        keys_by_label = {label: normalize_label(label) for label in declared_names}
        keys_by_name = {label: normalize_label(name) for label, name in declared_names.items()}
        keys = max(keys_by_name, keys_by_label, key=lambda keys: sum(key in names for key in keys.values()))
        missing_keys = sorted(key for key in keys.values() if key not in names)
        if len(missing_keys) == len(keys) and not self._names[task]:
            return {}
        if missing_keys:
            raise UserError(
                f"{self.path} has no row for these labels of the task '{task}': {format_truncated_list(missing_keys)}. "
                "Add them, or remove their images if they are not classes."
            )
        self._is_used = True
        return {label: names[key] for label, key in keys.items()}

    def validate_unread_files(self, class_names: Collection[str]) -> None:
        """Raises UserError if an unread file of class names is beside the data, and its names are not `class_names`."""
        for path in self._source.sidecar_files:
            # A classes.csv that supplied names supersedes the file from which it was converted.
            is_superseded = self._is_used and (path == self.path or not _is_classes_file(path))
            stem = re.sub(r"[\W_]", "", path.name.lower().partition(".")[0])
            if is_superseded or path.name in self._source.ignored_files or not _NAME_FILE_STEM.fullmatch(stem):
                continue
            text = read_sidecar_text(path)
            if not _IMAGE_FILE_NAME.search(text) and _has_other_names(text, class_names):
                raise UserError(
                    f"{path} would be ignored, and the classes would be named "
                    f"{format_truncated_list(sorted(class_names))}. To use its names, write them to {self.path}, "
                    "with the columns label,name and a row for each label. Otherwise move or rename the file."
                )

    def _read_rows(self, tasks: Collection[str]) -> None:
        for row_number, row in read_optional_rows(self.path, [_COLUMNS]).items():
            task = normalize_task_name(row.get("task", ""))
            if task and task not in tasks:
                raise UserError(
                    f"{self.path}, row {row_number}: unknown task '{task}'. "
                    f"Expected one of {format_truncated_list(tasks)}. Correct or remove the row."
                )
            label, name = (get_required_cell(self.path, row_number, row, column) for column in _COLUMNS)
            first_name = self._names[task].setdefault(normalize_label(unicodedata.normalize("NFC", label)), name)
            if first_name != name:
                raise UserError(
                    f"{self.path}, row {row_number}: the label {label} is named both '{first_name}' and '{name}'. "
                    "Remove one row, or add a column task if the tasks use the same labels for different classes."
                )


def _is_classes_file(path: Path) -> bool:
    return path.name.lower() == CLASSES_FILE


def _has_other_names(text: str, class_names: Collection[str]) -> bool:
    """Returns False if each class name is an entry of the file, or if the file has only the words of `class_names`."""
    entries = text.splitlines()
    with suppress(ValueError):
        entries = list(_iterate_json_entries(json.loads(text)))
    entry_words = set(map(_split_words, entries))
    name_words = set(map(_split_words, class_names))
    new_words = set().union(*entry_words).difference(_HEADER_WORDS, *name_words)
    return bool(new_words) and not name_words.issubset(entry_words)


def _iterate_json_entries(value: object) -> Iterator[str]:
    """Yields the strings that may be names: values, and the keys of a mapping from names to indices."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_json_entries(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _iterate_json_entries(key if isinstance(item, int) else item)


def _split_words(text: str) -> tuple[str, ...]:
    """Returns the words in lower case, without punctuation, numbers and WordNet ids."""
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"n\d{8}", "", unicodedata.normalize("NFC", text).casefold())))
