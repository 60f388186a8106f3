"""L2P: a pool of prompts that all tasks share, of which each sample gets those with the nearest keys.

Wang et al. 2022, "Learning to Prompt for Continual Learning". The selected prompts are extra input tokens. With
q the sample's query, the loss adds

    pull * sum over the selected keys k of (1 - cosine(q, k))
"""

from dataclasses import dataclass

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from clbench.errors import UserError
from clbench.models.prompts import Prompter, Prompts, TowerSize
from clbench.settings import NonNegative
from clbench.training.context import TrainingContext

from ._prompting import PROMPT_POOL_DEFAULTS, PromptLearner, Towers, sample_initial_prompt


@dataclass
class L2P(PromptLearner):
    pool: PositiveInt = 10
    top: PositiveInt = 4
    length: PositiveInt = 10
    pull: NonNegative = 1.0
    towers: Towers = None

    is_boundary_free = True
    default_settings = PROMPT_POOL_DEFAULTS
    search_space = {"pool": (10, 20, 30), "length": (5, 10)}

    def __post_init__(self) -> None:
        if self.top > self.pool:
            raise UserError(f"l2p.top={self.top} must not exceed l2p.pool={self.pool}.")

    def make_prompter(self, size: TowerSize) -> Prompter:
        return PromptPool(self.pool, self.top, self.length, size.width)

    def loss(self, strategy: TrainingContext) -> Tensor | None:
        distance = self.backbone.prompt_loss()
        if distance is None or self.pull == 0:
            return None
        return self.pull * distance


class PromptPool(Prompter):
    """Selects each sample's `top` prompts, in order of descending cosine similarity."""

    def __init__(self, pool: int, top: int, length: int, hidden_size: int) -> None:
        super().__init__()
        self.top = top
        self.keys = nn.Parameter(sample_initial_prompt(pool, hidden_size))
        self.tokens = nn.Parameter(sample_initial_prompt(pool, length, hidden_size))

    def forward(self, queries: Tensor) -> Prompts:
        cosines = F.cosine_similarity(queries[:, None], self.keys, dim=-1)
        top_cosines, top_indices = cosines.topk(self.top)
        # Unlike indexing, a matmul has a deterministic backward pass on every device.
        one_hot = F.one_hot(top_indices, len(self.keys)).to(self.tokens.dtype)
        tokens = (one_hot @ self.tokens.flatten(1)).view(len(queries), -1, self.tokens.shape[-1])
        return Prompts(tokens=tokens, loss=(1 - top_cosines).sum(-1))
