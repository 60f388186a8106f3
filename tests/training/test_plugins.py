"""All built-in plugins pass `check_plugin`, and third-party plugins can be loaded."""

import json
import pickle
import re
import sys

import pandas as pd
import pytest
import torch
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import clbench
from clbench import cli
from clbench.planning.method import import_plugin_class, parse_method
from clbench.planning.plugin_options import is_choice, make_plugin
from clbench.testing import check_plugin
from clbench.tools import plugin_check
from clbench.utils import registry
from hf_models import write_model

BASELINE_SCORES = {}
IMPORTS = """
import random
from dataclasses import dataclass
import torch
from avalanche.core import SupervisedPlugin
from clbench.training.plugins import Plugin, Regulariser
"""
SHRINK = """
class Shrink(SupervisedPlugin):
    def __init__(self, weight=1, note=None):
        super().__init__()
        self.weight = weight

    def before_backward(self, strategy, **kwargs):
        strategy.loss += self.weight * strategy.mb_output.square().mean()
"""


@pytest.fixture
def write_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda code, name="mine.py": (tmp_path / name).write_text(IMPORTS + code)


@pytest.fixture
def cached_baselines(monkeypatch):
    """Runs each `lora` baseline of `check_plugin` once for all the tests that use this fixture."""
    run_without_probes = plugin_check._run_without_probes

    def run_cached(config, preparer):
        if config.method.name != "lora":
            return run_without_probes(config, preparer)
        key = (config.benchmark.name, config.backbone.name, repr(config.settings))
        if key not in BASELINE_SCORES:
            BASELINE_SCORES[key] = run_without_probes(config, preparer)
        return BASELINE_SCORES[key]

    monkeypatch.setattr(plugin_check, "_run_without_probes", run_cached)


@pytest.mark.usefixtures("cached_baselines")
@pytest.mark.parametrize(
    "name", [name for name, entry in registry.find_installed_plugins("method").items() if not entry.combined_methods]
)
def test_builtin_plugin_passes_check_plugin(name, tmp_path):
    if getattr(import_plugin_class(name), "objectives", None) == ("classification",):
        check_plugin(name, benchmark="shapes", backbone=write_model("clip", tmp_path / "clip"))
    else:
        check_plugin(name, set={} if name == "agem" else {"max_train": 16, "max_eval": 4})


@pytest.mark.usefixtures("cached_baselines")
@pytest.mark.parametrize("name", ["ewc", "si", "agem", "replay"])
def test_classic_method_passes_check_plugin_on_classification(name):
    sample_count = 32 if name == "agem" else 8  # A-GEM has an effect only if two gradients conflict.
    check_plugin(name, benchmark="shapes", set={"epochs": 1, "max_train": sample_count, "batch_size": 4, "max_eval": 2})


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ("pass", r"changes nothing.*hooks \(before_backward\) fire, but add nothing"),
        ("return strategy.mb_output.square().mean()", "returns a tensor, which is ignored"),
        ("strategy.loss += strategy.mb_output.square().mean().item()", "its term has no gradient"),
        ("strategy.backbone.head[0].bias.data += 0.1", "frozen weight head.0.bias of the model changed in task 1"),
        ("strategy.loss *= random.SystemRandom().uniform(1, 2)", "is not deterministic"),
        ("strategy.seen = getattr(strategy, 'seen', 0) + 1; strategy.loss *= strategy.seen", "when resumed"),
        ("global n; n = globals().get('n', 0) + 1; strategy.loss *= n", "when resumed"),
        ("self.numbers = iter([1]); strategy.loss *= strategy.epoch + 1", "'numbers' of Mine holds a list_iterator"),
    ],
)
def test_check_plugin_detects_a_broken_hook(write_plugin, hook, message):
    write_plugin(f"class Mine(SupervisedPlugin):\n    def before_backward(self, strategy, **kwargs):\n        {hook}\n")
    with pytest.raises(AssertionError, match=message):
        check_plugin("mine.py:Mine", set={"tasks": "state", "max_train": 16})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 0 * strategy.mb_output.sum()", "its term is always zero"),
        ("return strategy.mb_output.detach().square().mean() + torch.rand(())", "its term has no gradient"),
        ("strategy.mb_output.square().mean()", "its `loss` never returns a term"),
    ],
)
def test_check_plugin_explains_why_a_regularizer_has_no_effect(write_plugin, body, message):
    write_plugin(f"class Mine(Regulariser):\n    def loss(self, strategy):\n        {body}\n")
    with pytest.raises(AssertionError, match=f"changes nothing.*{message}"):
        check_plugin("mine.py:Mine", set={"tasks": "state", "epochs": 1})


