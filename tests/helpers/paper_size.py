"""Writes random weights at the paper's size, in the layout of a released file.

python tests/helpers/paper_size.py model_base_nlvr.pth
"""

import sys
from pathlib import Path

import torch

VECTORS_DIRECTORY = Path(__file__).parents[1] / "conformance" / "vectors"
#: Maps each dimension in the small checkpoint to the paper's.
PAPER_SIZES = {32: 768, 64: 1536, 96: 2304, 128: 3072, 38: 30524}
LAST_LAYER_INDICES = {"visual_encoder.blocks": 1, "text_encoder.encoder.layer": 6}


def write_paper_size_checkpoint(path, nlvr):
    """Writes and returns a state dict like the small conformance checkpoint's, but wider and with twelve layers."""
    small_state_dict = torch.load(VECTORS_DIRECTORY / ("nlvr.pth" if nlvr else "base.pth"))["model"]
    generator = torch.Generator().manual_seed(0)
    state_dict = {}
    for key, value in small_state_dict.items():
        shape = [PAPER_SIZES.get(size, size) for size in value.shape]
        if key.endswith("pos_embed"):
            shape[1] = 577 if nlvr else 197
        elif "position_embeddings" in key:
            shape[0] = 512
        for name in _expand_layer_key(key):
            is_norm_weight = "norm" in name.lower() and name.endswith("weight")
            state_dict[name] = torch.empty(shape).normal_(float(is_norm_weight), 0.02, generator=generator)
    torch.save({"model": state_dict}, path)
    return state_dict


def _expand_layer_key(key):
    """Returns the key itself, and for an encoder's last layer also the keys of all later layers up to the twelfth."""
    for layers_name, last_index in LAST_LAYER_INDICES.items():
        prefix = f"{layers_name}.{last_index}."
        if key.startswith(prefix):
            return [f"{layers_name}.{index}.{key.removeprefix(prefix)}" for index in range(last_index, 12)]
    return [key]


if __name__ == "__main__":
    write_paper_size_checkpoint(sys.argv[1], nlvr="nlvr" in sys.argv[1])
