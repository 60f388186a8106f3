"""Every plugin, in particular each of Avalanche's, either has an effect or is rejected before training."""

import inspect
import re
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import get_protocol_members

import pytest
from avalanche.core import BasePlugin, BaseSGDPlugin, SupervisedPlugin
from avalanche.training import plugins
from avalanche.training.storage_policy import ClassBalancedBuffer

import clbench
from clbench import cli
from clbench.planning.method import parse_method
from clbench.testing import check_plugin
from clbench.training.context import TrainingContext
from clbench.training.plugin_validation import compatibility, hook_checks
from clbench.training.plugins import Regulariser
from clbench_benchmarks import scenes, shapes
from support import DOCS_DIRECTORY, Trainer, make_random_batch, make_small_blip, read_doc_example

CASES = Path(__file__).parent / "cases"
AVALANCHE_PLUGINS = "avalanche.training.plugins"
REQUIRED_OPTIONS = {
    "EWCPlugin": {"EWCPlugin.ewc_lambda": 100},
    # A-GEM has an effect only if two gradients conflict, which takes more steps.
    "AGEMPlugin": {"AGEMPlugin.patterns_per_experience": 8, "AGEMPlugin.sample_size": 8, "max_train": 32},
    "RWalkPlugin": {"RWalkPlugin.delta_t": 2},
}


def get_subclasses(cls):
    return {cls}.union(*map(get_subclasses, cls.__subclasses__()))


def get_avalanche_plugins():
    """Returns all of Avalanche's plugin classes, except the empty base classes."""
    for module in iter_modules(plugins.__path__):
        import_module(f"{AVALANCHE_PLUGINS}.{module.name}")
    classes = {cls for cls in get_subclasses(BasePlugin) if cls.__module__.startswith("avalanche.")}
    classes |= {cls for _, cls in inspect.getmembers(plugins, inspect.isclass)}
    # Avalanche replaced CheckpointPlugin with a function that raises an error.
    return {cls for cls in classes if cls.__module__ != "avalanche.core" and cls.__name__ != "CheckpointPlugin"}


def read_section(title):
    return (DOCS_DIRECTORY / "avalanche.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]


def read_first_column(title):
    cells = re.findall(r"^\| (.*?) \|", read_section(title), re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def find_error(plugin, step_counts=(6, 6, 6), learner="lora"):
    return compatibility.find_plugin_error(plugin, parse_method(learner).build_plugins({})[0], step_counts)


def test_unsupported_avalanche_plugins_and_their_subclasses_are_rejected():
    unsupported = get_avalanche_plugins().difference(compatibility.SUPPORTED_PLUGINS)
    assert len(unsupported) > 30
    for cls in unsupported:
        with pytest.raises(clbench.UserError, match="is not supported"):
            parse_method(f"lora+{cls.__module__}:{cls.__name__}")
        with pytest.raises(clbench.UserError, match="Mine is a subclass of Avalanche's"):
            compatibility.validate_plugin_class(type("Mine", (cls,), {}))


def test_docs_list_the_same_plugins_and_hooks_as_the_code():
    assert read_first_column("Plugins that work") == {cls.__name__ for cls in compatibility.SUPPORTED_PLUGINS}
    assert read_first_column("Plugins that are refused") == set(compatibility.UNSUPPORTED_PLUGINS)
    table = "".join(line for line in read_section("Hooks").splitlines() if line.startswith("|"))
    assert tuple(re.findall(r"`(\w+)`", table)) == hook_checks.TRAINING_HOOKS


def test_hooks_fire_in_the_listed_order():
    fired = []
    recorder = SupervisedPlugin()
    for name in dir(BaseSGDPlugin):
        if name.startswith(("before_", "after_")):
            setattr(recorder, name, lambda strategy, name=name, **kwargs: fired.append(name))
    trainer = Trainer("lora", make_small_blip(), plugins=[recorder])
    trainer.start_stage(0).train([make_random_batch(trainer.backbone, 0)])
    assert tuple(fired) == hook_checks.TRAINING_HOOKS


def test_strategy_has_every_member_of_the_training_context():
    members = get_protocol_members(TrainingContext)
    missing = []
    recorder = SupervisedPlugin()
    recorder.after_update = lambda strategy: missing.append({name for name in members if not hasattr(strategy, name)})
    trainer = Trainer("lora+antidote", make_small_blip(), plugins=[recorder])
    batch = make_random_batch(trainer.backbone, 0)
    trainer.start_stage(0).start_stage(1).train([batch], wild=[batch])
    assert missing == [set()]


@pytest.mark.parametrize(("benchmark", "epochs"), [(scenes, 2), (shapes, 1)], ids=["triplets", "classes"])
@pytest.mark.parametrize("name", [cls.__name__ for cls in compatibility.SUPPORTED_PLUGINS])
def test_supported_plugin_affects_training_and_resumes_as_documented(name, benchmark, epochs):
    row = next(line for line in read_section("Plugins that work").splitlines() if line.startswith(f"| `{name}`"))
    settings = {"tasks": list(benchmark.TASKS)[:2], "epochs": epochs, "max_train": 8, "batch_size": 4, "max_eval": 2}
    arguments = {"benchmark": benchmark.__name__.rpartition(".")[2], "set": settings | REQUIRED_OPTIONS.get(name, {})}
    if "| resumes |" in row:
        check_plugin(f"{AVALANCHE_PLUGINS}:{name}", **arguments)
    else:
        # Resuming is the last check.
        with pytest.raises(AssertionError, match="be resumed: the attribute 'buffer_d"):
            check_plugin(f"{AVALANCHE_PLUGINS}:{name}", **arguments)


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (plugins.EWCPlugin(0), "ewc_lambda=0"),
        (plugins.EWCPlugin("strong"), "ewc_lambda='strong'"),
        (plugins.MASPlugin(lambda_reg=0.0), "lambda_reg=0.0"),
        (plugins.RWalkPlugin(delta_t=7), "the first task has only 6"),
        (plugins.AGEMPlugin(0, 8), "patterns_per_experience=0"),
        (plugins.AGEMPlugin(8, 2), "sample_size=2 for 3 tasks"),
        (plugins.ReplayPlugin(0), "mem_size=0"),
        (plugins.ReplayPlugin(batch_size_mem=0), "batch_size_mem=0"),
        (plugins.ReplayPlugin(task_balanced_dataloader=True), "needs task labels"),
        (plugins.ReplayPlugin(storage_policy=ClassBalancedBuffer(200)), "`targets`"),
    ],
)
def test_options_that_disable_or_break_a_plugin_are_rejected(plugin, message):
    assert message in find_error(plugin)


