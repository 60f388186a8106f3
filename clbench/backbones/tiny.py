"""A small BLIP pre-trained on synthetic scenes; it ships with clbench and needs no download.

scripts/pretrain_tiny.py generates the file with its weights and vocabulary.
"""

import json
from pathlib import Path
from types import MappingProxyType

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers import BertTokenizer

from clbench.data.sources import synthetic_scenes
from clbench.errors import UserError
from clbench.models.backbone import Backbone
from clbench.models.blip.model import Architecture, Blip
from clbench.settings import Settings
from clbench.utils.cache import get_cache_directory

WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")
ARCHITECTURE = Architecture(
    hidden_size=64,
    num_heads=4,
    intermediate_size=128,
    num_vision_layers=2,
    num_text_layers=2,
    patch_size=synthetic_scenes.CELL_SIZE,
    image_size=synthetic_scenes.IMAGE_SIZE,
    text_dropout=0.0,
    drop_path=0.0,
)
DEFAULTS = MappingProxyType({"batch_size": 32, "lr": 1e-2, "lora.rank": 4, "threads": 1})
FULL_FINE_TUNING = MappingProxyType({"lr": 3e-4})


def load(settings: Settings) -> Backbone:
    if settings.checkpoint or settings.tokenizer:
        raise UserError(
            "The backbone 'tiny' has its own weights and tokenizer. Leave checkpoint and tokenizer unset. "
            "To continue from an export, pass its directory as --backbone."
        )
    model = build_untrained(read_vocabulary())
    model.load_state_dict(load_file(WEIGHTS_PATH))
    return model


def load_from_cache(fingerprint: str) -> Backbone:
    """Loads the cached model with `fingerprint`, for a format 1 run. That version pre-trained one per machine."""
    model = build_untrained(read_vocabulary())
    for path in sorted(get_cache_directory().glob("tiny-*.safetensors")):
        try:
            model.load_state_dict(load_file(path))
        except (OSError, SafetensorError, RuntimeError):
            continue  # The file is corrupt or has another architecture.
        if model.fingerprint() == fingerprint:
            return model
    raise UserError(
        f"The run started from a 'tiny' that was pre-trained on its own machine (fingerprint {fingerprint[:8]}), and "
        f"{get_cache_directory()} does not contain it. Copy tiny-*.safetensors there from that machine's cache."
    )


def read_vocabulary() -> list[str]:
    """Returns the WordPiece vocabulary of the weights, ordered by token id."""
    with safe_open(WEIGHTS_PATH, framework="pt") as file:
        return json.loads(file.metadata()["vocabulary"])


def build_untrained(vocabulary: list[str]) -> Blip:
    """Returns a randomly initialized model for `vocabulary`."""
    model = Blip(ARCHITECTURE, BertTokenizer(vocab={token: token_id for token_id, token in enumerate(vocabulary)}))
    model.head_is_new = False
    return model
