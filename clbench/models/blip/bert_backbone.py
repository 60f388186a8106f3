"""The text-only baseline, and the base class that it shares with BLIP."""

from typing import Any

from torch import Tensor

from clbench.models.adapters.target_modules import get_linear_layer_names
from clbench.models.backbone import Backbone, SideSite, Tower
from clbench.models.blip.text_encoder import BertEncoder
from clbench.models.encoder_forward import run_encoder
from clbench.models.features import Features, HiddenStateTrace, build_features
from clbench.models.heads import build_two_layer_head
from clbench.models.inputs import Batch, Tokenizer
from clbench.models.layers.base import ImageEncoding
from clbench.models.prompts import TowerSize

TEXT_LORA_STD = 0.02
_FINGERPRINT_CONFIG_KEYS = (
    "num_attention_heads",
    "hidden_act",
    "layer_norm_eps",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
)


class BertBackbone(Backbone):
    """Scores a caption by the first token of `text_encoder`, which cross-attends to the image if there is one."""

    text_encoder: BertEncoder

    def embed(self, input_ids: Tensor) -> Tensor:
        self.prompters.reset_losses("text")
        embedded = self.text_encoder.embeddings(input_ids=input_ids.flatten(0, 1))
        return embedded.unflatten(0, input_ids.shape[:2])

    def score(self, encoded: ImageEncoding | None, embedded: Tensor, attention_mask: Tensor) -> Tensor:
        return self.classify(self.encode_text(encoded, embedded, attention_mask))

    def encode_text(
        self,
        image: ImageEncoding | None,
        embedded: Tensor,
        attention_mask: Tensor,
        trace: HiddenStateTrace | None = None,
    ) -> Tensor:
        """Returns the first token of the last layer's output, (images * captions, hidden_size)."""
        kwargs = {"attention_mask": attention_mask.flatten(0, 1), "image": image, "output_length": 1}
        return run_encoder(self, "text", self.text_encoder, embedded.flatten(0, 1), trace, **kwargs)[:, 0]

    def features(self, batch: Batch) -> Features:
        image_trace, text_trace = HiddenStateTrace(), HiddenStateTrace()
        image = self.encode_with_trace(batch.augment().images, image_trace)
        # Shared captions have no single image, so they are encoded without cross-attention.
        attended_image = None if batch.shares_captions else image
        text_pooled = self.encode_text(attended_image, self.embed(batch.tokens), batch.mask, trace=text_trace)
        image_pooled = None if image is None else image.hidden_states[:, 0]
        return build_features(image_pooled, text_pooled, image_trace, text_trace)

    def encode_with_trace(self, images: Tensor | None, trace: HiddenStateTrace) -> ImageEncoding | None:
        """Like `encode`, but records each layer's output in `trace`."""
        return None

    def tower_sizes(self) -> dict[Tower, TowerSize]:
        return {"text": TowerSize(self.text_encoder.config.hidden_size, len(self.text_encoder.encoder))}

    def embed_words(self, words: str) -> Tensor:
        word_embeddings = self.text_encoder.embeddings.word_embeddings.weight
        return word_embeddings.detach()[self.tokenizer.encode_words(words)]

    def configuration(self) -> dict[str, Any]:
        options = {name: getattr(self.text_encoder.config, name) for name in _FINGERPRINT_CONFIG_KEYS}
        return super().configuration() | options

    def lora_sites(self) -> dict[str, float]:
        return dict.fromkeys(get_linear_layer_names(self, "text_encoder.encoder"), TEXT_LORA_STD)

    def side_sites(self) -> list[SideSite]:
        config = self.text_encoder.config
        sites = []
        for index in range(config.num_hidden_layers):
            up = f"text_encoder.encoder.layer.{index}.intermediate.dense"
            down = f"text_encoder.encoder.layer.{index}.output.dense"
            sites.append(SideSite(up, up, config.hidden_size, config.intermediate_size))
            sites.append(SideSite(down, down, config.intermediate_size, config.hidden_size))
        return sites


class TextOnlyBert(BertBackbone):
    """Wraps `bert`, a BertModel, and adds a new head."""

    def __init__(self, bert: Any, tokenizer: Any) -> None:
        super().__init__()
        self.text_encoder = BertEncoder(bert)
        self.tokenizer = Tokenizer(tokenizer, bert.config.max_position_embeddings)
        self.head = build_two_layer_head(bert.config.hidden_size)

    def encode(self, images: Tensor | None, reused: bool = False) -> None:
        return None
