"""Formats the results of individual runs for the terminal."""

import math
from collections.abc import Sequence

from clbench.reports.analysis.metric_selection import get_metric_title
from clbench.reports.tables.table import NumberCell, Table
from clbench.results.metrics import METRIC_INFO, PRIMARY_METRICS
from clbench.results.run_tables import disambiguate_run_names
from clbench.results.runs import Run, format_setting_value, get_changed_keys

HELD_OUT = "held_out_accuracy"


def format_result_line(run: Run) -> str:
    """Returns one line with a finished run's label, metrics and training time."""
    parts = []
    for metric in _select_metrics([run]):
        value = str(NumberCell.from_value(run.get_number(metric)))
        parts.append(f"{get_metric_title(metric)} {value:>6}")
    return f"{run['label']:<22} {'  '.join(parts)}  {run['train_seconds']:4.0f} s"


def build_results_table(runs: Sequence[Run]) -> Table:
    """Returns one row per run. Fields that vary between runs get a column, and the others form the title."""
    runs = disambiguate_run_names(runs)
    run_fields = [run.settings | run.fields for run in runs]
    title_parts, varying_keys = [], []
    for key in dict.fromkeys(["benchmark", "backbone", "protocol", "seed", *get_changed_keys(runs)]):
        values = {format_setting_value(fields[key]) for fields in run_fields if key in fields}
        if len(values) > 1:
            varying_keys.append(key)
        elif values:
            title_parts.append(f"{key} {values.pop()}")

    metrics = _select_metrics(runs)
    titles = [get_metric_title(metric) for metric in metrics] + ["train s"]
    table = Table(", ".join(title_parts), ["method", *varying_keys], [("", title) for title in titles])
    for run, fields in zip(runs, run_fields, strict=True):
        if run.is_finished:
            cells = [NumberCell.from_value(run.get_number(metric)) for metric in metrics]
            cells.append(NumberCell(run["train_seconds"], format_spec=".1f"))
        else:
            cells = [NumberCell(math.nan) for _ in titles]
        table.add_row([run["label"], *(format_setting_value(fields.get(key, "-")) for key in varying_keys)], cells)

    if HELD_OUT in metrics:
        table.notes.append(f"{get_metric_title(HELD_OUT)} is {METRIC_INFO[HELD_OUT].description}.")
    skipped_count = max(run["skipped_images"] or 0 for run in runs)
    if skipped_count:
        table.notes.append(
            f"Skipped: {skipped_count} images that are missing or unreadable. They are listed in run.json."
        )
    return table


def _select_metrics(runs: Sequence[Run]) -> list[str]:
    if all(math.isnan(run.get_number(HELD_OUT)) for run in runs):
        return list(PRIMARY_METRICS)
    return [*PRIMARY_METRICS, HELD_OUT]
