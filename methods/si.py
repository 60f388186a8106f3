"""Synaptic Intelligence: penalizes changes to the weights whose updates lowered earlier tasks' loss.

Zenke, Poole and Ganguli, "Continual Learning Through Synaptic Intelligence", ICML 2017.

    term = weight / 2 * sum(I * (w - w_start)^2)
    I <- max(0, I + path / ((w_end - w_start)^2 + damping))    after each task
    path = -sum over the task's steps of gradient * (w_after - w_before)

The gradient is that of the loss without this term.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from clbench.models.backbone import Backbone
from clbench.settings import NonNegative, OrNone, Positive
from clbench.training.context import TrainingContext
from clbench.training.plugin_validation.compatibility import find_weight_penalty_error
from clbench.training.plugins import Learner, Plugin


@dataclass
class Si(Plugin):
    weight: NonNegative = 0.1
    damping: Positive = 1e-3
    #: An upper bound on the importance. The paper has no such limit.
    clip: OrNone[Positive] = None
    #: Avalanche's version keeps negative importances, and counts this term's own gradient in the path.
    form: Literal["paper", "avalanche"] = "paper"

    search_space = {"weight": (0.01, 0.03, 0.1, 0.3, 1.0)}
    rebuilt = ("parameters", "previous_weights")

    def __post_init__(self) -> None:
        super().__init__()
        #: Each parameter's importance so far, flattened, by name.
        self.total_importance: dict[str, Tensor] = {}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        return find_weight_penalty_error(learner)

    def before_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        # The trainable weights are flattened into one vector, so that a step launches few kernels.
        self.parameters = dict(strategy.model.named_parameters())
        self.initial_weights = self._flatten_weights().detach()
        self.path_integral = torch.zeros_like(self.initial_weights)
        for name, value in self.parameters.items():
            self.total_importance.setdefault(name, value.new_zeros(value.numel()))
        self.importance = torch.cat([self.total_importance[name] for name in self.parameters])
        if self.clip is not None:
            self.importance.clamp_(max=self.clip)

    def before_backward(self, strategy: TrainingContext, **kwargs: Any) -> None:
        weights = self._flatten_weights()
        self.previous_weights = weights.detach()
        strategy.loss += self.weight / 2 * torch.dot(self.importance, (weights - self.initial_weights).square())

    @torch.no_grad()
    def after_update(self, strategy: TrainingContext, **kwargs: Any) -> None:
        gradient = parameters_to_vector(map(_get_gradient, self.parameters.values()))
        if self.form == "paper":
            gradient -= self.weight * self.importance * (self.previous_weights - self.initial_weights)
        self.path_integral -= gradient * (self._flatten_weights() - self.previous_weights)

    @torch.no_grad()
    def after_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        increments = self.path_integral / ((self._flatten_weights() - self.initial_weights).square() + self.damping)
        sizes = [value.numel() for value in self.parameters.values()]
        for name, increment in zip(self.parameters, increments.split(sizes), strict=True):
            self.total_importance[name] += increment
            if self.form == "paper":
                self.total_importance[name].clamp_(min=0)

    def _flatten_weights(self) -> Tensor:
        return parameters_to_vector(self.parameters.values())


def _get_gradient(parameter: nn.Parameter) -> Tensor:
    """Returns zeros for a parameter that the step did not use, such as an expert that no sample was routed to."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
