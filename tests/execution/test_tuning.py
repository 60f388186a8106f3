import tomllib

import pandas as pd
import pytest

import clbench
from clbench import UserError
from clbench.cli import main
from clbench.execution import run_process
from clbench.execution.tuning import _format_config
from clbench.planning.hyperparameter_search import plan_searches
from clbench.planning.request import make_request
from hf_models import write_model

SMALL_SETTINGS = {"epochs": 1, "max_train": 32, "max_eval": 24, "batch_size": 8, "tasks": "state", "device": "cpu"}
PLUGIN = """
from dataclasses import dataclass
from clbench.training.plugins import Regulariser
@dataclass
class Shrink(Regulariser):
    weight: float = 0.1
    search_space = {"weight": (0.01, 0.1, 1)}
    def loss(self, strategy):
        return self.weight * strategy.mb_output.square().mean()
"""
FLIPPED_BENCHMARK = """
from dataclasses import replace
from clbench_benchmarks import scenes
def load(data):
    benchmark = scenes.load(data)
    tasks = {name: dict(splits) for name, splits in benchmark.tasks.items()}
    for splits in tasks.values():
        splits["test"] = [row._replace(positive=row.negative, negative=row.positive) for row in splits["test"]]
    return replace(benchmark, tasks=tasks)
"""


@pytest.fixture(autouse=True)
def write_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PLUGIN)


def build_searches(trials, **arguments):
    defaults = {"benchmark": "scenes", "backbone": "tiny", "method": ["joint", "joint+mine.py:Shrink"], "out": "out"}
    return plan_searches(make_request(defaults | arguments), trials)


def test_methods_get_equally_many_distinct_trials_starting_with_their_defaults():
    for search in build_searches(7):
        assert len({str(point) for point in search.points}) == 7
        assert search.make_variant(search.points[0]).set == {}
    assert {point["Shrink.weight"] for point in search.points} == {0.01, 0.1, 1}


def test_grid_overrides_a_range_and_a_fixed_value_is_not_searched():
    plain, shrinking = build_searches(9, grid={"lr": ["0.5", "0.7"]}, set={"Shrink.weight": 3})
    assert plain.space["lr"][1:] == shrinking.space["lr"][1:] == [0.5, 0.7]
    assert "Shrink.weight" not in shrinking.space
    assert len(plain.points) == len(shrinking.points)


def test_a_method_without_steps_searches_no_step_setting_and_keeps_the_others_budget():
    methods = ["rail", {"name": "ema-lora", "set": {"epochs": 0}}, "lora"]
    rail, zero_shot, lora = build_searches(12, benchmark="shapes", method=methods, grid={"weight_decay": [0.3]})
    assert [set(search.space) for search in (rail, zero_shot, lora)] == [
        {"rail.gamma", "rail.ridge"},
        set(),
        {"lr", "weight_decay"},
    ]
    assert [len(search.points) for search in (rail, zero_shot, lora)] == [9, 1, 12]
    assert [len(search.points) for search in build_searches(4, benchmark="shapes", method=methods)] == [4, 1, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"set": {"eval_split": "test"}}, "Remove the setting eval_split"),
        ({"backbone": ["tiny", "blip"]}, "one benchmark and one backbone"),
        ({"grid": {"Shrink.wieght": [1]}}, "Did you mean"),
        ({"grid": {"lr": [1]}, "set": {"lr": 2}}, "both a value and a grid"),
        ({"grid": {"max_eval": [10, 20]}}, "changes the data"),
        ({"benchmark": "mtil", "grid": {"epochs": [3]}}, "Search steps"),
        ({"benchmark": "shapes", "method": "rail", "grid": {"lr": [1]}}, "lr has no effect"),
        ({"set": {"epochs": 0}, "grid": {"Shrink.weight": [1]}}, "Shrink.weight has no effect"),
        ({"grid": {"keep_weights": ["all"]}}, "keep_weights has no effect"),
        ({"method": ["lora", "lora"]}, "Pass each once"),
    ],
)
def test_invalid_search_raises(arguments, message):
    with pytest.raises(UserError, match=message):
        build_searches(3, **arguments)


