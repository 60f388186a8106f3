"""A run's results are determined by its id, whatever user code the process has imported before."""

import pickle
import shutil
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import clbench
from clbench import UserError
from clbench.planning.method import parse_method
from clbench.planning.plan import make_plan
from clbench.planning.request import make_request
from clbench.utils.seeding import reseed

SMALL_SETTINGS = {"epochs": 1, "max_train": 4, "batch_size": 2, "max_eval": 2, "tasks": "state"}
PLUGIN_IMPORTS = """
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from clbench.training.plugins import Learner, Regulariser
"""


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def make_plugin_source(name="P", top="", fields="", before="", weight="1"):
    """Returns the source of a regularizer whose loss is the expression `weight`."""
    return f"""{PLUGIN_IMPORTS}
{top}
@dataclass
class {name}(Regulariser):
    {fields}
    def loss(self, strategy):
        {before}
        return ({weight}) * strategy.mb_output.new_ones(())
"""


def read_losses(run, name="P", output_name="out"):
    return list(pd.read_csv(Path(output_name, run, "losses.csv"))[name])


def make_run_config(method="lora+plug.py:P", **arguments):
    request = {"benchmark": "scenes", "backbone": "tiny", "method": method, "out": "out"} | arguments
    (run,) = make_plan(make_request(request))
    return run


def compute_loss(method):
    _, (regularizer,) = method.build_plugins({})
    return regularizer.loss(SimpleNamespace(mb_output=torch.zeros(1)))


IMPORTS = {
    "at the top": {"top": "from utils import WEIGHT", "weight": "WEIGHT"},
    "in a hook": {"before": "from utils import WEIGHT", "weight": "WEIGHT"},
    "by name": {"top": "import importlib; utils = importlib.import_module('ut' + 'ils')", "weight": "utils.WEIGHT"},
    "from a package": {"before": "from lab.deep import relative", "weight": "relative.WEIGHT"},
    "from another directory": {
        "top": "import sys; sys.path.insert(0, str(Path(__file__).with_name('lib')))",
        "before": "import far",
        "weight": "far.WEIGHT",
    },
}


def write_version(directory, number, **parts):
    write_file(f"{directory}/plug.py", make_plugin_source(**parts))
    for name in ("utils.py", "lab/numbers.py", "lib/far.py"):
        write_file(f"{directory}/{name}", f"WEIGHT = {number}")
    write_file(f"{directory}/lab/deep/relative.py", "from ..numbers import WEIGHT")


@pytest.mark.parametrize("kind", IMPORTS)
def test_plugins_import_separate_helpers_and_fingerprints_cover_them(kind):
    path_before = list(sys.path)
    write_version("v1", 1, **IMPORTS[kind])
    write_version("v2", 2, **IMPORTS[kind])
    first, second = parse_method("lora+v1/plug.py:P"), parse_method("lora+v2/plug.py:P")
    assert (compute_loss(first), compute_loss(second)) == (1, 2)
    assert first.fingerprint != second.fingerprint
    assert sys.path == path_before
    assert not {"utils", "lab", "far"} & set(sys.modules)


def test_postponed_annotations_and_a_constructors_imports_are_resolved():
    write_file("utils.py", "Share = float")
    fields = "share: Share = 1\n    def __post_init__(self): importlib.import_module('utils')"
    text = make_plugin_source(top="import importlib\nfrom utils import Share", fields=fields)
    write_file("plug.py", f"from __future__ import annotations{text}")
    assert (
        pickle.loads(pickle.dumps(make_run_config(set={"P.share": "0.5"}))).get_effective_settings()["P.share"] == 0.5
    )


@pytest.mark.parametrize("kind", ["at the top", "by name"])
def test_callers_module_with_the_same_name_is_neither_used_nor_replaced(monkeypatch, kind):
    callers_module = ModuleType("utils")
    callers_module.WEIGHT = 9
    monkeypatch.setitem(sys.modules, "utils", callers_module)
    write_version("v1", 1, **IMPORTS[kind])
    assert compute_loss(parse_method("lora+v1/plug.py:P")) == 1
    assert sys.modules["utils"] is callers_module


