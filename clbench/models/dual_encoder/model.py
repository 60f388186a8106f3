"""The backbone for CLIP and SigLIP, which compare an image and a caption by cosine similarity."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clbench.models.adapters.target_modules import get_linear_layer_names
from clbench.models.backbone import Backbone, SideSite, Tower
from clbench.models.blip.bert_backbone import TEXT_LORA_STD
from clbench.models.blip.model import VISION_LORA_STD
from clbench.models.dual_encoder.towers import DualImageEncoder, DualTextEncoder
from clbench.models.encoder_forward import run_encoder
from clbench.models.features import Features, HiddenStateTrace, build_features, extract_patch_grid, normalize_embeddings
from clbench.models.heads import CosineHead
from clbench.models.inputs import Batch, ImageResizer, Tokenizer
from clbench.models.layers.position_embeddings import resize_position_embeddings
from clbench.models.prompts import TowerSize

#: The head is centered on the mean cosine similarity between these captions and a uniform gray image.
CALIBRATION_CAPTIONS = ("red car", "small dog", "wooden table", "open door", "man holding bag", "cup on plate")
FINGERPRINT_CONFIG_KEYS = ("num_attention_heads", "hidden_act", "layer_norm_eps", "attention_dropout")


class DualEncoder(Backbone):
    """Wraps `hf_model`, a CLIPModel or a SiglipModel, whose modules keep their names."""

    embeds_separately = True

    head: CosineHead
    fit_image: ImageResizer
    visual_projection: nn.Module
    text_projection: nn.Module

    def __init__(self, hf_model: Any, tokenizer: Any, image_resizer: ImageResizer) -> None:
        super().__init__()
        # Not named `config`, because peft would then treat this module as a transformers model.
        self.hf_config = hf_model.config
        self.is_clip = hf_model.config.model_type == "clip"
        self.canonicalizes_prompts = not self.is_clip
        for name, module in hf_model.named_children():
            self.add_module(name, module)
        self.vision_model = DualImageEncoder(hf_model.vision_model, self.is_clip)
        self.text_model = DualTextEncoder(hf_model.text_model, self.is_clip)
        #: The pre-trained `logit_scale` (a logarithm) and SigLIP's `logit_bias`, which are never trained.
        self.logit_parameters = {name: value.detach() for name, value in hf_model.named_parameters(recurse=False)}

        max_length = hf_model.config.text_config.max_position_embeddings
        if self.is_clip:
            # CLIP pools at the first EOS token, which is also its unknown token.
            self.tokenizer = Tokenizer(tokenizer, max_length, eos_token_id=tokenizer.eos_token_id)
        else:
            # SigLIP was trained on lowercase text, but SigLIP 2's tokenizer preserves case.
            self.tokenizer = Tokenizer(tokenizer, max_length, pad_to_max_length=True, do_lower_case=True)
        self.image_size = hf_model.config.vision_config.image_size
        self.fit_image = image_resizer
        self.set_pixel_statistics(image_resizer.processor.image_mean, image_resizer.processor.image_std)
        self.eval()
        self.head = CosineHead(self._compute_baseline_cosine())

    def encode(self, images: Tensor | None, reused: bool = False) -> Tensor:
        return self._encode_images(images)

    def embed(self, input_ids: Tensor) -> Tensor:
        self.prompters.reset_losses("text")
        embedded = self.text_model.embeddings(input_ids=input_ids.flatten(0, 1))
        return embedded.unflatten(0, input_ids.shape[:2])

    def score(self, encoded: Tensor, embedded: Tensor, attention_mask: Tensor) -> Tensor:
        return self.classify(self.compute_cosines(encoded, embedded, attention_mask))

    def compute_cosines(self, encoded: Tensor, embedded: Tensor, attention_mask: Tensor) -> Tensor:
        """Returns each caption's cosine similarity with its image, (images * captions,)."""
        text_pooled = self._encode_captions(embedded, attention_mask).unflatten(0, embedded.shape[:2])
        return F.cosine_similarity(encoded[:, None].float(), text_pooled.float(), dim=-1).flatten()

    def image_embeddings(self, encoded: Tensor) -> Tensor:
        return normalize_embeddings(encoded)

    def text_embeddings(self, embedded: Tensor, attention_mask: Tensor) -> Tensor:
        return normalize_embeddings(self._encode_captions(embedded, attention_mask))

    @property
    def logit_scale(self) -> Tensor:  # type: ignore[override]
        """The pre-trained scale as a 0-dimensional tensor, which can multiply a tensor on any device."""
        return self.logit_parameters["logit_scale"].reshape(()).exp()

    def features(self, batch: Batch) -> Features:
        image_trace, text_trace = HiddenStateTrace(), HiddenStateTrace()
        image_pooled = self._encode_images(batch.augment().images, image_trace)
        text_pooled = self._encode_captions(self.embed(batch.tokens), batch.mask, text_trace)
        return build_features(image_pooled, text_pooled, image_trace, text_trace)

    def patch_map(self, states: Tensor) -> Tensor:
        config = self.hf_config.vision_config
        start = 1 if self.is_clip else 0  # SigLIP has no class token.
        return extract_patch_grid(states, start, grid_size=config.image_size // config.patch_size)

    def tower_sizes(self) -> dict[Tower, TowerSize]:
        return {
            "image": TowerSize(self.vision_model.config.hidden_size, len(self.vision_model.encoder)),
            "text": TowerSize(self.text_model.config.hidden_size, len(self.text_model.encoder)),
        }

    def embed_words(self, words: str) -> Tensor:
        token_embeddings = self.text_model.embeddings.token_embedding.weight
        return token_embeddings.detach()[self.tokenizer.encode_words(words)]

    def lora_sites(self) -> dict[str, float]:
        image_sites = dict.fromkeys(get_linear_layer_names(self, "vision_model.encoder"), VISION_LORA_STD)
        text_sites = dict.fromkeys(get_linear_layer_names(self, "text_model.encoder"), TEXT_LORA_STD)
        return image_sites | text_sites

    def side_sites(self) -> list[SideSite]:
        sites = []
        for name, config in self._get_tower_configs().items():
            for index in range(config.num_hidden_layers):
                layer = f"{name}.encoder.layers.{index}"
                sites.append(SideSite(f"{layer}.layer_norm2", f"{layer}.mlp", config.hidden_size, config.hidden_size))
        return sites

    def resize_image_encoder(self, image_size: int) -> None:
        resize_position_embeddings(self.vision_model, image_size)
        self.hf_config.vision_config.image_size = image_size

    def pretrained_head(self) -> nn.Module:
        return CosineHead(self.head.centre) if self.head_is_new else self.head

    def reset_head(self) -> None:
        if self.head_is_new:
            nn.init.zeros_(self.head.change)

    def configuration(self) -> dict[str, Any]:
        configuration = super().configuration() | self.fit_image.get_config()
        for name, config in self._get_tower_configs().items():
            configuration[name] = [getattr(config, key) for key in FINGERPRINT_CONFIG_KEYS]
        if not self.head_is_new:
            configuration["head_centre"] = self.head.centre.item()
        return configuration

    def get_preprocessing_options(self) -> dict[str, Any]:
        logit_values = {name: value.tolist() for name, value in self.logit_parameters.items()}
        return super().get_preprocessing_options() | logit_values

    def _get_tower_configs(self) -> dict[str, Any]:
        return {"vision_model": self.hf_config.vision_config, "text_model": self.hf_config.text_config}

    def _encode_images(self, images: Tensor | None, trace: HiddenStateTrace | None = None) -> Tensor:
        """Returns unnormalized embeddings, (images, embed_dim)."""
        assert images is not None
        self.prompters.reset_losses("image")
        pooled = run_encoder(self, "image", self.vision_model, self.normalise(images), trace)
        return self.visual_projection(pooled) if self.is_clip else pooled

    def _encode_captions(
        self, embedded: Tensor, attention_mask: Tensor, trace: HiddenStateTrace | None = None
    ) -> Tensor:
        """Returns unnormalized embeddings, (images * captions, embed_dim)."""
        hidden_states, attention_mask = embedded.flatten(0, 1), attention_mask.flatten(0, 1)
        pooled = run_encoder(self, "text", self.text_model, hidden_states, trace, attention_mask=attention_mask)
        return self.text_projection(pooled) if self.is_clip else self.text_model.head(pooled)

    @torch.no_grad()
    def _compute_baseline_cosine(self) -> Tensor:
        input_ids, attention_mask = self.tokenizer([CALIBRATION_CAPTIONS])
        image_size = self.hf_config.vision_config.image_size
        gray_image = torch.full((1, 3, image_size, image_size), 128)
        return self.compute_cosines(self.encode(gray_image), self.embed(input_ids), attention_mask).mean()
