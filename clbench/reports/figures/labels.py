"""Wraps and measures labels, and adds the legend."""

import re
import textwrap

from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from clbench.reports.figures.style import FIGURE_WIDTH_INCHES, MARGIN, extend_bottom_margin, get_figure

POINTS_PER_INCH = 72
LABEL_FONT_SIZE = 8
#: The horizontal layout of a legend entry, in multiples of the font size.
LEGEND_SPACING = {"handlelength": 2, "handletextpad": 0.4, "columnspacing": 0.8}


def wrap_label(name: str, line_length: int = 24) -> str:
    """Wraps `name` to at most three lines of `line_length` characters."""
    # Temporary tabs let textwrap break after "+" and "=".
    marked = re.sub(r"([+=])", "\\1\t", " ".join(name.split()))
    lines = textwrap.wrap(marked, line_length, expand_tabs=False, replace_whitespace=False, break_on_hyphens=False)
    lines = [line.replace("\t", "") for line in lines]
    if len(lines) > 3:
        # Keep the end of the name, which distinguishes the points of a sweep.
        lines = [lines[0], "\N{HORIZONTAL ELLIPSIS}" + lines[-2], lines[-1]]
    return "\n".join(lines)


def measure_text_width(text: str) -> float:
    """Returns the width of the longest line of `text` at LABEL_FONT_SIZE, in points."""
    font = FontProperties(size=LABEL_FONT_SIZE)
    return 1 + max(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in text.split("\n"))


def add_legend(axes: Axes) -> None:
    """Adds a legend of the lines in `axes` at the bottom of the figure, which is extended by the legend's height."""
    labels = [wrap_label(str(line.get_label())) for line in axes.lines]
    column_width = max(map(measure_text_width, labels)) + LABEL_FONT_SIZE * sum(LEGEND_SPACING.values())
    figure = get_figure(axes)
    legend = figure.legend(
        axes.lines,
        labels,
        loc="lower center",
        ncols=max(1, int(FIGURE_WIDTH_INCHES * POINTS_PER_INCH // column_width)),
        fontsize=LABEL_FONT_SIZE,
        frameon=False,
        borderpad=0,
        labelspacing=0.3,
        **LEGEND_SPACING,
    )
    extend_bottom_margin(axes, legend.get_window_extent().height / figure.dpi + MARGIN)
