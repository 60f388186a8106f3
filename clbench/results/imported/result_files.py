"""Reads the runs in a table with the layout of `runs.csv`, `accuracy.csv` or an Avalanche log."""

import math
import re
from dataclasses import replace
from pathlib import Path

from clbench.errors import UserError
from clbench.results.imported import avalanche
from clbench.results.imported.columns import ParsedRow, is_clbench_row, parse_row, split_fields_and_settings
from clbench.results.imported.long_format import group_rows_into_matrices
from clbench.results.imported.units import PERCENT_SUFFIXES, convert_to_percent, strip_percent_suffix
from clbench.results.metrics import FINAL_SPACE_METRICS
from clbench.results.record import AccuracyCell
from clbench.results.runs import Run, compute_run_metrics
from clbench.results.store import is_run_directory
from clbench.utils.grouping import group_by
from clbench.utils.spreadsheets import TextRows, read_rows

CELL_LAYOUT = ("after_task", "task", "accuracy")
RUN_LAYOUT = ("method", "faa")
_PERCENT_LAYOUTS = [
    (*layout[:-1], layout[-1] + suffix) for layout in (CELL_LAYOUT, RUN_LAYOUT) for suffix in PERCENT_SUFFIXES
]
#: Only clbench writes all of these, in `runs.csv` or in `accuracy.csv`.
_CLBENCH_COLUMN_SETS = (
    {"data_fingerprint", "settings_fingerprint"},
    {"data_fingerprint", "run", "label", *CELL_LAYOUT, "task_name", "pairwise_accuracy", "n"},
)
#: The methods that are treated as upper bounds if a file has no column `sequential`.
_UPPER_BOUND_METHODS = ("joint", "independent")
#: Matches the columns of a table whose rows aggregate several runs.
_SUMMARY_COLUMN_PATTERN = re.compile(r"(n_|num_)?(seeds|runs)|(.+_)?(mean|avg|sd|std|stdev|sem)|(mean|avg|sd|std)_.+")


def read_result_file(path: Path, needs_method: bool = True) -> list[Run]:
    """Returns the runs in `path`. If not `needs_method`, a missing column `method` defaults to the file's name."""
    table = read_rows(path, [CELL_LAYOUT, RUN_LAYOUT, avalanche.LAYOUT, *_PERCENT_LAYOUTS])
    if not table:
        raise UserError(f"{path} has a header and no rows.")
    columns = set(map(strip_percent_suffix, next(iter(table.values()))))
    is_log = set(avalanche.LAYOUT) <= columns
    if is_log:
        table = avalanche.convert_to_accuracy_rows(table, path)
    if "method" not in columns:
        if needs_method and not is_log:
            raise UserError(f"{path} has no column 'method'. Add one, or pass clbench's run directory instead.")
        name = path.resolve().parent.name if path.name == avalanche.FILE_NAME else path.stem
        table = {row_number: cells | {"method": name} for row_number, cells in table.items()}
    _validate_no_summary_columns(columns, path)
    is_clbench_file = any(column_set <= columns for column_set in _CLBENCH_COLUMN_SETS)
    table = _convert_rows_to_percent(table, path, is_clbench_file)
    if not is_clbench_file:
        table = {row_number: _mark_as_external(cells, path) for row_number, cells in table.items()}

    rows = {row_number: parse_row(cells, f"{path}, row {row_number}") for row_number, cells in table.items()}
    original_names: dict[str, str] = {}
    for row_number, row in rows.items():
        row.setdefault("label", original_names.setdefault(row["method"], table[row_number]["method"]))

    if is_log or set(CELL_LAYOUT) <= columns:
        runs = [_build_run(values, cells, path) for values, cells in group_rows_into_matrices(rows, path, is_log)]
    else:
        _validate_faa(rows, path)
        runs = [_build_run(row, [], path) for row in rows.values()]
    if not runs:
        raise UserError(f"{path} contains no accuracies.")
    _validate_seeds(runs, path)
    return runs


