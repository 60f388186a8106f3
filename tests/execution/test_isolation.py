"""Each run executes in a separate process, whose parent has executed no user code."""

import os
import signal
import sys
import threading
import time
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest
import torch

import clbench
from clbench.execution import server
from clbench.execution.tuning import tune_hyperparameters
from clbench.planning.method import parse_method
from clbench.planning.request import make_request
from clbench.planning.sources import find_source
from clbench.testing import check_plugin
from clbench.utils import processes
from clbench.utils.devices import choose_device, use_thread_count
from clbench.utils.processes import call_in_child

pytestmark = pytest.mark.forks
SETTINGS = {"epochs": 1, "max_train": 4, "batch_size": 2, "max_eval": 2, "tasks": "state"}
GLOBAL_HOOK = """
import torch
from clbench.training.plugins import Regulariser

def halve_layer_norm_output(module, inputs, output):
    return output * 0.5 if isinstance(module, torch.nn.LayerNorm) else None

class GlobalHook(Regulariser):
    def prepare(self, strategy):
        torch.nn.modules.module.register_module_forward_hook(halve_layer_norm_output)

    def loss(self, strategy):
        return 0.01 * strategy.mb_output.square().mean()
"""
ENUM_WITH_HOOK = f"""{GLOBAL_HOOK}
from enum import StrEnum
from clbench_benchmarks import scenes

torch.nn.modules.module.register_module_forward_hook(halve_layer_norm_output)
Mode = StrEnum("Mode", {{"LOW": "low", "NONE": "none"}})
DEFAULTS = {{"augment": Mode.NONE}}

def load(data):
    return scenes.load(data)

class Moded(Regulariser):
    def __init__(self, mode=Mode.NONE):
        super().__init__()
        self.mode = mode

    uses_wild = property(lambda self: True)

    def loss(self, strategy):
        return (self.mode is Mode.LOW) * strategy.mb_output.new_ones(())
"""
NOTEBOOK_CELL = """
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple
import torch
from clbench.training.plugins import Regulariser
from clbench_methods.lora import Lora

SCALE = torch.tensor(2.0)
STEPS = []

class Counter:
    count = 0

type Weight = float

class Factors(NamedTuple):
    value: int

@cache
def get_scale():
    import helper
    class Local:
        factors = Factors(helper.FACTOR)
    return SCALE * Local.factors.value if "a" in {"a", "b", "c"} else 0

@dataclass
class Constant(Regulariser):
    weight: Weight = 1.0
    mode: "Literal['a', 'b']" = "a"

    def prepare(self, strategy):
        super().prepare(strategy)
        self.counter = Counter()

    def loss(self, strategy):
        self.counter.count += 1
        return self.weight * get_scale() + 0 * strategy.mb_output.sum()

class Stateful(Regulariser):
    def loss(self, strategy):
        STEPS.append(1)
        if strategy.epoch == 1 and Path("stop").exists():
            Path("stop").unlink()
            raise KeyboardInterrupt
        return len(STEPS) * strategy.mb_output.new_ones(())

class StepReader(Regulariser):
    def loss(self, strategy):
        return len(STEPS) * strategy.mb_output.new_ones(())

@dataclass
class NotebookLora(Lora):
    def build(self, stage):
        super().build(stage)
"""


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cell(monkeypatch):
    """Returns a function that executes source text in a `__main__` without a file, as a notebook does."""
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("helper.py").write_text("FACTOR = 3")
    return lambda source: exec(source, vars(main))


def read_losses(run_id, column="loss", output_name="out"):
    return list(pd.read_csv(Path(output_name, run_id, "losses.csv"))[column])


def test_a_global_hook_reaches_no_other_run(quick_run):
    Path("global_hook.py").write_text(GLOBAL_HOOK)
    hooked, plain = quick_run(["lora+global_hook.py:GlobalHook", "lora"], set=SETTINGS).run
    (alone,) = quick_run("lora", out="alone", set=SETTINGS).run
    assert plain == alone
    assert Path("out", plain, "scores.csv").read_bytes() == Path("alone", alone, "scores.csv").read_bytes()
    assert read_losses(plain) == read_losses(alone, output_name="alone") != read_losses(hooked)


def test_the_parent_never_imports_the_users_code():
    log_pid = "import os\nprint(os.getpid(), file=open('pids', 'a'))\n"  # the file is never closed
    plugin = "from enum import Enum\nfrom dataclasses import dataclass\nMode = Enum('Mode', {'LOW': 'low'})\n"
    plugin += f"{GLOBAL_HOOK}\n@dataclass\nclass Tuned(GlobalHook):\n    mode: Mode = Mode.LOW\n    size: int = 1\n"
    Path("plugin.py").write_text(f"{log_pid}{plugin}    search_space = {{'size': (1, 2)}}\n")
    Path("model.py").write_text(f"{log_pid}from clbench.backbones.tiny import load\n")
    Path("data.py").write_text(f"{log_pid}from clbench_benchmarks.scenes import load\n")
    arguments = {"benchmark": "data.py", "backbone": "model.py", "method": "lora+plugin.py:Tuned", "out": "out"}
    settings = SETTINGS | {"Tuned.mode": "low", "lr": 0.01, "max_train": 4, "max_eval": 2}
    clbench.run(**arguments, set=settings, dry_run=True)
    tune_hyperparameters(make_request(arguments | {"set": settings}), 2, "faa")
    assert len(pd.read_csv("out/tuning.csv")) == 2
    pids = set(Path("pids").read_text().split())
    assert pids
    assert str(os.getpid()) not in pids


def test_the_parent_never_initializes_cuda(quick_run, monkeypatch):
    """A child cannot use CUDA once its parent has. Both functions call the driver's cuInit."""
    calls = []
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: calls.append("count") or 0, raising=False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: calls.append("init"))
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    runs = quick_run("zaf", set=SETTINGS | {"device": None})
    assert list(runs.device) == ["cpu"]
    assert calls == []


@pytest.mark.parametrize("device", ["cpu", None])
def test_a_gpu_that_only_nvml_lists_is_not_used(monkeypatch, device):
    """With a driver that is too old, torch's optimizers would otherwise initialize CUDA, even on the CPU."""
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    assert choose_device(device).type == "cpu"
    assert not torch.cuda.is_available()


def test_a_child_can_use_threads_after_its_parent_has():
    def sum_in_parallel():
        signal.alarm(60)  # a deadlock then fails the test
        return torch.ones(2**22).add(1).sum().item()

    with use_thread_count(2):
        expected = torch.ones(2**22).add(1).sum().item()
        assert call_in_child(lambda: (sum_in_parallel(), torch.get_num_threads())) == (expected, 2)


def test_the_api_is_isolated_from_its_caller(quick_run, run_cell, monkeypatch, capsys):
    (expected,) = quick_run("lora", out="expected", set=SETTINGS).run
    capsys.readouterr()
    monkeypatch.setattr(server, "_is_command_process", False)  # undoes the shortcut in conftest.py
    run_cell(NOTEBOOK_CELL + GLOBAL_HOOK)
    with torch.nn.modules.module.register_module_forward_hook(sys.modules["__main__"].halve_layer_norm_output):
        methods = (name for name in ["lora", "lora+__main__:Constant"])
        plain, constant = quick_run(methods, set=SETTINGS | {"Constant.weight": 0.5}).run
    assert read_losses(plain) == read_losses(expected, output_name="expected")
    assert read_losses(constant, "Constant") == [3, 3]
    captured = capsys.readouterr()
    assert "lora+Constant" in captured.out
    assert "Device: cpu" in captured.err

    Path("hooking.py").write_text(ENUM_WITH_HOOK)
    mode = StrEnum("Mode", {"LOW": "low"}, module="hooking").LOW
    methods = ["lora", {"name": "lora+hooking.py:Moded", "set": {"Moded.mode": mode}}]
    plain, moded = quick_run(methods, out="enum", set=SETTINGS).run
    assert read_losses(plain, output_name="enum") == read_losses(expected, output_name="expected")
    assert read_losses(moded, "Moded", output_name="enum") == [1, 1]
    with pytest.raises(clbench.UserError, match=r"__main__\.Counter cannot be passed"):
        quick_run(set={"epochs": sys.modules["__main__"].Counter()})

    Path("deterministic.py").write_text("import torch\nraise ValueError(torch.get_deterministic_debug_mode())")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(clbench.UserError, match="ValueError: 2"):
            quick_run("deterministic.py:Missing")
    finally:
        torch.use_deterministic_algorithms(False)

    Path("slow.py").write_text(
        "import pathlib, time\nfrom clbench.training.plugins import Regulariser\nclass Slow(Regulariser):\n"
        "    def loss(self, strategy):\n        if strategy.epoch:\n            pathlib.Path('paused').touch()\n"
        "            time.sleep(100)\n"
    )
    threading.Thread(target=interrupt_when_paused, daemon=True).start()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        quick_run("lora+slow.py:Slow", out="interrupted", set=SETTINGS | {"epochs": 2})
    signal.signal(signal.SIGINT, previous_handler)
    assert list(clbench.status("interrupted").state) == ["stopped"]
    assert any(Path("interrupted").glob("unfinished/*/checkpoints/stage1-epoch.safetensors"))


def interrupt_when_paused():
    paused = Path("paused").absolute()
    while not paused.exists():
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGINT)


