"""Fused self-attention, and cross-attention in which all captions of an image share its hidden states."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from clbench.models.adapters.lora import compute_effective_weight
from clbench.models.hooks import get_hooks
from clbench.models.layers.autocast import cast_for_matmul
from clbench.models.layers.base import ImageEncoding, LayerInputs, ModuleWrapper
from clbench.models.prompts import Prefix

#: Excludes cuDNN attention, which builds a plan for each new shape, while caption lengths vary between batches.
DYNAMIC_SHAPE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention(ModuleWrapper):
    """The base class of the attention modules, which differ in the names of their linear layers."""

    dropout: nn.Dropout
    is_cross_attention = False

    def __init__(self, hf_module: Any) -> None:
        super().__init__(hf_module)
        self.num_heads: int = hf_module.num_heads if hasattr(hf_module, "num_heads") else hf_module.num_attention_heads
        if isinstance(hf_module.dropout, int | float):  # CLIP and SigLIP store only the probability.
            self.dropout = nn.Dropout(hf_module.dropout).train(hf_module.training)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        prefix: Prefix | None = None,
    ) -> Tensor:
        """Returns multi-head attention's output, (batch, queries, hidden_size).

        `query` has that shape, and `key` and `value` are (batch, keys, hidden_size). `attention_mask` is (batch, keys)
        or (batch, queries, keys). Every query can attend to `prefix`.
        """
        if prefix is not None:
            prefix_keys, prefix_values = prefix
            key = torch.cat([prefix_keys.to(key.dtype), key], dim=1)
            value = torch.cat([prefix_values.to(value.dtype), value], dim=1)
            if attention_mask is not None:
                unmasked_value = 0.0 if attention_mask.is_floating_point() else True
                attention_mask = F.pad(attention_mask, (prefix_keys.shape[1], 0), value=unmasked_value)
        if attention_mask is not None:
            attention_mask = attention_mask.view(len(attention_mask), 1, -1, attention_mask.shape[-1])

        query, key, value = self._split_heads(query), self._split_heads(key), self._split_heads(value)
        if get_hooks(self.dropout):
            output = self._attend_unfused(query, key, value, attention_mask)
        else:
            dropout_p = self.dropout.p if self.training else 0.0
            # Self-attention without a mask has unpadded inputs, whose shape is the same in every batch.
            has_dynamic_shape = attention_mask is not None or self.is_cross_attention
            with sdpa_kernel(DYNAMIC_SHAPE_BACKENDS) if has_dynamic_shape and not query.is_cpu else nullcontext():
                output = F.scaled_dot_product_attention(query, key, value, attention_mask, dropout_p)
        return output.transpose(1, 2).flatten(2)

    def _split_heads(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def _attend_unfused(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Passes the attention weights, (batch, num_heads, queries, keys), through `dropout` so that its hooks fire."""
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if attention_mask is not None and attention_mask.is_floating_point():
            scores = scores + attention_mask
        elif attention_mask is not None:
            scores = scores.masked_fill(~attention_mask, -torch.inf)
        return self.dropout(scores.softmax(-1)) @ value


class BlipImageAttention(Attention):
    """The self-attention of BLIP's image encoder, with a fused query, key and value projection."""

    qkv: nn.Module
    projection: nn.Module

    def forward(self, hidden_states: Tensor, *, inputs: LayerInputs) -> Tensor:
        """Maps (images, tokens, hidden_size) to the same shape."""
        query, key, value = self.qkv(hidden_states).chunk(3, dim=-1)
        return self.projection(self.attend(query, key, value, prefix=inputs.prefix))


class DualEncoderAttention(Attention):
    """The self-attention of both towers of CLIP and SigLIP."""

    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    out_proj: nn.Module

    def forward(self, hidden_states: Tensor, *, inputs: LayerInputs) -> Tensor:
        """Maps (batch, seq_len, hidden_size) to the same shape, truncated to `inputs.output_length` tokens."""
        hidden_states = cast_for_matmul(hidden_states)
        query = self.q_proj(hidden_states[:, : inputs.output_length])
        attention_mask = None if inputs.attention_mask is None else inputs.attention_mask[:, : inputs.output_length]
        key, value = self.k_proj(hidden_states), self.v_proj(hidden_states)
        return self.out_proj(self.attend(query, key, value, attention_mask, inputs.prefix))


class BertSelfAttention(Attention):
    """The self-attention of BERT and of BLIP's text encoder."""

    query: nn.Module
    key: nn.Module
    value: nn.Module

    def forward(self, hidden_states: Tensor, *, inputs: LayerInputs, query_input: Tensor | None = None) -> Tensor:
        """Attends over (captions, seq_len, hidden_size), with the queries from `query_input` if it is not None."""
        hidden_states = cast_for_matmul(hidden_states)
        query = self.query(hidden_states if query_input is None else query_input)
        key, value = self.key(hidden_states), self.value(hidden_states)
        return self.attend(query, key, value, inputs.attention_mask, inputs.prefix)


class CrossAttention(Attention):
    """BLIP's caption-to-image attention, which does not repeat an image's hidden states for each caption."""

    query: nn.Module
    key: nn.Module
    value: Any
    is_cross_attention = True

    def forward(self, hidden_states: Tensor, *, image: ImageEncoding) -> Tensor:
        """Maps (images * captions, seq_len, hidden_size) to the same shape."""
        query = self.query(hidden_states).reshape(len(image.hidden_states), -1, hidden_states.shape[-1])
        if self._should_skip_projections(query, image):
            key_weight = compute_effective_weight(self.key)
            value_weight = compute_effective_weight(self.value)
            if key_weight is not None and value_weight is not None:
                output = self._attend_unprojected(query, image.hidden_states, key_weight, value_weight)
                return output.view_as(hidden_states)

        key, value = image.layer_key_value or self._project(image.hidden_states)
        return self.attend(query, key, value).reshape_as(hidden_states)

    def attach_cached_key_value(self, image: ImageEncoding) -> ImageEncoding:
        """Returns `image` with `layer_key_value` set if it has a `key_value_cache`, which is filled on first use."""
        if image.key_value_cache is None:
            return image
        if self not in image.key_value_cache:
            image.key_value_cache[self] = self._project(image.hidden_states)
        return ImageEncoding(image.hidden_states, layer_key_value=image.key_value_cache[self])

    def _project(self, image_hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        image_hidden_states = cast_for_matmul(image_hidden_states)
        return self.key(image_hidden_states), self.value(image_hidden_states)

    def _should_skip_projections(self, query: Tensor, image: ImageEncoding) -> bool:
        if image.layer_key_value is not None or get_hooks(self.dropout):
            return False
        query_count = query.shape[1]
        _, key_count, hidden_size = image.hidden_states.shape
        unprojected_flops = query_count * (hidden_size + self.num_heads * key_count)
        projected_flops = key_count * (hidden_size + query_count)
        return unprojected_flops < projected_flops

    def _attend_unprojected(self, query: Tensor, patches: Tensor, key_weight: Tensor, value_weight: Tensor) -> Tensor:
        """Computes the same attention, but applies the key and value weights to the few queries, not the many patches.

        The key bias cancels in the softmax. The value bias is scaled by the sum of the attention weights after dropout.
        """
        head_shape = (self.num_heads, -1)
        query = query.unflatten(-1, head_shape)
        query = torch.einsum("nqhd,hdw->nqhw", query * query.shape[-1] ** -0.5, key_weight.unflatten(0, head_shape))
        attention_weights = self.dropout(torch.einsum("nqhw,nkw->nqhk", query, patches).softmax(-1))
        pooled = torch.einsum("nqhk,nkw->nqhw", attention_weights, patches)
        output = torch.einsum("nqhw,hdw->nqhd", pooled, value_weight.unflatten(0, head_shape))
        bias = attention_weights.sum(-1, keepdim=True) * self.value.bias.view(head_shape)
        return (output + bias).contiguous()
