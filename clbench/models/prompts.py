"""Prompt tuning: learned input tokens and attention prefixes, which a method selects for each image or caption."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clbench.errors import UserError

#: The keys and values prepended in one layer's self-attention, each (batch, length, hidden_size).
Prefix = tuple[Tensor, Tensor]


class TowerSize(NamedTuple):
    """The hidden size (`width`) and the number of `layers` of an encoder."""

    width: int
    layers: int


@dataclass(frozen=True)
class Prompts:
    """The prompts for one forward pass of an encoder. All fields are optional.

    A sample is an image or a caption, depending on the tower. A batch dimension of 1 is broadcast to all samples.
    """

    #: Token embeddings that are inserted into the encoder's input, (batch, length, hidden_size).
    tokens: Tensor | None = None
    #: Maps a layer index, from 0, to `(keys, values)`, each (batch, length, hidden_size). They are prepended after that
    #: layer's key and value projections. Every token can attend to them, even under CLIP's causal mask.
    prefixes: Mapping[int, Prefix] = field(default_factory=dict)
    #: An auxiliary loss per sample, (batch,). `Backbone.prompt_loss` returns its mean.
    loss: Tensor | None = None


class Prompter(nn.Module, ABC):
    """Selects the prompts of one encoder. Register it with `Backbone.add_prompter`.

    It runs in float32, possibly on chunks of a batch, so a sample's prompts must depend only on that sample's query.
    """

    #: Set it to False if all samples get the same prompts, which skips the forward pass that computes the queries.
    needs_query: bool = True

    @abstractmethod
    def forward(self, queries: Any) -> Prompts:
        """Returns the prompts for `queries`, which is (batch, hidden_size), or None unless `needs_query`.

        A query is the encoder's pooled output before any projection. It comes from an extra forward pass with the
        current weights, and without prompts, gradients or dropout. BLIP's text query is computed without the image.
        """


class Prompters(nn.ModuleDict):
    """A backbone's prompters by tower, with the losses of their last forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self._losses: dict[str, list[Tensor]] = {}

    def select_prompts(self, tower: str, queries: Tensor | None, batch_size: int, size: TowerSize) -> Prompts:
        """Calls the prompter of `tower`, records its loss, and returns its prompts expanded to `batch_size`."""
        prompts = self[tower](queries)
        tokens = None if prompts.tokens is None else _expand_to_batch(prompts.tokens, batch_size, size)
        prefixes = {}
        for index, (keys, values) in prompts.prefixes.items():
            if index not in range(size.layers):
                raise UserError(f"Got a prefix for layer {index} of the {tower} encoder. Use 0 to {size.layers - 1}.")
            prefixes[index] = _expand_to_batch(keys, batch_size, size), _expand_to_batch(values, batch_size, size)
        if prompts.loss is not None and torch.is_grad_enabled():
            self._losses.setdefault(tower, []).append(prompts.loss.expand(batch_size))
        return Prompts(tokens, prefixes)

    def reset_losses(self, tower: str) -> None:
        """Discards the recorded losses of `tower`, unless gradients are disabled."""
        if torch.is_grad_enabled():
            self._losses.pop(tower, None)

    def compute_loss(self) -> Tensor | None:
        """Returns the sum of the towers' mean losses, or None if no loss is recorded."""
        mean_losses = [torch.cat(losses).mean() for losses in self._losses.values()]
        return torch.stack(mean_losses).sum() if mean_losses else None

    def __getstate__(self) -> dict[str, Any]:
        """Omits the losses, because non-leaf tensors cannot be deep-copied."""
        return super().__getstate__() | {"_losses": {}}


def _expand_to_batch(prompt: Tensor, batch_size: int, size: TowerSize) -> Tensor:
    if prompt.dim() != 3 or len(prompt) not in (1, batch_size) or prompt.shape[-1] != size.width:
        raise UserError(
            f"A prompter returned shape {tuple(prompt.shape)}. Expected ({batch_size}, length, {size.width}), "
            f"or (1, length, {size.width}) for a prompt that all samples share."
        )
    return prompt.expand(batch_size, -1, -1)
