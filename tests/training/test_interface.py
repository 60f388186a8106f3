"""The plugin interface: learning rates, optimizers, owned parameters, memories, measurements and saved weights."""

import json
import random
from collections import Counter
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from safetensors.torch import load_file

import clbench
from clbench.data.triplets import Triplet
from clbench.models.adapters.lora import get_lora_layers
from clbench.testing import check_plugin
from clbench.training.rehearsal import Memory
from support import Trainer, make_labels, make_random_batch, make_small_blip

PLUGIN_SOURCE = """
from dataclasses import dataclass
import torch
from clbench.training.plugins import Regulariser

@dataclass
class Scaled(Regulariser):
    owned = ("scale",)

    def prepare(self, strategy):
        self.scale = torch.nn.Linear(2, 1)

    def loss(self, strategy):
        return self.scale(strategy.mb_output).square().mean()

    def measure(self, strategy):
        return {"bias": self.scale.bias, "stage": strategy.stage}
"""


@dataclass
class LearningRateRecorder(SupervisedPlugin):
    """Records the learning rate of every step, and calls `update_group` after every epoch of the first stage."""

    update_group: object = None

    def __post_init__(self):
        self.learning_rates = []

    def before_update(self, strategy, **kwargs):
        self.learning_rates.append(strategy.optimizer.param_groups[0]["lr"])

    def after_training_epoch(self, strategy, **kwargs):
        if self.update_group and strategy.stage == 0:
            self.update_group(strategy.optimizer.param_groups[0])


@pytest.mark.parametrize(
    ("update_group", "first_task"),
    [
        (None, [8, 6, 2]),
        (lambda group: group.update(lr=group["lr"] / 2), [8, 4, 2]),
        (lambda group: group.update(lr=1), [8, 1, 1]),
    ],
)
def test_learning_rate_set_by_a_plugin_overrides_the_schedule_until_the_task_ends(update_group, first_task):
    recorder = LearningRateRecorder(update_group)
    trainer = Trainer("lora", make_small_blip(), {"epochs": 3, "lr": 8, "weight_decay": 0}, [recorder])
    for stage in range(2):
        trainer.start_stage(stage).train([make_random_batch(trainer.backbone, 0)])
    assert recorder.learning_rates == pytest.approx([*first_task, 8, 6, 2])


@pytest.mark.parametrize("optimizer", ["AdamW", "adam", "sgd"])
def test_first_optimizer_step_matches_its_formula(optimizer):
    values = {"optimizer": optimizer, "lr": 0.1, "weight_decay": 0.5, "label_smoothing": 0.2}
    trainer = Trainer("continual-ft", make_small_blip(), values).start_stage(0)
    initial_weight = trainer.backbone.head[2].weight.detach().clone()
    batch = make_random_batch(trainer.backbone, 0)
    (step,) = trainer.train([batch])
    targets = 0.1 + 0.8 * F.one_hot(make_labels(batch))
    assert step["loss"] == pytest.approx(-(targets * step["logits"].log_softmax(-1)).sum(-1).mean().item())
    gradient = step["gradients"]["head.2.weight"]
    decayed_gradient = gradient + 0.5 * initial_weight
    updates = {
        "AdamW": gradient / (gradient.abs() + 1e-8) + 0.5 * initial_weight,
        "adam": decayed_gradient / (decayed_gradient.abs() + 1e-8),
        "sgd": decayed_gradient,
    }
    torch.testing.assert_close(step["weights"]["head.2.weight"], initial_weight - 0.1 * updates[optimizer])


@pytest.mark.parametrize(
    ("towers", "sites", "count"),
    [("image", None, 8), ("text", "query,value", 8), ("both", "mlp", 8), ("both", "attention", 20), ("both", "fc1", 2)],
)
def test_lora_targets_the_requested_layers(towers, sites, count):
    trainer = Trainer("lora", make_small_blip(), {"lora.towers": towers, "lora.sites": sites}).start_stage(0)
    assert len(get_lora_layers(trainer.backbone)) == count


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lora.sites": "query,value"}, "all three or none"),
        ({"lora.sites": "q_proj"}, "matches no layer"),
        ({"task_lr.colour": 0.1}, "Unknown task in task_lr"),
        ({"warmup_steps": 7}, "'state' has 6 steps, fewer than warmup_steps=7"),
        ({"closing_step": True}, "no effect without steps"),
        ({"warmup_steps": 2, "blend": 0.5}, "counted in epochs"),
    ],
)
def test_invalid_training_settings_are_rejected(quick_run, values, message):
    with pytest.raises(clbench.UserError, match=message):
        quick_run(set=values)


def test_steps_and_task_lr_take_effect(tmp_path):
    settings = {"tasks": "state,size", "max_train": 20, "max_eval": 4, "batch_size": 8, "steps": 4}
    methods = ["lora", "joint", "lora+replay", {"name": "lora", "label": "task-lr", "set": {"task_lr.size": 0.1}}]
    runs = clbench.run(benchmark="scenes", backbone="tiny", method=methods, set=settings, out=tmp_path)
    assert list(runs.steps) == [8] * 4
    default_losses, task_lr_losses = (pd.read_csv(tmp_path / runs.run[index] / "losses.csv").loss for index in (0, 3))
    assert list(default_losses == task_lr_losses) == [True] * 5 + [False] * 3


def test_owned_parameters_are_trained_and_resumed_and_measurements_are_recorded(quick_run, tmp_path):
    (tmp_path / "probe.py").write_text(PLUGIN_SOURCE)
    check_plugin(f"{tmp_path}/probe.py:Scaled")
    run = quick_run(f"lora+{tmp_path}/probe.py:Scaled").iloc[0]
    measurements = json.loads((tmp_path / "out" / run.run / "run.json").read_text())["measurements"]
    assert measurements["stage"] == [0, 1, 2]
    assert len(set(measurements["bias"])) == 3
    assert run["measured.bias"] == measurements["bias"][-1]


def test_intermediate_weights_equal_the_final_weights_of_a_shorter_run(quick_run, tmp_path):
    full_run = quick_run("zaf", set={"keep_weights": "all"}).run[0]
    short_run = quick_run("zaf", set={"tasks": "state,size"}).run[0]
    file_names = sorted(path.name for path in (tmp_path / "out" / full_run).glob("*.safetensors"))
    assert file_names == ["adapters.safetensors", "after_task1.safetensors", "after_task2.safetensors"]
    files = [tmp_path / "out" / full_run / file_names[2], tmp_path / "out" / short_run / file_names[0]]
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)


def test_memory_samples_uniformly_and_stores_tensors_with_their_exemplars():
    random.seed(0)
    counts = Counter()
    for _ in range(1000):
        memory = Memory(3)
        for start in (0, 5):
            numbers = torch.arange(start, start + 5)
            memory.add([Triplet(str(int(number)), "a", "b") for number in numbers], number=numbers)
        assert all(int(sample.image) == tensors["number"] for sample, tensors in memory.exemplars)
        counts.update(sample.image for sample, _ in memory.exemplars)
    assert sum(counts.values()) == 3000
    assert list(counts.values()) == pytest.approx([300] * 10, abs=50)
