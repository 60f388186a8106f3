"""Seven concepts of VL-CheckList, from Visual Genome's labels."""

from pathlib import Path

from clbench.data.benchmark import Benchmark
from clbench.data.sources.vl_checklist import read_benchmark

FILES = {
    "state": ["Attribute/vg/state"],
    "action": ["Attribute/vg/action"],
    "size": ["Attribute/vg/size"],
    "spatial": ["Relation/vg/spatial"],
    "material": ["Attribute/vg/material"],
    "relation-action": ["Relation/vg/action"],
    "color": ["Attribute/vg/color"],
}
TASKS = tuple(FILES)


def load(data: Path | None) -> Benchmark:
    return read_benchmark(data, FILES)
