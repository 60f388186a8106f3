"""The layer stack that all encoders share, and the arguments of its forward pass.

Each module here wraps a transformers module and registers its children under the same names, so weights, adapters and
exports keep transformers' names while the forward pass is faster. Every module takes `hidden_states` as its only
positional argument and returns a plain tensor, so that a hook can read or replace either.
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from clbench.models.features import HiddenStateTrace
from clbench.models.hooks import find_hooked_modules, has_external_hook
from clbench.models.layers.autocast import WeightCastCache
from clbench.models.prompts import Prefix, Prompts


@dataclass(frozen=True)
class ImageEncoding:
    """The output of BLIP's image encoder, to which its text encoder cross-attends."""

    #: (images, image_tokens, hidden_size)
    hidden_states: Tensor
    #: The keys and values of each cross-attention module. It is None unless the images are scored many times.
    key_value_cache: dict[nn.Module, tuple[Tensor, Tensor]] | None = None
    #: The entry of `key_value_cache` for the layer that receives this object.
    layer_key_value: tuple[Tensor, Tensor] | None = None


class LayerInputs(NamedTuple):
    """A layer's arguments other than `hidden_states`. Each layer class reads only the fields that apply to it."""

    #: (batch, seq_len) or (batch, seq_len, seq_len). It is boolean, or on the fast path possibly additive (0 or -inf).
    attention_mask: Tensor | None = None
    #: The number of leading tokens that the layer returns, or None for all.
    output_length: int | None = None
    prefix: Prefix | None = None
    image: ImageEncoding | None = None
    #: The stochastic depth scales of the attention and MLP branches, each (images, 1, 1).
    drop_path_scales: tuple[Tensor, ...] = ()
    #: The token permutation that a parallel adapter on the MLP expects, (batch, seq_len).
    adapter_token_order: Tensor | None = None


@dataclass(frozen=True)
class ForwardContext:
    """The options of one forward pass through an encoder."""

    #: `Backbone.run_layer`, which applies gradient checkpointing and `torch.compile`.
    run_layer: Callable[..., Tensor] = operator.call
    prompts: Prompts = field(default_factory=Prompts)
    trace: HiddenStateTrace | None = None
    #: Whether a hook or a trace observes the hidden states. The slow path computes every token, in its original order.
    use_slow_path: bool = False


#: The default for an encoder that is called directly rather than through its backbone.
SLOW_PATH = ForwardContext(use_slow_path=True)


class ModuleWrapper(nn.Module):
    """Replaces the transformers module `hf_module`, and registers its children under the same names."""

    def __init__(self, hf_module: nn.Module) -> None:
        super().__init__()
        self.training = hf_module.training
        for name, child in hf_module.named_children():
            self.add_module(name, child)

    def needs_slow_path(self) -> bool:
        """Returns whether a `ModuleWrapper` in this module has any hook, or another submodule has an external one."""
        hooked_modules = find_hooked_modules(self)
        return any(isinstance(module, ModuleWrapper) or has_external_hook(module) for module in hooked_modules)


class EncoderLayer(ModuleWrapper):
    """A transformer layer. Hooks on the layer itself fire once, because only `compute` is checkpointed or compiled."""

    #: Empty except in a teacher.
    weight_cast_cache = WeightCastCache()

    def forward(self, hidden_states: Tensor, *, inputs: LayerInputs, context: ForwardContext = SLOW_PATH) -> Tensor:
        """Maps (batch, seq_len, hidden_size) to the same shape, truncated to `inputs.output_length` tokens."""
        # Gradient checkpointing would fire an external hook twice, or miss one that is removed before backward.
        if context.use_slow_path and any(has_external_hook(child) for child in self.children()):
            return self.compute(hidden_states, inputs)
        # The unbound method is the same object for all layers and model copies, so they share its compiled code.
        return context.run_layer(type(self).compute, self, hidden_states, inputs)

    def compute(self, hidden_states: Tensor, inputs: LayerInputs) -> Tensor:
        raise NotImplementedError


class LayerStack(ModuleWrapper):
    """Runs an encoder's layers in sequence, each wrapped in `layer_class`."""

    def __init__(self, hf_module: nn.Module, layer_class: type[EncoderLayer]) -> None:
        super().__init__(hf_module)
        # BERT's ModuleList is named "layer", and that of the other models "layers".
        self.list_name = "layer" if hasattr(hf_module, "layer") else "layers"
        layers = nn.ModuleList(layer_class(layer) for layer in getattr(hf_module, self.list_name))
        self.add_module(self.list_name, layers)

    def __len__(self) -> int:
        return len(getattr(self, self.list_name))

    def forward(self, hidden_states: Tensor, *, inputs: LayerInputs, context: ForwardContext = SLOW_PATH) -> Tensor:
        """Maps `hidden_states`, (batch, seq_len, hidden_size), to the last layer's output.

        On the fast path, the last layer computes only the first `inputs.output_length` tokens.
        """
        last_index = len(self) - 1
        for layer_index, layer in enumerate(getattr(self, self.list_name)):
            output_length = inputs.output_length if layer_index == last_index and not context.use_slow_path else None
            layer_inputs = inputs._replace(
                output_length=output_length,
                prefix=context.prompts.prefixes.get(layer_index),
                drop_path_scales=self.sample_drop_path_scales(layer_index, hidden_states),
            )
            # A hook may read the weights, and must see the float32 ones.
            with nullcontext() if context.use_slow_path else layer.weight_cast_cache.swap_in(hidden_states):
                hidden_states = layer(hidden_states, inputs=layer_inputs, context=context)
            if context.trace is not None:
                context.trace.layers.append(hidden_states)
        return hidden_states

    def sample_drop_path_scales(self, layer_index: int, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """Returns `LayerInputs.drop_path_scales` for a layer. An encoder with stochastic depth overrides this."""
        return ()
