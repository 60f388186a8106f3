"""The text encoder of BERT and of BLIP, which adds cross-attention to the image."""

from typing import Any

import torch
from torch import Tensor, nn

from clbench.models.layers.attention import BertSelfAttention, CrossAttention
from clbench.models.layers.autocast import get_matmul_dtype
from clbench.models.layers.base import (
    SLOW_PATH,
    EncoderLayer,
    ForwardContext,
    ImageEncoding,
    LayerInputs,
    LayerStack,
    ModuleWrapper,
)


class BertEncoder(ModuleWrapper):
    """Wraps a BertModel or a BlipTextModel. Its input is the output of its `embeddings` module."""

    embeddings: Any

    def __init__(self, hf_module: Any) -> None:
        super().__init__(hf_module)
        self.config = hf_module.config
        self.encoder = LayerStack(hf_module.encoder, BertLayer)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        attention_mask: Tensor,
        image: ImageEncoding | None = None,
        output_length: int | None = None,
        context: ForwardContext = SLOW_PATH,
    ) -> Tensor:
        """Maps `hidden_states`, (captions, seq_len, hidden_size), to the last layer's output.

        Cross-attention is skipped if `image` is None. The output may be truncated to `output_length` tokens.
        """
        prompt_tokens = context.prompts.tokens
        if prompt_tokens is not None:
            hidden_states, attention_mask = self._insert_prompt_tokens(hidden_states, attention_mask, prompt_tokens)
        if context.trace is not None:
            context.trace.mask = attention_mask
        if not context.use_slow_path:
            # Convert to an additive mask once, rather than in every layer's attention.
            additive_mask = torch.zeros_like(attention_mask, dtype=get_matmul_dtype(hidden_states))
            attention_mask = additive_mask.masked_fill_(~attention_mask, -torch.inf)
        inputs = LayerInputs(attention_mask=attention_mask, output_length=output_length, image=image)
        return self.encoder(hidden_states, inputs=inputs, context=context)

    def _insert_prompt_tokens(
        self, hidden_states: Tensor, attention_mask: Tensor, prompt_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Inserts `prompt_tokens` after the first token, through the same embedding module as word tokens."""
        position_ids = torch.arange(1, 1 + prompt_tokens.shape[1], device=prompt_tokens.device)
        position_ids = position_ids.clamp(max=self.config.max_position_embeddings - 1)
        # BLIP's module adds the position embeddings in place.
        embedded = self.embeddings(inputs_embeds=prompt_tokens.clone(), position_ids=position_ids[None])
        hidden_states = torch.cat([hidden_states[:, :1], embedded, hidden_states[:, 1:]], dim=1)
        prompt_mask = attention_mask.new_ones(prompt_tokens.shape[:2])
        return hidden_states, torch.cat([attention_mask[:, :1], prompt_mask, attention_mask[:, 1:]], dim=1)


class BertLayer(EncoderLayer):
    """Applies self-attention, cross-attention if there is an image, and the MLP."""

    intermediate: nn.Module
    output: nn.Module

    def __init__(self, hf_module: Any) -> None:
        super().__init__(hf_module)
        self.attention = SelfAttentionBlock(hf_module.attention)
        if hasattr(hf_module, "crossattention"):
            self.crossattention = CrossAttentionBlock(hf_module.crossattention)

    def forward(self, hidden_states: Tensor, *, inputs: LayerInputs, context: ForwardContext = SLOW_PATH) -> Tensor:
        if inputs.image is not None:
            # This lookup is keyed by module, so inside `compute` it would force a recompilation for each layer.
            inputs = inputs._replace(image=self.crossattention.self.attach_cached_key_value(inputs.image))
        return super().forward(hidden_states, inputs=inputs, context=context)

    def compute(self, hidden_states: Tensor, inputs: LayerInputs) -> Tensor:
        hidden_states = self.attention(hidden_states, inputs=inputs)
        if inputs.image is not None:
            hidden_states = self.crossattention(hidden_states, image=inputs.image)
        return self.output(self.intermediate(hidden_states), hidden_states)


class SelfAttentionBlock(ModuleWrapper):
    """Applies self-attention, the output projection, the residual connection and layer normalization."""

    output: nn.Module

    def __init__(self, hf_module: Any) -> None:
        super().__init__(hf_module)
        self.self = BertSelfAttention(hf_module.self)

    def forward(self, hidden_states: Tensor, *, inputs: LayerInputs) -> Tensor:
        """Maps (captions, seq_len, hidden_size) to the same shape, truncated to `inputs.output_length` tokens."""
        if inputs.output_length is None:
            return self.output(self.self(hidden_states, inputs=inputs), hidden_states)
        query_input = hidden_states[:, : inputs.output_length].contiguous()
        return self.output(self.self(hidden_states, inputs=inputs, query_input=query_input), query_input)


class CrossAttentionBlock(ModuleWrapper):
    """Applies cross-attention, the output projection, the residual connection and layer normalization."""

    output: nn.Module

    def __init__(self, hf_module: Any) -> None:
        super().__init__(hf_module)
        self.self = CrossAttention(hf_module.self)

    def forward(self, hidden_states: Tensor, *, image: ImageEncoding) -> Tensor:
        return self.output(self.self(hidden_states, image=image), hidden_states)
