"""Matching heads, which map a caption's features to two logits: no match and match."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: Multiplies `CosineHead.change`. The log-odds must shift by more than 1, but AdamW moves it only 0.1 in a short task.
HEAD_GAIN = 100
#: The pre-trained logit scales, near 100, rank captions identically but are overconfident for binary classification.
INITIAL_HEAD_SCALE = 10


class CosineHead(nn.Module):
    """Applies a positive scale and a bias to a cosine similarity. The log-odds at `centre` are initially zero."""

    centre: Tensor

    def __init__(self, center: Tensor) -> None:
        super().__init__()
        # "centre" and "change" are state dict keys in stored runs.
        self.register_buffer("centre", center.clone())
        self.change = nn.Parameter(torch.zeros(2))

    def compute_scale_and_bias(self) -> tuple[Tensor, Tensor]:
        """Returns the scalars for which the log-odds of a match are `scale * cosine + bias`."""
        log_scale, shift = HEAD_GAIN * self.change
        scale = INITIAL_HEAD_SCALE * log_scale.exp()
        return scale, shift - scale * self.centre

    def forward(self, cosines: Tensor) -> Tensor:
        """Maps `cosines`, (captions,), to logits (captions, 2), whose first column is zero."""
        scale, bias = self.compute_scale_and_bias()
        log_odds = scale * cosines + bias
        return F.pad(log_odds[:, None], (1, 0))


def build_two_layer_head(hidden_size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(hidden_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 2))
