from importlib.resources import files

import pandas as pd
import pytest

from clbench import paper
from clbench.reports.analysis.comparison_groups import group_runs
from clbench.reports.papers.tables import build_paper_tables
from clbench.reports.tables.latex import to_latex
from clbench.reports.tables.rendering import to_dataframe, to_markdown
from clbench.results.discovery import collect_runs
from simulation import write_run

PUBLISHED = files("clbench.reports.papers") / "published"
PAPER_SETUP = {"benchmark": "vg-7", "backbone": "blip-nlvr", "protocol": "paper"}
RELEASED_DATA = {"split": "released", "wild_rows": [21_006]}


def build_tables(path, ours=None, reproduced_tables=()):
    return build_paper_tables(group_runs(collect_runs([path])), ours, reproduced_tables)


def get_values(table, method, metric="FAA", backbone=None):
    """Returns the `metric` of `method` on each benchmark."""
    frame = to_dataframe(table)
    rows = frame[frame.method.isin([method, f"{method} \N{DAGGER}"])]
    if backbone:
        rows = rows[rows.backbone == backbone]
    return rows.filter(regex=f" {metric}$").iloc[0].tolist()


def test_published_values_reproduce_table1_improvement():
    table = build_tables(PUBLISHED / "table1.csv")["table1"]
    # The three margins in the abstract, and the one that is misprinted as 5.40.
    assert get_values(table, "Improvement", backbone="blip-nlvr") == pytest.approx([3.70, 4.82, 4.38])
    assert get_values(table, "Improvement", backbone="blip")[2] == pytest.approx(5.36)

    published = pd.read_csv(PUBLISHED / "table1.csv").query("method != 'joint'")
    for backbone, values in published.groupby("backbone"):
        for metric, sign in {"faa": 1, "caa": 1, "ffm": -1}.items():
            scores = sign * values.pivot(index="method", columns="benchmark", values=metric)[list(paper.BENCHMARKS)]
            expected = scores.loc["zaf"] - scores.drop("zaf").max()
            assert get_values(table, "Improvement", metric.upper(), backbone) == pytest.approx(expected.tolist())
    assert to_dataframe(table).filter(like="difference").abs().max().max() < 1e-9


def test_published_values_reproduce_table3_average_improvement():
    table = build_tables(PUBLISHED / "table3.csv")["table3"]
    assert get_values(table, "Average Improvement", "FFM") == pytest.approx([8.94, 14.52, 6.37], abs=0.005)
    assert get_values(table, "Average Improvement") == pytest.approx([7.18, 11.97, 4.72], abs=0.005)


def test_missing_run_is_not_replaced_by_published_value(tmp_path):
    for method, benchmark in [("lora", "vg-7"), ("zaf", "vg-7"), ("zaf", "vaw-5")]:
        write_run(
            tmp_path, method, mean_accuracy=90 if method == "zaf" else 60, **PAPER_SETUP | {"benchmark": benchmark}
        )
    table = build_tables(tmp_path)["table1"]
    lora, zaf, improvement = ([str(cell) for cell in row.cells] for row in table.rows)
    assert lora[3:] == ["missing"] * 3
    assert improvement[3:] == ["missing"] * 3
    assert pd.isna(get_values(table, "lora")[1])
    faa = get_values(table, "zaf")[0]
    assert zaf[0] == f"{faa:.2f} ({faa - 91.78:+.2f})"
    assert f"**{zaf[0]}**" in to_markdown(table)
    assert rf"\textbf{{{faa:.2f}}}" in to_latex(table)
    assert f"**{zaf[3]}**" not in to_markdown(table)


def test_deviations_from_the_paper_are_listed(tmp_path):
    write_run(tmp_path, "lora", **PAPER_SETUP | {"protocol": "fair"})
    write_run(tmp_path, "zaf", changed={"epochs": 2}, wild_rows=[127], dropped_rows={"bad image": 3}, **PAPER_SETUP)
    notes = "\n".join(build_tables(tmp_path)["table1"].notes)
    assert "(lora): protocol fair" in notes
    assert "(lora): drop_last=false" in notes
    assert "(zaf): epochs=2" in notes
    assert "(zaf): the wild set has 127" in notes
    assert "(zaf): 3 rows were dropped (bad image)" in notes
    assert "split_file.pickle is missing" in notes
    assert "5 triplets, not 62,950" in notes


def test_run_with_the_paper_setup_has_no_deviation(tmp_path):
    write_run(tmp_path, "zaf", samples=62_950, **RELEASED_DATA, **PAPER_SETUP)
    assert "Deviation" not in "\n".join(build_tables(tmp_path)["table1"].notes)


@pytest.mark.parametrize(("hardware", "speed_up"), [("one CPU", "10.00 (-7.66)"), ("a GPU", "-")])
def test_speedup_requires_the_same_hardware(tmp_path, hardware, speed_up):
    write_run(tmp_path, "construct-vl", train_seconds=[3600, 3600], **PAPER_SETUP)
    write_run(tmp_path, "zaf", train_seconds=[720], hardware=hardware, **PAPER_SETUP)
    table = build_tables(tmp_path)["table2"]
    assert get_values(table, "construct-vl", "hours") == [2]
    assert (table.rows[-1].labels[1], str(table.rows[-1].cells[0])) == ("Speed-up", speed_up)


