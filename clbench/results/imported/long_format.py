"""Groups the rows of a long-format table such as `accuracy.csv`, with one row per cell, into one matrix per run."""

from pathlib import Path

from clbench.errors import UserError
from clbench.results.imported.columns import ParsedRow, is_clbench_row
from clbench.results.record import METRIC_PREFIX, AccuracyCell
from clbench.results.runs import ALL_CELL_COLUMNS, RUN_ID_COLUMNS, SETUP_COLUMNS, format_setting_value
from clbench.utils.grouping import group_by

#: Keyed by row number.
ParsedRows = dict[int, ParsedRow]
_RUN_KEY_COLUMNS = (*RUN_ID_COLUMNS, *SETUP_COLUMNS, "label", "source")


def group_rows_into_matrices(rows: ParsedRows, path: Path, is_log: bool) -> list[tuple[ParsedRow, list[AccuracyCell]]]:
    """Returns each run's run-level values and cells. If `is_log`, a logger wrote `rows`, so no zero is dropped."""
    measured_rows = {row_number: row for row_number, row in rows.items() if "accuracy" in row}
    for row_number, row in measured_rows.items():
        if "after_task" not in row or not row.get("task"):
            raise UserError(f"{path}, row {row_number}: expected after_task and task, with tasks counted from 1.")

    matrices = []
    for same_key_rows in _group_by_columns(measured_rows, _RUN_KEY_COLUMNS):
        for run_rows in _group_by_columns(same_key_rows, _find_run_separating_columns(same_key_rows)):
            cells = _build_cells(run_rows, path)
            run_values = _get_run_level_values(list(run_rows.values()))
            _validate_finished(run_values, cells, path)
            if not is_log and not is_clbench_row(run_values):
                cells = _drop_placeholder_zeros(run_values, cells, path)
            matrices.append((run_values, cells))
    _validate_no_blank_evaluations(rows, path)
    return matrices


def _group_by_columns(rows: ParsedRows, columns: tuple[str, ...]) -> list[ParsedRows]:
    groups = group_by(rows, lambda row_number: tuple(rows[row_number].get(column) for column in columns))
    return [{row_number: rows[row_number] for row_number in group} for group in groups]


def _is_cell_column(column: str) -> bool:
    return column in ALL_CELL_COLUMNS or column.startswith(METRIC_PREFIX)


def _get_extra_columns(rows: list[ParsedRow]) -> list[str]:
    return [column for column in dict.fromkeys(key for row in rows for key in row) if not _is_cell_column(column)]


def _find_run_separating_columns(rows: ParsedRows) -> tuple[str, ...]:
    """Returns the columns whose every value has a complete last matrix row: `lr`, for example, but not `loss`."""
    if len(_get_positions(rows)) == len(rows):
        return ()
    separating_columns = []
    for column in _get_extra_columns(list(rows.values())):
        groups = _group_by_columns(rows, (column,))
        if all(_find_missing_task(_get_positions(group)) is None for group in groups):
            separating_columns.append(column)
    return tuple(separating_columns)


def _get_positions(rows: ParsedRows) -> set[tuple[int, int]]:
    return {(row["after_task"], row["task"]) for row in rows.values()}


def _find_missing_task(positions: set[tuple[int, int]]) -> int | None:
    """Returns a task that has no cell in the last row. `positions` are the cells' (`after_task`, `task`)."""
    last_row = max(after_task for after_task, _ in positions)
    task_count = max(last_row, *(task for _, task in positions))
    evaluated_tasks = {task for after_task, task in positions if after_task == last_row}
    return next((task for task in range(1, task_count + 1) if task not in evaluated_tasks), None)


