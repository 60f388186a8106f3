"""The BLIP backbone: an image encoder, and a text encoder that cross-attends to its output."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BlipTextConfig, BlipTextModel, BlipVisionConfig, BlipVisionModel

from clbench.models.adapters.target_modules import get_linear_layer_names
from clbench.models.backbone import SideSite, Tower
from clbench.models.blip.bert_backbone import BertBackbone
from clbench.models.blip.image_encoder import BlipImageEncoder
from clbench.models.blip.text_encoder import BertEncoder
from clbench.models.encoder_forward import run_encoder
from clbench.models.features import HiddenStateTrace, extract_patch_grid
from clbench.models.heads import build_two_layer_head
from clbench.models.inputs import Tokenizer
from clbench.models.layers.base import ImageEncoding
from clbench.models.layers.position_embeddings import resize_position_embeddings
from clbench.models.prompts import TowerSize

PIXEL_MEAN = (0.48145466, 0.4578275, 0.40821073)
PIXEL_STD = (0.26862954, 0.26130258, 0.27577711)
VISION_LORA_STD = 0.1414
#: Limits the memory of a layer's temporary tensors, which gradient checkpointing does not reduce.
IMAGE_CHUNK_SIZE = 64


@dataclass(frozen=True)
class Architecture:
    """The hyperparameters of a BLIP. The defaults are the paper's."""

    hidden_size: int = 768
    num_heads: int = 12
    intermediate_size: int = 3072
    num_vision_layers: int = 12
    num_text_layers: int = 12
    patch_size: int = 16
    image_size: int = 384
    max_positions: int = 512
    text_dropout: float = 0.1
    drop_path: float = 0.1


class Blip(BertBackbone):
    """An image-text matching model with a new two-layer head.

    `tokenizer` is a BERT tokenizer; the ids of `[DEC]` and `[ENC]` follow its vocabulary. `encoders` is a
    BlipVisionModel and a BlipTextModel, or None for random initialization.
    """

    def __init__(self, architecture: Architecture, tokenizer: Any, encoders: tuple[Any, Any] | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.image_size = architecture.image_size
        enc_token_id = tokenizer.vocab_size + 1
        self.tokenizer = Tokenizer(tokenizer, architecture.max_positions, bos_token_id=enc_token_id)
        if encoders is None:
            encoders = (
                BlipVisionModel(_build_vision_config(architecture)),
                BlipTextModel(_build_text_config(architecture, enc_token_id + 1), add_pooling_layer=False),
            )
        hf_vision_model, hf_text_model = encoders
        self.vision_model = BlipImageEncoder(hf_vision_model, architecture.drop_path)
        self.text_encoder = BertEncoder(hf_text_model)
        self.head = build_two_layer_head(architecture.hidden_size)
        #: The checkpoint's `itm_head`. The list keeps it from being registered as a submodule.
        self.itm_head: list[nn.Module] = []
        self.set_pixel_statistics(PIXEL_MEAN, PIXEL_STD)

    def encode(self, images: Tensor | None, reused: bool = False) -> ImageEncoding:
        assert images is not None
        self.prompters.reset_losses("image")
        hidden_states = torch.cat([self._encode_images(chunk) for chunk in images.split(IMAGE_CHUNK_SIZE)])
        return ImageEncoding(hidden_states, key_value_cache={} if reused else None)

    def encode_with_trace(self, images: Tensor | None, trace: HiddenStateTrace) -> ImageEncoding:
        assert images is not None
        self.prompters.reset_losses("image")
        return ImageEncoding(self._encode_images(images, trace))

    def _encode_images(self, images: Tensor, trace: HiddenStateTrace | None = None) -> Tensor:
        return run_encoder(self, "image", self.vision_model, self.normalise(images), trace)

    def patch_map(self, states: Tensor) -> Tensor:
        grid_size = self.architecture.image_size // self.vision_model.config.patch_size
        return extract_patch_grid(states, start=1, grid_size=grid_size)

    def tower_sizes(self) -> dict[Tower, TowerSize]:
        image_tower_size = TowerSize(self.architecture.hidden_size, len(self.vision_model.encoder))
        return {"image": image_tower_size, "text": super().tower_sizes()["text"]}

    def lora_sites(self) -> dict[str, float]:
        image_sites = dict.fromkeys(get_linear_layer_names(self, "vision_model.encoder"), VISION_LORA_STD)
        return image_sites | super().lora_sites()

    def side_sites(self) -> list[SideSite]:
        hidden_size = self.architecture.hidden_size
        layers = [f"vision_model.encoder.layers.{index}" for index in range(self.architecture.num_vision_layers)]
        image_sites = [SideSite(f"{layer}.layer_norm2", f"{layer}.mlp", hidden_size, hidden_size) for layer in layers]
        return image_sites + super().side_sites()

    def resize_image_encoder(self, image_size: int) -> None:
        resize_position_embeddings(self.vision_model, image_size)
        self.architecture = replace(self.architecture, image_size=image_size)

    def pretrained_head(self) -> nn.Module | None:
        return self.itm_head[0] if self.itm_head else super().pretrained_head()


# transformers' defaults differ from the paper's BLIP in the text `num_attention_heads`, `layer_norm_eps` and dropout.
def _build_vision_config(architecture: Architecture) -> BlipVisionConfig:
    return BlipVisionConfig(
        hidden_size=architecture.hidden_size,
        intermediate_size=architecture.intermediate_size,
        num_hidden_layers=architecture.num_vision_layers,
        num_attention_heads=architecture.num_heads,
        image_size=architecture.image_size,
        patch_size=architecture.patch_size,
        layer_norm_eps=1e-6,
        initializer_range=0.02,
    )


def _build_text_config(architecture: Architecture, vocab_size: int) -> BlipTextConfig:
    return BlipTextConfig(
        vocab_size=vocab_size,
        hidden_size=architecture.hidden_size,
        encoder_hidden_size=architecture.hidden_size,
        intermediate_size=architecture.intermediate_size,
        num_hidden_layers=architecture.num_text_layers,
        num_attention_heads=architecture.num_heads,
        max_position_embeddings=architecture.max_positions,
        hidden_dropout_prob=architecture.text_dropout,
        attention_probs_dropout_prob=architecture.text_dropout,
        bos_token_id=None,
        eos_token_id=None,
        sep_token_id=None,
    )