def test_check_plugin_command_takes_a_backbone_and_a_benchmark(write_plugin, data, capsys):
    write_plugin(SHRINK)
    set_arguments = ["--set", "epochs=1", "max_train=4", "max_eval=2"]
    source_arguments = ["--backbone", "tiny", "--benchmark", "vaw-5", "--data", str(data)]
    assert cli.main(["check-plugin", "mine.py:Shrink", *source_arguments, *set_arguments]) == 0
    assert cli.main(["check-plugin", "mine.py:Shrink", *set_arguments, "Shrink.weight=0"]) == 1
    assert "its term is always zero" in capsys.readouterr().err
    assert cli.main(["check-plugin", "mine.py:Shrink", "--backbone", "absent"]) == 2


OWNING = """
class Owning(Regulariser):
    owned = ("projection",)

    def prepare(self, strategy):
        self.projection = torch.nn.Linear(2, 1)

    def loss(self, strategy):
        return self.projection(strategy.mb_output).square().mean()


class Measuring(Plugin):
    def measure(self, strategy):
        return {"stage": strategy.stage}
"""


@pytest.mark.parametrize("name", ["Owning", "Measuring"])
def test_plugin_that_owns_a_module_or_only_measures_passes_check_plugin(write_plugin, name):
    write_plugin(OWNING)
    check_plugin(f"mine.py:{name}", set={"tasks": "state,size", "max_train": 8, "max_eval": 2})


def test_a_hook_that_changes_frozen_weights_between_tasks_is_resumed(write_plugin):
    hook = "def after_training_exp(self, strategy, **kwargs):\n        strategy.backbone.head[0].bias.data += 0.1"
    write_plugin(f"class Mine(SupervisedPlugin):\n    {hook}\n")
    check_plugin("mine.py:Mine", set={"tasks": "state,size"})


def test_a_plain_avalanche_plugin_takes_options_and_is_reported(write_plugin, quick_run, tmp_path):
    write_plugin(SHRINK)
    runs = quick_run(["lora", "mine.py:Shrink+lora"], set={"Shrink.weight": "0.5", "tasks": "state"})
    assert list(runs.method) == ["lora", "lora+Shrink"]
    assert runs["Shrink.weight"][1] == 0.5
    clbench.report(tmp_path / "out", out="report", baseline="lora+mine.py:Shrink")
    assert set(pd.read_csv("report/comparisons.csv").baseline) == {"lora+Shrink (Shrink.weight=0.5)"}


ALIASES = """
from typing import Annotated
type Note = str | None
type Maybe[Value] = Value | None
type Tree = str | list[Tree]
"""
TYPED = """
type Lazy = NotImported | None

class Typed(SupervisedPlugin):
    def __init__(self, weight: float = 1, start: NotImported | None = None, end: Lazy = None):
        self.weight = weight

    def before_backward(self, strategy: NotImported, **kwargs):
        strategy.loss *= self.weight
"""


def test_annotations_may_name_what_only_a_type_checker_imports(write_plugin, quick_run):
    write_plugin(TYPED)
    runs = quick_run("lora+mine.py:Typed", set={"Typed.weight": "0.5", "tasks": "state", "epochs": 1})
    assert runs["Typed.weight"].item() == 0.5


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [("Note", None), ("Maybe[str]", None), ("Note | float", None), ("Annotated[Note, 1]", None), ("Tree", "none")],
)
def test_option_annotation_may_be_a_type_alias(write_plugin, annotation, expected):
    write_plugin(f"{ALIASES}\n@dataclass\nclass Mine(Plugin):\n    note: {annotation} = 'a'")
    plugin = import_plugin_class("mine.py:Mine")
    assert make_plugin(plugin, {"Mine.note": "none"}).note == expected
    assert not is_choice(plugin, "Mine.note")


def test_fingerprint_depends_on_code_but_not_on_comments_or_directory(write_plugin, tmp_path):
    def compute_fingerprint(code, name="mine.py"):
        write_plugin(code, name)
        return parse_method(f"lora+{name}:Shrink").fingerprint

    (tmp_path / "other").mkdir()
    expected = compute_fingerprint(SHRINK)
    assert compute_fingerprint(SHRINK + "# a comment\n") == compute_fingerprint(SHRINK, "other/mine.py") == expected
    assert expected != compute_fingerprint(SHRINK.replace("square", "abs"))


