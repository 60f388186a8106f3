import re
import shutil
import subprocess

import pytest

from clbench.errors import UserError
from clbench.reports.figures import writer
from clbench.reports.report import write_report
from clbench.reports.tables.latex import to_latex
from clbench.reports.tables.rendering import to_dataframe
from clbench.reports.tables.run_results import build_results_table, format_result_line
from clbench.reports.tables.table import NumberCell, Table
from clbench.results.discovery import collect_runs
from simulation import write_run

ARTICLE = r"\documentclass[twocolumn]{article}\usepackage{%s}\begin{document}%s\end{document}"
LONG_NAME = "layered-lora+antidote (ema-lora.alpha=0.85, wild.source=WWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWW & 50%)"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Reports on the runs in `tmp_path` without figures, and returns the rows of `summary.md` by label."""
    monkeypatch.setattr(writer.FigureWriter, "_save_charts", lambda *_: [])

    def write(*inputs, **options):
        write_report(collect_runs(inputs or [tmp_path]), tmp_path, **options)
        lines = (tmp_path / "summary.md").read_text().splitlines()
        rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
        return {row[0]: row[1:] for row in rows}

    return write


def test_metrics_option_selects_columns(report, tmp_path):
    (run,) = collect_runs([write_run(tmp_path, objective="classification", held_out=1)])
    assert report()["method"] == ["FAA", "CAA", "FFM", "Learned", "Held-out"]
    rows = report(metrics=["transfer", "FAA,bwt"])
    assert rows["method"] == ["Transfer", "FAA", "BWT"]
    assert rows["lora"] == [f"{run[metric]:z.2f}" for metric in ("transfer", "faa", "bwt")]
    with pytest.raises(UserError, match="Did you mean 'transfer'"):
        report(metrics=["transfr"])
    with pytest.raises(UserError, match="None of these runs has the metric pairwise_accuracy"):
        report(metrics=["pairwise_accuracy"])


@pytest.mark.parametrize(("stable_accuracy", "is_bold"), [(55, False), (90, True)])
def test_best_forgetting_is_not_bold_for_underfit_method(report, tmp_path, stable_accuracy, is_bold):
    cells = {"steady": [stable_accuracy, stable_accuracy, stable_accuracy], "forgetful": [95, 75, 95]}
    lines = ["method,after_task,task,accuracy"]
    for method, accuracies in cells.items():
        lines += [
            f"{method},{position},{value}" for position, value in zip(["1,1", "2,1", "2,2"], accuracies, strict=True)
        ]
    (tmp_path / "theirs.csv").write_text("\n".join(lines))
    rows = report(tmp_path / "theirs.csv", metrics=["ffm"])
    assert rows["steady \N{DAGGER}"] == ["**0.00**" if is_bold else "0.00"]
    assert rows["forgetful \N{DAGGER}"] == ["20.00"]


def test_only_a_significant_difference_is_marked(report, tmp_path):
    for seed in range(4):
        for method, mean_accuracy in {"lora": 60, "lwf": 60, "zaf": 90}.items():
            write_run(tmp_path, method, seed, mean_accuracy)
    write_run(tmp_path, "zscl", mean_accuracy=80)
    rows = report(baseline="lora", metrics=["faa"])
    assert [method for method, (faa,) in rows.items() if r"\*" in faa] == ["zaf"]
    differences = (tmp_path / "comparisons.tex").read_text()
    assert re.findall(r"^\{\}(\w+) & .*\$\^\*\$", differences, re.MULTILINE) == ["zaf"]


def test_unplanned_combination_is_not_shown_as_missing(report, tmp_path):
    write_run(tmp_path, "lora")
    write_run(tmp_path, "zaf", benchmark="shapes")
    rows = report(metrics=["faa"])
    assert (rows["lora"][1], rows["zaf"][0]) == ("-", "-")


def test_plugin_measurements_are_on_the_page(report, tmp_path):
    write_run(tmp_path, "lora")
    for seed, last in enumerate([0.001, 0.003]):
        write_run(tmp_path, "lora+probe", seed, measurements={"norm": [9, 9, 9, 9, last]})
    report()
    assert "0.002 ± 0.001414" in (tmp_path / "report.html").read_text()


def test_terminal_shows_held_out_accuracy_if_available(tmp_path):
    (plain,) = collect_runs([write_run(tmp_path / "plain")])
    (held_out,) = collect_runs([write_run(tmp_path / "held out", held_out=2)])
    assert "Held-out" not in to_dataframe(build_results_table([plain]))
    assert to_dataframe(build_results_table([held_out]))["Held-out"].tolist() == [held_out.matrix[-1, 2:].mean()]
    assert f"Held-out  {held_out['held_out_accuracy']:.2f}" in format_result_line(held_out)


def make_table(benchmark_count, metric_count, label="layered-lora+antidote", published=float("nan")):
    columns = [(f"benchmark {index}", "FAA") for index in range(benchmark_count) for _ in range(metric_count)]
    table = Table("Title", ["backbone", "method"], columns, has_row_blocks=True)
    table.add_row(
        [label, label], [NumberCell(88.88, 1.11, published, is_best=True, is_significant=True) for _ in columns]
    )
    return table


def compile_latex(directory, packages, body):
    """Compiles a two-column article, and returns the log."""
    (directory / "article.tex").write_text(ARTICLE % (packages, body))
    return subprocess.check_output(["pdflatex", "-interaction=nonstopmode", "article.tex"], cwd=directory, text=True)


@pytest.mark.parametrize(
    ("table", "expected_comment", "tabular_count"),
    [
        (make_table(1, 3), "one column", 1),
        (make_table(1, 2, LONG_NAME), "one column", 1),
        (make_table(2, 3), "full page width", 1),
        (make_table(3, 3, published=99), "full page width", 3),
    ],
)
def test_latex_table_uses_one_column_or_the_page_or_is_split(table, expected_comment, tabular_count):
    latex = to_latex(table)
    assert expected_comment in latex
    assert latex.count(r"\toprule") == tabular_count
    assert latex.count(r"\textbf{88.") == len(table.columns)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_no_table_overflows_a_two_column_article(tmp_path):
    floats = []
    for label in ("zaf", "layered-lora+antidote", LONG_NAME):
        for benchmark_count, metric_count in [(1, 1), (1, 3), (1, 4), (2, 4), (4, 3), (1, 13)]:
            latex = to_latex(make_table(benchmark_count, metric_count, label))
            environment = "table" if "one column" in latex else "table*"
            floats.append(f"\\begin{{{environment}}}\n{latex}\\end{{{environment}}}\\clearpage\n")
    assert "Overfull" not in compile_latex(tmp_path, "booktabs, graphicx", "".join(floats))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_table_compiles_without_graphicx(tmp_path):
    assert "Overfull" not in compile_latex(tmp_path, "booktabs", to_latex(make_table(1, 2)))
