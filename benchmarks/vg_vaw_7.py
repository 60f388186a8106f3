"""The seven concepts of vg-7, each pooled with its triplets from vaw-5."""

from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.sources.vl_checklist import read_benchmark

from . import vaw_5, vg_7

TASKS = vg_7.TASKS
FILES = {task: vg_7.FILES[task] + vaw_5.FILES.get(task, []) for task in TASKS}


def load(data: Path | None) -> Benchmark:
    return read_benchmark(data, FILES)