def test_method_in_a_directory_with_a_plus_sign_is_picklable(write_plugin, tmp_path, monkeypatch):
    (tmp_path / "c++").mkdir()
    write_plugin(SHRINK, "c++/mine.py")
    monkeypatch.chdir("c++")
    method = parse_method("lora+mine.py:Shrink+antidote")
    assert pickle.loads(pickle.dumps(method)) == method


def test_a_module_and_an_entry_point_name_a_plugin(write_plugin, tmp_path):
    write_plugin(SHRINK, "their_package.py")
    assert parse_method("zaf+their_package:Shrink").name == "zaf+Shrink"
    dist_info = tmp_path / "site/theirs-1.0.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[clbench.plugins]\nshrink = installed_module:Shrink\n")
    write_plugin(SHRINK, "site/installed_module.py")
    sys.path.append(str(tmp_path / "site"))
    assert parse_method("lora+shrink").resolve_options({"shrink.weight": "3"})["shrink.weight"] == 3


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("lora+absent.py:X", "no file absent.py"),
        ("lora+mine.py", "Name the class"),
        ("lora+mine.py:Shrnk", "Did you mean 'Shrink'"),
        ("lora+mine.py:torch", "is not a subclass"),
        ("lora+broken.py:X", "broken.py, line 7, can't be imported: ZeroDivisionError"),
        ("lora+avalanche.training.plugins:EWCPlugin", "--set EWCPlugin.ewc_lambda=VALUE"),
        ("layered-lora+ewc", "reinitializes them per task"),
        ("layered-lora+si", "reinitializes them per task"),
        ("joint+replay", "does not learn tasks sequentially"),
    ],
)
def test_invalid_plugin_is_rejected(write_plugin, quick_run, method, message):
    write_plugin(SHRINK)
    write_plugin("1 / 0", "broken.py")
    with pytest.raises(clbench.UserError, match=re.escape(message)):
        quick_run(method)


def test_avalanche_methods_compose_with_antidote_and_reports_mark_stored_data(quick_run, tmp_path):
    methods = [f"lora+antidote{part}" for part in ("", "+ewc", "+si", "+agem", "+replay")]
    runs = quick_run(methods, protocol="paper", set={"tasks": "state,size", "max_train": 28})
    assert len({(tmp_path / "out" / run / "scores.csv").read_bytes() for run in runs.run}) == 5
    assert list(runs.stores_data) == [False, False, False, True, True]
    summary = clbench.report(tmp_path / "out/runs.csv", out=tmp_path / "report")
    assert sorted(summary.method[summary.stores_data]) == ["lora+agem+antidote", "lora+antidote+replay"]
    assert "lora+antidote+replay \N{DOUBLE DAGGER}" in (tmp_path / "report/summary.md").read_text()


def test_avalanche_naive_strategy_learns_from_streams():
    benchmark, model = clbench.streams("scenes", "tiny", set={"tasks": "state,size", "max_eval": 50})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    evaluator = EvaluationPlugin(accuracy_metrics(experience=True))
    naive = Naive(
        model=model, optimizer=optimizer, train_mb_size=32, eval_mb_size=50, train_epochs=6, evaluator=evaluator
    )
    torch.manual_seed(0)
    naive.train(benchmark.train_stream[0])
    first, second = naive.eval(benchmark.test_stream).values()
    assert first > 0.8 > second


def test_the_loggers_work_offline_and_change_nothing(quick_run, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logged_run, silent_run = quick_run(set={"loggers": "tensorboard,wandb"}).iloc[0], quick_run(out="silent").iloc[0]
    assert (logged_run.run, logged_run.faa) == (silent_run.run, silent_run.faa)
    assert not (tmp_path / "silent/logs").exists()

    logs = tmp_path / "out/logs" / logged_run.run
    events = EventAccumulator(str(logs)).Reload()
    losses = pd.read_csv(tmp_path / "out" / logged_run.run / "losses.csv").loss
    assert [event.value for event in events.Scalars("loss/loss")] == pytest.approx(list(losses))
    record = json.loads((tmp_path / "out" / logged_run.run / "run.json").read_text())
    expected = [cell["accuracy"] for cell in record["accuracy"] if cell["task_name"] == "size"]
    assert [event.value for event in events.Scalars("accuracy/size")] == pytest.approx(expected)
    assert b"accuracy/size" in next(logs.rglob("*.wandb")).read_bytes()
