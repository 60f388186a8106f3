"""`clbench doctor`: checks that this machine can train, and recommends changes."""

import platform
import subprocess
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from clbench.errors import UserError
from clbench.planning.method import parse_method
from clbench.tools.smoke_test import SmokeTestRunner, compute_max_relative_difference, make_runnable_method
from clbench.tools.speed.measure import GIGA, measure_images_per_second
from clbench.tools.speed.random_models import build_paper_size_blip
from clbench.tools.speed.workload import StepConfig, Workload
from clbench.training.activation_checkpointing import get_free_bytes
from clbench.training.plugin_validation.probes import Interrupter
from clbench.utils import registry
from clbench.utils.console import stderr_console
from clbench.utils.devices import (
    choose_device,
    describe_hardware,
    get_default_precision,
    get_default_worker_count,
    get_library_versions,
    use_reproducible_kernels,
)
from clbench.utils.resource_limits import get_available_core_count, get_available_host_memory

#: The maximum relative difference between a device's losses and the CPU's in float32.
LOSS_TOLERANCE = 0.05
#: The device memory that the paper's largest runs need with gradient checkpointing.
PAPER_PEAK_GB = 15
RESUME_CHECK_METHOD = "zaf"


@dataclass
class Diagnosis:
    """The result of `clbench doctor`. The field names are the keys of its JSON output."""

    system: str
    versions: dict[str, str]
    device: str
    hardware: str
    driver: str | None
    precision: str
    cores: int
    workers: int
    free_device_gb: float
    free_host_gb: float
    #: The preprocessing throughput of one core.
    images_a_second: float
    #: For each method: its `state` (ok, skipped or failed), its `difference` from the CPU, and any `cause`.
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    resumes: bool = False
    #: `faults` are errors that stop training or corrupt its results. `advice` concerns only speed and memory.
    faults: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)


def diagnose(device_name: str | None) -> dict[str, Any]:
    """Returns a Diagnosis, as a dict, of `device_name` or of the default device."""
    errors = []
    try:
        device = choose_device(device_name)
    except UserError as error:
        if device_name is not None:
            raise
        errors.append(str(error))
        device = torch.device("cpu")

    diagnosis = replace(_describe_machine(device), faults=errors)
    runner = SmokeTestRunner()
    stderr_console.print(f"Running a few steps of every method on {device}.")
    for name in registry.find_installed_plugins("method"):
        _check_method(diagnosis, runner, name)
    _check_resuming(diagnosis, runner)
    _add_hardware_advice(diagnosis)
    if device.type != "cpu":
        _check_step_throughput(diagnosis, device)
    return asdict(diagnosis)


def format_diagnosis(fields: dict[str, Any]) -> str:
    diagnosis = Diagnosis(**fields)
    device = f"{diagnosis.device} ({diagnosis.hardware})"
    if diagnosis.driver is not None:
        device += f", driver {diagnosis.driver}"
    memory = f"{diagnosis.free_device_gb:.1f} GB for the device, {diagnosis.free_host_gb:.1f} GB on the host"
    lines = {
        "System": f"{diagnosis.system}, Python {diagnosis.versions['python']}, torch {diagnosis.versions['torch']}",
        "Device": device,
        "Precision": diagnosis.precision,
        "Free memory": memory,
        "Input": f"{diagnosis.images_a_second:.0f} images/s per core, {diagnosis.workers} data loader workers",
        "Methods": _format_methods(diagnosis.methods),
        "Resuming": "works" if diagnosis.resumes else "FAILS",
    }
    text = [f"{label + ':':13}{line}" for label, line in lines.items()]
    for name, result in diagnosis.methods.items():
        if result["state"] == "skipped":
            text.append(f"Skipped {name}: {result['cause']}")
    text += [f"Advice: {advice}" for advice in diagnosis.advice]
    text += [f"ERROR: {error}" for error in diagnosis.faults]
    if not diagnosis.faults:
        text.append("No errors found.")
    return "\n".join(text)


def _format_methods(methods: dict[str, dict[str, Any]]) -> str:
    passed = [result for result in methods.values() if result["state"] == "ok"]
    line = f"{len(passed)} of {len(methods)} ran on two tasks, with augmentation"
    differences = [result["difference"] for result in passed if result["difference"] is not None]
    if differences:
        line += f"; their losses are within {max(differences):.2%} of the CPU's"
    return line


