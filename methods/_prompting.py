"""Shared by the prompt learners: tower selection, the weights to save, and parameters that expand with each task."""

from abc import abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor, nn

from clbench.models.backbone import Backbone, Tower
from clbench.models.prompts import Prompter, TowerSize
from clbench.training.plugins import Learner, get_plugin_name

#: None means "image" for a dual encoder, and "both" for any other backbone.
Towers = Literal["image", "text", "both"] | None
#: The code of L2P and DualPrompt initializes prompts and keys from U(0, INIT_RANGE).
INIT_RANGE = 0.01
#: Their learning rate, 0.03 at batch size 256, scaled to batch size 56. Weight decay would shrink unused prompts.
PROMPT_POOL_DEFAULTS = {"lr": 0.0066, "weight_decay": 0.0}


class PromptLearner(Learner):
    """Keeps the backbone frozen, and trains a prompter in each encoder that `towers` selects."""

    towers: Towers

    @abstractmethod
    def make_prompter(self, size: TowerSize) -> Prompter:
        """Returns a new prompter for an encoder of size `size`."""

    def start_next_task(self, prompter: Any) -> None:
        """Updates `prompter` at the start of every task but the first."""

    def get_prompted_towers(self, backbone: Backbone) -> dict[Tower, TowerSize]:
        """Returns the size of each encoder that gets a prompter."""
        selection = self.towers
        if selection is None:
            selection = "image" if backbone.embeds_separately else "both"
        return {tower: size for tower, size in backbone.tower_sizes().items() if selection in (tower, "both")}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        if not backbone.tower_sizes():
            return "the backbone does not support prompts. Choose a BLIP, a CLIP or a SigLIP"
        if not self.get_prompted_towers(backbone):
            return f"the backbone has no {self.towers} encoder to prompt. Unset {get_plugin_name(type(self))}.towers"
        return None

    def build(self, stage: int) -> None:
        for tower, size in self.get_prompted_towers(self.backbone).items():
            if stage == 0:
                self.backbone.add_prompter(tower, self.make_prompter(size))
            else:
                self.start_next_task(self.backbone.prompters[tower])
        self.train_new_head(stage == 0)

    def final_weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.backbone.prompters.state_dict(prefix="prompters.").items()}


class ExpandingParameter(nn.Module):
    """The trainable rows of the current task, preceded by the frozen rows of all earlier tasks.

    The earlier rows are a buffer, so the optimizer cannot update them, and the task count need not be known.
    """

    earlier: Tensor

    def __init__(self, initial_value: Tensor) -> None:
        super().__init__()
        self.current = nn.Parameter(initial_value)
        self.register_buffer("earlier", initial_value.new_empty(0, *initial_value.shape[1:]))

    def forward(self) -> Tensor:
        """Returns the rows of all tasks so far, oldest first."""
        return torch.cat([self.earlier, self.current])

    @torch.no_grad()
    def expand(self, initial_value: Tensor) -> None:
        """Appends the current rows to the frozen ones, and resets them to `initial_value`."""
        self.earlier = self()
        self.current.copy_(initial_value)


def sample_initial_prompt(*shape: int) -> Tensor:
    """Returns the initial value of a prompt or key of L2P or DualPrompt."""
    return INIT_RANGE * torch.rand(shape)


def sample_orthonormal_rows(count: int, layer_count: int, dim: int, earlier: Tensor | None = None) -> Tensor:
    """Returns random rows, (count, layer_count, dim), that are orthonormal and orthogonal to `earlier` in each layer.

    If there are more than `dim` rows in total, the oldest rows of `earlier` are ignored.
    """
    rows = torch.randn(count, layer_count, dim)
    if earlier is not None:
        rows = torch.cat([earlier.detach().cpu(), rows])
    basis, upper = torch.linalg.qr(rows[-dim:].permute(1, 2, 0))
    # With a positive diagonal in R, the QR decomposition equals Gram-Schmidt.
    basis = basis * upper.diagonal(dim1=1, dim2=2).sign()[:, None]
    return basis.permute(2, 0, 1)[-count:].contiguous()


def compute_orthogonality_loss(rows: Tensor) -> Tensor:
    """Returns `mean((M M^T - I)^2)`, summed over the layers of `rows`, (count, layer_count, dim)."""
    gram = torch.einsum("alw,blw->lab", rows, rows)
    identity = torch.eye(len(rows), device=rows.device)
    return (gram - identity).square().mean((1, 2)).sum()
