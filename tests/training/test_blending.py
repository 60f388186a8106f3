"""Streams with no task boundaries."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import clbench
from clbench.data.triplets import Triplet
from clbench.data.wild.selection import WildData
from clbench.settings import make_settings
from clbench.testing import check_plugin
from clbench.training.blending import blend_tasks
from clbench.training.lr_schedule import LRSchedule
from clbench.training.sampler import TrainBatchSampler

TASKS = [[Triplet(f"{task}/{index}", "a", "b") for index in range(size)] for task, size in enumerate([100, 300, 200])]


def make_blended_stream(**values):
    settings = make_settings({"epochs": 10, "batch_size": 10, **values})
    return blend_tasks(TASKS, TrainBatchSampler(settings, 0, WildData(TASKS, None)))


def test_every_sample_occurs_once_per_epoch_and_consecutive_tasks_overlap():
    (warmup, remainder), sampler = make_blended_stream(blend=0.5)
    assert Counter(warmup + remainder) == {sample: 10 for task in TASKS for sample in task}
    assert (len(warmup), sampler.steps_per_epoch, sampler.task_end_steps) == (500, 20, [100, 400, 600])
    task_indices = np.array([int(sample.image[0]) for sample in warmup + remainder])
    fractions = task_indices[3000:5000].reshape(10, 200).mean(1) - 1
    assert fractions[0] == 0 < fractions[3] < fractions[4] < fractions[5] < fractions[6] < fractions[9] == 1
    (warmup, remainder), _ = make_blended_stream(blend=0)
    assert [int(sample.image[0]) for sample in warmup + remainder] == [0] * 1000 + [1] * 3000 + [2] * 2000


def test_stream_is_sampled_in_order_with_a_constant_learning_rate_and_the_current_tasks_wild_data():
    (_, remainder), sampler = make_blended_stream(blend=0.5, blend_warmup=7, blend_period=50)
    batch_sizes = sampler.get_batch_sizes(1, len(remainder), False)
    assert [len(sizes) for sizes in batch_sizes] == [50] * 11 + [43]
    epochs = [sampler.sample_task_batches(remainder, sizes, 1, epoch) for epoch, sizes in enumerate(batch_sizes)]
    assert [sample for batches in epochs for batch in batches for sample in batch] == remainder
    lr_schedule = LRSchedule(sampler.settings)
    assert {lr_schedule.get_learning_rate(1, epoch, 50 * epoch) for epoch in range(12)} == {sampler.settings.lr}
    assert [{sample.image[0] for sample in sampler.get_wild_samples(1, epoch)} for epoch in (0, 11)] == [{"0"}, {"2"}]


def test_four_methods_run_and_are_evaluated_at_the_same_points(quick_run, tmp_path):
    runs = quick_run(["lora", "continual-ft", "ema-lora", "zaf"], set={"blend": 0.5})
    assert list(runs.steps) == [18] * 4
    assert runs[["faa", "caa", "ffm"]].notna().all(axis=None)
    assert len({(tmp_path / "out" / run / "scores.csv").read_bytes() for run in runs.run}) == 4
    losses = pd.read_csv(tmp_path / "out" / runs.run[3] / "losses.csv")
    assert list(losses.antidote.notna()) == [False] * 3 + [True] * 15


def test_blended_stream_resumes():
    check_plugin("antidote", learner="ema-lora", set={"blend": 0.5, "blend_period": 4})


@pytest.mark.parametrize(
    "method", ["layered-lora", "joint", "lwf", "lora+antidote", "zscl", "lora+ewc", "lora+replay", "magmax"]
)
def test_methods_that_need_boundaries_are_rejected(quick_run, method):
    with pytest.raises(clbench.UserError, match="needs task boundaries"):
        quick_run(method, set={"blend": 0.5})
