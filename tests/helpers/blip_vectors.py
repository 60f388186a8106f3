"""Loads the small BLIP checkpoints of the conformance vectors."""

import json

from clbench.models.blip.checkpoint import load_checkpoint
from clbench.models.blip.model import Architecture
from support import make_bert_tokenizer

#: The keys of the vectors' model.json whose `Architecture` fields have other names.
_FIELD_NAMES = {
    "width": "hidden_size",
    "heads": "num_heads",
    "mlp_width": "intermediate_size",
    "vision_layers": "num_vision_layers",
    "text_layers": "num_text_layers",
}


def load_vector_checkpoint(path, vectors_directory, has_classifier):
    """Loads `path` with the architecture and vocabulary in `vectors_directory`, without dropout or drop path."""
    config = json.loads((vectors_directory / "model.json").read_text())
    sizes = {_FIELD_NAMES.get(key, key): value for key, value in config.items() if key != "lora_rank"}
    tokenizer = make_bert_tokenizer((vectors_directory / "vocab.txt").read_text().split())
    return load_checkpoint(path, Architecture(**sizes, text_dropout=0, drop_path=0), tokenizer, has_classifier)
