"""Class-incremental CIFAR-100: ten tasks of ten classes, evaluated over all classes seen so far."""

from pathlib import Path
from types import MappingProxyType

from clbench.data.benchmark import Benchmark
from clbench.data.sources.torchvision.tasks import build_torchvision_benchmark

#: The setting `class_groups` splits this single task into the tasks of a run.
TASKS = ("cifar100",)
DATA_SETS = TASKS
DEFAULTS = MappingProxyType({"class_groups": 10, "labels": "seen", "augment": "crop"})
FULL_FINE_TUNING = MappingProxyType({"lr": 1e-5})


def load(data: Path | None) -> Benchmark:
    return build_torchvision_benchmark(data, TASKS, orders={})
