"""Five attribute concepts of VL-CheckList, from VAW's labels."""

from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.sources.vl_checklist import read_benchmark

TASKS = ("state", "action", "size", "material", "color")
FILES = {task: [f"Attribute/vaw/{task}"] for task in TASKS}


def load(data: Path | None) -> Benchmark:
    return read_benchmark(data, FILES)
