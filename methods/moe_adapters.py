"""A mixture of bottleneck adapters in parallel with each MLP.

Yu et al. 2024, "Boosting Continual Learning of Vision-Language Models via Mixture-of-Experts Adapters", with one
router for all tasks, as in the ZAF paper. With g the softmax over a sequence's top experts, each site adds

    0.1 * sum over experts e of g_e * up_e(dropout(relu(down_e(x))))

A router that is shared across tasks collapses onto one expert, and the mixture stops learning. With n_e the sum of
g_e over a batch, the loss therefore adds the load-balancing term of Shazeer et al. 2017,

    balance * mean over the sites of variance(n) / mean(n)^2
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from clbench.errors import UserError
from clbench.models.backbone import SideSite
from clbench.settings import NonNegative
from clbench.training.context import TrainingContext
from clbench.training.plugins import Learner

DROPOUT = 0.1
SCALE = 0.1
MIN_NOISE = 0.01


@dataclass
class MoeAdapters(Learner):
    experts: PositiveInt = 14
    top: PositiveInt = 4
    width: PositiveInt = 16
    balance: NonNegative = 1.0

    is_boundary_free = True
    protocol_options = {"paper": {"balance": 0.0}}
    search_space = {"balance": (0.0, 0.1, 1.0, 10.0)}

    def __post_init__(self) -> None:
        if self.top > self.experts:
            raise UserError(f"moe-adapters.top={self.top} must not exceed moe-adapters.experts={self.experts}.")

    def build(self, stage: int) -> None:
        if stage == 0:
            mixtures = nn.ModuleList()
            self.backbone.add_module("mixtures", mixtures)
            for site in self.backbone.side_sites():
                mixture = Mixture(site, self.experts, self.top, self.width)
                mixtures.append(mixture)
                self.backbone.get_submodule(site.input_module).register_forward_pre_hook(mixture.capture_input)
                self.backbone.get_submodule(site.output_module).register_forward_hook(mixture.add_to_output)
        self.train_new_head(stage == 0)

    def before_forward(self, strategy: TrainingContext, **kwargs: Any) -> None:
        if self.balance > 0:
            for mixture in self._get_mixtures():
                mixture.usage = torch.zeros_like(mixture.gate[0])

    def loss(self, strategy: TrainingContext) -> Tensor | None:
        if self.balance == 0:
            return None
        imbalances = [mixture.pop_imbalance() for mixture in self._get_mixtures()]
        return self.balance * torch.stack(imbalances).mean()

    def _get_mixtures(self) -> list[Any]:
        return list(self.backbone.get_submodule("mixtures").children())


class Mixture(nn.Module):
    """The experts' weights are concatenated, so that all experts run in two matmuls."""

    def __init__(self, site: SideSite, experts: int, top: int, bottleneck_size: int) -> None:
        super().__init__()
        self.top = top
        self.gate = nn.Parameter(torch.zeros(site.in_features, experts))
        self.noise = nn.Parameter(torch.zeros(site.in_features, experts))
        self.down = nn.Linear(site.in_features, experts * bottleneck_size)
        nn.init.zeros_(self.down.bias)
        self.dropout = nn.Dropout(DROPOUT)
        self.up = nn.Parameter(torch.zeros(experts * bottleneck_size, site.out_features))
        self.up_bias = nn.Parameter(torch.zeros(experts, site.out_features))
        self._pending: Tensor | None = None
        #: The sum of each expert's routing weights, (experts,). None outside the forward pass on the task batch.
        self.usage: Tensor | None = None

    def route(self, first_tokens: Tensor) -> Tensor:
        """Maps (batch, in_features) to routing weights, (batch, experts), of which `top` are nonzero."""
        logits = first_tokens @ self.gate
        if self.training:
            noise = torch.randn_like(logits)
            logits = logits + noise * (F.softplus(first_tokens @ self.noise) + MIN_NOISE)
        top_logits, top_indices = logits.topk(self.top)
        routing_weights = top_logits.softmax(-1)
        return routing_weights.new_zeros(logits.shape).scatter(-1, top_indices, routing_weights)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Maps (batch, length, in_features) to (batch, length, out_features)."""
        routing_weights = self.route(hidden_states[:, 0])
        if self.usage is not None:
            self.usage = self.usage + routing_weights.sum(0, dtype=torch.float32)
        routing_weights = SCALE * routing_weights[:, None]
        bottleneck = self.dropout(self.down(hidden_states).relu()).unflatten(-1, (routing_weights.shape[-1], -1))
        weighted = (bottleneck * routing_weights[..., None]).flatten(-2)
        return weighted @ self.up + routing_weights @ self.up_bias

    def pop_imbalance(self) -> Tensor:
        """Returns the squared coefficient of variation of `usage`, and resets it to None."""
        usage = self.usage
        assert usage is not None
        self.usage = None
        return usage.var(correction=0) / usage.mean().square()

    def capture_input(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._pending = inputs[0]

    def add_to_output(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        hidden_states = self._pending
        self._pending = None
        return output + self(hidden_states)
