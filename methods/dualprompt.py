"""DualPrompt: general prefixes that all tasks share in the first layers, and each task's expert prefixes after them.

Wang et al. 2022, "DualPrompt: Complementary Prompting for Rehearsal-free Continual Learning". At test time a sample
gets the expert whose key is nearest to its query q. In training it gets the current task's, and the loss adds

    pull * (1 - cosine(q, the current task's key))
"""

from dataclasses import dataclass

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from clbench.models.prompts import Prompter, Prompts, TowerSize
from clbench.settings import Positive
from clbench.training.context import TrainingContext

from ._prompting import PROMPT_POOL_DEFAULTS, ExpandingParameter, PromptLearner, Towers, sample_initial_prompt


@dataclass
class DualPrompt(PromptLearner):
    general_layers: PositiveInt = 2
    general_length: PositiveInt = 5
    expert_layers: PositiveInt = 3
    expert_length: PositiveInt = 5
    pull: Positive = 1.0
    towers: Towers = None

    restarts_parameters = True
    default_settings = PROMPT_POOL_DEFAULTS
    search_space = {"general_length": (5, 10), "expert_length": (5, 10, 20)}

    def make_prompter(self, size: TowerSize) -> Prompter:
        # In a shallow encoder, the experts keep at least the last layer.
        general_layers = min(self.general_layers, size.layers - 1)
        expert_layers = min(self.expert_layers, size.layers - general_layers)
        general = sample_initial_prompt(general_layers, 2, self.general_length, size.width)
        expert = sample_initial_prompt(1, expert_layers, 2, self.expert_length, size.width)
        return DualPrompter(general, expert)

    def start_next_task(self, prompter: "DualPrompter") -> None:
        prompter.experts.expand(prompter.experts.current)
        prompter.keys.expand(sample_initial_prompt(*prompter.keys.current.shape))

    def loss(self, strategy: TrainingContext) -> Tensor | None:
        distance = self.backbone.prompt_loss()
        return None if distance is None else self.pull * distance


class DualPrompter(Prompter):
    """`general` has shape (layers, 2, length, hidden_size), and the first `expert` a further leading dimension of 1."""

    def __init__(self, general: Tensor, expert: Tensor) -> None:
        super().__init__()
        self.general = nn.Parameter(general)
        self.experts = ExpandingParameter(expert)
        self.keys = ExpandingParameter(sample_initial_prompt(1, expert.shape[-1]))

    def forward(self, queries: Tensor) -> Prompts:
        cosines = F.cosine_similarity(queries[:, None], self.keys(), dim=-1)
        # A teacher may be in train mode for its dropout, but it is frozen, and selects experts as at test time.
        is_training = self.training and self.experts.current.requires_grad
        experts = self.experts.current if is_training else self.experts()[cosines.argmax(-1)]
        by_layer = [*self.general[None].unbind(1), *experts.unbind(1)]
        prefixes = {layer: (pair[:, 0], pair[:, 1]) for layer, pair in enumerate(by_layer)}
        return Prompts(prefixes=prefixes, loss=1 - cosines[:, -1])
