"""Loads a model in transformers' or open_clip's format, from the Hub or a local path, with any adapter and head."""

import math
from pathlib import Path
from typing import Any

from transformers import BertModel, BlipForImageTextRetrieval, CLIPModel, SiglipModel

from clbench.errors import UserError
from clbench.models.backbone import Backbone
from clbench.models.blip.bert_backbone import TextOnlyBert
from clbench.models.blip.model import Architecture, Blip
from clbench.models.dual_encoder.model import CALIBRATION_CAPTIONS, FINGERPRINT_CONFIG_KEYS, DualEncoder
from clbench.models.heads import build_two_layer_head
from clbench.models.inputs import ImageResizer
from clbench.models.pretrained import hub
from clbench.models.pretrained.finetuned_parts import FinetunedParts, find_finetuned_parts
from clbench.models.pretrained.open_clip_loader import is_open_clip, load_open_clip
from clbench.settings import Settings
from clbench.utils.console import stderr_console
from clbench.utils.paths import is_dir, is_file

#: Keyed by `config.model_type`, which is "siglip" for SigLIP 2 at a fixed resolution.
DUAL_ENCODER_CLASSES = {"clip": CLIPModel, "siglip": SiglipModel}
#: For speed, embeddings are often padded with unused rows up to one of these multiples (1 is no padding).
VOCAB_PADDING_MULTIPLES = (1, 8, 16, 32, 64, 128, 256)


class MatchingBlip(Blip):
    """Wraps `hf_model`, a BlipForImageTextRetrieval, and uses its `itm_head` as the head."""

    head_is_new = False
    fit_image: ImageResizer

    def __init__(self, hf_model: Any, tokenizer: Any, image_resizer: ImageResizer) -> None:
        vision_config, text_config = hf_model.config.vision_config, hf_model.config.text_config
        architecture = Architecture(
            hidden_size=vision_config.hidden_size,
            num_vision_layers=vision_config.num_hidden_layers,
            image_size=vision_config.image_size,
            max_positions=text_config.max_position_embeddings,
            drop_path=0.0,
        )
        super().__init__(architecture, tokenizer, (hf_model.vision_model, hf_model.text_encoder))
        self.head = hf_model.itm_head
        self.fit_image = image_resizer
        self.set_pixel_statistics(image_resizer.processor.image_mean, image_resizer.processor.image_std)

    def configuration(self) -> dict[str, Any]:
        vision_options = [getattr(self.vision_model.config, name) for name in FINGERPRINT_CONFIG_KEYS]
        return super().configuration() | self.fit_image.get_config() | {"vision_model": vision_options}


def load(source: str, settings: Settings) -> Backbone:
    """Loads the CLIP, SigLIP, BLIP matching model or export `source`, or its local copy `settings.checkpoint`."""
    if settings.checkpoint and is_dir(Path(source)):
        _validate_checkpoint_override(source, settings.checkpoint)
    weights_source = settings.checkpoint or source
    if is_open_clip(weights_source):
        _validate_no_finetuned_parts(weights_source)
        return load_open_clip(source, settings)

    parts = find_finetuned_parts(weights_source)
    config = hub.load_config(parts.source)
    if config.model_type in DUAL_ENCODER_CLASSES:
        return _load_dual_encoder(parts, config, settings.tokenizer)
    if config.model_type == "blip":
        return _load_blip(parts, config, settings.tokenizer)
    if config.model_type == "bert" and parts.head_state_dict is not None:
        return load_text_only_bert(parts.source, settings.tokenizer)

    description = "a NaFlex model" if config.model_type == "siglip2" else f"of model_type '{config.model_type}'"
    raise UserError(
        f"{parts.source} is {description}, which is unsupported. Use CLIP, SigLIP, SigLIP 2 at a fixed resolution or "
        "a BLIP matching model. For a BERT, use --backbone captions --set checkpoint=PATH."
    )


def load_text_only_bert(source: str | Path, tokenizer_directory: Path | None) -> TextOnlyBert:
    """Loads a BERT as a backbone. Its head is new unless `source` is an export."""
    parts = find_finetuned_parts(source)
    bert = parts.merge_adapter(hub.load_model(BertModel, source, add_pooling_layer=False))
    tokenizer = hub.load_bert_tokenizer(tokenizer_directory or source)
    _validate_vocab_size(len(tokenizer), bert.config.vocab_size, source, tokenizer_directory)
    model = TextOnlyBert(bert, tokenizer)
    parts.load_head(model)
    return model


