"""The image and text towers of CLIP and SigLIP. Each returns one pooled vector per sample."""

from typing import Any

import torch
from torch import Tensor, nn

from clbench.errors import UserError
from clbench.models.layers.attention import DualEncoderAttention
from clbench.models.layers.base import SLOW_PATH, EncoderLayer, ForwardContext, LayerInputs, LayerStack, ModuleWrapper


class DualTower(ModuleWrapper):
    """The base class of the towers of CLIP and SigLIP, which share one layer class."""

    embeddings: Any

    def __init__(self, hf_module: Any, is_clip: bool) -> None:
        super().__init__(hf_module)
        self.config = hf_module.config
        self.is_clip = is_clip
        self.encoder = LayerStack(hf_module.encoder, DualEncoderLayer)


class DualImageEncoder(DualTower):
    """Wraps a CLIPVisionModel, which pools its class token, or a SiglipVisionModel, which uses attention pooling."""

    pre_layrnorm: nn.Module  # transformers' spelling
    post_layernorm: nn.Module
    head: nn.Module

    def forward(self, pixel_values: Tensor, *, context: ForwardContext = SLOW_PATH) -> Tensor:
        """Maps `pixel_values`, (images, 3, height, width), to (images, hidden_size).

        Prompt tokens are appended to the patches, and are not pooled.
        """
        hidden_states = self.embeddings(pixel_values)
        if self.is_clip:
            hidden_states = self.pre_layrnorm(hidden_states)
        image_token_count = hidden_states.shape[1]
        if context.prompts.tokens is not None:
            hidden_states = torch.cat([hidden_states, context.prompts.tokens], dim=1)

        if self.is_clip:
            hidden_states = self.encoder(hidden_states, inputs=LayerInputs(output_length=1), context=context)
            return self.post_layernorm(hidden_states[:, 0])
        hidden_states = self.encoder(hidden_states, inputs=LayerInputs(), context=context)
        return self.head(self.post_layernorm(hidden_states[:, :image_token_count]))


class DualTextEncoder(DualTower):
    """Wraps a CLIPTextModel, which is causal, or a SiglipTextModel. Both pool the last unmasked token."""

    final_layer_norm: nn.Module
    head: nn.Module

    def forward(self, hidden_states: Tensor, *, attention_mask: Tensor, context: ForwardContext = SLOW_PATH) -> Tensor:
        """Maps embeddings, (captions, seq_len, hidden_size), and their `attention_mask` to (captions, hidden_size)."""
        prompt_tokens = context.prompts.tokens
        if prompt_tokens is not None:
            hidden_states, attention_mask = self._insert_prompt_tokens(hidden_states, attention_mask, prompt_tokens)
        if context.trace is not None:
            context.trace.mask = attention_mask

        seq_len = attention_mask.shape[1]
        position_ids = torch.arange(seq_len, device=attention_mask.device)
        pooled_index = attention_mask.sum(1, keepdim=True) - 1
        # Reverses each caption, so that the pooled token comes first. Padding stays at the end.
        reversed_ids = (pooled_index - position_ids) % seq_len

        if context.use_slow_path:
            causal_mask = self._build_causal_mask(position_ids[None])
            inputs = LayerInputs(attention_mask=causal_mask, adapter_token_order=reversed_ids)
            hidden_states = self.encoder(hidden_states, inputs=inputs, context=context)
            return _gather_tokens(self.final_layer_norm(hidden_states), pooled_index)[:, 0]

        # Position embeddings are already added, so reversing is exact. The last layer computes only the pooled token.
        inputs = LayerInputs(attention_mask=self._build_causal_mask(reversed_ids), output_length=1)
        hidden_states = self.encoder(_gather_tokens(hidden_states, reversed_ids), inputs=inputs, context=context)
        return self.final_layer_norm(hidden_states[:, 0])

    def _build_causal_mask(self, position_ids: Tensor) -> Tensor | None:
        """Maps `position_ids`, (captions, seq_len), to CLIP's mask (captions, seq_len, seq_len). SigLIP has none."""
        return position_ids[:, None, :] <= position_ids[:, :, None] if self.is_clip else None

    def _insert_prompt_tokens(
        self, hidden_states: Tensor, attention_mask: Tensor, prompt_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Inserts `prompt_tokens` before the caption's tokens, and reapplies the position embeddings."""
        position_table = self.embeddings.position_embedding.weight
        seq_len = hidden_states.shape[1]
        prompt_length = prompt_tokens.shape[1]
        if prompt_length > len(position_table) - 3:
            raise UserError(f"Got {prompt_length} prompt tokens, but at most {len(position_table) - 3} fit. Use fewer.")

        start = 1 if self.is_clip else 0  # SigLIP has no start token.
        token_embeddings = hidden_states - position_table[:seq_len]
        token_embeddings = torch.cat([token_embeddings[:, :start], prompt_tokens, token_embeddings[:, start:]], dim=1)
        prompt_mask = attention_mask.new_ones(prompt_tokens.shape[:2])
        attention_mask = torch.cat([attention_mask[:, :start], prompt_mask, attention_mask[:, start:]], dim=1)
        if not self.is_clip:
            # SigLIP pools at a fixed position, so the prompt tokens displace trailing padding.
            token_embeddings, attention_mask = token_embeddings[:, :seq_len], attention_mask[:, :seq_len]
        position_ids = torch.arange(token_embeddings.shape[1], device=token_embeddings.device)
        return token_embeddings + position_table[position_ids.clamp(max=len(position_table) - 1)], attention_mask


class DualEncoderLayer(EncoderLayer):
    """A pre-norm transformer layer."""

    layer_norm1: nn.Module
    layer_norm2: nn.Module
    mlp: nn.Module

    def __init__(self, hf_module: Any) -> None:
        super().__init__(hf_module)
        self.self_attn = DualEncoderAttention(hf_module.self_attn)

    def compute(self, hidden_states: Tensor, inputs: LayerInputs) -> Tensor:
        attention_output = self.self_attn(self.layer_norm1(hidden_states), inputs=inputs)
        hidden_states = hidden_states[:, : inputs.output_length] + attention_output
        if inputs.adapter_token_order is None or not self.layer_norm2._forward_pre_hooks:
            return hidden_states + self.mlp(self.layer_norm2(hidden_states))
        # A parallel adapter hooks layer_norm2, and its router expects the pooled token first.
        # The permutation is its own inverse.
        mlp_output = self.mlp(self.layer_norm2(_gather_tokens(hidden_states, inputs.adapter_token_order)))
        return hidden_states + _gather_tokens(mlp_output, inputs.adapter_token_order)


def _gather_tokens(hidden_states: Tensor, indices: Tensor) -> Tensor:
    """Selects the tokens at `indices`, (batch, count), from `hidden_states`, (batch, seq_len, hidden_size)."""
    return hidden_states.take_along_dim(indices[..., None], dim=1)
