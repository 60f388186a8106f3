"""The size, fonts and line styles that all figures share."""

from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

#: One column of a two-column article. Figures are drawn at their printed size.
FIGURE_WIDTH_INCHES = 3.15
AXES_HEIGHT_INCHES = 1.9
#: The space for tick labels and axis labels, in inches.
LEFT_MARGIN, BOTTOM_MARGIN, MARGIN = 0.52, 0.42, 0.08
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    # Both fonts ship with matplotlib. STIX matches the Times of most papers, and embeds three times as fast.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "text.hinting": "no_hinting",  # Hinted text in a PNG is wider than `measure_text_width` reports.
    "font.size": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
#: The colorblind-safe Okabe-Ito palette without yellow, which has low contrast on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
#: Markers and line styles distinguish methods in grayscale. The three lengths are coprime, to delay repeats.
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
LINE_STYLES = ("-", "--", ":")
#: The fill style changes whenever the markers repeat, since a scatter plot has no line style.
FILL_STYLES = ("full", "none", "left", "bottom")


@dataclass(frozen=True)
class Chart:
    """A figure without a title. `caption` is shown on the HTML page."""

    name: str
    caption: str
    figure: Figure


def get_line_style(index: int) -> dict[str, Any]:
    """Returns the keyword arguments of `Axes.plot` for the method at `index`."""
    return {
        "color": COLORS[index % len(COLORS)],
        "marker": MARKERS[index % len(MARKERS)],
        "fillstyle": FILL_STYLES[index // len(MARKERS) % len(FILL_STYLES)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
    }


def create_axes(x_label: str, y_label: str) -> Axes:
    """Returns the axes of a new single-column figure."""
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, BOTTOM_MARGIN + AXES_HEIGHT_INCHES + MARGIN))
    axes = add_axes(figure, LEFT_MARGIN, BOTTOM_MARGIN, FIGURE_WIDTH_INCHES - LEFT_MARGIN - MARGIN, AXES_HEIGHT_INCHES)
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Adds axes at a position in inches. A layout engine would take longer than the drawing itself."""
    axes = figure.add_axes((0, 0, 1, 1))
    _set_axes_position(axes, left, bottom, width, height)
    return axes


def extend_bottom_margin(axes: Axes, inches: float) -> None:
    """Makes the figure taller by `inches`, all of it below `axes`."""
    figure = get_figure(axes)
    left, bottom, width, height = (pixels / figure.dpi for pixels in axes.bbox.bounds)
    figure.set_figheight(figure.get_figheight() + inches)
    _set_axes_position(axes, left, bottom + inches, width, height)


def _set_axes_position(axes: Axes, left: float, bottom: float, width: float, height: float) -> None:
    figure_width, figure_height = get_figure(axes).get_size_inches()
    axes.set_position((left / figure_width, bottom / figure_height, width / figure_width, height / figure_height))


def get_figure(axes: Axes) -> Figure:
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure
