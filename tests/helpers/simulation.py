"""Writes run directories with synthetic scores, for testing reports without training."""

import numpy as np
import pandas as pd

from clbench.results import store
from clbench.results.record import RunRecord
from clbench.settings import PROTOCOLS, flatten, make_settings
from clbench.utils.digests import compute_json_digest

#: The evaluated rows per task. Each image has two rows.
SAMPLES_PER_TASK = 100


def write_run(
    output_directory,
    method="lora",
    seed=0,
    mean_accuracy=70,
    changed=None,
    task_names=("a", "b", "c", "d"),
    held_out=0,
    **fields,
):
    """Writes a run with about `mean_accuracy` percent in every cell, and returns its run directory.

    The last `held_out` tasks are only evaluated. `fields` override the record's, and `data` is the data fingerprint.
    """
    protocol = fields.setdefault("protocol", "fair")
    data = fields.pop("data", "data")
    settings = flatten(make_settings(PROTOCOLS[protocol])) | (changed or {})
    name = f"{method}_{compute_json_digest([method, seed, settings, data, fields])[:10]}"
    learned_count = len(task_names) - held_out
    is_sequential = fields.get("sequential", method != "joint")
    rows = range(learned_count + 1) if is_sequential else (0, learned_count)
    is_matching = fields.get("objective", "matching") == "matching"
    key_column = "triplet" if is_matching else "sample"

    generator = np.random.default_rng(int(name[-10:], 16))
    is_correct = generator.random((len(rows), len(task_names), SAMPLES_PER_TASK, 2)) < mean_accuracy / 100
    if not is_matching:
        is_correct = is_correct[..., :1]
    tasks = range(1, len(task_names) + 1)
    scores = _build_index_frame({"after_task": rows, "task": tasks, key_column: range(SAMPLES_PER_TASK)})
    if is_matching:
        scores["positive_score"] = np.where(is_correct[..., 0], 1, -1).ravel()
        scores["negative_score"] = np.where(is_correct[..., 1], -1, 1).ravel()
    scores["right"] = is_correct.mean(-1).ravel()
    samples = _build_index_frame({"task": tasks, key_column: range(SAMPLES_PER_TASK)})
    samples["image"] = [f"{number // 2}.jpg" for number in samples[key_column]]

    cells = []
    for position, after_task in enumerate(rows):
        for task, task_correct in enumerate(is_correct[position]):
            cell = {"after_task": after_task, "task": task + 1, "task_name": task_names[task], "n": SAMPLES_PER_TASK}
            cell["accuracy"] = 100 * task_correct.sum() / task_correct.size
            if is_matching:
                cell["pairwise_accuracy"] = 100 * task_correct.all(-1).sum() / SAMPLES_PER_TASK
            cells.append(cell)

    record = {
        "run": name,
        "benchmark": "scenes",
        "backbone": "tiny",
        "method": method,
        "references": dict.fromkeys(["benchmark", "backbone", "method"], ""),
        "label": method,
        "seed": seed,
        "settings": settings,
        "changed": list(changed or {}),
        "numerics": 2,
        "objective": "matching",
        "samples_file": f"{key_column}s.csv",
        "sequential": is_sequential,
        "stores_data": False,
        "head": "new",
        "split": "hash",
        "cleans_captions": True,
        "samples": 5,
        "tasks": [
            {
                "name": task,
                "train": SAMPLES_PER_TASK,
                "evaluation": SAMPLES_PER_TASK,
                "is_learned": position < learned_count,
            }
            for position, task in enumerate(task_names)
        ],
        "wild_rows": None,
        "dropped_rows": {},
        "skipped_names": [],
        "fingerprints": {"data": data, "wild": None, "weights": "weights", "method": method},
        "versions": {"clbench": "0.1.0"},
        "device": "cpu",
        "hardware": "one CPU",
        "trainable_parameters": 1000,
        "planned_steps": 10,
        "steps": 10,
        "train_seconds": [36.0],
        "eval_seconds": [1.0],
        "accuracy": cells,
    }
    losses = pd.DataFrame({"stage": 1, "epoch": 1, "step": range(1, 11)})
    store.write_run(
        output_directory / name, RunRecord.model_validate(record | fields), samples, scores, losses, b"fake weights"
    )
    return output_directory / name


def _build_index_frame(ranges):
    """Returns the Cartesian product of `ranges`, with one column per key."""
    return pd.MultiIndex.from_product(list(ranges.values()), names=list(ranges)).to_frame(index=False)
