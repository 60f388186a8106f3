"""Measures the FLOPs, memory and step time of each method and implementation, and the preprocessing throughput."""

import gc
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image

from clbench.data.images import ImageFolder
from clbench.data.images.augmentation import apply_crop_and_flip
from clbench.errors import RunError
from clbench.models.blip.model import Architecture
from clbench.settings import make_settings
from clbench.tools.speed.counting import OperationCounter
from clbench.tools.speed.fake_tensors import FakeCpuTensorMode
from clbench.tools.speed.options import EVAL_METHOD, SpeedOptions, build_step_configs, override_values
from clbench.tools.speed.workload import StepConfig, Workload
from clbench.utils.devices import describe_hardware, use_reproducible_kernels, use_thread_count

GIGA = 1e9
PHOTOGRAPH_SIZE = (800, 600)


class _OutOfMemoryError(Exception):
    """Its argument is the index of the StepConfig that ran out of device memory."""


def measure_methods(options: SpeedOptions) -> Iterator[list[dict[str, Any]]]:
    """Yields each method's rows of `speed.csv`."""
    round_count = 0 if options.flops_only else options.rounds
    for named_configs in build_step_configs(options):
        configs = [config for _, config in named_configs]
        with use_thread_count(make_settings(configs[0].values).threads), use_reproducible_kernels(configs[0].device):
            measurements = _measure_with_oom_retry(configs, round_count)
        rows = []
        for (implementation, config), measurement in zip(named_configs, measurements, strict=True):
            names = {"method": _get_method_name(config), "implementation": implementation, "backbone": options.backbone}
            rows.append(names | measurement)
        yield rows


def profile_step(config: StepConfig) -> dict[str, Any]:
    """Returns the `speed.csv` columns of one step, except for timings. On a CPU it runs on fake tensors."""
    device = config.device
    tensor_mode = FakeCpuTensorMode() if device.type == "cpu" else nullcontext()
    eager = torch.compiler.set_stance("force_eager") if make_settings(config.values).compile else nullcontext()
    with eager, tensor_mode, OperationCounter(device) as counter:
        workload = Workload(replace(config, steps_per_round=1))
        # Skip the first step, which allocates the optimizer state and caches a teacher's caption embeddings.
        workload.run_round()
        counter.reset()
        workload.run_round()
        counts = {
            "gflop_per_triplet": counter.flops / workload.samples_per_round / GIGA,
            "gflop_per_step": counter.flops / GIGA,
            "gb_moved": counter.moved_bytes / GIGA,
            "operations": counter.operation_count,
            "peak_gb": counter.peak_bytes / GIGA,
        }
        return counts | _count_parameters(workload) | _get_conditions(workload)


def _measure_with_oom_retry(configs: list[StepConfig], round_count: int) -> list[dict[str, Any]]:
    """Returns a row for each of `configs`, halving the `batch_size` of any that runs out of memory."""
    configs = list(configs)
    counts: dict[int, dict[str, Any]] = {}
    while True:
        try:
            for index, config in enumerate(configs):
                if index not in counts:
                    if config.device.type != "cpu":  # On a CPU, the tensors are fake and use no memory.
                        _free_previous_models()
                    with _attribute_oom_to(index):
                        counts[index] = profile_step(config)
            rows = [counts[index] for index in range(len(configs))]
            return _add_timings(configs, rows, round_count) if round_count else rows
        except _OutOfMemoryError as error:
            (index,) = error.args
        config = configs[index]
        batch_size = make_settings(config.values).batch_size // 2
        if batch_size == 0:
            raise RunError(
                f"{_get_method_name(config)} ran out of device memory at batch_size=1. Pass one --implementation."
            )
        configs[index] = override_values(config, batch_size=batch_size)
        counts.pop(index, None)


def _add_timings(configs: list[StepConfig], rows: list[dict[str, Any]], round_count: int) -> list[dict[str, Any]]:
    """Returns `rows` with the median, minimum and maximum time per sample over `round_count` rounds."""
    _free_previous_models()
    workloads = []
    for index, config in enumerate(configs):
        with _attribute_oom_to(index):
            # Time the step with the same gradient checkpointing as when it was counted.
            workloads.append(Workload(override_values(config, recompute=rows[index]["recompute"])))
            workloads[index].run_round()  # warm-up
    # Interleaving the rounds exposes all workloads to the same background load.
    seconds: list[list[float]] = [[] for _ in configs]
    for _ in range(round_count):
        for index, workload in enumerate(workloads):
            with _attribute_oom_to(index):
                seconds[index].append(workload.measure_seconds_per_sample())
    return [
        row | {"seconds_per_triplet": statistics.median(times), "fastest": min(times), "slowest": max(times)}
        for row, times in zip(rows, seconds, strict=True)
    ]


def _free_previous_models() -> None:
    gc.collect()  # A reference cycle between a strategy and its data loader keeps the model alive.


@contextmanager
def _attribute_oom_to(index: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise _OutOfMemoryError(index) from None


def _count_parameters(workload: Workload) -> dict[str, int]:
    pretrained = dict(workload.config.pretrained.named_parameters())
    stored_count = _count_elements(pretrained.values())
    trainable_count = 0
    if workload.strategy is not None:
        final_weights = workload.strategy.learner.final_weights()
        stored_count += _count_elements(value for name, value in final_weights.items() if name not in pretrained)
        trainable_count = _count_elements(workload.strategy.model.parameters())
    return {"stored_parameters": stored_count, "trainable_parameters": trainable_count}


def _get_conditions(workload: Workload) -> dict[str, Any]:
    return {
        "task": workload.measured_task,
        "device": workload.config.device.type,
        "precision": workload.settings.precision,
        "batch_size": workload.settings.batch_size,
        "tokens": workload.batch.tokens.shape[-1],
        "recompute": workload.model.gradient_checkpointing,
        "compile": workload.settings.compile,
        "objective": workload.objective.name,
        "hardware": describe_hardware(workload.config.device),
    }


def _get_method_name(config: StepConfig) -> str:
    return EVAL_METHOD if config.method is None else config.method.name


def _count_elements(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def measure_images_per_second(image_count: int = 50) -> float:
    """Returns the throughput of one data loader worker, which decodes, crops and resizes JPEGs."""
    with TemporaryDirectory() as directory:
        # Upsampled noise has about the compression ratio of a photograph.
        bands = [Image.effect_noise((200, 150), 64).resize(PHOTOGRAPH_SIZE) for _ in "RGB"]
        Image.merge("RGB", bands).save(Path(directory, "photograph.jpg"))
        start = time.process_time()
        for _ in range(image_count):
            photograph = ImageFolder(Path(directory)).open("photograph.jpg")
            apply_crop_and_flip(photograph, Architecture.image_size, allow_flip=True)
        return image_count / (time.process_time() - start)
