"""BLIP with transformers' unmodified forward passes, the baseline for speed measurements."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BlipTextModel, BlipVisionModel

from clbench.models.backbone import Tower
from clbench.models.blip.model import Blip
from clbench.models.features import Features, HiddenStateTrace, build_features
from clbench.models.inputs import Batch
from clbench.models.layers.base import ModuleWrapper
from clbench.models.prompts import TowerSize


class PlainBlip(Blip):
    """Runs transformers' forward passes, which encode the image once per caption and have no drop path."""

    merge_lora_on_forward = False

    vision_model: Any
    text_encoder: Any

    def encode(self, images: Tensor | None, reused: bool = False) -> Tensor:  # type: ignore[override]
        assert images is not None
        return self.normalise(images)

    def score(self, encoded: Tensor, embedded: Tensor, attention_mask: Tensor) -> Tensor:  # type: ignore[override]
        pixel_values = encoded.repeat_interleave(attention_mask.shape[1], dim=0)
        image_hidden_states = self.vision_model(pixel_values=pixel_values).last_hidden_state
        text_output = self.text_encoder(
            encoder_embeds=embedded.flatten(0, 1),
            attention_mask=attention_mask.flatten(0, 1),
            encoder_hidden_states=image_hidden_states,
        )
        return self.classify(text_output.last_hidden_state[:, 0])

    def features(self, batch: Batch) -> Features:
        image_output = self.vision_model(pixel_values=self.encode(batch.augment().images), output_hidden_states=True)
        encoder_hidden_states = None
        if not batch.shares_captions:
            encoder_hidden_states = image_output.last_hidden_state.repeat_interleave(batch.mask.shape[1], dim=0)
        attention_mask = batch.mask.flatten(0, 1)
        text_output = self.text_encoder(
            input_ids=batch.tokens.flatten(0, 1),
            attention_mask=attention_mask,
            encoder_hidden_states=encoder_hidden_states,
            output_hidden_states=True,
        )
        # transformers' `hidden_states[0]` is the embedding output.
        image_trace = HiddenStateTrace(list(image_output.hidden_states[1:]))
        text_trace = HiddenStateTrace(list(text_output.hidden_states[1:]), attention_mask)
        image_pooled, text_pooled = image_output.last_hidden_state[:, 0], text_output.last_hidden_state[:, 0]
        return build_features(image_pooled, text_pooled, image_trace, text_trace)

    def tower_sizes(self) -> dict[Tower, TowerSize]:
        return {}  # transformers' forward passes do not support prompts.


def convert_to_plain_blip(model: Blip) -> PlainBlip:
    """Returns a `PlainBlip` that shares the weights, adapters and head of `model`."""
    with torch.device("meta"):  # These weights are replaced below.
        vision_model = BlipVisionModel(model.vision_model.config)
        text_encoder = BlipTextModel(model.text_encoder.config, add_pooling_layer=False)
    _transfer_children(model.vision_model, vision_model)
    _transfer_children(model.text_encoder, text_encoder)

    plain_model = copy.copy(model)
    plain_model.__class__ = PlainBlip
    plain_model._modules = model._modules | {"vision_model": vision_model, "text_encoder": text_encoder}
    assert isinstance(plain_model, PlainBlip)
    return plain_model


def _transfer_children(wrapper: nn.Module, hf_module: nn.Module) -> None:
    """Recursively assigns the children of `wrapper` to the transformers module `hf_module`."""
    hf_module.training = wrapper.training
    for name, child in wrapper.named_children():
        if isinstance(child, ModuleWrapper | nn.ModuleList):
            _transfer_children(child, hf_module.get_submodule(name))
        else:
            hf_module.add_module(name, child)
