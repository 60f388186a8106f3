import shutil

import pandas as pd
import pytest
from scipy import stats

import clbench
from clbench.reports.figures import writer
from clbench.results import store
from clbench.results.discovery import collect_runs
from clbench.results.metrics import PRIMARY_METRICS, SECONDARY_METRICS, TESTED_METRICS
from simulation import write_run

MATRIX = "method,seed,after_task,task,accuracy\nmine,0,1,1,70\nmine,0,2,1,80\nmine,0,2,2,90.5\n"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """`clbench.report` without figures."""
    monkeypatch.setattr(writer.FigureWriter, "_save_charts", lambda *_: [])
    return lambda *inputs, **options: clbench.report(inputs or tmp_path / "runs", out=tmp_path / "report", **options)


@pytest.fixture
def runs(tmp_path):
    for seed in range(3):
        write_run(tmp_path / "runs", "lora", seed, mean_accuracy=60)
        write_run(tmp_path / "runs", "zaf", seed, mean_accuracy=80)
    return tmp_path / "runs"


def test_means_and_paired_differences_agree_with_the_runs(report, runs, tmp_path):
    write_run(runs, "zaf", seed=7, mean_accuracy=10)
    summary = report(baseline="lora").set_index("method")
    faa = pd.read_csv(tmp_path / "report/runs.csv").pivot(index="seed", columns="method", values="faa")
    assert summary.seeds.to_dict() == {"lora": 3, "zaf": 4}
    assert (summary.faa.zaf, summary.faa_sd.zaf) == pytest.approx((faa.zaf.mean(), faa.zaf.std()))
    assert summary.faa_images_low.lora < summary.faa.lora < summary.faa_images_high.lora

    differences = pd.read_csv(tmp_path / "report/comparisons.csv").set_index(["covers", "metric"])
    seeds, images = differences.loc["seeds", "faa"], differences.loc["test images", "faa"]
    paired = stats.ttest_rel(faa.zaf[:3], faa.lora[:3])
    assert (seeds.low, seeds.high, seeds.p) == pytest.approx((*paired.confidence_interval(), paired.pvalue))
    assert seeds.difference == images.difference == pytest.approx((faa.zaf - faa.lora).mean())
    # 2,400 independent captions at 60% and as many at 80%.
    assert (images.high - images.low) / 2 == pytest.approx(196 * ((0.24 + 0.16) / 2400) ** 0.5, rel=0.25)


@pytest.mark.parametrize(
    "other",
    [
        {"data": "other"},
        {"protocol": "paper"},
        {"numerics": 1},
        {"changed": {"epochs": 1}},
        {"changed": {"steps": 5}},
        {"changed": {"eval_split": "validation"}},
    ],
)
def test_different_runs_are_never_pooled(report, runs, other):
    write_run(runs, "zaf", seed=3, **other)
    summary = report()
    assert sorted(summary.seeds) == [1, 3, 3]
    assert not summary.duplicated(["group", "name"]).any()


def test_runs_on_other_data_are_not_compared(report, tmp_path):
    write_run(tmp_path / "runs", "lora")
    write_run(tmp_path / "runs", "zaf", data="other")
    with pytest.raises(clbench.UserError, match="No other run shares the data"):
        report(baseline="lora")


def test_duplicate_inputs_count_once_and_csv_files_give_the_same_means(report, runs, tmp_path):
    write_run(runs, "zaf", changed={"drop_last": True, "max_train": 20})
    expected = report()
    tables = shutil.copytree(tmp_path / "report", tmp_path / "tables")
    copy = shutil.copytree(runs, tmp_path / "copy")
    pd.testing.assert_frame_equal(report(tables / "accuracy.csv", runs, copy, tables / "runs.csv", runs), expected)
    columns = [column for column in expected if "images" not in column]
    pd.testing.assert_frame_equal(report(tables)[columns], expected[columns])


def test_external_runs_are_marked_and_never_paired(report, runs, tmp_path):
    external_path = tmp_path / "theirs.csv"
    external_path.write_text("method,seed,faa\nzaf,0,70\nzaf,1,72\nzaf,2,77\n")
    summary = report(runs, external_path, baseline="lora")
    assert summary.query("comparability == 'comparability unknown'")[["seeds", "faa"]].values.tolist() == [[3, 73]]
    differences = pd.read_csv(tmp_path / "report/comparisons.csv").query("comparability == 'comparability unknown'")
    assert differences.test.tolist() == ["Welch's t"]
    assert "comparability unknown" in (tmp_path / "report/report.html").read_text()


