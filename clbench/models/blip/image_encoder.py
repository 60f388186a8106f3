"""BLIP's image encoder: a vision transformer with stochastic depth (drop path)."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import stochastic_depth

from clbench.models.layers.attention import BlipImageAttention
from clbench.models.layers.base import SLOW_PATH, EncoderLayer, ForwardContext, LayerInputs, LayerStack, ModuleWrapper


class BlipImageEncoder(ModuleWrapper):
    """Wraps a BlipVisionModel. The drop probability rises linearly with depth, from 0 to `drop_path`."""

    embeddings: Any
    post_layernorm: nn.Module

    def __init__(self, hf_module: Any, drop_path: float) -> None:
        super().__init__(hf_module)
        self.config = hf_module.config
        self.encoder = DropPathStack(hf_module.encoder, drop_path)

    def forward(self, pixel_values: Tensor, *, context: ForwardContext = SLOW_PATH) -> Tensor:
        """Maps `pixel_values`, (images, 3, height, width), to (images, 1 + patches, hidden_size).

        Prompt tokens are appended to the patches, and are removed from the output.
        """
        hidden_states = self.embeddings(pixel_values)
        image_token_count = hidden_states.shape[1]
        if context.prompts.tokens is not None:
            hidden_states = torch.cat([hidden_states, context.prompts.tokens], dim=1)
        hidden_states = self.encoder(hidden_states, inputs=LayerInputs(), context=context)
        return self.post_layernorm(hidden_states[:, :image_token_count])


class DropPathStack(LayerStack):
    """A layer stack that drops residual branches independently for each image."""

    def __init__(self, hf_module: nn.Module, drop_path: float) -> None:
        super().__init__(hf_module, BlipImageLayer)
        self.drop_path = drop_path

    def sample_drop_path_scales(self, layer_index: int, hidden_states: Tensor) -> tuple[Tensor, ...]:
        probability = self.drop_path * layer_index / max(len(self) - 1, 1)
        ones = hidden_states.new_ones(2 * len(hidden_states), 1, 1)
        return stochastic_depth(ones, probability, "row", self.training).chunk(2)


class BlipImageLayer(EncoderLayer):
    """A pre-norm transformer layer whose residual branches are multiplied by `inputs.drop_path_scales`."""

    layer_norm1: nn.Module
    layer_norm2: nn.Module
    mlp: nn.Module

    def __init__(self, hf_module: Any) -> None:
        super().__init__(hf_module)
        self.self_attn = BlipImageAttention(hf_module.self_attn)

    def compute(self, hidden_states: Tensor, inputs: LayerInputs) -> Tensor:
        attention_scale, mlp_scale = inputs.drop_path_scales
        attention_output = self.self_attn(self.layer_norm1(hidden_states), inputs=inputs)
        hidden_states = hidden_states.addcmul(attention_output, attention_scale)
        return hidden_states.addcmul(self.mlp(self.layer_norm2(hidden_states)), mlp_scale)
