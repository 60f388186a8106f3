"""Learners whose evaluated model has state that their trainable parameters do not hold."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from clbench.models.adapters.lora import compute_delta_weight, get_lora_factors, get_lora_layers
from clbench.models.prompts import Prompter, Prompts
from clbench.training.plugins import Learner, frozen_copy, trainable_weights
from clbench_methods.independent import Independent
from clbench_methods.lora import Lora


class OffsetTokens(Prompter):
    needs_query = False

    def __init__(self, hidden_size):
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(1, 4, hidden_size))
        self.register_buffer("offset", torch.zeros(hidden_size))

    def forward(self, queries):
        return Prompts(tokens=self.tokens + self.offset)


@dataclass
class BufferState(Learner):
    rebuilt = ("backbone", "prompter")

    def build(self, stage):
        if stage == 0:
            self.prompter = OffsetTokens(self.backbone.tower_sizes()["image"].width)
            self.backbone.add_prompter("image", self.prompter)

    def after_training_exp(self, strategy, **kwargs):
        self.prompter.offset += 5 * self.prompter.tokens.detach()[0, 0].flip(0)


class Shift(nn.Module):
    """Adds an offset to the output of `module`."""

    def __init__(self, module):
        super().__init__()
        self.offset = nn.Parameter(torch.randn(2))
        module.register_forward_hook(self.add_offset)

    def add_offset(self, module, inputs, output):
        return output + self.offset


class Calibration(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.zeros(2), persistent=False)
        self.register_buffer("gain", None)
        self.temperature = 1.0
        self.offsets = []
        self.noise = np.random.rand(2).astype("float32")

    def calibrate(self, module, inputs, output):
        gain = 1 if self.gain is None else self.gain
        return gain * output / self.temperature + self.bias + sum(self.offsets) + torch.from_numpy(self.noise)


@dataclass
class HeadLearner(Learner):
    def build(self, stage):
        self.backbone.head.requires_grad_(True)


@dataclass
class UndeclaredState(HeadLearner):
    """Changes a non-persistent buffer, an unset buffer, attributes, a frozen parameter and a backbone buffer."""

    def build(self, stage):
        super().build(stage)
        if stage == 0:
            self.backbone.calibration = Calibration()
            self.backbone.head.register_forward_hook(self.backbone.calibration.calibrate)
        else:
            self.backbone.calibration.gain = torch.rand(2) + 1

    def after_training_exp(self, strategy, **kwargs):
        calibration = self.backbone.calibration
        calibration.bias += torch.randn(2)
        calibration.temperature *= 2
        calibration.offsets.append(torch.randn(2))
        self.backbone.vision_model.post_layernorm.weight.mul_(0.8)
        self.backbone.pixel_mean += 20


@dataclass
class ModulePerStage(Learner):
    def build(self, stage):
        self.backbone.requires_grad_(False)
        self.backbone.add_module(f"shift{stage}", Shift(self.backbone.head))


@dataclass
class RandomSnapshot(HeadLearner):
    """Evaluates other weights than the trained ones, and does not override `final_weights`."""

    def snapshot(self):
        weights = trainable_weights(self.backbone)
        return frozen_copy(self.backbone, {name: value * torch.rand_like(value) for name, value in weights.items()})


@dataclass
class MergedLora(Lora):
    """Trains only B and the biases, and merges the LoRA into the frozen weights before each later task."""

    @torch.no_grad()
    def build(self, stage):
        super().build(stage)
        for layer in get_lora_layers(self.backbone).values():
            get_lora_factors(layer)[0].requires_grad_(False)
            layer.base_layer.bias.requires_grad_(True)
            layer.base_layer.weight += compute_delta_weight(layer)
        self.reset_lora_parameters()


@dataclass
class BufferPerTask(Independent):
    def evaluated(self, tasks):
        for model, task_indices in super().evaluated(tasks):
            model.pixel_mean += 50 * (task_indices[0] + 1)
            yield model, task_indices


class Scaled(nn.Module):
    def __init__(self, wrapped):
        super().__init__()
        self.wrapped = wrapped
        self.scale = nn.Parameter(torch.rand(()))

    def forward(self, hidden_states):
        return self.scale * self.wrapped(hidden_states)


@dataclass
class WrappedLayer(Learner):
    def build(self, stage):
        if stage == 0:
            layer = self.backbone.vision_model.encoder.layers[0]
            layer.mlp = Scaled(layer.mlp)


@dataclass
class LoggingLearner(HeadLearner):
    log_path: Path = Path("stages.txt")

    outputs = ("log_path",)

    def build(self, stage):
        super().build(stage)
        with self.log_path.open("a" if stage else "w") as log:
            log.write(str(stage))


@dataclass
class ClosureState(HeadLearner):
    def build(self, stage):
        super().build(stage)
        if stage == 0:
            self.scale = 1.0
            self.backbone.head.register_forward_hook(lambda module, inputs, output: self.scale * output)

    def after_training_exp(self, strategy, **kwargs):
        self.scale *= 2


SCALE = [1.0]


@dataclass
class GlobalState(HeadLearner):
    def build(self, stage):
        super().build(stage)
        if stage == 0:
            self.backbone.head.register_forward_hook(lambda module, inputs, output: SCALE[0] * output)

    def after_training_exp(self, strategy, **kwargs):
        SCALE[0] *= 2


@dataclass
class ModuleFromTrainingState(HeadLearner):
    def build(self, stage):
        super().build(stage)
        if stage > 0 and self.last_loss > 0:
            self.backbone.shift = Shift(self.backbone.head)

    def after_training_exp(self, strategy, **kwargs):
        self.last_loss = strategy.loss.item()


@dataclass
class ModuleFromHook(HeadLearner):
    def after_training_exp(self, strategy, **kwargs):
        if strategy.stage == 1:
            self.backbone.shift = Shift(self.backbone.head)