def test_accuracy_csv_alone_keeps_different_runs_separate(report, runs, tmp_path):
    write_run(runs, "zaf", seed=3, changed={"lr": 0.5})
    write_run(runs, "zaf", seed=4, protocol="paper")
    write_run(runs, "zaf", seed=5, numerics=1)
    write_run(runs, "zaf", seed=6, changed={"steps": 5})
    write_run(runs, "zaf", seed=7, held_out=1, data="with a task that is only evaluated")
    expected = sorted(report().faa)
    assert sorted(report(shutil.copy(tmp_path / "report/accuracy.csv", tmp_path)).faa) == pytest.approx(expected)


def test_close_results_are_not_deduplicated(report, tmp_path):
    faa = collect_runs([write_run(tmp_path / "runs")])[0]["faa"]
    rows = f"method,label,seed,faa\nlora,A,0,{faa + 0.05}\nlora,B,0,{faa + 0.05}\nLoRA,B,1,50\n"
    (tmp_path / "theirs.csv").write_text(rows)
    summary = report(tmp_path / "runs", tmp_path / "theirs.csv")
    assert dict(zip(summary.name, summary.seeds, strict=True)) == {"lora": 1, "A": 1, "B": 2}


def test_conflicting_results_with_one_run_id_are_rejected(report, tmp_path):
    for machine, mean_accuracy in {"first": 60, "second": 90}.items():
        write_run(tmp_path / "runs" / machine, mean_accuracy=mean_accuracy)
    with pytest.raises(clbench.UserError, match="Pass only one of them"):
        report()


def test_nested_files_are_read_and_report_output_is_valid_input(report, runs, tmp_path):
    for name, last in {"first": "90.5", "second": "60"}.items():
        (runs / "imported" / name).mkdir(parents=True)
        (runs / "imported" / name / "accuracy.csv").write_text(MATRIX.replace("90.5", last))
    summary = report()
    assert sorted(summary.seeds) == [1, 1, 3, 3]
    assert sorted(report(tmp_path / "report").faa) == pytest.approx(sorted(summary.faa))


def test_user_file_is_never_overwritten(report, runs, tmp_path):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/summary.csv").write_text("mine")
    with pytest.raises(clbench.UserError, match="would be replaced"):
        report()
    assert (tmp_path / "report/summary.csv").read_text() == "mine"


def test_input_file_is_never_overwritten(tmp_path):
    (tmp_path / "accuracy.csv").write_text(MATRIX)
    with pytest.raises(clbench.UserError, match="would be overwritten"):
        clbench.report(tmp_path, out=tmp_path)
    assert (tmp_path / "accuracy.csv").read_text() == MATRIX


def test_sweep_is_tabulated_and_points_are_compared_with_matching_baseline(report, runs, tmp_path):
    for method in ("lora", "zaf"):
        write_run(runs, method, changed={"lr": 0.0001})
    report(by="lr", baseline="lora")
    points = pd.read_csv(tmp_path / "report/by_lr.csv")
    assert points[["curve", "lr", "seeds"]].values.tolist() == [
        [method, lr, seeds] for method in ("lora", "zaf") for lr, seeds in [(0.0001, 1), (0.00125, 3)]
    ]
    pairs = set(pd.read_csv(tmp_path / "report/comparisons.csv")[["name", "baseline"]].itertuples(index=False))
    assert pairs == {("zaf", "lora"), ("zaf (lr=0.0001)", "lora (lr=0.0001)"), ("lora (lr=0.0001)", "lora")}

    (tmp_path / "report/notes.csv").touch()
    report()
    assert [(tmp_path / f"report/{name}.csv").exists() for name in ("by_lr", "comparisons", "notes")] == [0, 0, 1]


def test_text_only_baseline_is_listed_with_the_methods(report, runs, capsys):
    write_run(runs, "joint", backbone="captions", data="text alone")
    report()
    text_only_table, tiny_table = capsys.readouterr().out.split("scenes, tiny, protocol fair")
    assert "text-only: joint" in tiny_table
    assert "text-only" not in text_only_table


