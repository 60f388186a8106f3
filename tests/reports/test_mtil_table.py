import pytest

from clbench.reports.analysis.comparison_groups import group_runs
from clbench.reports.papers.protocol_deviations import MTIL_BACKBONE
from clbench.reports.papers.published_values import get_mtil_tasks
from clbench.reports.papers.tables import build_paper_tables
from clbench.reports.tables.rendering import to_dataframe
from clbench.results.discovery import collect_runs
from simulation import write_run

PUBLISHED_SETUP = {"benchmark": "mtil", "backbone": MTIL_BACKBONE, "protocol": "paper", "objective": "classification"}
#: Transfer, Average and Last in orders 1 and 2.
PUBLISHED_MEANS = {
    "continual-ft": [44.56, 55.85, 77.27, 46.61, 56.17, 67.37],
    "lwf": [56.90, 64.70, 74.64, 53.22, 62.18, 71.91],
    "wise-ft": [52.33, 60.72, 77.69, 51.04, 61.53, 72.16],
    "zscl": [68.14, 75.39, 83.62, 64.15, 74.52, 83.42],
}


def write_mtil_run(output_directory, method, order=1, changed=None, **fields):
    if order == 2:
        changed = {"tasks": "order2"}
    fields = PUBLISHED_SETUP | {"task_names": get_mtil_tasks(order), "data": f"order {order}"} | fields
    return write_run(output_directory, method, changed=changed, **fields)


def build_table(path, reproduced_tables=None):
    tables = build_paper_tables(group_runs(collect_runs([path])), reproduced_tables=reproduced_tables)
    assert list(tables) == ["mtil"]
    return tables["mtil"]


def test_both_orders_are_compared_with_published_values(tmp_path):
    for order in (1, 2):
        for method in ("continual-ft", "wise-ft", "zscl", "rail"):
            write_mtil_run(tmp_path, method, order)
        write_mtil_run(tmp_path, "continual-ft+distill", order, label="lwf")
    table = build_table(tmp_path)
    frame = to_dataframe(table)
    for method, means in PUBLISHED_MEANS.items():
        assert frame[frame.method == f"{method}, published"]["mean"].tolist() == pytest.approx(means, abs=0.005)
        assert frame[frame.method == method]["mean published"].tolist() == pytest.approx(means, abs=0.005)
    assert frame[frame.method == "rail"]["mean published"].isna().all()
    assert frame[frame.method == "zero-shot, published"].mnist.tolist() == [59.4, 59.4]

    (deviation,) = (note for note in table.notes if note.startswith("Deviation"))
    assert "(zscl): its reference data may differ" in deviation


def test_task_columns_match_by_name_and_means_equal_runs_csv(tmp_path):
    (run,) = collect_runs([write_mtil_run(tmp_path, "rail", order=2)])
    rows = to_dataframe(build_table(tmp_path)).query("method == 'rail'").set_index("measure")
    assert rows["mean"].tolist() == pytest.approx([run["transfer"], run["average"], run["faa"]])
    # In order 2, cars comes first and mnist third.
    assert rows.cars.isna().tolist() == [True, False, False]
    mnist = run.matrix[:, 2]
    assert rows.mnist.tolist() == pytest.approx([(mnist[1] + mnist[2]) / 2, mnist[1:].mean(), mnist[11]])


def test_deviations_are_listed_and_task_subset_gets_no_difference(tmp_path):
    setup = {"backbone": "tiny", "protocol": "fair", "task_names": ["dtd", "mnist"], "dropped_rows": {"leaked": 7}}
    write_mtil_run(tmp_path, "wise-ft", changed={"steps": 5, "tasks": ["dtd", "mnist"]}, **setup)
    table = build_table(tmp_path)
    assert [note.removeprefix("Deviation from the paper: ") for note in table.notes if "Deviation" in note] == [
        "protocol fair.",
        "steps=5.",
        "7 rows were dropped (leaked).",
        f"the backbone is tiny, not {MTIL_BACKBONE}.",
        "only 2 of MTIL's 11 tasks were learned.",
    ]
    frame = to_dataframe(table)
    assert "mean difference" not in frame
    assert frame[frame.method == "wise-ft, published"]["mean"].isna().all()


def test_adapter_lwf_is_not_compared_with_published_lwf(tmp_path):
    write_mtil_run(tmp_path, "lwf")
    assert "lwf, published" not in to_dataframe(build_table(tmp_path)).method.tolist()


def test_other_benchmark_gets_the_layout_without_published_values(tmp_path):
    write_run(tmp_path, "zscl", benchmark="shapes", objective="classification", held_out=1)
    frame = to_dataframe(build_table(tmp_path, reproduced_tables=("mtil",)))
    assert frame.columns.tolist() == ["results", "measure", "method", "a", "b", "c", "mean"]
    assert frame.method.tolist() == ["before training", "zscl", "zscl", "zscl"]
