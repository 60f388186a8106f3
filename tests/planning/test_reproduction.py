import pandas as pd
import pytest

import clbench
from clbench import cli
from clbench.cli import main
from clbench.planning.reproduction import TARGETS, plan_reproduction
from clbench.reports.analysis.comparison_groups import group_runs
from clbench.reports.papers.published_values import get_mtil_tasks
from clbench.reports.papers.tables import build_paper_tables
from clbench.reports.tables.rendering import to_dataframe
from clbench.results.discovery import collect_runs
from clbench_methods.distill import Distill
from simulation import write_run

SMALL_SETTINGS = {"epochs": 1, "max_train": 16, "max_eval": 8, "batch_size": 8, "device": "cpu"}


@pytest.mark.parametrize(
    ("target", "arguments", "count"),
    [
        ("table1", {}, 81),
        ("table2", {}, 24),
        ("table3", {}, 33),
        ("table4", {}, 27),
        ("table5", {}, 27),
        ("table6", {}, 27),
        ("all", {}, 102),
        ("all", {"seeds": [0, 1]}, 204),
        ("all", {"benchmark": "vg-7"}, 34),
        ("all", {"benchmark": "scenes", "backbone": "tiny"}, 14),
        ("all", {"method": ["lwf+antidote", "ema-lora+antidote"]}, 111),
        ("table3", {"backbone": "blip"}, 33),
        ("alpha", {}, 7),
        ("alpha", {"grid": {"ema-lora.alpha": [0.1, 0.2]}}, 2),
        ("wild", {}, 5),
        ("order", {"benchmark": ["vg-7", "scenes"]}, 6),
    ],
)
def test_dry_run_plans_distinct_runs_without_data(tmp_path, target, arguments, count):
    clbench.reproduce(target, dry_run=True, out=tmp_path, **arguments)
    plan = pd.read_csv(tmp_path / "plan.csv")
    assert list(plan)[:5] == ["run", "benchmark", "backbone", "method", "seed"]
    assert len(plan) == plan.run.nunique() == count
    assert set(plan.protocol) == {"paper"}


def test_tables_1_and_3_share_18_runs(tmp_path):
    first, third = (set(clbench.reproduce(name, dry_run=True, out=tmp_path).run) for name in ("table1", "table3"))
    assert len(first & third) == 18


def test_target_all_writes_every_table_and_marks_a_failed_run_as_missing(tmp_path, monkeypatch):
    command = ["reproduce", "all", "--benchmark", "scenes", "--backbone", "tiny", "--out", str(tmp_path), "--set"]
    command += [f"{key}={value}" for key, value in SMALL_SETTINGS.items()] + ["tasks=state,size"]
    with monkeypatch.context() as patch:
        patch.setattr(Distill, "loss", lambda *_: 1 / 0)
        assert main(command) == 1
    missing_rows = [
        line.split(" | ")[1] for line in (tmp_path / "table1.md").read_text().splitlines() if "missing" in line
    ]
    assert missing_rows == ["lwf", "Improvement"]

    assert main(command) == 0
    assert set(pd.read_csv(tmp_path / "plan.csv").run) == set(pd.read_csv(tmp_path / "runs.csv").run)
    for name, rows in {"table1": 10, "table2": 9, "table3": 12, "zero_shot": 1}.items():
        assert len(pd.read_csv(tmp_path / f"{name}.csv")) == rows
        assert "missing" not in (tmp_path / f"{name}.md").read_text() + (tmp_path / f"{name}.tex").read_text()


def test_the_order_ablation_trains_in_three_orders(tmp_path):
    clbench.reproduce(
        "order",
        benchmark="scenes",
        backbone="tiny",
        set=SMALL_SETTINGS | {"max_train": 8, "max_eval": 2, "batch_size": 4},
        out=tmp_path,
    )
    assert set(pd.read_csv(tmp_path / "by_tasks.csv").tasks) == {
        "state,size,spatial,pattern,color",
        "spatial,size,color,state,pattern",
        "spatial,state,size,color,pattern",
    }


def test_mtil_plans_five_methods_in_both_orders(tmp_path):
    plan = clbench.reproduce("mtil", dry_run=True, out=tmp_path)
    assert set(zip(plan.benchmark, plan.backbone, strict=True)) == {("mtil", "openai/clip-vit-base-patch16")}
    assert list(plan.label) == [label for label in ("continual-ft", "lwf", "wise-ft", "zscl", "rail") for _ in (1, 2)]
    assert list(plan.tasks.fillna("default")) == ["default", "order2"] * 5
    assert plan.run.nunique() == 10
    assert list(plan.shots.fillna(0).astype(int)) == [0] * 8 + [16] * 2


@pytest.mark.parametrize(
    ("arguments", "expected_shots"),
    [
        ({"set": {"shots": 5}}, {5}),
        ({"set": {"shots": "none"}}, {None}),
        ({"grid": {"shots": [1, 2]}}, {1, 2}),
        ({"benchmark": "shapes"}, {None}),
    ],
)
def test_default_shots_of_rail_apply_only_without_overrides_and_on_mtil(tmp_path, arguments, expected_shots):
    _, plan = plan_reproduction("mtil", arguments | {"out": tmp_path})
    assert {run.settings.shots for run in plan if run.label == "rail"} == expected_shots


def test_the_report_separates_the_few_shot_rail_run_from_full_data_runs(tmp_path):
    _, plan = plan_reproduction("mtil", {"out": tmp_path})
    for run in plan:
        if run.label in ("zscl", "rail") and run.settings.tasks is None:
            changed = {key: run.get_effective_settings()[key] for key in run.get_changed_keys()}
            record_fields = {"benchmark": "mtil", "backbone": run.backbone.name, "objective": "classification"}
            data = f"shots={run.settings.shots}"
            write_run(
                tmp_path,
                run.label,
                changed=changed,
                task_names=get_mtil_tasks(1),
                protocol="paper",
                data=data,
                **record_fields,
            )
    table = to_dataframe(build_paper_tables(group_runs(collect_runs([tmp_path])))["mtil"])
    blocks = {method.split()[0]: block for method, block in zip(table.method, table.results, strict=True)}
    assert (blocks["zscl"], blocks["rail"]) == ("order 1", "order 1, shots=16")


def test_the_command_line_offers_every_target():
    assert set(cli.TARGETS) == set(TARGETS)


def test_dry_run_disambiguates_tables_with_the_same_name(tmp_path):
    tables = [str(tmp_path / directory / "data.csv") for directory in ("a", "b")]
    options = ["--backbone", "tiny", "--method", "lora", "--out", str(tmp_path), "--dry-run"]
    assert main(["run", "--benchmark", *tables, *options]) == 0
    assert list(pd.read_csv(tmp_path / "plan.csv").benchmark) == ["a/data", "b/data"]
