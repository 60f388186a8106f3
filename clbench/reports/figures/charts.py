"""Charts that compare methods: accuracy curves, sweep curves and scatter plots."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from scipy import stats

from clbench.reports.analysis.comparison_groups import ComparisonGroup
from clbench.reports.analysis.metric_selection import get_metric_title
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.analysis.statistics import compute_std
from clbench.reports.figures.labels import POINTS_PER_INCH, add_legend, measure_text_width, wrap_label
from clbench.reports.figures.style import Chart, create_axes, extend_bottom_margin, get_figure, get_line_style
from clbench.reports.tables.sweeps import SweepPoint
from clbench.results.runs import Run, format_setting_value
from clbench.utils.grouping import group_by

#: A chart with more methods is unreadable, so only those with the highest FAA are plotted.
MAX_METHODS = 25
#: With fewer methods, a rank correlation is mostly noise.
MIN_CORRELATION_METHODS = 8


@dataclass(frozen=True)
class _Curve:
    label: str
    style: dict[str, Any]
    x: Sequence[float]
    #: One array of shape (seeds,) per x value.
    seed_values: Sequence[np.ndarray]


def draw_group_charts(group: ComparisonGroup) -> Iterator[Chart]:
    """Yields every chart for which the runs of `group` have data."""
    finished = [seed_group for seed_group in group.seed_groups if seed_group.finished_runs]
    best = sorted(finished, key=lambda seed_group: seed_group.compute_mean("faa"), reverse=True)[:MAX_METHODS]
    plotted = [seed_group for seed_group in finished if seed_group in best]
    styles = {
        _strip_settings_from_name(seed_group, group): get_line_style(index) for index, seed_group in enumerate(plotted)
    }
    caption_suffix = ""
    if len(best) < len(finished):
        caption_suffix = f" Shows the {len(best)} of {len(finished)} methods with the highest FAA."
    for chart in [*_draw_accuracy_curves(styles), *_draw_scatter_charts(styles)]:
        yield Chart(chart.name, chart.caption + caption_suffix, chart.figure)


def draw_sweep_charts(points: Sequence[SweepPoint], key: str, metrics: Sequence[str]) -> Iterator[Chart]:
    """Yields one chart per metric, as a function of the setting `key`."""
    values = list(dict.fromkeys(point.value for point in points))
    is_numeric = not any(isinstance(value, str | bool) for value in values)
    all_curves = group_by(points, lambda point: point.curve)
    for metric in metrics:
        curves = []
        for index, curve_points in enumerate(all_curves[:MAX_METHODS]):
            measured = [point for point in curve_points if not math.isnan(point.seed_group.compute_mean(metric))]
            if measured:
                x = [point.value if is_numeric else values.index(point.value) for point in measured]
                style = get_line_style(index) if is_numeric else get_line_style(index) | {"linestyle": ""}
                seed_values = [point.seed_group.get_values(metric) for point in measured]
                curves.append(_Curve(measured[0].labels[0], style, x, seed_values))
        if not curves:
            continue

        axes = _draw_curves(curves, key, f"{get_metric_title(metric)} (%)")
        if is_numeric:
            _set_x_scale(axes, values)
        else:
            _set_categorical_ticks(axes, values)
        add_legend(axes)
        caption = f"{get_metric_title(metric)} by {key}.{_format_std_caption(curves)}"
        if len(all_curves) > MAX_METHODS:
            caption += f" Shows the first {MAX_METHODS} of {len(all_curves)} curves."
        yield Chart(f"by_{key}_{metric}", caption, get_figure(axes))


def compute_rank_correlation(seed_groups: Sequence[SeedGroup]) -> float:
    """Returns Spearman's correlation between zero-shot drift and FFM, or NaN if there are too few methods."""
    drift = [seed_group.compute_mean("zero_shot_drift") for seed_group in seed_groups]
    forgetting = [seed_group.compute_mean("ffm") for seed_group in seed_groups]
    if len(seed_groups) < MIN_CORRELATION_METHODS or len(set(drift)) == 1 or len(set(forgetting)) == 1:
        return math.nan
    return stats.spearmanr(drift, forgetting).statistic


