"""Eleven classification datasets in sequence, with the training recipe of ZSCL (Zheng et al., ICCV 2023)."""

from pathlib import Path
from types import MappingProxyType

from clbench.data.benchmark import Benchmark
from clbench.data.sources.torchvision.tasks import build_torchvision_benchmark

# fmt: off
ORDERS = {
    "order1": (
        "aircraft", "caltech101", "cifar100", "dtd", "eurosat", "flowers", "food", "mnist", "pets", "cars", "sun397",
    ),
    "order2": (
        "cars", "food", "mnist", "pets", "flowers", "sun397", "aircraft", "caltech101", "dtd", "eurosat", "cifar100",
    ),
}
# fmt: on
TASKS = ORDERS["order1"]
DATA_SETS = TASKS
DEFAULTS = MappingProxyType(
    {
        "steps": 1000,
        "closing_step": True,
        "warmup_steps": 100,
        "batch_size": 64,
        "label_smoothing": 0.2,
        "weight_decay": 0,
        "augment": "crop",
        "first_batch_factor": 1,
        "drop_last": False,
        "teacher_dropout": False,
        "distill.form": "zscl",
        "reference-distill.form": "zscl",
        "weight-ensemble.every": 100,
        "weight-ensemble.pull": 1.0,
        "weight-ensemble.counts_from_zero": True,
    }
)
FULL_FINE_TUNING = MappingProxyType({"lr": 1e-5, "task_lr.aircraft": 5e-5, "task_lr.mnist": 5e-5})


def load(data: Path | None) -> Benchmark:
    return build_torchvision_benchmark(data, TASKS, ORDERS)
