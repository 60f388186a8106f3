"""Tests `derpp` and `l2` against independently computed values."""

import numpy as np
import pandas as pd
import pytest
import torch
from avalanche.core import SupervisedPlugin

import clbench
from clbench.execution.experiment import Experiment
from clbench.planning.plan import make_plan
from clbench.planning.preparation import prepare_runs
from clbench.planning.request import make_request
from clbench.testing import check_plugin
from clbench.training.plugins import trainable_weights
from clbench_benchmarks import scenes
from lora_checks import FAST_SETTINGS
from support import Trainer, make_random_batch, make_small_blip

SMALL_SETTINGS = {"tasks": "state,size", "epochs": 1, "max_train": 4, "max_eval": 4, "batch_size": 4, "device": "cpu"}


class RehearsalRecorder(SupervisedPlugin):
    """Each task is one batch, so task 2's one step recalls all of task 1."""

    def before_backward(self, strategy, **kwargs):
        if strategy.stage == 0:
            self.batch, self.labels, self.stored_logits = strategy.mb_x, strategy.mb_y, strategy.mb_output.detach()
            self.first_terms = set(strategy.loss_terms)
        else:
            self.current_logits = strategy.backbone(self.batch).detach()
            self.term = strategy.loss_terms["derpp"].item()


@pytest.mark.parametrize("benchmark", ["scenes", "shapes"])
def test_derpp_loss_uses_the_stored_logits_and_labels(tmp_path, benchmark):
    values = SMALL_SETTINGS | {"derpp.alpha": 0.3, "derpp.beta": 0.7}
    request = {"benchmark": benchmark, "backbone": "tiny", "method": "lora+derpp", "set": values, "out": tmp_path}
    (run,) = prepare_runs(make_plan(make_request(request)), None)
    recorder = RehearsalRecorder()
    Experiment(run, tmp_path / "checkpoints", lambda **_: None, observers=[recorder]).execute()
    logit_loss = ((recorder.current_logits - recorder.stored_logits) ** 2).mean()
    cross_entropy = -recorder.current_logits.log_softmax(-1)[range(len(recorder.labels)), recorder.labels].mean()
    assert "derpp" not in recorder.first_terms
    assert logit_loss > 0.01
    assert recorder.term == pytest.approx((0.3 * logit_loss + 0.7 * cross_entropy).item(), rel=1e-4)


def test_l2_penalizes_the_distance_from_the_initial_weights_from_task_2():
    trainer = Trainer("lora+l2", make_small_blip(), FAST_SETTINGS | {"l2.weight": 3})
    batches = [make_random_batch(trainer.backbone, seed) for seed in range(2)]
    assert "l2" not in trainer.start_stage(0).train(batches)[1]
    initial = trainable_weights(trainer.backbone)
    first, second = trainer.start_stage(1).train(batches)
    delta = torch.cat([(first["weights"][name] - value).flatten() for name, value in initial.items()])
    assert (first["l2"], second["l2"]) == (0, pytest.approx(3 * (delta @ delta).item()))


@pytest.mark.parametrize("name", ["derpp", "l2"])
def test_check_plugin_passes_on_classification(name):
    """tests/training/test_plugins.py runs the same check on `scenes`."""
    check_plugin(name, benchmark="shapes", set={"max_train": 8, "batch_size": 4, "max_eval": 2})


def test_derpp_and_l2_compose_with_antidote_and_the_run_loads(quick_run, tmp_path):
    run = quick_run("zaf+derpp+l2", set={"workers": 1, "max_eval": 2, "tasks": "state,size"}).iloc[0]
    run_directory = tmp_path / "out" / run.run
    assert pd.read_csv(run_directory / "losses.csv")[["antidote", "derpp", "l2"]].iloc[-1].gt(0).all()
    first = pd.read_csv(run_directory / "triplets.csv").iloc[0]
    scored = clbench.load_run(run_directory).score(
        scenes.load().images.open(first.image), [first.positive, first.negative]
    )
    saved = pd.read_csv(run_directory / "scores.csv").query("after_task == 2").iloc[0]
    np.testing.assert_allclose(scored.log_odds, [saved.positive_score, saved.negative_score], atol=1e-4)
