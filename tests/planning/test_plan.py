import re

import pytest

from clbench import UserError
from clbench.planning.method import parse_method
from clbench.planning.plan import make_plan
from clbench.planning.request import make_request
from clbench.user_code.source_files import collect_builtin_files


def build_plan(**arguments):
    return make_plan(make_request({"benchmark": "vg-7", "backbone": "blip", "method": "zaf", "out": "x"} | arguments))


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("ema-lora+antidote", "zaf"),
        ("antidote + ema-lora", "zaf"),
        ("lora+distill", "lwf"),
        ("antidote+lora", "lora+antidote"),
        ("layered-lora+antidote+pseudo-replay", "construct-vl+antidote"),
        ("weight-ensemble+continual-ft+reference-distill", "zscl"),
        ("continual-ft+weight-ensemble+distill", "continual-ft+distill+weight-ensemble"),
    ],
)
def test_equivalent_method_spellings_have_one_canonical_name(spelling, name):
    assert parse_method(spelling) == parse_method(name)
    assert parse_method(spelling).name == name


def test_paper_protocol_uses_the_published_hyperparameters():
    zaf, zscl = (run.get_effective_settings() for run in build_plan(method=["zaf", "zscl"], protocol="paper"))
    expected = {"epochs": 12, "lr": 1.25e-3, "weight_decay": 0.05, "lora.rank": 16, "ema-lora.alpha": 0.85}
    expected |= {"lora.init": "normal", "wild.source": "released", "teacher_dropout": True, "antidote.weight": 1}
    expected |= {"flip_any_image": True, "keep_equal_captions": True}
    assert expected.items() <= zaf.items()
    assert zscl["lr"] == 1e-5
    assert build_plan(method="construct-vl")[0].get_effective_settings()["pseudo-replay.weight"] == 0.2


def test_overrides_take_precedence_over_backbone_and_protocol_presets():
    runs = build_plan(
        method=["lora", "zscl"], backbone="tiny", protocol="paper", set={"lr": "0.5", "drop_last": "false"}
    )
    assert [(run.settings.lr, run.settings.drop_last) for run in runs] == [(0.5, False)] * 2


def test_plan_is_the_cartesian_product():
    runs = build_plan(
        backbone=["blip", "tiny"], seeds=range(3), grid={"ema-lora.alpha": [0.5, 0.9], "max_train": ["none", 9]}
    )
    alphas = [run.get_effective_settings()["ema-lora.alpha"] for run in runs]
    points = {(run.backbone, run.seed, alpha, run.settings.max_train) for run, alpha in zip(runs, alphas, strict=True)}
    assert len(points) == 24


