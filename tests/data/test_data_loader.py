"""Data loader workers persist for a whole run, need no shared memory, and don't change the batches."""

import multiprocessing
import os
import pickle
import select
from collections import Counter
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

import clbench
from clbench.data.images import ImageArrays
from clbench.data.loading import worker_pool
from clbench.data.loading.batch_ipc import SerializedBatch
from clbench.data.loading.data_loader import PooledDataLoader
from clbench.data.triplets import Triplet
from clbench.execution.verification import MAX_IMAGE_COUNT
from clbench.objectives.matching.objective import TripletCollator
from support import make_small_blip

IMAGES = {str(seed): np.random.default_rng(seed).integers(256, size=(90, 70, 3), dtype="uint8") for seed in (1, 2)}
BATCHES = [[Triplet("1", "red cat", "blue cat"), Triplet("2", "wet dog", "dry")]] * 7
LOGGING_BENCHMARK_SOURCE = """
import os
from dataclasses import replace
from clbench.data.images import ImageArrays
from clbench_benchmarks import scenes

class LoggingImageStore(ImageArrays):
    def open(self, name):
        with open("readers", "a") as file:
            print(os.getpid(), file=file)
        return super().open(name)

def load(data):
    benchmark = scenes.load()
    return replace(benchmark, images=LoggingImageStore(benchmark.images.arrays))
"""
DATALOADER_PLUGIN_SOURCE = """
from pathlib import Path
from avalanche.core import SupervisedPlugin
from torch.utils.data import DataLoader
from clbench_benchmarks import scenes

def sum_values(values):
    return sum(values)

class DataLoaderPlugin(SupervisedPlugin):
    def before_training_exp(self, strategy, **kwargs):
        sums = list(DataLoader([1, 2, 3, 4], batch_size=2, num_workers=1, collate_fn=sum_values))
        Path("sums").write_text(str(sums))

def load(data):
    assert list(DataLoader([1, 2], batch_size=2, num_workers=1, collate_fn=sum_values)) == [3]
    return scenes.load()
"""


@pytest.fixture
def collator():
    return TripletCollator(ImageArrays(IMAGES), make_small_blip().tokenizer, image_size=128, augment="crop")


@pytest.fixture
def loader(collator):
    with closing(PooledDataLoader(2, persistent_objects=[collator.images, collator.tokenizer])) as loader:
        yield loader


def assert_batches_equal(batches, expected):
    for (batch, labels), (expected_batch, expected_labels) in zip(batches, expected, strict=True):
        tensors = [batch.images, batch.tokens, batch.mask, labels]
        expected_tensors = [expected_batch.images, expected_batch.tokens, expected_batch.mask, expected_labels]
        torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0, check_stride=True)
        assert (batch.rows, batch.has_original_images) == (expected_batch.rows, expected_batch.has_original_images)
        assert batch.has_original_captions
        assert not any(tensor.is_shared() for tensor in tensors)


@pytest.mark.parametrize("augment", ["none", "crop", "paper"])
def test_worker_batches_equal_in_process_batches_and_use_no_shared_memory(loader, collator, augment):
    collate_fn = replace(collator, augment=augment).collate_labeled
    assert_batches_equal(loader(BATCHES, collate_fn, "name"), PooledDataLoader()(BATCHES, collate_fn, "name"))


