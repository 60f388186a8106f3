"""Assembles a report: its tables, its figures and an HTML page that contains them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from clbench.errors import UserError
from clbench.reports.analysis.bootstrap import compute_bootstrap_metrics
from clbench.reports.analysis.comparison import compare_with_baseline, summarize_groups, validate_method_name
from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups, group_runs
from clbench.reports.analysis.metric_selection import filter_measured_metrics, get_metric_title, select_metrics
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.figures.writer import FigureWriter, SavedFigure, to_file_stem
from clbench.reports.html.page import write_page
from clbench.reports.papers.tables import build_paper_tables
from clbench.reports.tables.provenance import build_provenance_table
from clbench.reports.tables.publication import build_differences_table, build_means_table
from clbench.reports.tables.rendering import TEXT_FORMATS, save_table
from clbench.reports.tables.summaries import (
    build_all_metrics_table,
    build_comparison_table,
    build_measurements_table,
    build_summary_table,
)
from clbench.reports.tables.sweeps import (
    build_sweep_dataframe,
    build_sweep_means_table,
    build_sweep_table,
    collect_sweep_points,
)
from clbench.reports.tables.table import Table
from clbench.results.metrics import ALL_METRICS, METRIC_INFO
from clbench.results.output_directory import REPORT_MANIFEST_FILE, RESULT_TABLE_COLUMNS, read_report_manifest
from clbench.results.runs import Run
from clbench.utils.console import stderr_console
from clbench.utils.files import write_atomically
from clbench.utils.paths import exists
from clbench.utils.spreadsheets import write_csv

PAGE_FILE = "report.html"


@dataclass(frozen=True)
class Report:
    """The parts of a written report that a command may print or return."""

    summary: pd.DataFrame
    #: The tables in a paper's layout, keyed by file stem.
    paper_tables: dict[str, Table]
    #: Each group's summary, plugin measurements and baseline comparison.
    group_tables: list[Table]
    sweep_tables: list[Table]


@dataclass(frozen=True)
class _Section:
    """A section of the HTML page, titled after `table`."""

    table: Table
    measurements: Table | None = None
    #: The differences from the baseline.
    comparison: Table | None = None
    #: Collapsed by default.
    all_metrics: Table | None = None
    charts: list[SavedFigure] = field(default_factory=list)
    matrices: list[SavedFigure] = field(default_factory=list)


def write_report(
    runs: list[Run],
    output_directory: Path,
    baseline: str | None = None,
    ours: str | None = None,
    by: Sequence[str] = (),
    metrics: Sequence[str] = (),
    reproduced_tables: Sequence[str] | None = None,
    summary_notes: Sequence[str] = (),
) -> Report:
    """Writes the report on `runs` to `output_directory`, replacing any previous report there.

    `baseline`, `ours`, `by` and `metrics` are the options of `clbench report`. A command that reproduces a
    paper passes its table names as `reproduced_tables`, and gets that paper's tables on any benchmark.
    `summary_notes` are extra notes for the summary table, such as the tuning budget.
    """
    groups = group_runs(runs)
    seed_groups = get_seed_groups(groups)
    metrics = select_metrics(metrics, seed_groups)
    if ours:
        ours = _resolve_method_name(ours, seed_groups)
        _validate_ours(ours, groups)
    paper_tables = build_paper_tables(groups, ours, reproduced_tables)
    sweeps = {key: collect_sweep_points(seed_groups, key) for key in by}

    resamples = compute_bootstrap_metrics(groups)
    summary = summarize_groups(groups, resamples)
    summary_rows = dict(zip(seed_groups, summary.to_dict("records"), strict=True))
    comparisons = None
    if baseline:
        comparisons = compare_with_baseline(groups, _resolve_method_name(baseline, seed_groups), resamples)

    dataframes = {"summary": summary}
    tables = {"summary": build_means_table(groups, metrics, comparisons)}
    tables["summary"].notes += summary_notes
    if comparisons is not None:
        dataframes["comparisons"] = comparisons
        tables["comparisons"] = build_differences_table(groups, metrics, comparisons)
    for key, points in sweeps.items():
        dataframes[to_file_stem(f"by_{key}")] = build_sweep_dataframe(points, key, summary_rows)
        tables[to_file_stem(f"by_{key}")] = build_sweep_means_table(points, key, metrics)
    file_names = _write_tables(output_directory, dataframes, tables | paper_tables)

    figure_writer = FigureWriter(output_directory / "figures", groups)
    sections = [_Section(tables["summary"])]
    sweep_tables, group_tables = [], []
    for key, points in sweeps.items():
        sweep_tables.append(build_sweep_table(points, key, summary_rows, metrics))
        sections.append(_Section(sweep_tables[-1], charts=figure_writer.write_sweep_charts(points, key, metrics)))
    for group in groups:
        section = _Section(
            build_summary_table(group, groups, summary_rows, metrics),
            build_measurements_table(group),
            None if comparisons is None else build_comparison_table(group, comparisons, metrics),
            build_all_metrics_table(group),
            figure_writer.write_charts(group),
            figure_writer.write_heatmaps(group),
        )
        sections.append(section)
        terminal_tables = (section.table, section.measurements, section.comparison)
        group_tables += [table for table in terminal_tables if table and table.rows]
    sections += [_Section(table) for table in [*paper_tables.values(), build_provenance_table(groups)]]
    _write_page(output_directory, sections, seed_groups, file_names)
    return Report(summary, paper_tables, group_tables, sweep_tables)


def _resolve_method_name(method: str, seed_groups: Sequence[SeedGroup]) -> str:
    """Returns the name under which the runs store `method`.

    `lora+my_file.py:MyPlugin` is stored as `lora+MyPlugin`, and methods from a CSV file are lowercased.
    """
    if any(method in (seed_group.name, seed_group["method"]) for seed_group in seed_groups):
        return method
    parts = {part.rpartition(":")[2].lower() for part in method.split("+")}
    for seed_group in seed_groups:
        if set(seed_group["method"].lower().split("+")) == parts:
            return seed_group["method"]
    return method


def _validate_ours(method: str, groups: list[ComparisonGroup]) -> None:
    validate_method_name(groups, method, "--ours")
    names = {
        seed_group.name for seed_group in get_seed_groups(groups) if method in (seed_group.name, seed_group["method"])
    }
    if method not in names and len(names) > 1:
        raise UserError(f"--ours {method} is ambiguous. Expected one of {', '.join(map(repr, sorted(names)))}.")


def _write_tables(output_directory: Path, dataframes: dict[str, pd.DataFrame], tables: dict[str, Table]) -> list[str]:
    """Writes `tables` in every format and returns the file names. An entry of `dataframes` overrides a table's CSV."""
    names = [f"{name}{suffix}" for name in tables for suffix in (".csv", *TEXT_FORMATS)]
    file_names = _replace_manifest(output_directory, [*names, PAGE_FILE])
    for name, table in tables.items():
        if name in dataframes:
            write_csv(dataframes[name], output_directory / f"{name}.csv")
        else:
            save_table(table, output_directory / f"{name}.csv")
        for suffix in TEXT_FORMATS:
            save_table(table, output_directory / f"{name}{suffix}")
    return file_names


