"""Every installed method takes a step on a non-CPU device without synchronizing with it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from clbench.planning.method import parse_method
from clbench.tools.smoke_test import make_runnable_method
from clbench.tools.speed.random_models import build_small_clip
from clbench.tools.speed.synthetic_data import SyntheticMtil, SyntheticTriplets
from clbench.tools.speed.workload import StepConfig, Workload
from clbench.utils import registry
from meta_device import META, use_strict_meta_device
from support import SMALL_ARCHITECTURE, make_small_blip

BENCHMARKS = {
    "matching": SyntheticTriplets(token_count=4),
    "classification": SyntheticMtil(token_count=4, class_count=3, reference_caption_count=5),
}
VALUES = {"batch_size": 2, "recompute": False}
MTIL_FORMS = {"distill.form": "zscl", "reference-distill.form": "zscl", "weight-ensemble.pull": 1.0}


@pytest.fixture(scope="module")
def backbones():
    return {"matching": make_small_blip(), "classification": build_small_clip()}


def find_syncs_in_step(config):
    """Returns the syncs in the first step of `config.task`, after the previous task has ended."""
    with use_strict_meta_device() as recorder:
        workload = Workload(config)
        workload.strategy.plugins.insert(0, recorder)
        workload.run_round()
    assert recorder.is_in_step
    assert workload.strategy.loss.is_meta
    return recorder.syncs


@pytest.mark.parametrize("objective", ["matching", "classification"])
@pytest.mark.parametrize("name", registry.find_installed_plugins("method"))
def test_a_step_stays_on_the_device(backbones, name, objective):
    method = parse_method(make_runnable_method(name))
    values = VALUES | MTIL_FORMS if objective == "classification" else VALUES
    compatible = [
        model for model in backbones.values() if not method.find_compatibility_error(values, model, objective=objective)
    ]
    if not compatible or not method.learner_class.takes_steps:
        declared = [getattr(plugin, "objectives", None) or [objective] for plugin in method.classes]
        assert not method.learner_class.takes_steps or not all(objective in names for names in declared)
        return
    backbone = backbones[objective] if backbones[objective] in compatible else compatible[0]
    syncs = find_syncs_in_step(StepConfig(backbone, method, values, META, BENCHMARKS[objective], task=2))
    assert not syncs, "\n".join(sorted(syncs))


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda tensor: tensor.sum().item(),
        lambda tensor: tensor.cpu(),
        lambda tensor: tensor[tensor > 0],
        lambda tensor: tensor[[0, 1]],
        lambda tensor: torch.ones(2).to(tensor.device),
        lambda tensor: torch.tensor([1.0], device=tensor.device),
    ],
)
def test_meta_device_records_a_sync(synchronize):
    with use_strict_meta_device() as recorder:
        recorder.is_in_step = True
        synchronize(torch.zeros(2, device=META))
    (sync,) = recorder.syncs
    assert __file__ in sync


def test_meta_device_rejects_mixing_with_a_cpu_tensor():
    model = make_small_blip(replace(SMALL_ARCHITECTURE, num_vision_layers=1, num_text_layers=1))
    cpu_tensor = torch.ones(2)
    model.head.register_forward_hook(lambda module, inputs, logits: logits * cpu_tensor)
    with pytest.raises(AssertionError, match="mixes a tensor on the CPU"):
        find_syncs_in_step(StepConfig(model, parse_method("lora"), VALUES, META))


@pytest.mark.parametrize("objective", ["matching", "classification"])
def test_cudnn_attention_shapes_are_independent_of_caption_length(backbones, objective, monkeypatch):
    cudnn_shapes = set()
    attend = F.scaled_dot_product_attention

    def record_shapes(query, key, *others):
        if torch.backends.cuda.cudnn_sdp_enabled():
            cudnn_shapes.add((query.shape, key.shape))
        return attend(query, key, *others)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record_shapes)
    counts = []
    for tokens in (4, 5, 9):
        benchmark = replace(BENCHMARKS[objective], token_count=tokens)
        find_syncs_in_step(StepConfig(backbones[objective], parse_method("zaf"), VALUES, META, benchmark, task=2))
        counts.append(len(cudnn_shapes))
    assert counts[0] == counts[-1] > 0