def test_flipped_test_labels_do_not_change_the_selection(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(clbench.api, "_write_directory_report", lambda *_, **__: None)  # it takes longer than the runs
    (tmp_path / "flipped.py").write_text(FLIPPED_BENCHMARK)
    arguments = {"backbone": "tiny", "method": "lora+mine.py:Shrink", "trials": 3, "set": SMALL_SETTINGS}
    original = clbench.tune(benchmark="scenes", seeds=[0, 1], out="original", **arguments)
    flipped = clbench.tune(benchmark="flipped.py", out="flipped", **arguments)
    assert flipped.faa[0] == pytest.approx(100 - original.faa[0])
    trials, other_trials = (pd.read_csv(f"{name}/tuning.csv").drop(columns="run") for name in ("original", "flipped"))
    pd.testing.assert_frame_equal(trials, other_trials)

    assert set(trials.eval_split) == {"validation"}
    assert trials.faa.nunique() > 1
    assert trials.faa[trials.chosen].item() == trials.faa.max()
    assert list(pd.read_csv("original/runs.csv").eval_split) == ["test", "test"]
    capsys.readouterr()
    assert main(["run", "--config", "original/best.toml", "--out", "original"]) == 0
    assert capsys.readouterr().out.count("already finished") == 2


def test_diverged_trial_is_skipped_and_a_boundary_value_is_reported(tmp_path, capsys):
    command = ["tune", "--benchmark", "scenes", "--backbone", "tiny", "--method", "continual-ft", "--out", "out"]
    assert (
        main([*command, "--grid", "lr=1e30", "--set", *(f"{key}={value}" for key, value in SMALL_SETTINGS.items())])
        == 0
    )
    trials = pd.read_csv("out/tuning.csv")
    assert (list(trials.chosen), list(trials.faa.isna()), trials.at_edge[0]) == (
        [True, False],
        [False, True],
        "lr",
    )
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "had 2 trials" in text
        assert "at the boundary" in text


@pytest.fixture
def tune(monkeypatch):
    monkeypatch.setattr(clbench.api, "_write_directory_report", lambda *_, **__: None)
    settings = SMALL_SETTINGS | {"max_train": 16, "max_eval": 8}
    defaults = {"benchmark": "scenes", "backbone": "tiny", "method": "lora", "trials": 2, "set": settings, "out": "out"}
    return lambda **arguments: clbench.tune(**defaults | arguments)


def test_output_directory_accepts_more_methods_and_seeds_but_no_other_search(tune):
    tune()
    assert len(tune(method=["joint", "lora"], seeds=[0, 1])) == 4
    both = {"method": ["joint", "lora"]}
    for other in ({}, both | {"trials": 3}, both | {"seeds": [1]}, both | {"metric": "pairwise_accuracy"}):
        with pytest.raises(UserError, match="Choose another --out"):
            tune(**other)
    assert len(pd.read_csv("out/tuning.csv")) == 4

    clbench.run(benchmark="scenes", backbone="tiny", method="lora", set=SMALL_SETTINGS, out="plain")
    with pytest.raises(UserError, match="untuned runs"):
        tune(out="plain")


def test_results_are_attributed_correctly_with_unequal_trial_counts(tune, tmp_path, capsys):
    backbone = write_model("clip", tmp_path / "clip")
    rail = {"name": "rail", "set": {"rail.gamma": 0.1, "rail.ridge": 0.01}}
    settings = {"epochs": 1, "max_train": 16, "max_eval": 8, "tasks": "color", "device": "cpu"}
    best_runs = tune(benchmark="shapes", backbone=backbone, method=[rail, "lora"], set=settings)
    trials = pd.read_csv("out/tuning.csv")
    assert list(trials.method) == [run.split("_")[2] for run in trials.run] == ["rail", "lora", "lora"]
    assert list(trials.lr.isna()) == [True, False, False]
    assert list(best_runs.method) == ["rail", "lora"]
    assert "fewer combinations of settings: rail (1)." in capsys.readouterr().out


def test_trial_that_succeeds_only_after_the_selection_cannot_win(tune, monkeypatch):
    tune(out="no_failure")
    best = pd.read_csv("no_failure/tuning.csv").query("chosen").run.item()
    run_experiment = run_process.run_experiment

    def fail_best_trial(run, *others):
        if run.run_id == best:
            raise MemoryError
        return run_experiment(run, *others)

    with monkeypatch.context() as patch:
        patch.setattr(run_process, "run_experiment", fail_best_trial)
        first = tune()
    assert list(tune().run) == list(first.run) == list(pd.read_csv("out/runs.csv").run)
    assert best not in set(pd.read_csv("out/tuning.csv").query("chosen").run)


def test_best_config_writes_a_methods_unset_setting_as_none(tmp_path):
    method = [{"name": "lora", "set": {"lora.sites": None}}]
    request = make_request({"benchmark": "scenes", "backbone": "tiny", "method": method, "out": tmp_path})
    assert tomllib.loads(_format_config(request))["method"][0]["set"] == {"lora.sites": "none"}