def double_loss(self, strategy, **kwargs):
    strategy.loss *= 2


@pytest.mark.parametrize(
    ("base", "methods", "message"),
    [
        (SupervisedPlugin, {}, "overrides no hook that fires"),
        (
            SupervisedPlugin,
            {"after_eval_forward": double_loss, "before_backward": double_loss},
            "evaluation hooks never fire",
        ),
        (Regulariser, {"loss": lambda self, strategy: None, "after_eval": double_loss}, "evaluation hooks never fire"),
        (SupervisedPlugin, {"before_backwards": double_loss}, "nearest hook that fires is before_backward"),
        (plugins.MASPlugin, {"befor_update": double_loss}, "nearest hook that fires is before_update"),
        (SupervisedPlugin, {"post_adapt": double_loss}, "nothing calls its method post_adapt"),
        (SupervisedPlugin, {"loss": double_loss}, "Subclass clbench.training.plugins.Regulariser"),
        (SupervisedPlugin, {"after_update": lambda self: None}, "its hook after_update can't be called"),
        (SupervisedPlugin, {"after_update": lambda self, s: s.evaluator.get_last_metrics()}, "computes no metrics"),
        (SupervisedPlugin, {"after_update": lambda self, s: s.mb_task_id}, "no task labels"),
    ],
)
def test_plugin_with_unreachable_code_is_rejected(base, methods, message):
    assert message in find_error(type("Mine", (base,), methods)())


@pytest.mark.parametrize("name", ["distill", "si", "replay"])
def test_step_plugin_is_rejected_with_a_learner_that_takes_no_steps(name):
    _, (plugin,) = parse_method(f"lora+{name}").build_plugins({})
    assert "this learner takes none" in find_error(plugin, learner="rail")


def test_hook_like_helper_and_option_set_by_a_hook_are_accepted():
    class Ramp(plugins.EWCPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            self.after_warm_up()

        def after_warm_up(self):
            self.ewc_lambda = 100

    assert find_error(Ramp(0)) is None


@pytest.mark.parametrize(
    ("plugin", "message"),
    [("EarlyStoppingPlugin", "would never stop"), ("SupervisedPlugin", "no hook"), ("RWalkPlugin", "delta_t")],
)
def test_incompatible_plugin_exits_with_status_2_before_training(plugin, message, tmp_path, capsys):
    method = f"lora+{AVALANCHE_PLUGINS}:{plugin}"
    command = f"run --benchmark scenes --backbone tiny --method lora {method} --set epochs=1 max_train=8"
    assert cli.main([*command.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("run.json"))


def test_documented_lr_scheduler_takes_effect_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "halving.py").write_text(read_doc_example("avalanche.md", "python"))
    # Over two epochs, the built-in cosine schedule also halves the learning rate.
    check_plugin("halving.py:Halving", set={"epochs": 3, "max_train": 4, "max_eval": 2, "tasks": "state"})


def test_plugin_lr_scheduler_sets_the_learning_rate_per_epoch():
    learning_rates = []

    class LearningRateRecorder(SupervisedPlugin):
        def before_update(self, strategy, **kwargs):
            learning_rates.append(strategy.optimizer.param_groups[0]["lr"])

    trainer = Trainer(
        f"lora+{CASES}/step_decay.py:StepDecay", make_small_blip(), {"epochs": 3, "lr": 0.1}, [LearningRateRecorder()]
    )
    for stage in range(2):
        trainer.start_stage(stage).train([make_random_batch(trainer.backbone, 0)])
    assert learning_rates == pytest.approx([0.1, 1e-3, 1e-5] * 2)


def test_plugin_lr_scheduler_changes_the_scores_and_resumes():
    check_plugin(f"{CASES}/step_decay.py:StepDecay", set={"epochs": 3, "max_train": 4, "tasks": "state"})


def test_snapshot_that_reads_live_parameters_fails_the_run_and_check_plugin(quick_run, tmp_path):
    learner, settings = f"{CASES}/closure.py:CoOp", {"tasks": "state,size", "epochs": 1, "max_train": 4}
    with pytest.raises(AssertionError, match="snapshot reads the parameter"):
        check_plugin(learner, set=settings)
    with pytest.raises(clbench.RunError):
        quick_run(f"{learner}+antidote", set=settings)
    assert "snapshot reads the parameter" in (tmp_path / "out/failures.csv").read_text()