def test_plugins_with_same_named_helpers_train_independently(quick_run):
    write_version("v1", 0, name="V1", **IMPORTS["at the top"])
    write_version("v2", 100, name="V2", before="import importlib", weight="importlib.import_module('utils').WEIGHT")
    first, second = quick_run(["lora+v1/plug.py:V1", "lora+v2/plug.py:V2"], set=SMALL_SETTINGS).run
    assert (read_losses(first, "V1"), read_losses(second, "V2")) == ([0, 0], [100, 100])
    with pytest.raises(UserError, match="would import both"):
        make_run_config("lora+v1/plug.py:V1+v2/plug.py:V2")


@pytest.mark.parametrize("reference", ["plug.py:P", "plug:P"])
def test_globals_class_attributes_and_helpers_are_reset_between_runs(quick_run, reference):
    write_file("counter.py", "STEPS = []")
    steps = "import counter; counter.STEPS.append(1); STEPS[0] += 1; P.steps += 1"
    weight = "len(counter.STEPS) + STEPS[0] + P.steps"
    write_file("plug.py", make_plugin_source(top="STEPS = [0]", fields="steps = 0", before=steps, weight=weight))
    runs = quick_run(f"lora+{reference}", seeds=[0, 1], set=SMALL_SETTINGS)
    assert [read_losses(run) for run in runs.run] == [[3, 6], [3, 6]]


def test_user_backbone_is_reloaded_per_run_and_shares_modules_with_the_plugin(quick_run):
    write_file("counter.py", "CALLS = []")
    write_file(
        "model.py",
        "import torch, counter\nfrom clbench.backbones import tiny\n"
        "def load(settings):\n"
        "    model = tiny.load(settings)\n"
        "    next(model.parameters()).data += 0.01 * torch.rand(())\n"
        "    counter.CALLS.append(1)\n"
        "    return model\n",
    )
    write_file(
        "plug.py",
        make_plugin_source(top="import counter", before="counter.CALLS.append(1)", weight="len(counter.CALLS)"),
    )
    runs = quick_run("lora+plug.py:P", backbone="model.py", seeds=[0, 1], set=SMALL_SETTINGS)
    assert [read_losses(run) for run in runs.run] == [[2, 3], [2, 3]]


INTERRUPT_ONCE = "Path('stop').exists() and strategy.epoch == 1 and (Path('stop').unlink(), stop())"
INTERRUPT_FUNCTION = "def stop():\n    raise KeyboardInterrupt\n"


#: The module-level code, the per-step code, the loss, and the name in the message. Each variant counts the steps.
GLOBALS = {
    "list": ("STEPS = [0]", "STEPS[0] += 1", "STEPS[0]", "STEPS"),
    "tensor": ("import torch; STEPS = torch.zeros(())", "STEPS.data.add_(1)", "STEPS", "STEPS"),
    "arguments": ("import argparse; args = argparse.Namespace(steps=0)", "args.steps += 1", "args.steps", "args"),
    "iterator": ("STEPS = iter(range(1, 9))", "pass", "next(STEPS)", "STEPS"),
    "late module": (
        "",
        "import late; late.START = late.START or 1 + strategy.epoch",
        "late.START + strategy.step",
        "late.START",
    ),
}


@pytest.mark.parametrize("kind", GLOBALS)
def test_run_with_global_state_restarts_instead_of_resuming(quick_run, capfd, kind):
    top, step, weight, expected_name = GLOBALS[kind]
    write_file("late.py", "START = None")
    write_file(
        "plug.py",
        make_plugin_source(top=f"{top}\n{INTERRUPT_FUNCTION}", before=f"{step}; {INTERRUPT_ONCE}", weight=weight),
    )
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        quick_run("lora+plug.py:P", set=SMALL_SETTINGS | {"epochs": 2})
    (run,) = quick_run("lora+plug.py:P", set=SMALL_SETTINGS | {"epochs": 2}).run
    assert read_losses(run) == [1, 2, 3, 4]
    assert f"keeps state in {expected_name}" in capfd.readouterr().err