def _replace_manifest(output_directory: Path, names: list[str]) -> list[str]:
    """Deletes the previous report and writes the new manifest. Raises if any other file would be overwritten."""
    previous_names = read_report_manifest(output_directory)
    for name in names:
        path = output_directory / name
        if exists(path) and name not in previous_names:
            raise UserError(f"{path} was not written by a report, and would be replaced. Move it, or change --out.")
    for name in set(previous_names).difference(RESULT_TABLE_COLUMNS):
        (output_directory / name).unlink(missing_ok=True)
    file_names = [*names, *RESULT_TABLE_COLUMNS]
    write_atomically(output_directory / REPORT_MANIFEST_FILE, "\n".join(file_names).encode())
    return file_names


def _write_page(
    output_directory: Path, sections: list[_Section], seed_groups: Sequence[SeedGroup], file_names: list[str]
) -> None:
    """Writes the HTML page, and adds the figures to the manifest."""
    stems = [figure.png.stem for section in sections for figure in section.charts + section.matrices]
    figure_names = [f"figures/{stem}{suffix}" for stem in stems for suffix in (".png", ".pdf")]
    write_atomically(output_directory / REPORT_MANIFEST_FILE, "\n".join(file_names + figure_names).encode())

    metrics = filter_measured_metrics(seed_groups, ALL_METRICS)
    descriptions = {get_metric_title(metric): METRIC_INFO[metric].description for metric in metrics}
    run_count = sum(len(seed_group.finished_runs) for seed_group in seed_groups)
    write_page(
        "report.html.jinja",
        output_directory / PAGE_FILE,
        sections=sections,
        run_count=run_count,
        descriptions=descriptions,
    )
    stderr_console.print(f"Report: {output_directory / PAGE_FILE}", soft_wrap=True)
