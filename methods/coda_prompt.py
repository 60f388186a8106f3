"""CODA-Prompt: prefixes that are a weighted sum of components, of which each task adds its own.

Smith et al. 2023, "CODA-Prompt: COntinual Decomposed Attention-based Prompting for Rehearsal-Free Continual
Learning". A component has a prompt P, a key K and an attention vector A. A sample with the query q gets the prefix

    sum over the components so far of cosine(q * A, K) * P
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.models.prompts import Prompter, Prompts, TowerSize
from clbench.settings import NonNegative
from clbench.training.context import TrainingContext
from clbench.training.plugins import Learner

from ._prompting import ExpandingParameter, PromptLearner, Towers, compute_orthogonality_loss, sample_orthonormal_rows


@dataclass
class CodaPrompt(PromptLearner):
    components: PositiveInt = 10
    layers: PositiveInt = 5
    length: PositiveInt = 4
    orthogonality: NonNegative = 0.0
    towers: Towers = None

    restarts_parameters = True
    default_settings = {"weight_decay": 0.0}
    search_space = {"components": (5, 10, 20), "length": (4, 8, 16), "orthogonality": (0.0, 0.1)}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        for size in self.get_prompted_towers(backbone).values():
            if self.components > size.width:
                return f"coda-prompt.components={self.components} is too high: only {size.width} keys can be orthogonal"
        return super().refusal(learner, backbone)

    def make_prompter(self, size: TowerSize) -> Prompter:
        return ComponentPrompter(self.components, min(self.layers, size.layers), self.length, size.width)

    def start_next_task(self, prompter: "ComponentPrompter") -> None:
        for rows in (prompter.prompts, prompter.keys, prompter.attention):
            count, layer_count, dim = rows.current.shape
            rows.expand(sample_orthonormal_rows(count, layer_count, dim, earlier=rows()))

    def loss(self, strategy: TrainingContext) -> Tensor | None:
        penalty = self.backbone.prompt_loss()
        if penalty is None or self.orthogonality == 0:
            return None
        return self.orthogonality * penalty


class ComponentPrompter(Prompter):
    """Parameters have shape (components, layers, dim). A prompt is flattened, with its keys before its values."""

    def __init__(self, count: int, layer_count: int, length: int, hidden_size: int) -> None:
        super().__init__()
        self.prompts = ExpandingParameter(sample_orthonormal_rows(count, layer_count, 2 * length * hidden_size))
        self.keys = ExpandingParameter(sample_orthonormal_rows(count, layer_count, hidden_size))
        self.attention = ExpandingParameter(sample_orthonormal_rows(count, layer_count, hidden_size))

    def forward(self, queries: Tensor) -> Prompts:
        prompts, keys, attention = self.prompts(), self.keys(), self.attention()
        weights = F.cosine_similarity(queries[:, None, None] * attention, keys, dim=-1)
        by_layer = torch.einsum("scl,clp->lsp", weights, prompts).unflatten(-1, (2, -1, queries.shape[-1]))
        prefixes = {layer: (pair[:, 0], pair[:, 1]) for layer, pair in enumerate(by_layer)}
        penalties = [compute_orthogonality_loss(rows) for rows in (prompts, keys, attention)]
        return Prompts(prefixes=prefixes, loss=torch.stack(penalties).sum())