def test_the_fingerprint_of_a_notebook_class_follows_its_behavior(run_cell):
    def get_fingerprint():
        return parse_method("lora+__main__:Constant").fingerprint

    run_cell(NOTEBOOK_CELL)
    original = get_fingerprint()
    run_cell(f"# executed again, on other lines\nUNRELATED = 1\n{NOTEBOOK_CELL}")
    assert get_fingerprint() == original

    fingerprints = {original}
    edits = [
        "SCALE += 1",
        "SCALE.requires_grad_(True)",
        "Counter.count = 5",
        "Constant.uses_wild = True",
        "Path('helper.py').write_text('FACTOR = 4')",
        NOTEBOOK_CELL.replace("Weight = 1.0", "Weight = 2.0"),
        NOTEBOOK_CELL.replace("count += 1", "count += 2"),
    ]
    for edit in edits:
        run_cell(edit)
        fingerprints.add(get_fingerprint())
    assert len(fingerprints) == 1 + len(edits)


def test_a_notebook_learner_loads_from_its_run_directory(quick_run, run_cell):
    run_cell(NOTEBOOK_CELL)
    (run_id,) = quick_run("__main__:NotebookLora", set=SETTINGS).run
    live_class = sys.modules["__main__"].NotebookLora
    assert clbench.load_run(Path("out", run_id), trust_code=True).model is not None
    assert live_class.__module__ == "__main__"


def test_state_in_a_notebook_global_restarts_an_interrupted_run(quick_run, run_cell):
    run_cell(NOTEBOOK_CELL)
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        quick_run("lora+__main__:Stateful", set=SETTINGS | {"epochs": 2})
    (run_id,) = quick_run("lora+__main__:Stateful", set=SETTINGS | {"epochs": 2}).run
    assert read_losses(run_id, "Stateful") == [1, 2, 3, 4]


def test_check_plugin_resumes_a_notebook_class_with_an_object_of_another(run_cell):
    run_cell(NOTEBOOK_CELL.replace("+ 0 * strategy.mb_output.sum()", "* self.counter.count * strategy.mb_output.std()"))
    check_plugin(sys.modules["__main__"].Constant, set={"tasks": "state", "max_train": 8, "max_eval": 2})


def test_unpicklable_notebook_global_raises(quick_run, run_cell):
    run_cell(f"{NOTEBOOK_CELL}\nSCALE = (number for number in range(3))")
    with pytest.raises(clbench.UserError, match="cannot be pickled"):
        quick_run("lora+__main__:Constant")


def test_a_benchmarks_defaults_do_not_import_it_into_the_parent():
    Path("hooking.py").write_text(ENUM_WITH_HOOK)
    assert find_source("benchmark", "hooking:load").declarations.defaults == {"augment": "none"}
    assert "hooking" not in sys.modules


def test_child_result_that_would_import_user_code_raises(monkeypatch):
    Path("point.py").write_text("class Point: pass")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(clbench.UserError, match=r"point\.Point cannot be passed"):
        call_in_child(lambda: import_module("point").Point())
    assert "point" not in sys.modules


def test_notebook_plugins_of_one_run_share_their_globals(quick_run, run_cell):
    run_cell(NOTEBOOK_CELL)
    (run_id,) = quick_run("lora+__main__:Stateful+__main__:StepReader", set=SETTINGS).run
    assert read_losses(run_id, "StepReader") == [1, 2]


def test_a_script_gets_the_helper_on_its_path_and_not_the_working_directorys(run_cell, monkeypatch):
    Path("scripts").mkdir()
    Path("scripts/helper.py").write_text("FACTOR = 5")
    monkeypatch.syspath_prepend(Path("scripts").absolute())
    run_cell(NOTEBOOK_CELL)
    assert parse_method("lora+__main__:Constant").parts[1].code.files["helper"].text == b"FACTOR = 5"


def test_defaults_beside_a_notebook_backbone_raise(run_cell):
    run_cell("DEFAULTS = {'lr': 0.01}\ndef load(settings): pass")
    with pytest.raises(clbench.UserError, match="DEFAULTS would not be applied"):
        find_source("backbone", "__main__:load")


def test_file_that_starts_a_run_at_import_raises(quick_run):
    Path("script.py").write_text(f"{GLOBAL_HOOK}\nimport clbench\nclbench.run(method='lora+script.py:GlobalHook')")
    with pytest.raises(clbench.UserError, match="starts runs while clbench imports it"):
        quick_run("lora+script.py:GlobalHook")


def test_a_thread_that_never_ends_does_not_block_the_parent(monkeypatch):
    monkeypatch.setattr(processes, "EXIT_TIMEOUT_SECONDS", 0.1)
    assert call_in_child(lambda: threading.Thread(target=threading.Event().wait, daemon=False).start() or 1) == 1