def test_config_file_sets_per_method_overrides_and_arguments_take_precedence(tmp_path):
    (config := tmp_path / "plan.toml").write_text(
        'seeds = [4]\nmethod = ["zaf", {name = "zaf", label = "strong", set = {antidote.weight = 3}}]\n'
        "[set]\nepochs = 5\nwild.size = 7\n"
    )
    runs = build_plan(config=config, method=None, set={"epochs": 2})
    keys = ("antidote.weight", "epochs", "wild.size")
    assert [(run.label, run.seed, *map(run.get_effective_settings().get, keys)) for run in runs] == [
        ("zaf", 4, 1, 2, 7),
        ("strong", 4, 3, 2, 7),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "zfa"}, "Did you mean 'zaf'?"),
        ({"method": "antidote"}, "as in 'lora+antidote'"),
        ({"method": "lora+moe-adapters"}, "Only one can train"),
        ({"method": "zaf+antidote"}, "'antidote' twice"),
        ({"benchmark": "vg7"}, "Did you mean 'vg-7'?"),
        ({"backbone": None}, "backbone: Field required"),
        ({"seeds": [-1]}, "seeds.0"),
        ({"set": {"epoch": 2}}, "Did you mean 'epochs'?"),
        ({"set": {"antidote.wieght": 2}}, "Did you mean 'antidote.weight'?"),
        ({"set": {"distill.weight": 2}}, "has no effect on zaf"),
        ({"method": "lora", "set": {"wild.size": 2}}, "has no effect on lora"),
        ({"set": {"ema-lora.alpha": 85}}, "ema-lora.alpha=85: Input should be less than or equal to 1"),
        ({"set": {"lr": 1}, "grid": {"lr": [2, 3]}}, "lr has both a value and a grid"),
        ({"backbone": ["blip", "blip-capfilt-l"], "set": {"checkpoint": "a.pth"}}, "checkpoint requires one backbone"),
        ({"set": {"lr": "nan"}}, "lr=nan"),
        ({"set": {"epochs": "2.5"}}, "epochs=2.5"),
        ({"method": "moe-adapters", "set": {"moe-adapters.top": 15}}, "must not exceed"),
    ],
)
def test_invalid_arguments_raise_a_specific_error(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        build_plan(**arguments)


def test_method_fingerprint_covers_its_imports():
    files = collect_builtin_files(part.code.module for part in parse_method("ema-lora+reference-distill").parts)
    assert {"ema_lora", "lora", "reference_distill"} <= {file.path.stem for file in files.values()}
    assert "clbench_methods.antidote" not in files


def test_id_prefix_excludes_runtime_defaults(monkeypatch):
    (config,) = build_plan()
    gpu_config = config.apply_default("precision", "bfloat16").apply_default("wild.source", "generated")
    assert config.id_prefix == gpu_config.id_prefix == build_plan(set={"precision": "bfloat16"})[0].id_prefix
    configs = (config, gpu_config, config.apply_default("precision", "bfloat16"))
    assert len({config.compute_settings_digest() for config in configs}) == 3
    assert build_plan(set={"lr": 0.1})[0].id_prefix != config.id_prefix

    monkeypatch.setattr("clbench.planning.plan.NUMERICS", -1)
    assert build_plan()[0].id_prefix != config.id_prefix


BENCHMARK_SOURCE = """
from clbench_benchmarks import scenes
DEFAULTS = {"steps": 9, "closing_step": True, "warmup_steps": 2, "task_lr.size": 0.5, "batch_size": 4}
def load(data):
    return scenes.load(data)
"""
LEARNER_SOURCE = """
from dataclasses import dataclass
from clbench_methods.lora import Lora
@dataclass
class Mine(Lora):
    speed: int = 1
    default_settings = {"batch_size": 3}
    protocol_options = {"paper": {"speed": 2}}
    objectives = ("classification",)
"""


def test_overriding_lr_or_epochs_drops_conflicting_presets(tmp_path):
    (tmp_path / "recipe.py").write_text(BENCHMARK_SOURCE)

    def get_schedule(**arguments):
        settings = build_plan(benchmark=tmp_path / "recipe.py", **arguments)[0].settings
        return settings.steps, settings.closing_step, settings.warmup_steps, settings.task_lr

    assert get_schedule() == get_schedule(set={"epochs": 0}) == (9, True, 2, {"size": 0.5})
    assert get_schedule(set={"lr": 0.1}) == get_schedule(grid={"lr": [0.1, 0.2]}) == (9, True, 2, {})
    assert get_schedule(set={"epochs": "2"}) == (None, False, 0, {"size": 0.5})
    assert get_schedule(set={"epochs": 2, "warmup_steps": 5, "lr": 1, "task_lr.state": 2}) == (
        None,
        False,
        5,
        {"state": 2},
    )
    with pytest.raises(UserError, match="only one of them"):
        get_schedule(set={"epochs": 2, "steps": 3})


def test_plugin_declares_presets_protocol_options_and_objectives(tmp_path):
    (tmp_path / "recipe.py").write_text(BENCHMARK_SOURCE)
    (tmp_path / "mine.py").write_text(LEARNER_SOURCE)
    arguments = {"benchmark": tmp_path / "recipe.py", "method": f"{tmp_path}/mine.py:Mine"}
    (fair,), (paper,) = build_plan(**arguments), build_plan(**arguments, protocol="paper")
    assert (fair.settings.batch_size, fair.get_effective_settings()["Mine.speed"]) == (3, 1)
    assert (paper.get_effective_settings()["Mine.speed"], paper.get_effective_settings()["lora.init"]) == (2, "normal")
    assert "only for classification" in fair.method.find_compatibility_error(fair.values, None, objective="matching")


@pytest.mark.parametrize("overrides", [{}, {"epochs": 12}, {"lr": 1e-5}])
def test_default_value_that_replaces_a_benchmark_preset_counts_as_changed(overrides):
    (on_mtil,), (on_vg,) = (
        build_plan(benchmark=name, method="continual-ft", set=overrides) for name in ("mtil", "vg-7")
    )
    assert on_mtil.get_changed_keys() == list(overrides)
    assert on_vg.get_changed_keys() == []
