"""Caching a teacher's bfloat16 weights leaves its outputs bitwise equal, and is invisible to plugins."""

import copy

import pytest
import torch
from avalanche.core import SupervisedPlugin

from clbench.models.layers.teacher_casts import cache_weight_casts
from clbench.models.pretrained import loader
from clbench.settings import Settings
from clbench.tools.speed.counting import OperationCounter
from clbench.utils.devices import autocast
from hf_models import write_model
from support import CPU, Trainer, make_random_batch, make_small_blip


@pytest.fixture
def uncached_model():
    return make_small_blip().requires_grad_(False)


@pytest.fixture
def teacher():
    model = make_small_blip().requires_grad_(False)
    cache_weight_casts(model, torch.bfloat16)
    return model


def compute_logits(model, precision="bfloat16"):
    with autocast(CPU, precision):
        return model(make_random_batch(model, 0))


def get_last_weight(model):
    return model.text_encoder.encoder.layer[-1].output.dense.weight


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_logits_are_bitwise_equal_and_weights_stay_float32(uncached_model, teacher, precision):
    master_weights = dict(teacher.named_parameters())
    assert torch.equal(compute_logits(teacher, precision), compute_logits(uncached_model, precision))
    assert all(value is master_weights[name] for name, value in teacher.named_parameters())


def test_forward_pass_casts_no_encoder_linear_weight(uncached_model, teacher):
    operation_counts = []
    for model in (uncached_model, teacher):
        with OperationCounter(CPU) as counter:
            compute_logits(model)
        operation_counts.append(counter.operation_count)
    # Unprojected cross-attention skips its two key biases, and applies its two value biases in float32.
    assert operation_counts[0] - operation_counts[1] == 2 * len(uncached_model.lora_sites()) - 4


def test_a_changed_teacher_and_a_changed_copy_use_their_new_weights(uncached_model, teacher):
    teacher_copy = copy.deepcopy(teacher)
    get_last_weight(uncached_model).mul_(2)
    get_last_weight(teacher).mul_(2)
    get_last_weight(teacher_copy).data.mul_(2)
    assert torch.equal(compute_logits(teacher), compute_logits(uncached_model))
    assert torch.equal(compute_logits(teacher_copy), compute_logits(uncached_model))


def test_a_hook_sees_the_float32_weight(teacher):
    dtypes = []
    layer = teacher.text_encoder.encoder.layer[0].output.dense
    layer.register_forward_pre_hook(lambda module, inputs: dtypes.append(module.weight.dtype))
    compute_logits(teacher)
    assert dtypes == [torch.float32]


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_dual_encoder_logits_are_bitwise_equal(tmp_path, kind):
    model = loader.load(str(write_model(kind, tmp_path / kind)), Settings()).requires_grad_(False).eval()
    expected = compute_logits(model)
    cache_weight_casts(model, torch.bfloat16)
    assert torch.equal(compute_logits(model), expected)


class DoubleTeacherWeight(SupervisedPlugin):
    """Updates the teacher through `.data`, which does not increment `_version`."""

    def before_forward(self, strategy, **kwargs):
        for teacher in strategy.earlier:
            get_last_weight(teacher).data.mul_(2)


def test_casts_are_not_stale_after_an_avalanche_plugin_updates_weight_data():
    model = make_small_blip()
    trainer = Trainer("lwf", model, {"precision": "bfloat16"}, plugins=[DoubleTeacherWeight()])
    for stage in range(2):
        trainer.start_stage(stage).train([make_random_batch(model, stage)])
    (teacher,) = trainer.strategy.earlier
    assert torch.equal(compute_logits(teacher), compute_logits(copy.deepcopy(teacher)))
