"""CoOp: learned context tokens that are prepended to every caption, and shared by all tasks.

Zhou et al. 2022, "Learning to Prompt for Vision-Language Models". With learned vectors v, the text encoder reads

    v_1 ... v_length, and then the caption
"""

from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from clbench.models.backbone import Backbone
from clbench.models.prompts import Prompter, Prompts, TowerSize
from clbench.settings import OrNone
from clbench.training.plugins import Learner

from ._prompting import PromptLearner

#: The authors' initialization. It is also the std of CLIP's token embeddings, for which they tuned the learning rate.
INIT_STD = 0.02
COMMON_WORDS = "a photo of a small red circle"


@dataclass
class CoOp(PromptLearner):
    length: PositiveInt = 16
    #: Words that initialize the context and override `length`. With None, the initialization is random.
    words: OrNone[str] = None

    towers = "text"
    is_boundary_free = True
    search_space = {"length": (4, 8, 16)}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        if "text" not in backbone.tower_sizes():
            return "the backbone does not support prompts in its text encoder. Choose a BLIP, a CLIP or a SigLIP"
        if self.words is not None and len(backbone.embed_words(self.words)) == 0:
            return f"coop.words={self.words!r} has no tokens. Pass at least one word, or unset it"
        return None

    def make_prompter(self, size: TowerSize) -> Prompter:
        unit = self.backbone.embed_words(COMMON_WORDS).std().item() / INIT_STD
        if self.words is None:
            return ContextPrompter(INIT_STD * torch.randn(self.length, size.width), unit)
        return ContextPrompter(self.backbone.embed_words(self.words), unit)


class ContextPrompter(Prompter):
    """Prepends the same tokens to every caption. `initial_tokens` has shape (length, hidden_size).

    The parameter is divided by the scale `unit`, so that updates are proportional to the std of the token embeddings.
    """

    needs_query = False

    def __init__(self, initial_tokens: Tensor, unit: float) -> None:
        super().__init__()
        self.unit = unit
        self.tokens = nn.Parameter(initial_tokens / unit)

    def forward(self, queries: None) -> Prompts:
        return Prompts(tokens=self.unit * self.tokens[None])
