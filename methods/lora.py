"""One LoRA, trained on each task in sequence.

Hu et al. 2022, "LoRA: Low-Rank Adaptation of Large Language Models". Each target module applies

    W + B A / rank
"""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import PositiveInt

from clbench.errors import UserError
from clbench.models.adapters.lora import add_lora, get_lora_factors, get_lora_layers
from clbench.models.adapters.target_modules import select_target_modules
from clbench.models.backbone import Backbone
from clbench.settings import OrNone, TupleOf
from clbench.training.plugins import Learner


@dataclass
class Lora(Learner):
    rank: PositiveInt = 16
    #: The initialization of B. With "normal", as in ZAF's code, a new LoRA changes the output before any training.
    init: Literal["zero", "normal"] = "zero"
    towers: Literal["both", "image", "text"] = "both"
    #: The target modules: layer kinds, such as "query" and "mlp", or name suffixes. None selects every linear layer.
    sites: OrNone[TupleOf[str]] = None

    is_boundary_free = True
    protocol_options = {"paper": {"init": "normal"}}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        try:
            select_target_modules(backbone, self.towers, self.sites)
        except UserError as error:
            return str(error).rstrip(".")
        return None

    def build(self, stage: int) -> None:
        if stage == 0:
            #: The initialization std of the factors, by target module.
            self.init_stds = select_target_modules(self.backbone, self.towers, self.sites)
            add_lora(self.backbone, list(self.init_stds), self.rank)
            self.reset_lora_parameters()
        self.train_new_head(stage == 0)

    @torch.no_grad()
    def reset_lora_parameters(self) -> None:
        for name, layer in get_lora_layers(self.backbone).items():
            a, b = get_lora_factors(layer)
            std = self.init_stds[name]
            # Sample on the CPU, so that a seed gives the same factors on every device.
            a.copy_(torch.randn(a.shape) * std)
            b.copy_(torch.randn(b.shape) * (std if self.init == "normal" else 0))
