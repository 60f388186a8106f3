"""Device selection, kernel settings and timing."""

import os
import platform
import subprocess
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch.utils import deterministic

from clbench.errors import UserError
from clbench.utils.processes import NVML_CHECK_VARIABLE
from clbench.utils.resource_limits import get_available_core_count

MAX_DEFAULT_WORKERS = 12
LIBRARIES = (
    "clbench",
    "torch",
    "torchvision",
    "transformers",
    "tokenizers",
    "peft",
    "avalanche-lib",
    "numpy",
    "pillow",
)
#: The environment variable that `--slurm` sets in a job that requested a GPU.
NEEDS_GPU_VARIABLE = "CLBENCH_NEEDS_GPU"
#: The values of CUDA_VISIBLE_DEVICES that hide every GPU. The last is Slurm's.
NO_VISIBLE_GPU_VALUES = ("", "-1", "NoDevFiles")


def choose_device(name: str | None) -> torch.device:
    """Returns the device `name`. If `name` is None, returns the accelerator if there is one, otherwise the CPU.

    Unless `name` is "cpu", raises UserError if a GPU is present or expected but unusable. This initializes the CUDA
    driver, so a process that forks runs must call it only in a child.
    """
    os.environ.pop(NVML_CHECK_VARIABLE, None)  # NVML also lists a GPU whose driver is too old for torch
    if name == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None and (gpu_description := _describe_expected_gpu()):
        raise UserError(
            f"{gpu_description}, but torch cannot use it. {_diagnose_cuda_failure()} To train on the CPU anyway, set "
            "device=cpu."
        )
    if name is None:
        return accelerator or torch.device("cpu")

    available_names = ["cpu"]
    if accelerator is not None:
        available_names.append(accelerator.type)
        available_names += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    if name not in available_names:
        raise UserError(f"Setting device={name}: this machine has only {', '.join(available_names)}.")
    return torch.device(name)


def _describe_expected_gpu() -> str | None:
    """Returns a description of why this process is expected to have a GPU, or None."""
    if os.environ.get(NEEDS_GPU_VARIABLE):
        return "This job requested a GPU"
    has_slurm_gpu = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS")  # "0" is the first GPU
    if has_slurm_gpu or os.environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0"):
        return "Slurm allocated a GPU to this job"
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices in NO_VISIBLE_GPU_VALUES:
        return None
    if visible_devices is not None:
        return f"CUDA_VISIBLE_DEVICES={visible_devices} gives this process a GPU"
    # torch counts GPUs through NVML, which works even if CUDA fails to initialize.
    if torch.cuda.device_count() > 0 or _is_gpu_listed_by_driver():
        return "This machine has a GPU"
    return None


@cache
def _is_gpu_listed_by_driver() -> bool:
    try:
        result = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    # After a driver update, nvidia-smi lists no GPU until the machine is rebooted.
    return result.stdout.startswith("GPU") or "version mismatch" in result.stdout + result.stderr


def _diagnose_cuda_failure() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it."
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        reason = str(error).strip().rstrip(".")
    else:
        reason = "it finds no device"
    return (
        f"torch {torch.__version__} reports: {reason}. Check nvidia-smi, and then update the driver or install a "
        "compatible build of torch."
    )


def describe_hardware(device: torch.device) -> str:
    """Returns the GPU's name, or the processor's name with the thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    if device.type != "cpu":
        return f"{processor}, {device.type}"
    thread_count = torch.get_num_threads()
    return f"{processor}, 1 thread" if thread_count == 1 else f"{processor}, {thread_count} threads"


def format_device_message(device: torch.device, precision: str, thread_count: int | None) -> str:
    with use_thread_count(thread_count):
        return f"Device: {device} ({describe_hardware(device)}). Precision: {precision}."


@cache
def get_library_versions() -> dict[str, str]:
    """Returns the versions of Python and of the libraries that can change a run's numerical results."""
    return {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}


def get_default_precision(device: torch.device) -> str:
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if is_native else "float32"


def get_default_worker_count(device: torch.device) -> int:
    """Returns the number of data loader workers. On a CPU, workers would compete with the model for cores."""
    if device.type == "cpu":
        return 0
    return min(MAX_DEFAULT_WORKERS, get_available_core_count() - 1)


@contextmanager
def use_thread_count(thread_count: int | None) -> Iterator[None]:
    """Sets torch's intra-op thread count within the block. None leaves it unchanged."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def use_reproducible_kernels(device: torch.device) -> Iterator[None]:
    """Disables TF32 and enables deterministic CUDA kernels within the block, overriding the caller's settings."""
    with _disable_tf32(), _use_deterministic_algorithms() if device.type == "cuda" else nullcontext():
        yield


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disables TF32, which rounds float32 inputs to 10 mantissa bits and is torch's default for convolutions."""
    # Reading the legacy flags raises once the new ones are set, whereas setting the legacy flags updates both.
    was_matmul_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    was_cudnn_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("high" if was_matmul_tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = was_cudnn_tf32


@contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    """Enables torch's deterministic algorithms within the block, but keeps the fused attention kernels.

    With `warn_only`, operations without a deterministic kernel still run, including attention's fused backward pass.
    """
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    previous_fill_setting = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*[dD]eterministic")
        torch.use_deterministic_algorithms(True, warn_only=True)
        # Filling would launch a kernel for every allocation.
        deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)
            deterministic.fill_uninitialized_memory = previous_fill_setting  # type: ignore[attr-defined]


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if precision == "bfloat16" else nullcontext()


def get_synchronized_time(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class Timer:
    """Measures laps of work on `device`. The last entry of `laps` is updated when the timer is paused."""

    rebuilt = ("device", "_start_time")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.laps: list[float] = []

    def start_lap(self) -> None:
        self.laps.append(0.0)
        self.discard_elapsed()

    def discard_elapsed(self) -> None:
        """Discards the time that has elapsed since the last pause."""
        self._start_time = get_synchronized_time(self.device)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Excludes the duration of the block from the current lap."""
        self.laps[-1] += get_synchronized_time(self.device) - self._start_time
        yield
        self.discard_elapsed()
