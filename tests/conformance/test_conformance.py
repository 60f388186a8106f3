"""clbench's checkpoint loader, strategy and plugins against the outputs of the ZAF authors' code."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from blip_vectors import load_vector_checkpoint
from clbench.data.triplets import clean_caption
from clbench.models.blip.checkpoint import convert_key
from clbench.models.inputs import Batch
from clbench.training.plugins import Regulariser, load_weights
from support import Trainer

VECTORS_DIRECTORY = Path(os.environ.get("CLBENCH_CONFORMANCE") or Path(__file__).parent / "vectors")
MODEL_CONFIG = json.loads((VECTORS_DIRECTORY / "model.json").read_text())
CAPTIONS = json.loads((VECTORS_DIRECTORY / "captions.json").read_text())
IMAGES, ADAPTERS, EXPECTED = (
    load_file(VECTORS_DIRECTORY / f"{name}.safetensors") for name in ("images", "adapters", "expected")
)
MEAN = torch.tensor([0.48145466, 0.4578275, 0.40821073]).view(3, 1, 1)
STD = torch.tensor([0.26862954, 0.26130258, 0.27577711]).view(3, 1, 1)


def load_model(name="nlvr"):
    return load_vector_checkpoint(
        VECTORS_DIRECTORY / f"{name}.pth", VECTORS_DIRECTORY, has_classifier=name == "nlvr"
    ).eval()


def make_batch(model, name):
    pairs = zip(CAPTIONS[name]["positive"], CAPTIONS[name]["negative"], strict=True)
    images = 255 * (IMAGES[name].float() * STD + MEAN)  # The backbone normalizes its input.
    return Batch(images, *model.tokenizer([[clean_caption(caption) for caption in pair] for pair in pairs]))


def extract_lora_factors(tensors, prefix):
    """Returns the tensors with keys `{prefix}/{layer}/{A or B}`, under clbench's parameter names."""
    parts = {key: key.removeprefix(f"{prefix}/").split("/") for key in tensors if key.startswith(f"{prefix}/")}
    return {
        f"{convert_key(layer)}.lora_{factor}.default.weight": tensors[key] for key, (layer, factor) in parts.items()
    }


def assert_rows_close(actual, key, tolerance=2e-5):
    """`actual` is ordered by image. The expected rows are all positive captions, and then all negative ones."""
    torch.testing.assert_close(torch.cat([actual[0::2], actual[1::2]]).cpu(), EXPECTED[key], atol=tolerance, rtol=0)


def make_trainer(method, device, plugins=(), **values):
    values = {"lora.rank": MODEL_CONFIG["lora_rank"], "pseudo-replay.weight": 2.0, **values}
    return Trainer(method, load_model(), values, plugins, device)


def make_trainer_with_loras(method, device, *loras):
    """Returns a trainer at the task of the last of `loras`, where each earlier task ended with its LoRA."""
    trainer = make_trainer(method, device)
    for stage, lora in enumerate(loras):
        load_weights(trainer.start_stage(stage).backbone, extract_lora_factors(ADAPTERS, lora))
    return trainer


def assert_step_matches(trainer, case):
    (step,) = trainer.train([make_batch(trainer.backbone, "task")], wild=[make_batch(trainer.backbone, "wild")])
    assert_rows_close(step["logits"], f"{case}/logits")
    assert step["loss"] == pytest.approx(EXPECTED[f"{case}/loss"].item(), abs=2e-5)
    assert ("antidote" in step) == (f"{case}/antidote" in EXPECTED)
    if "antidote" in step:
        assert step["antidote"] == pytest.approx(EXPECTED[f"{case}/antidote"].item(), abs=2e-5)

    expected = extract_lora_factors(EXPECTED, f"{case}/grad")
    assert step["gradients"].keys() == expected.keys()
    error = torch.cat([(step["gradients"][name].cpu() - gradient).flatten() for name, gradient in expected.items()])
    assert error.norm() / torch.cat([gradient.flatten() for gradient in expected.values()]).norm() < 1e-4


def test_tokens():
    assert_rows_close(make_batch(load_model(), "task").tokens.flatten(0, 1), "tokens/input_ids", tolerance=0)


def test_base():
    model = load_model("base")
    task, head_inputs = make_batch(model, "task"), []
    model.head.register_forward_pre_hook(lambda _, inputs: head_inputs.extend(inputs))
    model(task)
    torch.testing.assert_close(
        model.encode(task.images).hidden_states, EXPECTED["base/image_states"], atol=2e-5, rtol=0
    )
    assert_rows_close(head_inputs[0], "base/first_token")


def test_nlvr():
    model = load_model()
    assert_rows_close(model(make_batch(model, "task")), "nlvr/logits")


def test_lora(device):
    assert_step_matches(make_trainer_with_loras("lora", device, 0), "lora")


def test_layered(device):
    assert_step_matches(make_trainer_with_loras("layered-lora", device, 0, 1, 2), "layered")


def test_construct(device):
    assert_step_matches(make_trainer_with_loras("construct-vl", device, 0, 1, 2), "construct")


def test_layered_antidote(device):
    assert_step_matches(make_trainer_with_loras("layered-lora+antidote", device, 0, 1, 2), "layered_antidote")


def test_construct_antidote(device):
    assert_step_matches(make_trainer_with_loras("construct-vl+antidote", device, 0, 1, 2), "construct_antidote")


def test_zaf(device):
    trainer = make_trainer("zaf", device).start_stage(0)
    trainer.learner.average = {
        name: value.to(device, copy=True) for name, value in extract_lora_factors(ADAPTERS, 1).items()
    }
    load_weights(trainer.start_stage(1).backbone, extract_lora_factors(ADAPTERS, 0))
    assert_step_matches(trainer, "zaf")


@dataclass
class NoAntidoteOnFirstStep(Regulariser):
    """On a task's first step the student equals the teacher, so the term's gradient would be only rounding noise."""

    def before_training_iteration(self, strategy, **kwargs):
        strategy.regularizers[0].weight = 0.0 if strategy.clock.train_exp_iterations == 0 else 1.0

    def loss(self, strategy):
        return None


def test_sequence(device):
    trainer = make_trainer("zaf", device, [NoAntidoteOnFirstStep()], epochs=3)
    model = trainer.backbone
    for task in range(3):
        trainer.start_stage(task)
        if task == 0:
            load_weights(model, extract_lora_factors(ADAPTERS, 0))
        task_batches, wild = (
            [make_batch(model, f"{name}_step{step}") for step in (0, 1)] for name in (f"task{task}", "wild")
        )
        trainer.train(task_batches, wild)
        ((average, _),) = trainer.learner.evaluated(3)
        eval_batch = make_batch(model, "task").to(device)
        assert_rows_close(average(eval_batch), f"sequence/after_task{task}/ema_logits", 1e-4)
        assert_rows_close(model.eval()(eval_batch), f"sequence/after_task{task}/live_logits", 1e-4)
