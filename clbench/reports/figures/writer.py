"""Writes every figure of a report as PDF and PNG."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib.style

from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups
from clbench.reports.figures.charts import draw_group_charts, draw_sweep_charts
from clbench.reports.figures.heatmaps import draw_heatmaps
from clbench.reports.figures.style import FIGURE_WIDTH_INCHES, RC_PARAMS, Chart
from clbench.reports.tables.sweeps import SweepPoint
from clbench.utils.files import replace_atomically

#: Up to this many runs in a report, each run's matrix is drawn in addition to its method's mean.
MAX_RUN_MATRICES = 12
#: Above this many seed groups in a report, the matrices are drawn as grids.
MAX_SINGLE_MATRICES = 40
COLUMN_DPI, GRID_DPI = 250, 110
MAX_NAME_LENGTH = 150


@dataclass(frozen=True)
class SavedFigure:
    """A saved figure. The PDF has the same stem as the PNG."""

    png: Path
    caption: str
    #: Whether it has several panels and is wider than one column.
    is_grid: bool


class FigureWriter:
    """Draws a report's figures and saves them in `directory` under unique names."""

    def __init__(self, directory: Path, groups: Sequence[ComparisonGroup]) -> None:
        self.directory = directory
        seed_groups = get_seed_groups(groups)
        self._include_seeds = sum(len(seed_group.finished_runs) for seed_group in seed_groups) <= MAX_RUN_MATRICES
        self._use_grid = len(seed_groups) > MAX_SINGLE_MATRICES
        self._used_names: set[str] = set()
        directory.mkdir(exist_ok=True)

    def write_charts(self, group: ComparisonGroup) -> list[SavedFigure]:
        return self._save_charts(draw_group_charts(group), _format_suffix(group))

    def write_heatmaps(self, group: ComparisonGroup) -> list[SavedFigure]:
        return self._save_charts(draw_heatmaps(group, self._include_seeds, self._use_grid), _format_suffix(group))

    def write_sweep_charts(self, points: Sequence[SweepPoint], key: str, metrics: Sequence[str]) -> list[SavedFigure]:
        return self._save_charts(draw_sweep_charts(points, key, metrics), "")

    def _save_charts(self, charts: Iterator[Chart], suffix: str) -> list[SavedFigure]:
        """`charts` must be lazy, so that each chart is drawn inside the style context."""
        saved = []
        with matplotlib.style.context(["default", RC_PARAMS]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            for chart in charts:
                name = self._reserve_name(to_file_stem(f"{chart.name}_{suffix}"))
                is_grid = chart.figure.get_figwidth() > FIGURE_WIDTH_INCHES
                with replace_atomically(self.directory / f"{name}.png") as temporary_path:
                    chart.figure.savefig(temporary_path, format="png", dpi=GRID_DPI if is_grid else COLUMN_DPI)
                with replace_atomically(self.directory / f"{name}.pdf") as temporary_path:
                    chart.figure.savefig(temporary_path, format="pdf", metadata={"CreationDate": None})
                saved.append(SavedFigure(self.directory / f"{name}.png", chart.caption, is_grid))
        return saved

    def _reserve_name(self, name: str) -> str:
        unique_name, number = name, 1
        while unique_name in self._used_names:
            number += 1
            unique_name = f"{name}_{number}"
        self._used_names.add(unique_name)
        return unique_name


def to_file_stem(text: str) -> str:
    """Converts `text` to a file stem that is valid on every platform and in LaTeX."""
    return re.sub(r"[^a-z0-9+.-]+", "_", text.lower()).strip("_.")[:MAX_NAME_LENGTH]


def _format_suffix(group: ComparisonGroup) -> str:
    return f"{group['benchmark'] or ''}_{group['backbone'] or ''}"