def test_instance_of_a_helper_class_is_restored_on_resume(quick_run, capfd):
    write_file("counter.py", "class Counter:\n    steps = 0")
    count = f"self.counter = getattr(self, 'counter', Counter()); self.counter.steps += 1; {INTERRUPT_ONCE}"
    write_file(
        "plug.py",
        make_plugin_source(
            top=f"from counter import Counter\n{INTERRUPT_FUNCTION}", before=count, weight="self.counter.steps"
        ),
    )
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        quick_run("lora+plug.py:P", set=SMALL_SETTINGS | {"epochs": 2})
    (run,) = quick_run("lora+plug.py:P", set=SMALL_SETTINGS | {"epochs": 2}).run
    assert read_losses(run) == [1, 2, 3, 4]
    assert "restarts" not in capfd.readouterr().err


def test_pickled_config_contains_the_code_from_planning_time():
    write_version("v1", 1, **IMPORTS["in a hook"])
    run = make_run_config("lora+v1/plug.py:P")
    pickled = pickle.dumps(run)
    shutil.rmtree("v1")
    received = pickle.loads(pickled)
    assert received.compute_code_fingerprint() == run.compute_code_fingerprint()
    assert compute_loss(received.method) == 1


@pytest.mark.parametrize(
    ("statement", "module"),
    [
        ("import importlib; far = importlib.import_module('ut' + 'ils')", "utils"),
        ("import sys; sys.path.insert(0, 'lib'); import far", "far"),
    ],
)
def test_dynamic_import_that_the_run_id_cannot_cover_fails_the_run(quick_run, statement, module):
    write_version(".", 1, before=statement, weight="far.WEIGHT")
    with pytest.raises(clbench.RunError):
        quick_run("lora+plug.py:P", set=SMALL_SETTINGS)
    assert f"Add the statement 'import {module}'" in pd.read_csv("out/failures.csv").cause.item()


def test_plugins_that_share_their_files_and_their_class_name_have_different_fingerprints():
    write_file("lab/__init__.py", "from . import v1, v2")
    write_file("lab/v1.py", make_plugin_source(weight="1"))
    write_file("lab/v2.py", make_plugin_source(weight="2"))
    write_file("lab/both.py", "from .v1 import P as Weak\nfrom .v2 import P as Strong")
    references = ["lab.v1:P", "lab.v2:P", "lab.both:Weak", "lab.both:Strong"]
    assert len({parse_method(f"lora+{reference}").fingerprint for reference in references}) == 4


def test_backbone_file_imported_by_the_plugin_is_executed_once(quick_run):
    load = "def load(settings):\n    model = tiny.load(settings)\n    model.gate = Gate()\n    return model\n"
    write_file("model.py", f"from clbench.backbones import tiny\nclass Gate: pass\n{load}")
    write_file(
        "plug.py", make_plugin_source(top="import model", weight="isinstance(strategy.backbone.gate, model.Gate)")
    )
    (run,) = quick_run("lora+plug.py:P", backbone="model.py", set=SMALL_SETTINGS).run
    assert read_losses(run) == [1, 1]


def test_random_numbers_at_import_are_deterministic_and_preserve_the_callers_rng_state():
    expression = "torch.rand(()) + numpy.random.rand() + random.random()"
    write_file(
        "plug.py", make_plugin_source(top=f"import numpy, random, torch\nSAMPLED = {expression}", weight="SAMPLED")
    )
    losses = []
    for seed in (0, 1):
        reseed(seed)
        before = torch.get_rng_state()
        losses.append(compute_loss(parse_method("lora+plug.py:P")))
        assert torch.equal(torch.get_rng_state(), before)
    assert losses[0] == losses[1]


PATCHES = {
    "function": "original = F.cross_entropy\nF.cross_entropy = lambda *args, **kwargs: 2 * original(*args, **kwargs)",
    "method": "import torch\ntorch.nn.ReLU.forward = lambda self, inputs: 2 * inputs.relu()",
    "global hook": "import torch\ntorch.nn.modules.module.register_module_forward_hook("
    "lambda module, inputs, output: 2 * output if isinstance(module, torch.nn.LayerNorm) else None)",
}


