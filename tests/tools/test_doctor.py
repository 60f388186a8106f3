"""`clbench doctor`, with a subset of the methods. test_meta_device.py runs a step of every method."""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import clbench
from clbench import cli
from clbench.errors import UserError
from clbench.tools import doctor
from clbench.tools.smoke_test import SmokeTestRunner, compute_max_relative_difference, make_runnable_method
from support import CPU, make_small_blip


@pytest.fixture
def two_methods(monkeypatch):
    monkeypatch.setattr(doctor, "registry", SimpleNamespace(find_installed_plugins=lambda kind: ["distill", "rail"]))


@pytest.fixture(scope="module")
def machine():
    return doctor._describe_machine(CPU)


def test_a_working_machine_has_no_errors(two_methods, capsys):
    assert cli.main(["doctor", "--device", "cpu", "--json"]) == 0
    diagnosis = json.loads(capsys.readouterr().out)
    assert {name: result["state"] for name, result in diagnosis["methods"].items()} == {"distill": "ok", "rail": "ok"}
    assert (diagnosis["device"], diagnosis["precision"], diagnosis["resumes"], diagnosis["faults"]) == (
        "cpu",
        "float32",
        True,
        [],
    )
    assert "2 of 2 ran" in doctor.format_diagnosis(diagnosis)


def test_an_unusable_gpu_and_a_failing_method_are_errors(two_methods, monkeypatch, capsys):
    def raise_kernel_error(*arguments):
        raise RuntimeError("no kernel image is available\nfor execution")

    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda check_available: None)
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setattr(SmokeTestRunner, "compute_losses", raise_kernel_error)
    assert cli.main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "ERROR: Slurm allocated a GPU to this job" in output
    assert "ERROR: rail fails on cpu: RuntimeError: no kernel image is available\n" in output


def test_a_missing_device_is_rejected():
    with pytest.raises(UserError, match="device=cuda:99"):
        clbench.doctor("cuda:99")


def test_another_precision_is_compared_with_the_cpu_in_float32(machine, monkeypatch):
    diagnosis = replace(machine, precision="bfloat16", methods={}, faults=[])
    runner = SmokeTestRunner()
    doctor._check_method(diagnosis, runner, "lora")
    difference = diagnosis.methods["lora"]["difference"]
    assert 0 < difference < doctor.LOSS_TOLERANCE
    assert not diagnosis.faults
    monkeypatch.setattr(doctor, "LOSS_TOLERANCE", difference / 2)
    doctor._check_method(diagnosis, runner, "lora")
    assert "differ from the CPU's" in diagnosis.faults[0]


def test_low_gpu_memory_gets_advice(machine):
    diagnosis = replace(machine, device="cuda", precision="bfloat16", workers=12, free_device_gb=80)
    large_gpu = replace(diagnosis, advice=[])
    small_gpu = replace(diagnosis, advice=[], free_device_gb=8)
    doctor._add_hardware_advice(large_gpu)
    doctor._add_hardware_advice(small_gpu)
    assert not large_gpu.advice
    assert "batch_size" in small_gpu.advice[0]


@pytest.mark.parametrize(("images_per_second", "is_bottleneck"), [(1e-3, True), (1e9, False)])
def test_slow_data_loading_gets_advice(machine, monkeypatch, images_per_second, is_bottleneck):
    monkeypatch.setattr(doctor, "build_paper_size_blip", make_small_blip)
    diagnosis = replace(machine, images_a_second=images_per_second, advice=[])
    doctor._check_step_throughput(diagnosis, CPU)
    assert any("raise workers" in advice for advice in diagnosis.advice) == is_bottleneck


def test_an_out_of_memory_step_gets_advice(machine, monkeypatch):
    monkeypatch.setattr(doctor, "build_paper_size_blip", make_small_blip)
    monkeypatch.setattr(doctor, "Workload", Mock(side_effect=torch.OutOfMemoryError))
    diagnosis = replace(machine, advice=[])
    doctor._check_step_throughput(diagnosis, CPU)
    assert "Lower batch_size" in diagnosis.advice[0]


def test_a_plugin_without_a_learner_is_added_to_lora():
    assert [make_runnable_method(name) for name in ("zaf", "lora", "ewc")] == ["zaf", "lora", "lora+ewc"]


def test_max_relative_difference():
    assert compute_max_relative_difference([1.0, 2.5], [1.25, 2.0]) == 0.25