def _strip_settings_from_name(seed_group: SeedGroup, group: ComparisonGroup) -> SeedGroup:
    """Returns `seed_group` named by its label alone, if that is unique in `group`. The tables show the settings.

    An imported seed group keeps its name, which shows any setting that contradicts the group's conditions.
    """
    has_duplicate_label = any(
        other is not seed_group and other["label"] == seed_group["label"] for other in group.seed_groups
    )
    if has_duplicate_label or not seed_group.has_provenance:
        return seed_group
    return replace(seed_group, name=seed_group["label"])


def _draw_accuracy_curves(styles: dict[SeedGroup, dict[str, Any]]) -> Iterator[Chart]:
    styles = {
        seed_group: style for seed_group, style in styles.items() if all(run.cells for run in seed_group.finished_runs)
    }
    kinds = [
        ("over_time", _compute_learned_task_accuracy, "accuracy on learned tasks (%)", "the tasks learned so far"),
        ("held_out", _compute_held_out_accuracy, "held-out accuracy (%)", "the held-out tasks"),
    ]
    for name, compute_accuracies, y_label, tasks in kinds:
        curves = [_build_accuracy_curve(seed_group, style, compute_accuracies) for seed_group, style in styles.items()]
        curves = [curve for curve in curves if curve.x]
        if any(len(curve.x) > 1 for curve in curves):
            axes = _draw_curves(curves, "tasks learned", y_label)
            axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True))
            add_legend(axes)
            yield Chart(name, f"Mean accuracy on {tasks}.{_format_std_caption(curves)}", get_figure(axes))


def _compute_learned_task_accuracy(run: Run) -> np.ndarray:
    """Returns one mean per row of the accuracy matrix. Row 0 is NaN, since no task has been learned yet."""
    return np.array([math.nan, *(run.matrix[row, :row].mean() for row in range(1, len(run.matrix)))])


def _compute_held_out_accuracy(run: Run) -> np.ndarray:
    held_out = run.final_space_matrix[:, run.learned_task_count :]
    return held_out.mean(axis=1) if held_out.size else np.full(len(held_out), math.nan)


def _build_accuracy_curve(
    seed_group: SeedGroup, style: dict[str, Any], compute_accuracies: Callable[[Run], np.ndarray]
) -> _Curve:
    by_row = np.array([compute_accuracies(run) for run in seed_group.finished_runs]).T
    rows = [row for row, values in enumerate(by_row) if not np.isnan(values).any()]
    if len(rows) < len(by_row) - 1:
        style = style | {"linestyle": ""}  # A line would imply values for the rows that were not evaluated.
    return _Curve(seed_group.title, style, rows, list(by_row[rows]))


def _draw_curves(curves: Sequence[_Curve], x_label: str, y_label: str) -> Axes:
    """Plots each curve's mean and standard deviation on new axes."""
    axes = create_axes(x_label, y_label)
    for curve in curves:
        means = np.array([values.mean() for values in curve.seed_values])
        stds = np.nan_to_num([compute_std(values) for values in curve.seed_values])
        axes.plot(curve.x, means, label=curve.label, **curve.style)
        color = curve.style["color"]
        if curve.style["linestyle"] and len(curve.x) > 1:
            axes.fill_between(curve.x, means - stds, means + stds, color=color, alpha=0.15, linewidth=0)
        else:
            axes.vlines(curve.x, means - stds, means + stds, color=color, linewidth=0.6)
    return axes


def _format_std_caption(curves: Sequence[_Curve]) -> str:
    if any(len(values) > 1 for curve in curves for values in curve.seed_values):
        return " Bands and error bars show one standard deviation over seeds."
    return ""