@pytest.mark.parametrize("kind", PATCHES)
def test_library_monkeypatch_affects_only_the_plugins_run(quick_run, kind):
    originals = (F.cross_entropy, dict(vars(torch.nn.ReLU)))
    (alone,) = quick_run("lora", out="alone", set=SMALL_SETTINGS).run
    write_file("plug.py", make_plugin_source(top=f"import torch.nn.functional as F\n{PATCHES[kind]}", weight="0"))
    patched, beside = quick_run(["lora+plug.py:P", "lora"], set=SMALL_SETTINGS).run
    (again,) = quick_run("lora+plug.py:P", out="again", set=SMALL_SETTINGS).run
    assert read_losses(beside, "loss") == read_losses(alone, "loss", "alone") != read_losses(patched, "loss")
    assert read_losses(again, "loss", "again") == read_losses(patched, "loss")
    assert (F.cross_entropy, dict(vars(torch.nn.ReLU))) == originals


def test_a_file_cannot_change_the_defaults_of_a_built_in_backbone():
    write_file("model.py", "from clbench.backbones.tiny import DEFAULTS, load\nDEFAULTS['lr'] = 0.5")
    with pytest.raises(UserError, match="line 2"):
        make_run_config("lora", backbone="model.py")


def test_directory_prepended_to_sys_path_shadows_a_sibling_module():
    write_file("utils.py", "WEIGHT = 1")
    write_file("shared/utils.py", "WEIGHT = 2")
    write_file(
        "plug.py",
        make_plugin_source(top="import sys; sys.path.insert(0, 'shared'); import utils", weight="utils.WEIGHT"),
    )
    assert compute_loss(parse_method("lora+plug.py:P")) == 2


def test_module_imports_its_sibling_and_not_the_working_directorys(monkeypatch):
    write_version("lab", 1, **IMPORTS["at the top"])
    write_file("utils.py", "WEIGHT = 2")
    monkeypatch.syspath_prepend("lab")
    assert compute_loss(parse_method("lora+plug:P")) == 1


