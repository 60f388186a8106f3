"""The values published in the ZAF paper, and the accuracy matrices released for MTIL."""

import csv
import math
from functools import cache
from importlib.resources import files

import numpy as np

from clbench import paper

RELEASED_WILD_ROW_COUNT = 21_006


def get_published_value(table: str, backbone: str, benchmark: str, method: str, column: str, order: str = "") -> float:
    """Returns a value from the ZAF paper, or NaN if it has none. `order` applies only to Table 5."""
    row = _index_rows(table).get((backbone, benchmark, method, order), {})
    return float(row.get(column) or math.nan)


def get_table6_tasks(benchmark: str) -> str | None:
    """Returns the `tasks` setting that Table 6 uses for `benchmark`, or None if the table lacks the benchmark."""
    orders = {row["benchmark"]: row["tasks"] for row in _read_rows("table6")}
    return orders.get(benchmark)


def get_mtil_tasks(order: int) -> list[str]:
    """Returns MTIL's tasks in order 1 or 2."""
    names = {int(row["task"]): row["task_name"] for row in _read_rows("mtil_matrices") if int(row["order"]) == order}
    return [names[number] for number in sorted(names)]


@cache
def load_mtil_matrix(order: int, method: str) -> np.ndarray:
    """Returns the released accuracy matrix of `method`, of shape (1 + tasks, tasks). Row 0 is zero-shot."""
    tasks = get_mtil_tasks(order)
    matrix = np.full((1 + len(tasks), len(tasks)), np.nan)
    for row in _read_rows("mtil_matrices"):
        is_match = int(row["order"]) == order and row["method"] == method
        if is_match or row["method"] == "zero-shot":
            matrix[int(row["after_task"]), tasks.index(row["task_name"])] = float(row["accuracy"])
    return matrix


@cache
def _read_rows(name: str) -> list[dict[str, str]]:
    text = (files("clbench.reports.papers") / "published" / f"{name}.csv").read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


@cache
def _index_rows(table: str) -> dict[tuple[str, str, str, str], dict[str, str]]:
    """Returns the rows of `table`, keyed by (backbone, benchmark, method, order)."""
    by_key = {}
    for row in _read_rows(table):
        order = row["tasks"] if table == "table5" else ""
        by_key[row.get("backbone", paper.MAIN_BACKBONE), row["benchmark"], row.get("method", ""), order] = row
    return by_key
