"""The notes on data splits and dropped rows that a command prints before training."""

from clbench.data.benchmark import Benchmark
from clbench.data.selection import Selection

_BY_HASH = "80/10/10 by a hash of each image's file name"
#: The description of each value of `Benchmark.split`. Other values are printed verbatim.
_SPLIT_DESCRIPTIONS = {
    "hash": _BY_HASH,
    "table": "by the table's split column",
    "table+hash": f"by the table's split column, and otherwise {_BY_HASH}",
    "released": "by the authors' split file",
    "released+hash": f"by the authors' split file, and otherwise {_BY_HASH}",
    "folders": "by its split directories",
    "stratified": "80/10/10 within each class, by a hash of each image's file name",
    "files": "by the names of its Parquet files",
    "mtil": "as in MTIL, with a tenth of the training images for validation unless hold_out=false",
    "drawn": "as generated",
}


def describe_data(name: str, benchmark: Benchmark, selection: Selection) -> list[str]:
    """Returns notes on the split, the evaluation-only tasks, the wild sample and the dropped rows."""
    split_description = _SPLIT_DESCRIPTIONS.get(benchmark.split, f"by the rule '{benchmark.split}'")
    notes = [f"{name} is split {split_description}."]
    eval_only_tasks = [task.name for task in selection.tasks if not task.is_learned]
    if eval_only_tasks:
        notes.append(f"{name}: tasks without training rows are only evaluated: {', '.join(eval_only_tasks)}.")
    if selection.wild_source_row_count is not None:
        notes.append(
            f"{name}: the wild source has {selection.wild_source_row_count:,} rows, of which only a fixed sample is "
            "checked and used. Its size is wild.size, or by default the number of rows that the run samples."
        )
    for reason, count in selection.dropped_rows.items():
        notes.append(f"{name}: left out {count:,} {'row' if count == 1 else 'rows'} {reason}.")
    return notes
