"""Runs a built-in encoder with its backbone's prompts, gradient checkpointing and compilation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from clbench.models.backbone import Backbone, Tower
from clbench.models.features import HiddenStateTrace
from clbench.models.layers.base import ForwardContext, ModuleWrapper


def run_encoder(
    backbone: Backbone,
    tower: Tower,
    encoder: ModuleWrapper,
    inputs: Tensor,
    trace: HiddenStateTrace | None,
    **kwargs: Any,
) -> Tensor:
    """Returns `encoder(inputs, **kwargs)`, after a query pass without prompts if the tower's prompter needs one."""
    context = ForwardContext(backbone.run_layer, use_slow_path=encoder.needs_slow_path())
    if tower in backbone.prompters:
        queries = None
        if backbone.prompters[tower].needs_query:
            query_kwargs = {name: value for name, value in kwargs.items() if name != "image"}  # No cross-attention.
            with torch.no_grad(), _use_eval_mode(backbone):
                output = encoder(inputs, context=context, **query_kwargs)
            # A dual encoder's towers return a pooled output. BLIP and BERT are pooled at their first token.
            queries = (output[:, 0] if output.dim() == 3 else output).float()
        # Prompters run in float32, because lower-precision similarities would tie.
        with torch.autocast(next(encoder.parameters()).device.type, enabled=False):
            prompts = backbone.prompters.select_prompts(tower, queries, len(inputs), backbone.tower_sizes()[tower])
        context = replace(context, prompts=prompts)
    if trace is not None:
        context = replace(context, trace=trace, use_slow_path=True)
    return encoder(inputs, context=context, **kwargs)


@contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
