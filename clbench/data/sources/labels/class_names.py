"""Resolves the labels of a user's dataset to class names, so that no identifier becomes a prompt."""

import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import replace

from clbench.data.benchmark import Benchmark
from clbench.data.classes import DEFAULT_TEMPLATE, Classes, LabelledImage
from clbench.data.sources.dataset_source import DatasetSource
from clbench.data.sources.labels import class_identifiers as identifiers
from clbench.data.sources.labels.classes_file import CLASSES_FILE, ClassesFile
from clbench.data.sources.labels.templates import PROMPTS_FILE, load_task_templates
from clbench.errors import UserError, format_truncated_list

Splits = Mapping[str, list[LabelledImage]]


def normalize_class_name(name: str) -> str:
    """Collapses whitespace and applies Unicode NFC, since macOS stores accents in file names decomposed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def normalize_underscores(name: str) -> str:
    """Returns the class name with spaces for underscores, for formats whose names follow directory names."""
    return normalize_class_name(name.replace("_", " "))


def resolve_class_names(
    source: DatasetSource, benchmark: Benchmark, declared_names: Mapping[str, Mapping[str, str]]
) -> Benchmark:
    """Returns `benchmark` as a classification benchmark, with its rows' labels replaced by class names.

    `declared_names` has, by task and label, the names that the dataset itself supplies. `classes.csv` overrides them.
    The `classes` of the result are in the task order of `prompts.csv`.
    """
    templates = load_task_templates(source, benchmark.tasks)
    classes_file = ClassesFile(source, benchmark.tasks)
    labels = {task: _collect_labels(splits) for task, splits in benchmark.tasks.items()}
    all_labels = set().union(*labels.values())
    unprefixed_names = identifiers.strip_id_prefixes(all_labels)  # One task's labels alone may be inconclusive.

    names_by_task, user_named_tasks = {}, set()
    for task, splits in benchmark.tasks.items():
        names = {label: label for label in labels[task]} | dict(declared_names.get(task, {}))
        if user_names := classes_file.find_names(task, names):
            names_by_task[task] = {label: normalize_class_name(name) for label, name in user_names.items()}
            user_named_tasks.add(task)
        else:
            _validate_no_placeholder(source, task, names, splits)
            names_by_task[task] = _remove_id_prefixes(names, unprefixed_names)
    classes_file.validate_unread_files({name for names in names_by_task.values() for name in names.values()})

    tasks = {}
    for task, names in names_by_task.items():
        has_user_template = templates[task] != (DEFAULT_TEMPLATE,)
        _validate_no_identifier(source, task, sorted(names.values()), has_user_template, task in user_named_tasks)
        _validate_distinct_names(source, task, names)
        tasks[task] = {
            split: [LabelledImage(row.image, names[row.label]) for row in rows]
            for split, rows in benchmark.tasks[task].items()
        }
    classes = {task: Classes(_sort_names(names_by_task[task]), templates[task]) for task in templates}
    return replace(benchmark, tasks=tasks, objective="classification", classes=classes, orders={})


def _remove_id_prefixes(names: Mapping[str, str], fallback_names: Mapping[str, str]) -> dict[str, str]:
    unprefixed_names = identifiers.strip_id_prefixes(names.values()) or fallback_names
    return {
        label: normalize_underscores(unprefixed_names[name]) if name in unprefixed_names else name
        for label, name in names.items()
    }


def _sort_names(names: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the names in the order of their ids, or sorted if they have none."""
    labels = sorted(names)
    if any(label != name for label, name in names.items()):
        labels.sort(key=identifiers.get_natural_sort_key)
    return tuple(names[label] for label in labels)


def _collect_labels(splits: Splits) -> set[str]:
    return {row.label for rows in splits.values() for row in rows}


def _validate_no_placeholder(source: DatasetSource, task: str, names: Mapping[str, str], splits: Splits) -> None:
    untrained_labels = _collect_labels(splits) - {row.label for row in splits["train"]} if splits["train"] else set()
    for label, name in sorted(names.items()):
        may_be_placeholder = label in untrained_labels and name.casefold() in identifiers.POSSIBLE_PLACEHOLDERS
        if may_be_placeholder or identifiers.is_placeholder(label) or identifiers.is_placeholder(name):
            placeholder = label if identifiers.is_placeholder(label) else name
            raise UserError(
                f"{source.path}: the label '{placeholder}' in the task '{task}' is a placeholder for a missing label. "
                f"Label those images or remove them. If it is a class, name every class of the task in "
                f"{source.directory / CLASSES_FILE}, with the columns label,name."
            )


def _validate_no_identifier(
    source: DatasetSource, task: str, names: Collection[str], has_user_template: bool, are_user_names: bool
) -> None:
    invalid_names = [name for name in names if identifiers.is_identifier(name)]
    if not invalid_names and not are_user_names and identifiers.are_serial_ids(names):
        invalid_names = list(names)
    template_hint = ""
    if not invalid_names and not has_user_template:
        invalid_names = [name for name in names if identifiers.is_number(name)]
        if not invalid_names and not are_user_names:
            invalid_names = identifiers.find_ambiguous_names(names)
        template_hint = (
            f" If they are the names, as digits are, give the task a custom template in {PROMPTS_FILE}, "
            "such as 'a photo of the number {}.'"
        )
    if invalid_names:
        raise UserError(
            f"{source.path}: the task '{task}' has identifiers instead of class names "
            f"({format_truncated_list(invalid_names)}), which would give prompts such as "
            f"'{DEFAULT_TEMPLATE.format(invalid_names[0])}' Give each label a name in "
            f"{source.directory / CLASSES_FILE}, with the columns label,name.{template_hint}"
        )


def _validate_distinct_names(source: DatasetSource, task: str, names: Mapping[str, str]) -> None:
    labels_by_name: dict[str, str] = {}
    for label, name in sorted(names.items()):
        first_label = labels_by_name.setdefault(name.casefold(), label)
        if names[first_label] != name:
            raise UserError(
                f"{source.path}: the task '{task}' has the classes '{names[first_label]}' and '{name}', which differ "
                "only in case. Use one spelling, or names that differ in their words."
            )
        if first_label != label:
            raise UserError(
                f"{source.path}: the class ids {first_label} and {label} of the task '{task}' are both named '{name}', "
                f"so they would have the same prompt. Give them different names in {source.directory / CLASSES_FILE}, "
                "with the columns label,name, or use one id if they are one class."
            )
