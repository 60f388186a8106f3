import math
import subprocess
import sys
from itertools import combinations

import matplotlib.style
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from clbench import paper
from clbench.reports.analysis.comparison_groups import group_runs
from clbench.reports.figures.charts import MAX_METHODS, compute_rank_correlation, draw_group_charts
from clbench.reports.figures.heatmaps import draw_heatmaps
from clbench.reports.figures.style import RC_PARAMS, get_line_style
from clbench.results.discovery import collect_runs
from clbench.results.runs import Run
from simulation import write_run

SPECIAL_CHARACTERS = "=a_b & <i>50%</i> $x^2$ {#} \\q|[~]"


@pytest.fixture(autouse=True)
def _style():
    with matplotlib.style.context(RC_PARAMS):
        yield


def load_single_group(path):
    (group,) = group_runs(collect_runs([path]))
    return group


def test_rank_correlation_matches_worked_example_and_needs_enough_methods():
    forgetting = [1, 3, 2, 4, 5, 6, 8, 7]
    fields = [{"method": str(x), "label": str(x), "zero_shot_drift": x, "ffm": y} for x, y in enumerate(forgetting)]
    (group,) = group_runs([Run(row | {"faa": 50}, {}) for row in fields])
    # Four ranks are off by one: 1 - 6 * 4 / (8 * 63).
    assert compute_rank_correlation(group.seed_groups) == pytest.approx(1 - 24 / 504)
    assert math.isnan(compute_rank_correlation(group.seed_groups[:3]))


def test_chart_label_shows_imported_setting_that_contradicts_conditions(tmp_path):
    write_run(tmp_path / "runs", "lora", changed={"epochs": 2})
    (tmp_path / "other.csv").write_text("method,epochs,faa,ffm,zero_shot_drift\nother,50,90,5,3\n")
    (group,) = group_runs(collect_runs([tmp_path / "runs", tmp_path / "other.csv"]))
    charts = {chart.name: chart.figure for chart in draw_group_charts(group)}
    assert any("epochs=50" in text.get_text() for text in charts["drift"].findobj(Text))


def test_curves_and_heatmaps_show_mean_over_seeds_and_separate_held_out_tasks(tmp_path):
    for seed in range(2):
        write_run(tmp_path, seed=seed, mean_accuracy=20, held_out=1, objective="classification")
    group = load_single_group(tmp_path)
    matrices = np.array([run.matrix for run in group.seed_groups[0].finished_runs])
    mean = matrices.mean(0)
    axes = {chart.name: chart.figure.axes[0] for chart in draw_group_charts(group)}
    assert axes["over_time"].lines[0].get_ydata() == pytest.approx([mean[row, :row].mean() for row in (1, 2, 3)])
    assert axes["held_out"].lines[0].get_ydata() == pytest.approx(mean[:, 3])
    band = axes["held_out"].collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx((mean[:, 3] + matrices[:, :, 3].std(0, ddof=1)).max())

    (chart,) = draw_heatmaps(group, include_seeds=False, use_grid=False)
    mesh = chart.figure.axes[0].collections[0]
    assert np.asarray(mesh.get_array()) == pytest.approx(mean)
    assert (mesh.norm.vmin, mesh.norm.vmax) == (mean.min(), mean.max())


def get_legend_labels(chart):
    """Returns the legend's labels, after asserting that they overlap neither each other nor the axes."""
    renderer = FigureCanvasAgg(chart.figure).get_renderer()
    chart.figure.draw(renderer)
    (legend,) = chart.figure.legends
    boxes = [text.get_window_extent(renderer) for text in legend.texts]
    axes_box = chart.figure.axes[0].get_tightbbox(renderer)
    assert not any(first.overlaps(second) for first, second in combinations([*boxes, axes_box], 2)), chart.name
    assert chart.figure.bbox.count_contains(legend.get_window_extent(renderer).corners()) == 4, chart.name
    return [text.get_text() for text in legend.texts]


def test_every_chart_has_a_legend_with_every_method(tmp_path):
    methods = paper.METHODS[1:]
    for index, method in enumerate(methods):
        write_run(tmp_path, method, mean_accuracy=60 + 2 * index, train_seconds=[10 + index])
    for chart in draw_group_charts(load_single_group(tmp_path)):
        assert sorted(get_legend_labels(chart)) == sorted(methods)


def test_markers_are_unique_without_color():
    styles = map(get_line_style, range(MAX_METHODS))
    assert len({(style["marker"], style["fillstyle"]) for style in styles}) == MAX_METHODS


def test_legend_shows_settings_only_for_duplicate_methods_and_wraps_long_names(tmp_path):
    write_run(tmp_path, "zaf", changed={"lr": 0.5})
    for value in (0.000395, 0.000703, 0.00222):
        write_run(tmp_path, "lora", changed={"lr": value, "weight_decay": value, "label_smoothing": value})
    labels = get_legend_labels(next(draw_group_charts(load_single_group(tmp_path))))
    assert [label for label in labels if "\n" not in label] == ["zaf"]
    assert len(labels) == 4


def test_full_report_escapes_names_and_does_not_import_torch(tmp_path):
    for method, label in {"lora": "lora", "zaf": SPECIAL_CHARACTERS}.items():
        setup = {
            "benchmark": SPECIAL_CHARACTERS,
            "task_names": (SPECIAL_CHARACTERS, "$", "é", "d"),
            "changed": {"epochs": 3},
        }
        write_run(tmp_path, method, label=label, **setup)
    program = "import sys; from clbench.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    options = ["--by", "lr", "--ours", "zaf", "--out", tmp_path]
    assert SPECIAL_CHARACTERS in subprocess.check_output(
        [sys.executable, "-c", program, "report", tmp_path, *options], text=True
    )

    for suffix in ("png", "pdf"):
        names = [path.name for path in tmp_path.glob(f"figures/*.{suffix}")]
        kinds = sorted(name.split("_")[0] for name in names)
        assert kinds == ["by", "by", "by", "by", "cost", "drift", "learning", "matrix", "matrix", "over"]
        assert not any("epochs" in name or "protocol" in name for name in names)
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/png') == 10
    assert page.count("src=") == 10
    assert "&lt;i&gt;50%&lt;/i&gt;" in page
    assert "<i>" not in page
    latex = (tmp_path / "summary.tex").read_text()
    assert r"=a\_b \& \ensuremath{<}i\ensuremath{>}50\%" in latex
    assert r"\\q\|\[\~\]" in (tmp_path / "summary.md").read_text()
    table = pd.read_csv(tmp_path / "table1.csv")
    assert (table.method[1], table.columns[2]) == (f"'{SPECIAL_CHARACTERS}", f"'{SPECIAL_CHARACTERS} FAA")