def _build_cells(rows: ParsedRows, path: Path) -> list[AccuracyCell]:
    first_rows: dict[tuple[int, int], ParsedRow] = {}
    names: dict[int, str] = {}
    for row_number, row in rows.items():
        if first_rows.setdefault((row["after_task"], row["task"]), row) != row:
            raise UserError(
                f"{path}, row {row_number}: {row['method']} has a second accuracy on task {row['task']} after task "
                f"{row['after_task']}. Distinguish its runs with a column 'run' or 'seed', or remove an unfinished run."
            )
        name = row.get("task_name")
        if name and names.setdefault(row["task"], name).casefold() != name.casefold():
            raise UserError(
                f"{path}, row {row_number}: task {row['task']} of {row['method']} is named both {names[row['task']]!r} "
                f"and {name!r}. task_name must name the evaluated task. Distinguish runs with a column 'run'."
            )

    cells = []
    for row in first_rows.values():
        values = {column: value for column, value in row.items() if _is_cell_column(column)}
        cells.append(AccuracyCell.model_validate(values | {"task_name": names.get(row["task"], "")}))
    return cells


def _get_run_level_values(rows: list[ParsedRow]) -> ParsedRow:
    """Returns the columns that are constant within the run, or have one string per task, such as its dataset."""
    rows_by_task = group_by(sorted(rows, key=lambda row: row["task"]), lambda row: row["task"])
    run_values = {}
    for column in _get_extra_columns(rows):
        values = {row[column] for row in rows if column in row}
        values_by_task = [{row.get(column) for row in task_rows} for task_rows in rows_by_task]
        if len(values) == 1:
            run_values[column] = values.pop()
        elif all(isinstance(value, str) for value in values) and max(map(len, values_by_task)) == 1:
            run_values[column] = ",".join(format_setting_value(task_values.pop()) for task_values in values_by_task)
    return run_values


def _validate_finished(run_values: ParsedRow, cells: list[AccuracyCell], path: Path) -> None:
    last_row = max(cell.after_task for cell in cells)
    learned_task_count = run_values.get("learned_tasks") or max(last_row, *(cell.task for cell in cells))
    positions = {(cell.after_task, cell.task) for cell in cells}
    missing_task = _find_missing_task(positions) if last_row == learned_task_count else 1
    if missing_task is not None:
        raise UserError(
            f"{path}: {_get_run_name(run_values)} has no accuracy on task {missing_task} after task "
            f"{learned_task_count}, its last, so it may be unfinished. Add the accuracy or remove the run. after_task "
            "counts the learned tasks, so 0 is before training. If the last tasks are held out, add a column "
            "'learned_tasks' with the number of learned tasks."
        )


def _drop_placeholder_zeros(run_values: ParsedRow, cells: list[AccuracyCell], path: Path) -> list[AccuracyCell]:
    """Drops the zeros that another tool wrote for cells that it did not evaluate."""
    for cell in cells:
        if cell.after_task == cell.task and cell.accuracy == 0:
            raise UserError(
                f"{path}: {_get_run_name(run_values)} scores 0 on task {cell.task} just after learning it, so it looks "
                "unfinished. Remove that run, or the rows that were not measured."
            )
    if any(cell.accuracy for cell in cells if cell.task > cell.after_task):
        return cells
    return [cell for cell in cells if cell.task <= cell.after_task]


def _validate_no_blank_evaluations(rows: ParsedRows, path: Path) -> None:
    """Raises UserError if a run's last rows have blank accuracies. It would otherwise be read as a shorter run."""
    for run_rows in _group_by_columns(rows, _RUN_KEY_COLUMNS):
        last_measured_row = max((row["after_task"] for row in run_rows.values() if "accuracy" in row), default=-1)
        for row_number, row in run_rows.items():
            if row.get("after_task", -1) > last_measured_row:
                raise UserError(
                    f"{path}, row {row_number}: {_get_run_name(row)} has no accuracy after task {row['after_task']}, "
                    "so it is unfinished. Add its accuracies or remove the run."
                )


def _get_run_name(run_values: ParsedRow) -> str:
    return run_values.get("run") or run_values["method"]