def _describe_machine(device: torch.device) -> Diagnosis:
    return Diagnosis(
        system=platform.platform(terse=True),
        versions=get_library_versions(),
        device=str(device),
        hardware=describe_hardware(device),
        driver=_get_driver_version() if device.type == "cuda" else None,
        precision=get_default_precision(device),
        cores=get_available_core_count(),
        workers=get_default_worker_count(device),
        free_device_gb=get_free_bytes(device) / GIGA,
        free_host_gb=get_available_host_memory() / GIGA,
        images_a_second=measure_images_per_second(),
    )


def _get_driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout.partition("\n")[0].strip() or None


def _check_method(diagnosis: Diagnosis, runner: SmokeTestRunner, name: str) -> None:
    """Runs the method `name` on the device, and compares its losses with the CPU's in float32."""
    difference = None
    try:
        method = make_runnable_method(name)
        losses = runner.compute_losses(method, {"device": diagnosis.device, "precision": diagnosis.precision})
        if (diagnosis.device, diagnosis.precision) != ("cpu", "float32"):
            cpu_losses = runner.compute_losses(method, {"device": "cpu", "precision": "float32"})
            difference = compute_max_relative_difference(losses, cpu_losses)
    except UserError as error:
        diagnosis.methods[name] = {"state": "skipped", "difference": None, "cause": str(error)}
        return
    except Exception as error:  # Report any exception, and continue with the other methods.
        error_message = _format_error(error)
    else:
        if difference is None or difference <= LOSS_TOLERANCE:
            diagnosis.methods[name] = {"state": "ok", "difference": difference, "cause": None}
            return
        error_message = f"its losses differ from the CPU's by {difference:.0%}. Try it with precision=float32."
    diagnosis.methods[name] = {"state": "failed", "difference": difference, "cause": error_message}
    diagnosis.faults.append(f"{name} fails on {diagnosis.device}: {error_message}")


def _check_resuming(diagnosis: Diagnosis, runner: SmokeTestRunner) -> None:
    """Compares a run that is interrupted in every epoch with an uninterrupted one that uses data loader workers."""
    values = {"device": diagnosis.device, "precision": diagnosis.precision, "epochs": 2}
    try:
        expected_losses = runner.compute_losses(RESUME_CHECK_METHOD, values | {"workers": diagnosis.workers})
        resumed_losses = runner.compute_losses(RESUME_CHECK_METHOD, values, [Interrupter()])
        difference = compute_max_relative_difference(resumed_losses, expected_losses)
    except Exception as error:  # as in `_check_method`
        diagnosis.faults.append(f"Resuming, or workers={diagnosis.workers}, fails: {_format_error(error)}")
        return
    # GPU kernels may be nondeterministic.
    diagnosis.resumes = difference <= (0 if diagnosis.device == "cpu" else LOSS_TOLERANCE / 10)
    if not diagnosis.resumes:
        diagnosis.faults.append(f"A resumed run's losses differ from an uninterrupted run's by {difference:.2%}.")


def _add_hardware_advice(diagnosis: Diagnosis) -> None:
    if diagnosis.device == "cpu":
        diagnosis.advice.append("A CPU suffices for the demo, the tests and small models. The paper's runs need a GPU.")
    elif diagnosis.precision == "float32":
        diagnosis.advice.append("This device does not support bfloat16. One that does would be several times faster.")
    if diagnosis.free_device_gb < PAPER_PEAK_GB:
        diagnosis.advice.append(
            f"The paper's largest runs need {PAPER_PEAK_GB} GB. Free some memory, or lower their batch_size."
        )


def _check_step_throughput(diagnosis: Diagnosis, device: torch.device) -> None:
    """Times a LoRA step of the paper's BLIP, and adds advice if it is out of memory or faster than data loading."""
    config = StepConfig(build_paper_size_blip(), parse_method("lora"), {"precision": diagnosis.precision}, device)
    try:
        workload = Workload(config)
        with use_reproducible_kernels(device):
            device_throughput = 1 / min(workload.measure_seconds_per_sample() for _ in range(3))
    except torch.OutOfMemoryError:
        diagnosis.advice.append("A step at the paper's model size runs out of device memory. Lower batch_size.")
        return
    loader_throughput = max(diagnosis.workers, 1) * diagnosis.images_a_second
    if loader_throughput < device_throughput:
        diagnosis.advice.append(
            f"Data loading is the bottleneck: the device consumes {device_throughput:.0f} images/s, but "
            f"workers={diagnosis.workers} supplies {loader_throughput:.0f}. Allocate more cores and raise workers."
        )


def _format_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