def _load_dual_encoder(parts: FinetunedParts, config: Any, tokenizer_directory: Path | None) -> Backbone:
    tokenizer = hub.load_tokenizer(tokenizer_directory or parts.source)
    _validate_vocab_size(len(tokenizer), config.text_config.vocab_size, parts.source, tokenizer_directory)
    last_token_id = tokenizer(CALIBRATION_CAPTIONS[0])["input_ids"][-1]
    if last_token_id != tokenizer.eos_token_id:
        raise UserError(
            f"The tokenizer of {tokenizer_directory or parts.source} adds no EOS token, which the model needs. "
            "Set tokenizer to the model's own."
        )
    if config.model_type == "clip":
        _validate_pooled_token(config.text_config, tokenizer, parts.source)
    image_resizer = hub.load_image_resizer(parts.source, config.vision_config.image_size)
    hf_model = parts.merge_adapter(hub.load_model(DUAL_ENCODER_CLASSES[config.model_type], parts.source))
    model = DualEncoder(hf_model, tokenizer, image_resizer)
    parts.load_head(model)
    return model


def _validate_pooled_token(text_config: Any, tokenizer: Any, source: str | Path) -> None:
    """clbench pools at the tokenizer's EOS token. transformers pools at `eos_token_id`, or the argmax if that is 2."""
    token_id = text_config.eos_token_id
    if token_id in range(len(tokenizer)) and token_id not in (2, tokenizer.eos_token_id):
        raise UserError(
            f"The config.json of {source} has text_config.eos_token_id={token_id}, but its tokenizer ends a caption "
            f"with token {tokenizer.eos_token_id}. Correct the config, or set tokenizer to the model's own."
        )


def _load_blip(parts: FinetunedParts, config: Any, tokenizer_directory: Path | None) -> Backbone:
    text_config = config.text_config
    tokenizer = hub.load_bert_tokenizer(tokenizer_directory or parts.source)
    # BLIP adds [DEC] and [ENC] to BERT's vocabulary.
    _validate_vocab_size(tokenizer.vocab_size + 2, text_config.vocab_size, parts.source, tokenizer_directory)
    if text_config.hidden_size == 768 and text_config.num_attention_heads == 8:
        stderr_console.print(
            f"{parts.source} has 8 text attention heads, transformers' default. BLIP's authors trained with 12: for "
            "their weights, set text_config.num_attention_heads to 12 in a copy of config.json."
        )

    # A two-layer head marks an export of `tiny` or of a released BLIP. Those resize images with Pillow, and
    # transformers' default backend rounds pixels differently.
    has_two_layer_head = parts.head_state_dict is not None and "weight" not in parts.head_state_dict
    options = {"backend": "pil"} if has_two_layer_head else {}
    image_resizer = hub.load_image_resizer(parts.source, config.vision_config.image_size, **options)
    hf_model = parts.merge_adapter(hub.load_model(BlipForImageTextRetrieval, parts.source))
    model = MatchingBlip(hf_model, tokenizer, image_resizer)
    if has_two_layer_head:
        model.head = build_two_layer_head(text_config.hidden_size)
    parts.load_head(model)
    return model


def _validate_no_finetuned_parts(source: str | Path) -> None:
    """Rejects a peft adapter or an exported head in an open_clip directory, because neither would be applied."""
    if is_file(Path(source)):
        return
    parts = find_finetuned_parts(source)
    if parts.adapter_directory is not None or parts.head_state_dict is not None:
        raise UserError(
            f"{source} has an adapter or a head, which clbench applies only to weights in transformers' format. "
            "Add those weights, or pass the open_clip weights file to run without the adapter and the head."
        )


def _validate_checkpoint_override(source: str, checkpoint: Path) -> None:
    """Rejects a `checkpoint` that would silently replace the adapter or head in the directory `source`."""
    parts = find_finetuned_parts(source)
    is_finetuned = parts.adapter_directory is not None or parts.head_state_dict is not None
    if is_finetuned and Path(source).resolve() != checkpoint.resolve():
        raise UserError(
            f"{source} has an adapter or a head, which checkpoint={checkpoint} would replace. Pass only one of them."
        )


def _validate_vocab_size(
    token_count: int, vocab_size: int, source: str | Path, tokenizer_directory: Path | None
) -> None:
    """Rejects a tokenizer whose `token_count` is incompatible with the model's `vocab_size`.

    The model's own tokenizer may leave any number of embeddings unused. For another tokenizer the size is the only
    evidence of a match, so the sizes may differ only by padding to one of `VOCAB_PADDING_MULTIPLES`.
    """
    if tokenizer_directory is None or tokenizer_directory.resolve() == Path(source).resolve():
        is_compatible = token_count <= vocab_size
    else:
        is_compatible = any(vocab_size == step * math.ceil(token_count / step) for step in VOCAB_PADDING_MULTIPLES)
    if not is_compatible:
        raise UserError(
            f"The tokenizer of {tokenizer_directory or source} has {token_count} tokens, but {source} has "
            f"vocab_size={vocab_size}. Set tokenizer to the model's own."
        )
