"""The tables and CSV files of `clbench speed`."""

import math
from pathlib import Path

import pandas as pd

from clbench import paper
from clbench.reports.tables.rendering import print_table
from clbench.reports.tables.table import Cell, NumberCell, Table
from clbench.results.output_directory import AUXILIARY_TABLE_COLUMNS, prepare_output_directory
from clbench.tools.speed.measure import PHOTOGRAPH_SIZE, measure_images_per_second, measure_methods
from clbench.tools.speed.options import SpeedOptions
from clbench.tools.speed.projection import compute_total_hours, project_hours
from clbench.utils.console import stderr_console
from clbench.utils.spreadsheets import write_csv

#: clbench identifies its own speed.csv by the leading columns, so append new columns at the end.
SPEED_COLUMNS = (
    *AUXILIARY_TABLE_COLUMNS["speed.csv"],
    "gflop_per_triplet",
    "seconds_per_triplet",
    "peak_gb",
    "stored_parameters",
    "trainable_parameters",
    "batch_size",
    "tokens",
    "recompute",
    "compile",
    "backbone",
    "hardware",
    "fastest",
    "slowest",
    "objective",
    "gflop_per_step",
    "gb_moved",
    "operations",
)


def run_speed_command(options: SpeedOptions, output_directory: Path) -> pd.DataFrame:
    """Prints the measurements, writes them to `output_directory`, and returns the content of `speed.csv`."""
    prepare_output_directory(output_directory)
    rows = []
    for method_rows in measure_methods(options):
        rows += method_rows
        speeds = pd.DataFrame(rows, columns=SPEED_COLUMNS)
        write_csv(speeds, output_directory / "speed.csv")
        (output_directory / "projection.csv").unlink(missing_ok=True)
        stderr_console.print(f"Measured {method_rows[0]['method']}.")
    print_table(build_cost_table(speeds))
    if options.flops_only:
        return speeds

    print_table(build_time_table(speeds))
    # The projection needs the cost of teachers, which exist only from the second task.
    if options.benchmark is None and options.backbone in paper.BACKBONES and options.task > 1:
        projection = project_hours(speeds)
        if not projection.empty:
            write_csv(projection, output_directory / "projection.csv")
            print_table(build_projection_table(projection))
    return speeds


def build_cost_table(speeds: pd.DataFrame) -> Table:
    """Returns the table of FLOPs, memory and parameters. `speeds` is the content of `speed.csv`."""
    first_row = speeds.iloc[0]
    title = (
        f"Per step: {first_row.backbone}, {first_row.tokens} tokens, task {speeds.task.max()}, {first_row.precision}"
    )
    columns = [("", name) for name in ("batch", "GFLOP", "GB moved", "operations", "peak GB")]
    columns += [("parameters, M", "stored"), ("parameters, M", "trained")]
    table = Table(title, ["method", "implementation"], columns)
    for _, row in speeds.iterrows():
        cells: list[Cell] = [
            str(row.batch_size),
            NumberCell(row.gflop_per_step, format_spec=",.1f"),
            NumberCell(row.gb_moved, format_spec=",.2f"),
            f"{row.operations:,}",
            NumberCell(row.peak_gb),
            NumberCell(row.stored_parameters / 1e6),
            NumberCell(row.trainable_parameters / 1e6),
        ]
        table.add_row(_get_row_labels(row, first_row.precision), cells)
    table.add_note("'peak GB' is the peak size of the live tensors during a step.")
    return table


def build_time_table(speeds: pd.DataFrame) -> Table:
    """Returns the table of times per sample. `speeds` is the content of `speed.csv`."""
    first_row = speeds.iloc[0]
    columns = [("milliseconds", "median"), ("milliseconds", "range"), ("", "relative to clbench")]
    table = Table(f"Per sample: {first_row.hardware}", ["method", "implementation"], columns)
    clbench_seconds = speeds[speeds.implementation == "clbench"].groupby("method").seconds_per_triplet.first()
    for _, row in speeds.iterrows():
        cells: list[Cell] = [
            NumberCell(1e3 * row.seconds_per_triplet),
            f"{1e3 * row.fastest:.2f} to {1e3 * row.slowest:.2f}",
            NumberCell.from_value(row.seconds_per_triplet / clbench_seconds.get(row.method, math.nan)),
        ]
        table.add_row(_get_row_labels(row, first_row.precision), cells)
    width, height = PHOTOGRAPH_SIZE
    table.add_note(f"One core preprocesses {measure_images_per_second():.0f} images/s from {width}x{height} JPEGs.")
    return table


def build_projection_table(projection: pd.DataFrame) -> Table:
    """Returns the table of projected and published hours, from the rows of `projection.csv`."""
    columns = [(benchmark, kind) for benchmark in paper.BENCHMARKS for kind in ("projected", "published")]
    table = Table("Projection, not a measurement: Table 2's hours of training on this device", ["method"], columns)
    for method, rows in projection.groupby("method", sort=False):
        hours = rows.set_index("benchmark")
        values = [hours.at[benchmark, f"{kind}_hours"] for benchmark, kind in columns]
        table.add_row([method], [NumberCell.from_value(value) for value in values])
    table.add_note("Assumes no data loading bottleneck. The published hours were measured on seven RTX 3090 GPUs.")
    total_hours = compute_total_hours(projection)
    if total_hours is not None:
        table.add_note(f"Projected for all 102 runs of the paper, with evaluation: {total_hours:,.1f} hours.")
    return table


def _get_row_labels(row: pd.Series, default_precision: str) -> list[str]:
    if row.precision == default_precision:
        return [row.method, row.implementation]
    return [row.method, f"{row.implementation}, {row.precision}"]
