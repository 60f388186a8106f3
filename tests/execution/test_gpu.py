"""Tests that need a GPU. `make gpu-check` runs them."""

import gc

import pytest
import torch

from clbench.execution import server
from clbench.planning.method import parse_method
from clbench.tools.smoke_test import SmokeTestRunner, compute_max_relative_difference, make_runnable_method
from clbench.tools.speed.random_models import build_paper_size_blip
from clbench.tools.speed.workload import StepConfig, Workload
from clbench.utils import registry
from support import make_small_blip

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU = torch.device("cuda")


@pytest.fixture(scope="module")
def blip():
    return build_paper_size_blip()


@pytest.fixture(scope="module")
def smoke_test_runner():
    return SmokeTestRunner()


def test_a_gpu_and_bfloat16_are_the_default(quick_run, monkeypatch):
    torch.zeros(1, device=GPU)  # runs must not be forked from a caller that has initialized CUDA
    monkeypatch.setattr(server, "_is_command_process", False)
    runs = quick_run(["zaf", "lora+ewc+si+agem+replay"], set={"device": None})
    expected = "bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float32"
    assert (set(runs.device), set(runs.precision)) == ({"cuda"}, {expected})


@pytest.mark.parametrize("name", registry.find_installed_plugins("method"))
def test_every_method_agrees_with_the_cpu_on_two_tasks(smoke_test_runner, name):
    method = make_runnable_method(name)
    on_cpu = smoke_test_runner.compute_losses(method, {"device": "cpu", "precision": "float32"})
    for precision, tolerance in {"float32": 1e-3, "bfloat16": 0.05}.items():
        on_gpu = smoke_test_runner.compute_losses(method, {"device": "cuda", "precision": precision})
        assert compute_max_relative_difference(on_gpu, on_cpu) <= tolerance, precision


def test_a_compiled_run_gives_the_same_losses(smoke_test_runner):
    values = {"device": "cuda", "precision": "float32"}
    eager = smoke_test_runner.compute_losses("zaf", values)
    assert (
        compute_max_relative_difference(smoke_test_runner.compute_losses("zaf", values | {"compile": True}), eager)
        <= 1e-3
    )


@pytest.mark.parametrize("method", ["zaf", "construct-vl", "zscl", "moe-adapters"])
def test_step_never_synchronizes_with_the_device(method):
    values = {"precision": "bfloat16", "batch_size": 4}
    workload = Workload(StepConfig(make_small_blip(), parse_method(method), values, GPU, task=3, steps_per_round=2))
    workload.run_round()
    torch.cuda.set_sync_debug_mode("error")
    try:
        workload.run_round()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert workload.strategy.loss.isfinite()


@pytest.mark.parametrize(("method", "task", "batch_size"), [("zscl", 1, 112), ("construct-vl+antidote", 7, 56)])
def test_the_heaviest_methods_fit_in_16_gb(blip, method, task, batch_size):
    values = {"precision": "float32", "batch_size": batch_size, "recompute": True}
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    Workload(StepConfig(blip, parse_method(method), values, GPU, task=task, steps_per_round=2)).run_round()
    assert torch.cuda.max_memory_allocated() < 15e9
