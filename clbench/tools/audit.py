"""`clbench data check`: validates a benchmark's data, and formats the results."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.sources.vl_checklist import read_benchmark
from clbench.data.triplets import SPLITS
from clbench.data.validation import CheckResults
from clbench.errors import UserError, format_truncated_list
from clbench.objectives.registry import OBJECTIVES, get_objective_class
from clbench.planning.sources import Source, find_source
from clbench.reports.tables.table import Table
from clbench.settings import Settings

#: The results in display order. Those of the objective go between these two groups.
_FILE_CHECKS = {
    "missing_files": "task files that are missing",
    "unreadable_tasks": "tasks whose data can't be read",
    "missing_images": "images that are missing",
    "unreadable_images": "images that can't be read",
}
_DUPLICATE_AND_WILD_CHECKS = {
    "identical_images": "sets of image files with the same pixels",
    "images_in_two_splits": "images that are in two splits, under any name",
    "near_duplicate_images": "resized or re-encoded copies of a validation or test image",
    "training_rows_on_held_out_images": "training rows on a validation or test image",
    "validation_rows_on_test_images": "validation rows on a test image",
    "wild_rows": "wild rows",
    "wild_rows_in_tasks": "of those, rows equal to a task's sample",
    "wild_rows_on_held_out_images": "of those, rows on a validation or test image",
    "clean_wild_rows": "of those, rows that protocol fair keeps",
    "held_out_wild_images": "wild images that are validation or test images",
    "ignored_wild_files": "files of the wild directory without an image suffix",
    "missing_wild_images": "wild images that are missing",
    "unreadable_wild_images": "wild images that can't be read",
}
#: For a result about unreadable data, the key of its error messages.
_ERROR_MESSAGE_KEYS = {
    "unreadable_tasks": "unreadable_tasks",
    "unreadable_images": "unreadable_because",
    "unreadable_wild_images": "unreadable_wild_because",
}


def audit_data(data_directory: Path | None, benchmarks: Sequence[str], wild_path: Path | None = None) -> CheckResults:
    """Checks `benchmarks`, by default every task file in `data_directory`. See also `DataChecker.check`."""
    sources = [find_source("benchmark", name) for name in benchmarks]
    if all(source.declarations.files for source in sources):
        benchmark, read_results = _read_task_files(data_directory, sources)
    elif len(sources) == 1:
        benchmark, read_results = _read_tasks(sources[0].load(data_directory))
    else:
        raise UserError(f"{' and '.join(benchmarks)} do not share a data directory. Check one at a time.")
    return get_objective_class(benchmark.objective).checker_class(benchmark).check(wild_path) | read_results


def find_backbone_errors(names: Sequence[str]) -> dict[str, str | None]:
    """Returns each backbone's loading error, or None if it loads."""
    sources = [find_source("backbone", name) for name in names]
    errors: dict[str, str | None] = {}
    for source in sources:
        try:
            source.load(Settings())
            errors[source.name] = None
        except UserError as error:
            errors[source.name] = str(error)
    return errors


def build_audit_tables(results: CheckResults) -> list[Table]:
    """Returns a table of the tasks' sizes, and one of the other results."""
    checkers = [objective.checker_class for objective in OBJECTIVES.values()]
    checker = next(checker for checker in checkers if checker.sample_count_key in results)

    statistics = checker.get_task_statistics(results)
    total = f"{results[checker.sample_count_key]:,} {checker.sample_count_key.replace('_', ' ')}"
    columns = [("", column) for column in (*statistics, *SPLITS)]
    sizes_table = Table(f"{total}; split: {results['split']}", ["task"], columns)
    for task, row_counts in results["tasks"].items():
        counts = [*(column[task] for column in statistics.values()), *row_counts.values()]
        sizes_table.add_row([task], [f"{count:,}" for count in counts])

    table = Table("Check results", [""], [("", "count")])
    for key, description in (_FILE_CHECKS | checker.check_descriptions | _DUPLICATE_AND_WILD_CHECKS).items():
        if key not in results:
            continue
        is_count = isinstance(results[key], int)
        table.add_row([description], [f"{results[key] if is_count else len(results[key]):,}"])
        if results[key] and not is_count:
            table.notes.append(f"{key}: {format_truncated_list(_format_examples(results, key))}")
    for name, error_message in results["backbones"].items():
        table.notes.append(f"backbone {name}: {error_message or 'loads'}")
    return [sizes_table, table]


def _format_examples(results: CheckResults, key: str) -> list[str]:
    if key in _ERROR_MESSAGE_KEYS:
        return [f"{name} ({message})" for name, message in results[_ERROR_MESSAGE_KEYS[key]].items()]
    return [example if isinstance(example, str) else " = ".join(example) for example in results[key]]


def _read_tasks(benchmark: Benchmark) -> tuple[Benchmark, CheckResults]:
    """Returns the benchmark with its readable tasks, and the results about the others."""
    tasks, errors = {}, {}
    for name in benchmark.tasks:
        try:
            tasks[name] = benchmark.tasks[name]  # A benchmark such as mtil loads its datasets lazily.
        except UserError as error:
            errors[name] = str(error)
    return replace(benchmark, tasks=tasks), {"missing_files": []} | ({"unreadable_tasks": errors} if errors else {})


def _read_task_files(data_directory: Path | None, sources: list[Source]) -> tuple[Benchmark, CheckResults]:
    """Returns the existing VL-CheckList files as a benchmark, and the results about the missing ones.

    With exactly one source, the benchmark has that source's tasks. Otherwise each file is a task.
    """
    if data_directory is None:
        raise UserError("No data directory to check. Pass --data DIR.")
    root = data_directory / "data"
    present = sorted(path.relative_to(root).with_suffix("").as_posix() for path in root.glob("*/*/[!.]*.json"))
    if not present:
        raise UserError(
            f"{root} holds no task file, such as Attribute/vg/state.json. "
            "Run 'clbench data fetch', or name another benchmark with --benchmark."
        )
    file_lists = [files for source in sources for files in source.declarations.files.values()]
    expected = list(dict.fromkeys(file for files in file_lists for file in files))

    task_files = sources[0].declarations.files if len(sources) == 1 else {file: [file] for file in expected or present}
    present_by_task = {task: [file for file in files if file in present] for task, files in task_files.items()}
    missing_files = [f"data/{file}.json" for file in expected if file not in present]
    return read_benchmark(data_directory, present_by_task), {"missing_files": missing_files}
