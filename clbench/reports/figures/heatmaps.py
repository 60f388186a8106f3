"""Heatmaps of accuracy matrices: each method's mean over seeds, or a single run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from clbench.reports.analysis.comparison_groups import ComparisonGroup
from clbench.reports.figures.labels import LABEL_FONT_SIZE, POINTS_PER_INCH, measure_text_width, wrap_label
from clbench.reports.figures.style import FIGURE_WIDTH_INCHES, MARGIN, Chart, add_axes

#: A sequential colormap, which stays readable in grayscale.
COLORMAP = colormaps["Blues"]
GRID_COLUMNS, GRID_ROWS = 4, 3
MAX_TASK_NAME_LENGTH = 14
#: In points: the space needed by a number with one decimal, by an integer, and by a tick label.
MIN_DECIMAL_CELL_SIZE, MIN_INTEGER_CELL_SIZE, MIN_TICK_SPACING = 20, 12, 9
MAX_CELL_SIZE = 30
#: In inches.
TITLE_HEIGHT, AXIS_TITLE_HEIGHT, COLORBAR_HEIGHT = 0.3, 0.24, 0.35
ZERO_SHOT_ROW_LABEL = "before"


@dataclass(frozen=True)
class _Panel:
    method: str
    title: str
    #: (1 + learned tasks, all tasks).
    matrix: np.ndarray
    task_names: list[str]


def draw_heatmaps(group: ComparisonGroup, include_seeds: bool, use_grid: bool) -> Iterator[Chart]:
    """Yields each method's mean matrix, and each run's if `include_seeds`. `use_grid` puts several in one figure."""
    panels = list(_build_panels(group, include_seeds))
    if not panels:
        return
    # Chance level depends on the task, so the color scale spans the group's accuracies.
    values = np.concatenate([panel.matrix.ravel() for panel in panels])
    norm = Normalize(np.nanmin(values), max(np.nanmax(values), np.nanmin(values) + 1))

    if not use_grid:
        for panel in panels:
            yield Chart(f"matrix_{panel.method}", panel.title, _draw_grid([panel], norm, has_titles=False))
        return
    panels_per_figure = GRID_COLUMNS * GRID_ROWS
    for start in range(0, len(panels), panels_per_figure):
        yield Chart(
            "matrices", "Mean matrices.", _draw_grid(panels[start : start + panels_per_figure], norm, has_titles=True)
        )


def _build_panels(group: ComparisonGroup, include_seeds: bool) -> Iterator[_Panel]:
    for seed_group in group.seed_groups:
        runs = [run for run in seed_group.finished_runs if run.cells]
        if not runs:
            continue
        title = f"{seed_group.title}, mean of {len(runs)} seeds" if len(runs) > 1 else seed_group.title
        yield _Panel(seed_group["method"], title, np.mean([run.matrix for run in runs], axis=0), runs[0].task_names)
        if runs[0].has_growing_label_space:
            mean_matrix = np.mean([run.final_space_matrix for run in runs], axis=0)
            name = f"{seed_group['method']}_final_space"
            yield _Panel(name, f"{title}, over the final label space", mean_matrix, runs[0].task_names)
        if include_seeds and len(runs) > 1:
            for run in runs:
                seed = run["seed"]
                yield _Panel(
                    f"{seed_group['method']}_seed{seed}", f"{seed_group.title}, seed {seed}", run.matrix, run.task_names
                )


def _draw_grid(panels: Sequence[_Panel], norm: Normalize, has_titles: bool) -> Figure:
    """Returns a figure in which each panel is FIGURE_WIDTH_INCHES wide. Lengths are in inches."""
    row_count, task_count = panels[0].matrix.shape
    names = [_truncate_name(name) for panel in panels for name in panel.task_names]
    text_width = max(map(measure_text_width, {ZERO_SHOT_ROW_LABEL, *names})) / POINTS_PER_INCH
    left = bottom = text_width + AXIS_TITLE_HEIGHT
    cell_size = min((FIGURE_WIDTH_INCHES - left - MARGIN) / task_count, MAX_CELL_SIZE / POINTS_PER_INCH)
    has_numbers = cell_size * POINTS_PER_INCH >= MIN_INTEGER_CELL_SIZE
    panel_height = bottom + row_count * cell_size + (TITLE_HEIGHT if has_titles else MARGIN)

    grid_column_count, grid_row_count = min(len(panels), GRID_COLUMNS), math.ceil(len(panels) / GRID_COLUMNS)
    bottom_margin = 0 if has_numbers else COLORBAR_HEIGHT
    figure = Figure(figsize=(grid_column_count * FIGURE_WIDTH_INCHES, bottom_margin + grid_row_count * panel_height))
    for index, panel in enumerate(panels):
        grid_row, grid_column = divmod(index, GRID_COLUMNS)
        corner = (
            grid_column * FIGURE_WIDTH_INCHES + left,
            bottom_margin + (grid_row_count - 1 - grid_row) * panel_height + bottom,
        )
        axes = add_axes(figure, *corner, task_count * cell_size, row_count * cell_size)
        _draw_cells(axes, panel.matrix, norm, cell_size * POINTS_PER_INCH)
        _draw_axis_labels(axes, panel, cell_size * POINTS_PER_INCH, text_width * POINTS_PER_INCH)
        if has_titles:
            axes.text(
                task_count / 2, -0.1, wrap_label(panel.title, 44), ha="center", va="bottom", fontsize=LABEL_FONT_SIZE
            )
    if not has_numbers:
        colorbar_axes = add_axes(figure, left, COLORBAR_HEIGHT - 0.14, task_count * cell_size, 0.07)
        figure.colorbar(figure.axes[0].collections[0], cax=colorbar_axes, orientation="horizontal", format="{x:g}%")
    return figure


def _draw_cells(axes: Axes, matrix: np.ndarray, norm: Normalize, cell_points: float) -> None:
    row_count, task_count = matrix.shape
    learned_count = row_count - 1
    axes.pcolormesh(matrix, cmap=COLORMAP, norm=norm, edgecolors="white", linewidth=0.3)
    axes.set(xlim=(0, task_count), ylim=(row_count, 0))
    axes.set_axis_off()  # Ticks take several times as long to draw as plain text.

    diagonal = [Rectangle((task, task + 1), 1, 1) for task in range(learned_count)]
    axes.add_collection(PatchCollection(diagonal, facecolor="none", edgecolor="black", linewidth=0.8, clip_on=False))
    if task_count > learned_count:
        axes.axvline(learned_count, color="black", linewidth=0.8, linestyle="--")
    if cell_points < MIN_INTEGER_CELL_SIZE:
        return
    format_spec = ".1f" if cell_points >= MIN_DECIMAL_CELL_SIZE else ".0f"
    for (row, task), accuracy in np.ndenumerate(matrix):
        if not np.isnan(accuracy):
            color = "white" if norm(accuracy) > 0.62 else "black"
            text = f"{accuracy:{format_spec}}"
            axes.text(task + 0.5, row + 0.55, text, color=color, ha="center", va="center", fontsize=LABEL_FONT_SIZE)


def _draw_axis_labels(axes: Axes, panel: _Panel, cell_points: float, label_points: float) -> None:
    """Labels the rows and columns with task names, skipping some if the cells are small."""
    row_count, task_count = panel.matrix.shape
    names = [_truncate_name(name) for name in panel.task_names]
    stride = math.ceil(MIN_TICK_SPACING / cell_points)
    padding = 3 / cell_points
    for row in range(0, row_count, stride):
        name = names[row - 1] if row else ZERO_SHOT_ROW_LABEL
        axes.text(-padding, row + 0.5, name, ha="right", va="center", fontsize=LABEL_FONT_SIZE)
    for task in range(0, task_count, stride):
        axes.text(
            task + 0.5, row_count + padding, names[task], ha="center", va="top", rotation=90, fontsize=LABEL_FONT_SIZE
        )
    title_offset = (label_points + 5) / cell_points
    axes.text(-title_offset, row_count / 2, "after learning", ha="right", va="center", rotation=90)
    axes.text(task_count / 2, row_count + title_offset, "accuracy on (%)", ha="center", va="top")


def _truncate_name(name: str) -> str:
    """Truncates `name` in the middle, since its end is often a task number."""
    name = " ".join(name.split())
    if len(name) <= MAX_TASK_NAME_LENGTH:
        return name
    return f"{name[: MAX_TASK_NAME_LENGTH - 5]}\N{HORIZONTAL ELLIPSIS}{name[-4:]}"
