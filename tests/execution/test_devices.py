"""The device, the memory and the cores that a run gets, on mocked machines."""

import os

import pandas as pd
import psutil
import pytest
import submitit
import torch

import clbench
from clbench import UserError
from clbench.execution import local, slurm
from clbench.training.activation_checkpointing import get_free_bytes
from clbench.utils import devices, resource_limits

CPU = torch.device("cpu")
MEGABYTE = 2**20
EVAL_ONLY_SETTINGS = {"epochs": 0, "max_eval": 4, "tasks": "state"}


@pytest.fixture(autouse=True)
def mock_cpu_machine(monkeypatch, tmp_path):
    """A machine with no GPU, no cgroup and no Slurm."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "CUDA_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(devices, "_is_gpu_listed_by_driver", lambda: False)
    monkeypatch.setattr(resource_limits, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path / "groups")


def test_run_prints_its_device_and_precision(quick_run, capsys):
    quick_run(set=EVAL_ONLY_SETTINGS | {"device": None})
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Device: cpu (")]
    assert line.endswith("Precision: float32.")


def test_gpu_with_an_old_driver_raises_unless_the_cpu_is_requested(monkeypatch, quick_run):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for jobs in (1, 4):
        with pytest.raises(UserError, match=r"has a GPU.*too old.*device=cpu"):
            quick_run(set=EVAL_ONLY_SETTINGS | {"device": None}, jobs=jobs)
    assert devices.choose_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device(None) == CPU


def test_torch_without_cuda_is_reported(monkeypatch):
    monkeypatch.setattr(devices, "_is_gpu_listed_by_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match="built without CUDA"):
        devices.choose_device(None)


@pytest.mark.parametrize("variable", [devices.NEEDS_GPU_VARIABLE, "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"])
def test_job_with_an_allocated_gpu_never_falls_back_to_the_cpu(monkeypatch, variable):
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setenv(variable, "0")
    with pytest.raises(UserError, match="torch cannot use it"):
        devices.choose_device(None)


def test_slurm_job_without_its_requested_gpu_fails_with_the_reason(monkeypatch, quick_run, tmp_path):
    jobs = []

    def submit_array(executor, array):
        jobs.extend(array)
        return [submitit.SlurmJob(tmp_path, "1")]

    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", lambda *_: 2)
    monkeypatch.setattr(submitit.SlurmExecutor, "submit_array", submit_array)
    monkeypatch.setattr(slurm.run_state, "list_slurm_jobs", set)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    (id_prefix,) = quick_run(set=EVAL_ONLY_SETTINGS | {"device": None}, dry_run=True).run
    (submitted,) = quick_run(set=EVAL_ONLY_SETTINGS | {"device": None}, slurm={"gres": "gpu:1"}).itertuples()
    assert (submitted.run.rpartition("-")[0], submitted.precision) == (id_prefix, "bfloat16")

    for name, value in jobs[0].environment.items():
        monkeypatch.setenv(name, value)  # so that they are unset again afterwards
    jobs[0]()
    assert list(clbench.status(tmp_path / "out").state) == ["failed"]
    assert "requested a GPU" in pd.read_csv(tmp_path / "out/failures.csv").cause.item()


@pytest.mark.parametrize(
    ("options", "flag", "srun_args"),
    [
        ({}, {"cpus_per_task": 1}, ["--ntasks=1", "--cpus-per-task=1"]),
        ({"gres": "gpu:0"}, {"cpus_per_task": 1}, ["--ntasks=1", "--cpus-per-task=1"]),
        ({"gres": "tmp:9,gpu:a100:1"}, {"cpus_per_task": 8}, ["--ntasks=1", "--cpus-per-task=8"]),
        ({"gpus": 1, "cpus-per-task": "4"}, {"cpus_per_task": "4"}, ["--ntasks=1", "--cpus-per-task=4"]),
        ({"gpus": 1, "cpus-per-gpu": "4"}, {"cpus_per_gpu": "4"}, ["--ntasks=1"]),
    ],
)
def test_srun_gets_one_task_and_the_jobs_cores(options, flag, srun_args):
    parameters = slurm._build_parameters(options)
    assert {key: value for key, value in parameters["additional_parameters"].items() if "cpus" in key} == flag
    assert parameters["srun_args"] == srun_args


def test_jobs_divide_the_cores_among_their_dataloader_workers(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(local, "choose_device", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert devices.get_default_worker_count(gpu) == 12
    for name, value in local.build_job_environments([None], 4)[0].items():
        monkeypatch.setenv(name, value)
    assert devices.get_default_worker_count(gpu) == 3


VERSION_1 = {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 300"}
VERSION_2 = {"memory.max": 900, "memory.current": 700, "memory.stat": "anon 400\ninactive_file 300"}


@pytest.mark.parametrize(
    ("process_cgroup", "groups"),
    [
        ("0::/", {"": VERSION_2}),
        ("0::/job/step", {"job": VERSION_2, "job/step": VERSION_2 | {"memory.max": "max"}}),
        ("5:cpu:/\n4:memory:/job", {"memory/job": VERSION_1, "memory": VERSION_1 | {"memory.limit_in_bytes": 2**63}}),
        ("4:memory:/docker/seen-only-by-the-host", {"memory": VERSION_1}),
    ],
)
def test_free_memory_is_within_the_tightest_cgroup(process_cgroup, groups):
    resource_limits.PROCESS_CGROUP_FILE.write_text(process_cgroup)
    for group, files in groups.items():
        (resource_limits.CGROUP_ROOT / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (resource_limits.CGROUP_ROOT / group / name).write_text(f"{content}\n")
    assert get_free_bytes(CPU) == 900 - (700 - 300)


@pytest.mark.parametrize(
    "allocation", [{"SLURM_MEM_PER_NODE": 100}, {"SLURM_MEM_PER_CPU": 25, "SLURM_CPUS_ON_NODE": 4}]
)
def test_free_memory_is_within_the_slurm_allocation(monkeypatch, allocation):
    monkeypatch.setattr(resource_limits, "_get_process_memory_usage", lambda: 30 * MEGABYTE)
    assert get_free_bytes(CPU) == pytest.approx(psutil.virtual_memory().available, rel=0.5)
    for name, value in allocation.items():
        monkeypatch.setenv(name, str(value))
    assert get_free_bytes(CPU) == 70 * MEGABYTE


def test_deterministic_kernels_and_full_float32_are_enabled_only_during_a_gpu_run():
    with devices.use_reproducible_kernels(torch.device("cpu")):
        assert not torch.are_deterministic_algorithms_enabled()
    with devices.use_reproducible_kernels(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert not torch.utils.deterministic.fill_uninitialized_memory
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_run_uses_the_highest_matmul_precision_and_restores_the_previous_one():
    torch.set_float32_matmul_precision("high")
    try:
        with devices.use_reproducible_kernels(torch.device("cpu")):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
