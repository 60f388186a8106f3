"""Runs of a sweep with the same zero-shot scores share one evaluation of the pre-trained model."""

import pytest

from clbench.execution.zero_shot_cache import ZeroShotCache
from clbench.objectives.matching.objective import Matching
from kill_check import read_result_files

SMALL_RUN = {"epochs": 1, "max_train": 8, "tasks": "state,size"}
NEW_HEAD = """
from clbench.backbones import tiny

def load(settings):
    model = tiny.load(settings)
    model.head_is_new = True
    return model
"""
WITH_DROPOUT = """
import torch
from clbench.backbones import tiny
from clbench.training.plugins import Regulariser

def load(settings):
    model = tiny.load(settings)
    model.text_encoder.embeddings.dropout.p = 0.5
    return model.train()

class PretrainedLogitSum(Regulariser):
    def prepare(self, strategy):
        batch, _ = strategy.objective.collator.collate_labeled(strategy.objective.tasks[0].train)
        self.logit_sum = strategy.backbone(batch).sum()

    def loss(self, strategy):
        return self.logit_sum
"""


@pytest.fixture
def evaluations(monkeypatch, call_log):
    """Returns a log with one entry per zero-shot evaluation."""
    score = Matching.score

    def record_call(self, evaluation):
        if evaluation.learned_task_count == 0:
            call_log.append(evaluation.task_indices)
        return score(self, evaluation)

    monkeypatch.setattr(Matching, "score", record_call)
    return call_log


@pytest.mark.forks
def test_methods_seeds_and_learning_rates_share_an_entry_without_changing_results(quick_run, tmp_path, evaluations):
    quick_run(["lora", "zaf"], "sweep", SMALL_RUN, seeds=[0, 1], grid={"lr": [0.01, 0.001]})
    assert len(evaluations) == 1
    assert not (tmp_path / "sweep/unfinished").exists()
    quick_run("lora", "single", SMALL_RUN | {"lr": 0.001}, seeds=[1])
    assert read_result_files(tmp_path / "single").items() < read_result_files(tmp_path / "sweep").items()


@pytest.mark.parametrize(
    "grid",
    [
        {"precision": ["float32", "bfloat16"]},
        {"batch_size": [4, 8]},
        {"max_eval": [4, 8]},
        {"eval_split": ["test", "validation"]},
        {"image_size": [32, 48]},
    ],
)
def test_evaluation_settings_are_in_the_cache_key(quick_run, evaluations, grid):
    quick_run(set=SMALL_RUN, grid=grid)
    assert len(evaluations) == 2


def test_seed_is_in_the_cache_key_with_a_new_head(quick_run, tmp_path, evaluations):
    (tmp_path / "mine.py").write_text(NEW_HEAD)
    runs = quick_run(["lora", "lwf"], set=SMALL_RUN, backbone=f"{tmp_path / 'mine.py'}:load", seeds=[0, 1])
    assert len(runs) == 4
    assert len(evaluations) == 2


def test_plugins_get_the_same_model_on_a_hit_and_a_miss(quick_run, tmp_path, monkeypatch, evaluations):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(WITH_DROPOUT)
    quick_run("lora+mine.py:PretrainedLogitSum", "sweep", SMALL_RUN, backbone="mine.py:load", seeds=[0, 1])
    assert len(evaluations) == 1
    quick_run("lora+mine.py:PretrainedLogitSum", "single", SMALL_RUN, backbone="mine.py:load", seeds=[1])
    assert read_result_files(tmp_path / "single").items() < read_result_files(tmp_path / "sweep").items()


def test_corrupt_entry_is_recomputed(quick_run, evaluations, monkeypatch):
    write = ZeroShotCache.write

    def write_and_corrupt(self, scores):
        write(self, scores)
        content = bytearray(self.path.read_bytes())
        content[250] ^= 1
        self.path.write_bytes(content)

    monkeypatch.setattr(ZeroShotCache, "write", write_and_corrupt)
    quick_run(set=SMALL_RUN, seeds=[0, 1])
    assert len(evaluations) == 2
