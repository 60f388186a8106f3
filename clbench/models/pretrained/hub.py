"""Loads models, tokenizers and image processors from the Hugging Face Hub or a local directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer, BertTokenizer
from transformers.utils import cached_file, logging

from clbench.errors import UserError, format_truncated_list
from clbench.models.inputs import ImageResizer
from clbench.utils.paths import is_dir
from clbench.utils.seeding import make_numpy_rng

#: transformers loads a peft adapter found next to the weights, and then reports only the adapter's missing keys.
#: That cannot be disabled, so it is pointed at a nonexistent subdirectory.
_NO_ADAPTER_KWARGS = {"subfolder": "no-adapter"}
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
#: By `model_type`, the config options that clbench's encoders support at only one value.
_FIXED_CONFIG_OPTIONS: dict[str, dict[str, Any]] = {
    "bert": {"is_decoder": False, "is_causal": False},
    "clip_text_model": {"is_causal": True},
    "clip_vision_model": {"num_channels": 3, "is_causal": False},
    "siglip_text_model": {"is_causal": False},
    "siglip_vision_model": {"num_channels": 3, "vision_use_head": True, "is_causal": False},
}


def load_config(source: str | Path) -> Any:
    with _wrap_load_errors(source, "checkpoint"):
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def validate_config(config: Any, source: str | Path) -> None:
    """Rejects options in the `config` of `source` that change transformers' outputs and that clbench would ignore."""
    for section in (config, getattr(config, "text_config", config), getattr(config, "vision_config", config)):
        for name, supported_value in _FIXED_CONFIG_OPTIONS.get(section.model_type, {}).items():
            value = getattr(section, name, supported_value)
            if value != supported_value:
                raise UserError(
                    f"The config.json of {source} sets {name}={value} for {section.model_type}, but clbench supports "
                    f"only {name}={supported_value}. Choose another model, or write a backbone (docs/extending.md)."
                )


def load_model(model_class: Any, source: str | Path, **options: Any) -> Any:
    """Loads a model in float32 without any adapter. Raises UserError for missing keys or unexpected encoder layers.

    transformers itself would initialize missing weights randomly and drop the extra layers.
    """
    with _wrap_load_errors(source, "checkpoint"):
        model, loading_info = model_class.from_pretrained(
            source, dtype="float32", output_loading_info=True, adapter_kwargs=_NO_ADAPTER_KWARGS, **options
        )
    validate_config(model.config, source)
    missing_keys = sorted(loading_info["missing_keys"])
    if missing_keys:
        missing = format_truncated_list(missing_keys)
        raise UserError(f"{source} lacks the weights {missing}. Use a complete {model_class.__name__} checkpoint.")
    unexpected_keys = sorted(name for name in loading_info["unexpected_keys"] if "encoder.layer" in name)
    if unexpected_keys:
        raise UserError(f"{source} has unexpected keys {format_truncated_list(unexpected_keys)}. Fix its config.json.")
    return model


def load_tokenizer(source: str | Path, tokenizer_class: Any = AutoTokenizer) -> Any:
    with _wrap_load_errors(source, "tokenizer"):
        tokenizer = tokenizer_class.from_pretrained(source, trust_remote_code=False)
    # For a directory without a vocabulary, transformers builds a tokenizer that maps every word to UNK.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise UserError(f"{source} has no vocab.txt or tokenizer.json. Set tokenizer to a directory that has one.")
    return tokenizer


def load_bert_tokenizer(source: str | Path) -> Any:
    return load_tokenizer(source, BertTokenizer)


def load_image_resizer(source: str | Path, image_size: int, **options: Any) -> ImageResizer:
    """Loads the image processor of `source`, and validates that it produces `image_size` x `image_size` pixels."""
    with _wrap_load_errors(source, "checkpoint"):
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False, **options)
    resizer = ImageResizer(processor)
    for shape in [(2 * image_size, 3 * image_size, 3), (image_size, image_size // 2, 3)]:
        image = Image.fromarray(make_numpy_rng("image fit").integers(256, size=shape, dtype=np.uint8))
        with _wrap_load_errors(source, "checkpoint"):
            is_supported = _matches_processor(resizer, image, image_size)
        if not is_supported:
            raise UserError(
                f"The image processor of {source} must resize or crop every image to {image_size} x {image_size} "
                "pixels, divide by 255 and normalize, and do nothing else. Check do_resize, size, do_center_crop, "
                "crop_size, do_pad, do_rescale, rescale_factor and do_normalize in its preprocessor_config.json."
            )
    return resizer


def _matches_processor(resizer: ImageResizer, image: Image.Image, image_size: int) -> bool:
    """Returns whether `resizer` followed by the backbone's normalization gives the processor's `pixel_values`."""
    processor = resizer.processor
    (expected,) = processor(image)["pixel_values"]
    if not processor.do_normalize or tuple(expected.shape) != (3, image_size, image_size):
        return False
    pixel_values = (np.asarray(resizer(image, image_size)) / 255 - processor.image_mean) / processor.image_std
    return np.allclose(pixel_values.transpose(2, 0, 1), np.asarray(expected), atol=1e-4)


def find_file(source: str | Path, name: str) -> Path | None:
    """Returns the local path of one of the model's files, or None if the model has no such file."""
    with _wrap_load_errors(source, "checkpoint"):
        path = cached_file(
            source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
    return None if path is None else Path(path)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hides transformers' progress bars and warnings."""
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # transformers would report BERT's pre-training heads as unexpected.
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


@contextmanager
def _wrap_load_errors(source: str | Path, setting: str) -> Iterator[None]:
    """Converts loading errors to UserError. `setting` names the setting that accepts a local copy of `source`."""
    is_local = is_dir(Path(source))
    if not is_local and isinstance(source, Path):
        raise UserError(f"There is no directory {source}. Check the setting {setting}.")
    if not is_local and _is_path(str(source)):
        raise UserError(f"There is no file or directory {source}. Check the path in --backbone.")
    try:
        with silence_transformers():
            yield
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        error_message = str(error).strip().partition("\n")[0]
        if not is_local:
            hint = f"Check its name and your access to the Hub, or pass a local copy with --set {setting}=DIRECTORY."
        elif setting == "tokenizer":
            hint = "Restore its tokenizer files, or set tokenizer to a directory that has them."
        else:
            hint = "It needs config.json, the weights and the processor's files, as save_pretrained writes them."
        raise UserError(f"Could not load {source}: {error_message} {hint}") from None


def _is_path(source: str) -> bool:
    """Returns whether `source` has the form of a local path rather than of a Hub name, `OWNER/NAME`."""
    return source.startswith((".", "/", "~")) or source.count("/") > 1 or source.endswith(_CHECKPOINT_SUFFIXES)


def describe_mismatches(state_dict: dict[str, Tensor], model: nn.Module) -> str:
    """Describes the keys for which `model.load_state_dict(state_dict)` would fail. Returns "" if there are none."""
    expected_shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    errors = {
        "missing keys": sorted(expected_shapes.keys() - state_dict.keys()),
        "unexpected keys": sorted(state_dict.keys() - expected_shapes.keys()),
        "shape mismatches": [
            f"{key} is {tuple(state_dict[key].shape)}, expected {shape}"
            for key, shape in expected_shapes.items()
            if key in state_dict and state_dict[key].shape != shape
        ],
    }
    return "; ".join(f"{kind}: {len(keys)} ({format_truncated_list(keys, 2)})" for kind, keys in errors.items() if keys)
