"""MTIL without CIFAR-100, with 16 shots, evaluated over the classes of all tasks (Xu et al., NeurIPS 2024)."""

from pathlib import Path
from types import MappingProxyType

from clbench.data.benchmark import Benchmark
from clbench.data.classes import DEFAULT_TEMPLATE
from clbench.data.sources.torchvision.tasks import build_torchvision_benchmark

from . import mtil


def _exclude_cifar100(tasks: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(task for task in tasks if task != "cifar100")


ORDERS = {name: _exclude_cifar100(order) for name, order in mtil.ORDERS.items()}
TASKS = ORDERS["order1"]
DATA_SETS = TASKS
DEFAULTS = MappingProxyType(mtil.DEFAULTS | {"shots": 16, "labels": "all"})
FULL_FINE_TUNING = mtil.FULL_FINE_TUNING


def load(data: Path | None) -> Benchmark:
    return build_torchvision_benchmark(data, TASKS, ORDERS, templates=(DEFAULT_TEMPLATE,))