def _convert_rows_to_percent(table: TextRows, path: Path, is_clbench_file: bool) -> TextRows:
    """Rows that clbench wrote are in percent. A row that a user added to such a file needs a unit like any other."""
    is_run_file = path.name == "accuracy.csv" and is_run_directory(path.parent)
    converted_rows = {}
    for row_number, cells in table.items():
        is_written_by_clbench = is_run_file or (is_clbench_file and (cells["data_fingerprint"] or cells.get("source")))
        default_unit = "percent" if is_written_by_clbench else ""
        converted_rows[row_number] = convert_to_percent(cells, f"{path}, row {row_number}", default_unit)
    return converted_rows


def _mark_as_external(cells: dict[str, str], path: Path) -> dict[str, str]:
    """Sets `source` to `path`, and renames the columns `source` and `changed`, which clbench reserves."""
    new_names = {"source": "its_source", "changed": "its_changed"}
    return {new_names.get(column, column): cell for column, cell in cells.items()} | {"source": str(path)}


def _build_run(row: ParsedRow, cells: list[AccuracyCell], path: Path) -> Run:
    fields, settings = split_fields_and_settings(row)
    fields.pop("learned_tasks", None)
    if is_clbench_row(row) and _has_growing_label_space(row):
        cells = _fill_last_row_final_space(cells)
        if "pooled_last" not in row:  # format 2 compared cells of different label spaces
            fields |= dict.fromkeys(FINAL_SPACE_METRICS, math.nan)
    if cells:
        fields |= compute_run_metrics(cells)
    if fields["method"] in _UPPER_BOUND_METHODS:
        fields.setdefault("sequential", False)
    if "device" in fields:  # "cuda" may be different hardware in different files
        fields.setdefault("hardware", f"{fields['device']} ({path})")
    if "settings_fingerprint" not in fields:  # only clbench's runs.csv lists the changed settings
        fields.setdefault("changed", "|".join(key for key in settings if key != "eval_split"))
    run = Run(fields, settings, cells, file=path)
    return run if run.has_provenance else replace(run, fields={"source": str(path)} | fields)


def _has_growing_label_space(row: ParsedRow) -> bool:
    """A table has the column `labels` only if some run changed that setting, and `seen` is the default of cifar100."""
    return row.get("labels", "seen" if row.get("benchmark") == "cifar100" else "task") == "seen"


def _fill_last_row_final_space(cells: list[AccuracyCell]) -> list[AccuracyCell]:
    """Format 2 has no `final_space_accuracy`. It equals `accuracy` in the last row, and is NaN elsewhere."""
    last_row = max((cell.after_task for cell in cells), default=0)
    return [
        cell.model_copy(update={"final_space_accuracy": cell.accuracy}) if cell.after_task == last_row else cell
        for cell in cells
    ]


def _validate_no_summary_columns(columns: set[str], path: Path) -> None:
    for column in sorted(columns):
        is_plugin_option = "." in column
        if _SUMMARY_COLUMN_PATTERN.fullmatch(column) and not is_plugin_option:
            raise UserError(
                f"{path} has the column {column!r}, so it contains means and not single runs. Provide one row per "
                "seed, or remove the column if each row is one run."
            )


def _validate_faa(rows: dict[int, ParsedRow], path: Path) -> None:
    for row_number, row in rows.items():
        if "faa" not in row:
            raise UserError(f"{path}, row {row_number}: faa is empty. Fill it in or remove the row.")
        if row["faa"] == 0 and not is_clbench_row(row):
            raise UserError(f"{path}, row {row_number}: faa is 0, so the run may be unfinished. Remove the row.")


def _validate_seeds(runs: list[Run], path: Path) -> None:
    """Raises UserError for a row without a seed among otherwise equal rows with seeds, because it may be their mean."""
    for group in group_by(runs, lambda run: (run["method"], run["source"], run.setup_key)):
        seeds = {run["seed"] for run in group}
        if None in seeds and len(seeds) > 1:
            raise UserError(
                f"{path}: {group[0]['method']} has a row with no seed beside rows with seeds, which may be their "
                "mean. Remove it, or add its seed."
            )