def test_spawned_workers_give_the_same_batches(loader, collator, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_context", lambda: multiprocessing.context.SpawnContext())
    assert_batches_equal(
        loader(BATCHES[:1], collator.collate_labeled, "name"),
        PooledDataLoader()(BATCHES[:1], collator.collate_labeled, "name"),
    )


def test_prefetched_batch_is_collated_once_and_only_serves_equal_requests(loader, collator, monkeypatch):
    submissions = []
    submit = worker_pool.WorkerPool.submit
    monkeypatch.setattr(
        worker_pool.WorkerPool, "submit", lambda *arguments: submissions.append(1) or submit(*arguments)
    )
    loader.prefetch(BATCHES, collator.collate_labeled, "name")
    assert 0 < len(submissions) < len(BATCHES)
    assert_batches_equal(
        loader(BATCHES, collator.collate_labeled, "name"), PooledDataLoader()(BATCHES, collator.collate_labeled, "name")
    )
    assert len(submissions) == len(BATCHES)

    loader.prefetch(BATCHES, collator.collate_labeled, "name")
    reversed_batches = [samples[::-1] for samples in BATCHES]
    assert_batches_equal(
        loader(reversed_batches, collator.collate_labeled, "name"),
        PooledDataLoader()(reversed_batches, collator.collate_labeled, "name"),
    )


def test_requests_do_not_contain_persistent_objects(collator):
    pool = worker_pool.WorkerPool(1, pin_memory=False, persistent_objects=[collator.images, collator.tokenizer])
    assert len(pool.serialize(collator.collate_labeled)) < IMAGES["1"].nbytes / 10


def test_worker_exception_propagates_to_the_caller(loader, collator):
    with pytest.raises(KeyError, match="absent"):
        list(loader([[Triplet("absent", "red", "blue")]], collator.collate_labeled))


@pytest.mark.parametrize("method", ["zaf+ewc+derpp", "lora+replay+agem"])
def test_one_worker_pool_reads_every_image_of_a_run(quick_run, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logging_benchmark.py").write_text(LOGGING_BENCHMARK_SOURCE)
    values = {"augment": "paper", "recompute": False, "keep_leaked_rows": True}
    serial_runs = quick_run(method, "serial", values, benchmark="logging_benchmark.py:load")
    (tmp_path / "readers").unlink()
    parallel_runs = quick_run(method, "parallel", values | {"workers": 2}, benchmark="logging_benchmark.py:load")

    read_counts = Counter(int(line) for line in (tmp_path / "readers").read_text().split())
    # The run's process and the verifying one each read the samples on which the saved model is compared.
    assert [count for _, count in read_counts.most_common()[2:]] == [MAX_IMAGE_COUNT] * 2
    assert os.getpid() not in read_counts
    assert not any(psutil.pid_exists(process_id) for process_id in read_counts)
    losses = [
        pd.read_csv(tmp_path / directory_name / runs.run[0] / "losses.csv")
        for directory_name, runs in [("serial", serial_runs), ("parallel", parallel_runs)]
    ]
    pd.testing.assert_frame_equal(*losses, check_exact=True)


def test_torch_dataloader_workers_in_user_code_can_import_it(quick_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "user_plugin.py").write_text(DATALOADER_PLUGIN_SOURCE)
    quick_run("lora+user_plugin.py:DataLoaderPlugin", benchmark="user_plugin.py", set={"epochs": 1, "tasks": "state"})
    assert (tmp_path / "sums").read_text() == "[3, 7]"
    assert multiprocessing.get_start_method() != "fork"


def test_worker_death_fails_the_run_with_an_error_message(quick_run, tmp_path, monkeypatch):
    monkeypatch.setattr(TripletCollator, "_load_pixels", lambda *_: os._exit(9))
    with pytest.raises(clbench.RunError):
        quick_run(set={"workers": 1, "recompute": False})
    assert "A data loader worker died" in pd.read_csv(tmp_path / "out/failures.csv").cause.item()


@pytest.mark.parametrize("consumed_count", [1, 2, 3, 4])
def test_killed_worker_never_deadlocks_the_loader(loader, collator, consumed_count):
    next(loader(BATCHES, collator.collate_labeled, "abandoned"))
    batches = loader([BATCHES[0] * 40] * 100, collator.collate_labeled)
    for _ in range(consumed_count):
        next(batches)
    for process in multiprocessing.active_children():
        process.kill()
    with pytest.raises(BrokenProcessPool):
        list(batches)


def test_serialized_batch_fits_in_one_atomic_pipe_write(collator):
    message = ForkingPickler.dumps(SerializedBatch(collator.collate_labeled(BATCHES[0] * 40), pin_memory=False))
    assert len(message) < select.PIPE_BUF
    batch, _ = pickle.loads(message)
    assert len(batch) == 80