def test_ours_is_the_last_row_and_is_compared_with_zaf(tmp_path):
    for method, mean_accuracy in {"joint": 99, "lora": 60, "zaf": 80, "a-new-one": 90, "lora+antidote": 95}.items():
        write_run(tmp_path, method, mean_accuracy=mean_accuracy)
    table = build_tables(tmp_path, "a-new-one", reproduced_tables=None)["table1"]
    assert [row.labels[1] for row in table.rows] == ["joint", "lora", "zaf", "a-new-one", "Improvement"]
    assert get_values(table, "Improvement")[0] == pytest.approx(
        get_values(table, "a-new-one")[0] - get_values(table, "zaf")[0]
    )
    assert [row.labels[1] for row in table.rows if row.cells[0].is_best] == ["a-new-one"]


def test_upper_bound_is_identified_by_record_not_name(tmp_path):
    write_run(tmp_path, "zaf", mean_accuracy=60)
    write_run(tmp_path, "joint-prompts", mean_accuracy=80)
    write_run(tmp_path, "oracle", mean_accuracy=99, sequential=False)
    table = build_tables(tmp_path)["table1"]
    assert [row.labels[1] for row in table.rows if row.cells[0].is_best] == ["joint-prompts"]
    assert "Improvement compares zaf with the best per column among: joint-prompts." in table.notes


def test_improvement_over_other_competitors_lists_them_and_has_no_published_value(tmp_path):
    for method in ("lora", "zaf"):
        write_run(tmp_path / "ours", method, **PAPER_SETUP)
    assert pd.isna(build_tables(tmp_path)["table1"].rows[-1].cells[0].published)
    (tmp_path / "runs.csv").write_text("method,faa\nother,99\njoint,100\n")
    table = build_tables(tmp_path)["table1"]
    assert table.rows[-1].labels[1] == "Improvement \N{DAGGER}"
    assert "Improvement compares zaf with the best per column among: lora, other." in table.notes


def test_labels_and_method_specific_options_do_not_split_blocks(tmp_path):
    for benchmark in ("vg-7", "vaw-5"):
        write_run(tmp_path, "zaf", benchmark=benchmark, label="ZAF")
        write_run(tmp_path, "lwf", benchmark=benchmark)
    write_run(tmp_path, "lora+shrink", benchmark="vg-7", changed={"shrink.weight": 3})
    tables = build_tables(tmp_path)
    names = ["lwf", "lora+shrink (shrink.weight=3)", "ZAF", "Improvement"]
    assert [row.labels for row in tables["table1"].rows] == [["tiny", name] for name in names]
    assert tables["zero_shot"].rows[0].cells[0].value > 50


def test_paper_tables_appear_only_where_they_apply(tmp_path):
    write_run(tmp_path, "zaf")
    assert build_tables(tmp_path, reproduced_tables=None) == {}
    assert list(build_tables(tmp_path, "zaf", reproduced_tables=None)) == ["table1", "table2", "zero_shot"]
    write_run(tmp_path, "lora", **PAPER_SETUP)
    assert to_dataframe(build_tables(tmp_path, reproduced_tables=None)["table1"]).method.tolist() == ["lora"]


def test_tables_omit_methods_that_were_not_run(tmp_path):
    for method in ("lora", "lora+antidote", "zaf"):
        write_run(tmp_path, method, train_seconds=[6.6])
    tables = build_tables(tmp_path)
    text = "".join(map(to_markdown, tables.values()))
    for absent in ("missing", "ema-lora", "Speed-up", "RTX", "hours"):
        assert absent not in text
    assert "| tiny | zaf | 6.60 |" in text
    assert get_values(tables["table2"], "zaf", "hours") == pytest.approx([6.6 / 3600])
    gain = get_values(tables["table3"], "lora+antidote")[0] - get_values(tables["table3"], "lora")[0]
    assert get_values(tables["table3"], "Average Improvement") == pytest.approx([gain])


def test_table4_uses_published_values_per_backbone(tmp_path):
    for backbone in ("blip", "blip-capfilt-l"):
        for method in ("lora", "ema-lora", "zaf"):
            write_run(tmp_path, method, **PAPER_SETUP | {"backbone": backbone})
    frame = to_dataframe(build_tables(tmp_path, reproduced_tables=None)["table4"])
    assert frame["vg-7 FAA published"].tolist() == [64.50, 92.49, 73.77, 92.53]


def test_table5_has_columns_per_task_order(tmp_path):
    orders = [{}, {"tasks": "order2"}, {"tasks": list(paper.TASK_ORDERS["order3"])}]
    for index, changed in enumerate(orders):
        setup = PAPER_SETUP | RELEASED_DATA | {"benchmark": "vg-vaw-7", "data": f"data{index}"}
        write_run(tmp_path, "zaf", changed=changed, **setup)
    table = build_tables(tmp_path, reproduced_tables=None)["table5"]
    assert to_dataframe(table).filter(like="FAA published").to_dict("records") == [
        {"order1 FAA published": 89.67, "order2 FAA published": 90.67, "order3 FAA published": 90.16}
    ]
    assert "Deviation" not in "".join(table.notes)
    assert "misprints" in "".join(table.notes)


def test_table6_includes_only_runs_in_its_task_orders(tmp_path):
    setup = PAPER_SETUP | {"backbone": "blip-capfilt-l"}
    write_run(tmp_path, "zaf", data="in the usual order", **setup)
    for benchmark, tasks in {"vg-7": "order2", "vaw-5": ["action", "state", "color", "size"]}.items():
        for method in ("lora+ewc", "l2p"):
            write_run(tmp_path, method, changed={"tasks": tasks}, **setup | {"benchmark": benchmark})
    table = build_tables(tmp_path, reproduced_tables=None)["table6"]
    assert to_dataframe(table).method.tolist() == ["lora+ewc", "l2p"]
    assert get_values(table, "lora+ewc", "FAA published") == [72.78, 86.00]
    assert "tasks=" not in "".join(table.notes)
