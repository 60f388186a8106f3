"""Reads prompt templates from a `prompts.csv` with the columns `task,template`."""

import re
from collections.abc import Collection
from pathlib import Path

from clbench.data.classes import DEFAULT_TEMPLATE
from clbench.data.sources.dataset_source import DatasetSource, read_sidecar_text
from clbench.data.sources.tables.columns import get_required_cell, normalize_task_name
from clbench.errors import UserError, format_truncated_list
from clbench.utils.paths import exists
from clbench.utils.spreadsheets import read_raw_rows

PROMPTS_FILE = "prompts.csv"
_TEMPLATE_FILE_STEMS = ("prompts", "prompt", "templates")
#: The placeholder for the class name: {} in clbench and CoOp, {c} in CLIP-benchmark.
_TEMPLATE_FIELD = re.compile(r"\{\w*\}|%s|\[class\w*\]|<class\w*>", re.IGNORECASE)


def _find_prompts_file(source: DatasetSource) -> Path | None:
    """Returns the path of the dataset's prompts.csv. Raises UserError for a template file that would be ignored."""
    expected_path = source.directory / PROMPTS_FILE
    has_prompts = exists(expected_path) or expected_path.is_symlink()
    for path in source.sidecar_files:
        # A prompts.csv supersedes the file from which it was converted, but not another prompts.csv.
        is_ignored = (path.name == PROMPTS_FILE and path != expected_path) if has_prompts else _is_template_file(path)
        if is_ignored:
            raise UserError(
                f"{path} would not be read. If it has templates, write them to {expected_path}, with the columns "
                "task,template and {} for the class name. Otherwise move or rename the file."
            )
    return expected_path if has_prompts else None


def _is_template_file(path: Path) -> bool:
    stem, _, suffixes = path.name.lower().partition(".")
    if stem in _TEMPLATE_FILE_STEMS:
        return True
    if not re.search("prompt|template", stem):
        return False
    is_prompt_list = stem.endswith(("prompts", "templates")) and suffixes == "json"  # CuPL's prompts have no field.
    return is_prompt_list or _TEMPLATE_FIELD.search(read_sidecar_text(path)) is not None


def read_templates(path: Path) -> dict[str, tuple[str, ...]]:
    """Returns each task's templates. Tasks and templates are in the order of the file's rows."""
    templates: dict[str, list[str]] = {}
    for row_number, row in read_raw_rows(path, [("task", "template")]).items():
        task = normalize_task_name(get_required_cell(path, row_number, row, "task"))
        template = get_required_cell(path, row_number, row, "template").replace("\N{NO-BREAK SPACE}", " ")
        task_templates = templates.setdefault(task, [])
        if template in task_templates:
            raise UserError(f"{path}, row {row_number}: the task '{task}' has a duplicate template. Remove one.")
        task_templates.append(template)
    return {task: tuple(task_templates) for task, task_templates in templates.items()}


def load_task_templates(source: DatasetSource, tasks: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Returns each task's templates in the order of prompts.csv, or DEFAULT_TEMPLATE if there is no such file.

    The file must list exactly `tasks`, so that a misspelled row is not silently ignored.
    """
    path = _find_prompts_file(source)
    if path is None:
        return dict.fromkeys(tasks, (DEFAULT_TEMPLATE,))
    templates = read_templates(path)
    for task in tasks:
        if task not in templates:
            raise UserError(
                f"{path} has no row for the task '{task}'; it names {format_truncated_list(templates) or 'no task'}. "
                f"Correct the spelling, or add the row: {task},{DEFAULT_TEMPLATE}"
            )
    for task in templates:
        if task not in tasks:
            raise UserError(f"{path} names the task '{task}', which has no images. Correct or remove its rows.")
    return templates