@pytest.mark.parametrize(
    ("helper", "statement"),
    [
        ("sched", "import sched as helper"),
        ("examples", "import examples as helper"),
        ("far", "import importlib; helper = importlib.import_module('f' + 'ar')"),
    ],
)
def test_fingerprint_covers_a_helper_that_shadows_a_library_or_has_a_computed_name(monkeypatch, helper, statement):
    monkeypatch.delitem(sys.modules, helper, raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    write_file("plugins/plug.py", make_plugin_source(top=statement, weight="helper.WEIGHT"))
    methods = []
    for weight in (1, 22):
        write_file(f"{helper}.py", f"WEIGHT = {weight}")
        methods.append(parse_method("lora+plugins/plug.py:P"))
    assert [compute_loss(method) for method in methods] == [1, 22]
    assert methods[0].fingerprint != methods[1].fingerprint


def test_user_package_shadows_a_library_with_the_same_name():
    write_file("examples/__init__.py", "")
    write_file("examples/plug.py", make_plugin_source(weight="3"))
    assert compute_loss(parse_method("lora+examples.plug:P")) == 3


def test_inspect_getsource_returns_the_source_from_planning_time():
    top = "import inspect\ndef weight():\n    return 1\nWEIGHT = int(inspect.getsource(weight).split()[-1])"
    write_file("plug.py", make_plugin_source(top=top, weight="WEIGHT"))
    pickled = pickle.dumps(make_run_config())
    write_file("plug.py", make_plugin_source(top=top.replace("return 1", "return 22"), weight="WEIGHT"))
    assert compute_loss(pickle.loads(pickled).method) == 1


def test_a_package_can_read_its_data_files():
    top = "import pkgutil\nfrom importlib.resources import files"
    weight = "int(pkgutil.get_data('lab', 'w.txt')) + int((files('lab') / 'w.txt').read_text())"
    write_file("lab/__init__.py", "")
    write_file("lab/w.txt", "2")
    write_file("lab/plug.py", make_plugin_source(top=f"{top}\nWEIGHT = {weight}", weight="WEIGHT"))
    assert compute_loss(parse_method("lora+lab.plug:P")) == 4


@pytest.mark.parametrize(
    ("parts", "helper", "message"),
    [
        ({"top": "import helper"}, "\ndef broken(:", r"helper\.py, line 2"),
        ({"before": "import helper"}, "\ndef broken(:", r"helper\.py, line 2"),
        ({"top": "import helper"}, "\nunknown", r"helper\.py, line 2"),
        ({"top": "from . import helper"}, "", r"as a module, such as lab\.plug"),
        (
            {"top": "import helper"},
            "import pathlib; pathlib.Path('once').touch(exist_ok=False)",
            "imports this code again",
        ),
    ],
)
def test_import_error_has_the_line_number_or_a_hint(parts, helper, message):
    write_file("lab/__init__.py", "")
    write_file("lab/helper.py", helper)
    write_file("lab/plug.py", make_plugin_source(**parts))
    with pytest.raises(UserError, match=message):
        make_run_config("lora+lab/plug.py:P")


def test_editing_a_path_options_file_changes_the_run_id(quick_run):
    write_file(
        "plug.py", make_plugin_source(fields="file: Path = Path('w.txt')", weight="float(self.file.read_text())")
    )
    runs = []
    for name, weight in [("w.txt", "1"), ("w.txt", "2"), ("elsewhere/copy.txt", "2")]:
        write_file(name, weight)
        runs += list(quick_run("lora+plug.py:P", set=SMALL_SETTINGS | {"P.file": name}).run)
    assert [read_losses(run) for run in runs] == [[1, 1], [2, 2], [2, 2]]
    assert runs[0] != runs[1] == runs[2]


def test_modifying_a_path_options_file_during_the_run_fails_it(quick_run):
    write_file("plug.py", make_plugin_source(fields="file: Path = Path('w.txt')", before="self.file.write_text('2')"))
    write_file("w.txt", "1")
    with pytest.raises(clbench.RunError):
        quick_run("lora+plug.py:P", set=SMALL_SETTINGS)
    assert "w.txt, the value of an option, changed" in pd.read_csv("out/failures.csv").cause.item()


@pytest.mark.parametrize(
    ("option", "is_covered"),
    [
        ("file: str = 'inputs/w.txt'", True),
        ("file: str = 'inputs'", True),
        ("file: Path | None = Path('inputs')", True),
        ("file: list[str] = field(default_factory=lambda: ['inputs/w.txt'])", True),
        ("file: Literal['inputs', 'other'] = 'inputs'", False),
        ("file: str = ''", False),
        ("file: Path = Path('inputs'); outputs = ('file',)", False),
    ],
)
def test_run_id_covers_the_content_of_path_options(option, is_covered):
    write_file("plug.py", make_plugin_source(fields=option))
    write_file("inputs/w.txt", "1")
    before = make_run_config()
    write_file("inputs/.DS_Store", "metadata")
    assert make_run_config().compute_settings_digest() == before.compute_settings_digest()
    write_file("inputs/w.txt", "2")
    assert make_run_config().id_prefix == before.id_prefix
    assert (make_run_config().compute_settings_digest() != before.compute_settings_digest()) == is_covered
    assert (make_run_config().compute_code_fingerprint() != before.compute_code_fingerprint()) == is_covered


def test_id_prefix_is_the_same_without_the_file():
    write_file("plug.py", make_plugin_source(fields="file: str = 'inputs/w.txt'"))
    prefix_without_file = make_run_config().id_prefix
    write_file("inputs/w.txt", "1")
    assert make_run_config().id_prefix == prefix_without_file


def test_output_directory_must_not_be_inside_a_path_option():
    write_file("plug.py", make_plugin_source(fields="root: Path = Path('.')"))
    with pytest.raises(UserError, match="--out is inside it"):
        make_run_config()
