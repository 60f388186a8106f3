"""Wraps samples in Avalanche streams. Images are loaded only when a batch is collated."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.task_aware import with_task_labels
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute

from clbench.data.benchmark import Sample
from clbench.data.loading.collation import Collator
from clbench.data.selection import Task


def make_train_stream(stages: list[list[Sample]], collator: Collator) -> Any:
    """Returns a stream for clbench's strategy, with one experience per stage."""
    datasets = [AvalancheDataset([samples], collate_fn=collator.collate_labeled) for samples in stages]
    return benchmark_from_datasets(train=datasets).train_stream


def make_scenario(tasks: list[Task], collator: Collator) -> Any:
    """Returns a benchmark with a train and a test stream, for Avalanche's strategies."""
    train = [_make_dataset(task.train, collator) for task in tasks if task.is_learned]
    test = [_make_dataset(task.evaluation, replace(collator, augment="none")) for task in tasks]
    return with_task_labels(benchmark_from_datasets(train=train, test=test))


def _make_dataset(samples: list[Sample], collator: Collator) -> Any:
    """Avalanche's data loaders use a dataset's `collate_fn` only if it has task labels."""
    task_labels = DataAttribute([0] * len(samples), "targets_task_labels")
    return AvalancheDataset(
        [samples], data_attributes=[task_labels], collate_fn=partial(_collate_with_task_labels, collator)
    )


def _collate_with_task_labels(collator: Collator, samples: list[Sample]) -> list[Any]:
    """All task labels are zero, because the task identity is unknown at test time."""
    batch, labels = collator.collate_labeled(samples)
    return [batch, labels, torch.zeros_like(labels)]