@pytest.mark.parametrize("objective", ["matching", "classification"])
def test_every_metric_has_both_intervals_and_both_tests(report, tmp_path, objective):
    for seed in range(3):
        for method, mean_accuracy in {"lora": 60, "zaf": 80}.items():
            write_run(tmp_path / "runs", method, seed, mean_accuracy, held_out=1, objective=objective)
    summary = report(baseline="lora")
    tests = pd.read_csv(tmp_path / "report/comparisons.csv").set_index(["metric", "covers"])
    for metric in TESTED_METRICS:
        if metric == "pairwise_accuracy" and objective == "classification":
            assert summary[metric].isna().all()
            assert metric not in tests.index
            continue
        for kind in ("seeds", "images"):
            assert (summary[f"{metric}_{kind}_low"] < summary[metric]).all()
        assert tests.p_corrected[metric].notna().tolist() == [True, True]

    # A held-out task has 100 independent rows in each of 3 runs, and a triplet has two captions.
    prediction_count = 600 if objective == "matching" else 300
    margin = summary.held_out_accuracy_images_high[0] - summary.held_out_accuracy[0]
    assert margin == pytest.approx(196 * (0.24 / prediction_count) ** 0.5, rel=0.25)


def test_secondary_metrics_are_corrected_separately_from_primary_metrics(report, runs, tmp_path):
    report(baseline="lora")
    tests = pd.read_csv(tmp_path / "report/comparisons.csv").query("covers == 'seeds'")
    for metrics, count in [(PRIMARY_METRICS, 3), (SECONDARY_METRICS, 6)]:
        family = tests[tests.metric.isin(metrics)]
        assert family.p_corrected.min() == pytest.approx(count * family.p.min())
        assert family.family.nunique() == 1


def test_numerics_version_is_in_the_name_and_selects_the_baseline(report, runs, tmp_path):
    for method in ("lora", "zaf"):
        write_run(runs, method, numerics=1)
    report(baseline="lora")
    pairs = set(pd.read_csv(tmp_path / "report/comparisons.csv")[["name", "baseline"]].itertuples(index=False))
    assert {pair for pair in pairs if pair[0].startswith("zaf")} == {
        (f"zaf (numerics {version})", f"lora (numerics {version})") for version in (1, 2)
    }


def test_plugin_versions_are_distinguished_by_date(report, tmp_path):
    for day in ("01", "02"):
        fingerprints = {"data": "data", "wild": None, "weights": "weights", "method": day}
        write_run(tmp_path / "runs", fingerprints=fingerprints, finished_at=f"2026-03-{day}T09:30:11+00:00")
    assert report().name.tolist() == ["lora (2026-03-01 09:30)", "lora (2026-03-02 09:30)"]


def test_slightly_different_rerun_is_deduplicated_to_the_earlier_run(report, tmp_path):
    first = write_run(tmp_path / "first", mean_accuracy=70, device="cuda")
    rerun = write_run(tmp_path / "rerun", mean_accuracy=70.5, device="cuda")
    for run_directory, day in [(first, "01"), (rerun, "02")]:
        store.write_record(
            store.read_record(run_directory).model_copy(update={"finished_at": f"2026-03-{day}"}), run_directory
        )
    faa, other_faa = (collect_runs([run_directory])[0]["faa"] for run_directory in (first, rerun))
    assert faa != other_faa
    assert report(rerun.parent, first.parent)[["seeds", "faa"]].values.tolist() == [[1, faa]]


def test_benchmarks_with_the_same_file_name_are_distinguished(report, tmp_path):
    for directory in "ab":
        references = {"benchmark": f"/home/{directory}/data.csv", "backbone": "tiny", "method": "lora"}
        write_run(tmp_path / "runs", benchmark="data", data=directory, references=references)
    assert report().benchmark.tolist() == ["a/data", "b/data"]
    assert sorted(pd.read_csv(tmp_path / "report/runs.csv").benchmark) == ["a/data", "b/data"]


def test_plugin_measurement_is_a_result_and_never_a_setting(report, tmp_path):
    for seed, last in enumerate([-1.0, 3.0]):
        write_run(tmp_path / "runs", seed=seed, measurements={"norm": [9.0, None, last]})
    expected = [[2, 1, pytest.approx(8**0.5)]]
    columns = ["seeds", "measured.norm", "measured.norm_sd"]
    assert report()[columns].values.tolist() == expected
    assert report(shutil.copy(tmp_path / "report/runs.csv", tmp_path))[columns].values.tolist() == expected
    (tmp_path / "theirs.csv").write_text("method,seed,faa,measured.norm\nmine,0,70,-1\nmine,1,71,3\n")
    assert report(tmp_path / "theirs.csv")[columns].values.tolist() == expected
