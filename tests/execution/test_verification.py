"""A restored model gives the outputs of the evaluated model, or the run keeps its scores and fails to load."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import clbench
from clbench import UserError
from clbench.execution.verification import RESTORE_ERROR_FILE
from clbench.results.store import ADAPTERS_FILE
from clbench.testing import check_plugin
from clbench.training.checkpointing.module_attributes import decode_attributes, encode_attributes
from clbench_benchmarks import scenes
from hf_models import write_model

LEARNERS = Path(__file__).parent / "cases" / "stateful_learners.py"
SMALL_RUN = {"epochs": 1, "max_train": 4, "max_eval": 2, "batch_size": 4, "tasks": "state,size", "workers": 0}


@pytest.fixture
def train(quick_run, tmp_path):
    def train(method, settings=None, **arguments):
        runs = quick_run(method, set=SMALL_RUN | (settings or {}), **arguments)
        return tmp_path / "out" / runs.run[0]

    return train


def assert_loaded_scores_match(run_directory, after_task=2, task=None):
    predictor = clbench.load_run(run_directory, task=task, trust_code=True, after_task=after_task)
    rows = pd.read_csv(run_directory / "scores.csv").merge(pd.read_csv(run_directory / "triplets.csv"))
    rows = rows[rows.after_task == after_task]
    if task is not None:
        rows = rows[rows.task == SMALL_RUN["tasks"].split(",").index(task) + 1]
    images = scenes.load(None).images
    scores = [
        predictor.score(images.open(row.image), [row.positive, row.negative]).log_odds for row in rows.itertuples()
    ]
    assert len(scores) >= 2
    np.testing.assert_allclose(scores, rows[["positive_score", "negative_score"]], atol=1e-4, rtol=0)


def test_a_buffer_is_saved_for_every_intermediate_model(train, tmp_path):
    backbone = str(write_model("clip", tmp_path / "clip"))
    run_directory = train(f"{LEARNERS}:BufferState", {"keep_weights": "all", "epochs": 2}, backbone=backbone)
    assert_loaded_scores_match(run_directory, after_task=1)
    assert_loaded_scores_match(run_directory, after_task=2)


@pytest.mark.parametrize("learner", ["UndeclaredState", "ModulePerStage", "RandomSnapshot", "MergedLora"])
def test_state_that_final_weights_omits_is_saved(learner, train):
    assert_loaded_scores_match(train(f"{LEARNERS}:{learner}"))


def test_per_task_models_have_separate_buffers(train):
    run_directory = train(f"{LEARNERS}:BufferPerTask")
    assert_loaded_scores_match(run_directory, task="state")
    assert_loaded_scores_match(run_directory, task="size")


def test_a_wrapped_pretrained_layer_is_not_saved(train):
    run_directory = train(f"{LEARNERS}:WrappedLayer")
    assert_loaded_scores_match(run_directory)
    assert not [name for name in load_file(run_directory / ADAPTERS_FILE) if ".wrapped." in name]


def test_verification_does_not_overwrite_a_learners_outputs(train, tmp_path):
    log_path = tmp_path / "stages.txt"
    run_directory = train(f"{LEARNERS}:LoggingLearner", {"LoggingLearner.log_path": log_path})
    assert not (run_directory / RESTORE_ERROR_FILE).exists()
    assert log_path.read_text() == "01"


def test_verification_does_not_import_a_regularizer_again(train, tmp_path):
    (tmp_path / "logger.py").write_text(
        f"from clbench.training.plugins import Regulariser\nLOG = open({str(tmp_path / 'log.txt')!r}, 'w')\n"
        "class Logger(Regulariser):\n    def loss(self, strategy):\n        LOG.write(str(strategy.stage))\n"
    )
    train(f"lora+{tmp_path}/logger.py:Logger")
    assert (tmp_path / "log.txt").read_text() == "01"


def test_merged_loras_pass_in_bfloat16_and_save_no_full_weights(train, device):
    settings = {"precision": "bfloat16", "lora.init": "normal", "device": device.type}
    run_directory = train("layered-lora", settings)
    assert not (run_directory / RESTORE_ERROR_FILE).exists()
    assert all(".lora_" in name or name.startswith("head.") for name in load_file(run_directory / ADAPTERS_FILE))


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        ("ClosureState", "differ from those of the evaluated model"),
        ("GlobalState", "differ from those of the evaluated model"),
        ("ModuleFromTrainingState", "raised AttributeError"),
        ("ModuleFromHook", "does not match the model that `build` creates: shift.offset"),
    ],
)
def test_an_unrestorable_run_keeps_its_scores_and_fails_to_load(learner, message, train, tmp_path, capfd):
    run_directory = train(f"{LEARNERS}:{learner}")
    assert message in " ".join(capfd.readouterr().err.split())
    assert pd.read_csv(run_directory / "accuracy.csv").after_task.max() == 2
    with pytest.raises(UserError, match=message):
        clbench.load_run(run_directory, trust_code=True)
    with pytest.raises(UserError, match=message):
        clbench.export(run_directory, out=tmp_path / "export", trust_code=True)

    (run_directory / RESTORE_ERROR_FILE).unlink()
    with pytest.raises(UserError, match="is missing"):
        clbench.load_run(run_directory, trust_code=True)


def test_check_plugin_fails_for_an_unrestorable_model():
    with pytest.raises(AssertionError, match="load_run would not return the evaluated model"):
        check_plugin(f"{LEARNERS}:ClosureState", set=SMALL_RUN)


def test_module_attributes_survive_resuming_and_restoring():
    check_plugin(f"{LEARNERS}:UndeclaredState", set=SMALL_RUN | {"keep_weights": "all"})


def test_saved_attributes_cannot_refer_to_functions():
    with pytest.raises(KeyError, match="defined"):
        decode_attributes(encode_attributes({"head.forward": print}), torch.device("cpu"))