def _draw_scatter_charts(styles: dict[SeedGroup, dict[str, Any]]) -> Iterator[Chart]:
    forgetting_axis = ("ffm", "forgetting, FFM (points)")
    selected = _filter_measured(styles, "learned", "ffm")
    if len(selected) > 1:
        axes = _draw_scatter(selected, ("learned", "accuracy just after learning (%)"), forgetting_axis)
        caption = "Forgetting versus accuracy just after learning. The lower right is best."
        yield Chart("learning", caption, get_figure(axes))

    selected = _filter_measured(styles, "zero_shot_drift", "ffm")
    if len(selected) > 1:
        axes = _draw_scatter(selected, ("zero_shot_drift", "zero-shot drift (points)"), forgetting_axis)
        caption = "Forgetting versus zero-shot drift."
        correlation = compute_rank_correlation(list(selected))
        if not math.isnan(correlation):
            caption += f" Spearman's rank correlation over {len(selected)} methods is {correlation:.2f}."
        yield Chart("drift", caption, get_figure(axes))

    timed = [
        seed_group for seed_group in styles if seed_group.hardware and seed_group.compute_mean("train_seconds") > 0
    ]
    for same_hardware in group_by(timed, lambda seed_group: seed_group.hardware):
        if len(same_hardware) > 1:
            selected = {seed_group: styles[seed_group] for seed_group in same_hardware}
            axes = _draw_scatter(selected, ("train_seconds", "training time (s)"), ("faa", "final accuracy, FAA (%)"))
            caption = f"Accuracy versus training time on {same_hardware[0].hardware}."
            yield Chart("cost", caption, get_figure(axes))


def _filter_measured(styles: dict[SeedGroup, dict[str, Any]], x: str, y: str) -> dict[SeedGroup, dict[str, Any]]:
    return {
        seed_group: style
        for seed_group, style in styles.items()
        if not math.isnan(seed_group.compute_mean(x) + seed_group.compute_mean(y))
    }


def _draw_scatter(styles: dict[SeedGroup, dict[str, Any]], x_axis: tuple[str, str], y_axis: tuple[str, str]) -> Axes:
    """Plots one point per seed group. `x_axis` and `y_axis` are pairs of a `runs.csv` column and an axis label."""
    (x, x_label), (y, y_label) = x_axis, y_axis
    axes = create_axes(x_label, y_label)
    for seed_group, style in styles.items():
        point = (seed_group.compute_mean(x), seed_group.compute_mean(y))
        marker_style: dict[str, Any] = style | {"linestyle": "", "markersize": 5}
        axes.plot(*point, label=seed_group.title, **marker_style)
    axes.margins(0.08)
    if x == "train_seconds":
        _set_x_scale(axes, [seed_group.compute_mean(x) for seed_group in styles])
    add_legend(axes)
    return axes


def _set_x_scale(axes: Axes, values: Sequence[float]) -> None:
    """Makes the x-axis logarithmic if `values` span at least a factor of ten."""
    if min(values) <= 0 or max(values) < 10 * min(values):
        axes.xaxis.set_major_locator(MaxNLocator(nbins=4))
        return
    axes.set_xscale("log")
    is_narrow = max(values) < 30 * min(values)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if is_narrow else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _set_categorical_ticks(axes: Axes, values: Sequence[Any]) -> None:
    """Labels the x ticks with `values`. Labels that would overlap are rotated, and the figure is extended for them."""
    names = [wrap_label(format_setting_value(value).replace(",", ", "), line_length=30) for value in values]
    text_width = max(map(measure_text_width, names)) / POINTS_PER_INCH
    labels_overlap = len(values) * text_width > 0.9 * axes.bbox.width / get_figure(axes).dpi
    if labels_overlap:
        extend_bottom_margin(axes, text_width)
    axes.set_xticks(range(len(values)), names, rotation=90 if labels_overlap else 0)
    axes.set_xlim(-0.5, len(values) - 0.5)
