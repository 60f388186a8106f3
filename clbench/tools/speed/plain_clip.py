"""The baseline for `clbench speed --benchmark mtil`: CLIP as ZSCL's code runs it."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import CLIPTextModel, CLIPVisionModel

from clbench.models.backbone import Tower
from clbench.models.dual_encoder.model import DualEncoder
from clbench.models.features import HiddenStateTrace
from clbench.models.prompts import TowerSize


class PlainClip(DualEncoder):
    """Runs transformers' stock forward passes, with every caption padded to the model's 77 positions."""

    merge_lora_on_forward = False

    vision_model: Any
    text_model: Any

    def embed(self, tokens: Tensor) -> Tensor:
        """Returns padded token ids instead of embeddings, since CLIPTextModel accepts only `input_ids`."""
        padding = self.tokenizer.max_length - tokens.shape[-1]
        return F.pad(tokens, (0, padding), value=self.tokenizer.pretrained.pad_token_id)

    def tower_sizes(self) -> dict[Tower, TowerSize]:
        return {}  # The stock forward passes do not support prompts.

    def _encode_images(self, images: Tensor | None, trace: HiddenStateTrace | None = None) -> Tensor:
        assert images is not None
        return self.visual_projection(self.vision_model(pixel_values=self.normalise(images)).pooler_output)

    def _encode_captions(self, embedded: Tensor, mask: Tensor, trace: HiddenStateTrace | None = None) -> Tensor:
        return self.text_projection(self.text_model(input_ids=embedded.flatten(0, 1)).pooler_output)


def convert_to_plain_clip(model: DualEncoder) -> PlainClip:
    """Returns a PlainClip that shares its weights with `model`, which must be a CLIP without adapters."""
    with torch.device("meta"):  # The stock modules' own weights are never used.
        towers = {
            "vision_model": CLIPVisionModel(model.vision_model.config),
            "text_model": CLIPTextModel(model.text_model.config),
        }
    for name, stock_tower in towers.items():
        source = model.get_submodule(name)
        stock_tower.load_state_dict(source.state_dict(), assign=True)
        stock_tower.embeddings = source.embeddings  # Their non-persistent buffers are not in the state dict.
        stock_tower.train(source.training)

    plain = copy.copy(model)
    plain.__class__ = PlainClip
    plain._modules = model._modules | towers
    assert isinstance(plain, PlainClip)
    return plain
