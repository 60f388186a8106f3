"""Pre-trains the backbone `tiny` on synthetic scenes, and writes its weights and vocabulary to a file.

The model learns every concept and image-caption matching, but with synonyms of the benchmark's words. Like the
released BLIP with a new head, it therefore starts each task near chance and learns it quickly.

It takes a minute or two. Rounding differs between processors, and so do the resulting weights, which is why clbench
ships one set as clbench/backbones/tiny.safetensors. Replacing that file changes every result of `tiny`.
"""

import argparse
import json
import string
from pathlib import Path
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from clbench.backbones import tiny
from clbench.data.sources.synthetic_scenes import (
    CELL_SIZE,
    CONCEPTS,
    GRID_SIZE,
    SHAPES,
    SYNONYMS,
    Scene,
    format_caption,
    render_scene,
    sample_scene,
    sample_word_pair,
)
from clbench.data.wild.caption_generator import PHOTO_VOCABULARY
from clbench.models.blip.model import Blip
from clbench.utils.console import make_progress_bar
from clbench.utils.seeding import fork_seeded_torch_rng

STEP_COUNT = 1500
BATCH_SIZE = 64
LEARNING_RATE = 2e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path, help="the .safetensors file to write")
    output_path = parser.parse_args().output_path

    torch.set_num_threads(1)  # The weights would otherwise depend on the number of cores.
    vocabulary = build_vocabulary()
    model = tiny.build_untrained(vocabulary)
    pretrain_model(model)
    output_path.write_bytes(save(model.state_dict(), metadata={"vocabulary": json.dumps(vocabulary)}))
    print(f"Wrote {output_path}. The fingerprint of its weights is {model.fingerprint()}.")


def build_vocabulary() -> list[str]:
    """Returns a WordPiece vocabulary with the common words, and single characters for all other words."""
    phrases = [*SHAPES, *SYNONYMS.keys(), *SYNONYMS.values()]
    phrases += [*PHOTO_VOCABULARY.nouns, *PHOTO_VOCABULARY.attributes, *PHOTO_VOCABULARY.relations]
    letters = string.ascii_lowercase + string.digits
    tokens = {*" ".join(phrases).split(), *letters, *string.punctuation}
    tokens.update(f"##{letter}" for letter in letters)
    return ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(tokens)]


def pretrain_model(model: Blip) -> None:
    """Reinitializes `model` and trains it in place."""
    rng = Random("pre-training")
    concept_word_count = sum(len(words) for words in CONCEPTS.values())
    # One linear probe predicts an object's concepts from its image patch, and the other from a masked caption.
    probes = nn.ModuleList(nn.Linear(model.architecture.hidden_size, concept_word_count) for _ in range(2))
    trained_modules = nn.ModuleList([model, probes]).train()
    with fork_seeded_torch_rng("pre-training"):
        _initialize_weights(trained_modules, model)
    optimizer = torch.optim.AdamW(trained_modules.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, STEP_COUNT, pct_start=0.1, cycle_momentum=False
    )

    with make_progress_bar() as progress:
        progress_task = progress.add_task("pre-training", total=STEP_COUNT, detail="")
        for _ in range(STEP_COUNT):
            loss = _compute_loss(model, probes, rng)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(trained_modules.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            progress.update(progress_task, advance=1, detail=f"loss {loss.item():.3f}")


def _initialize_weights(trained_modules: nn.Module, model: Blip) -> None:
    """Uses larger scales than transformers' initialization, which is meant for wide layers."""
    for layer in trained_modules.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.reset_parameters()
        elif isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(model.vision_model.embeddings.class_embedding)
    nn.init.normal_(model.vision_model.embeddings.position_embedding, std=0.5)


def _compute_loss(model: Blip, probes: nn.ModuleList, rng: Random) -> Tensor:
    """Returns the matching loss of one batch, plus the losses of the two `probes`."""
    scenes = [sample_scene(rng) for _ in range(BATCH_SIZE)]
    input_ids, attention_mask = model.tokenizer([_sample_captions(scene, rng) for scene in scenes])
    image_encoding = model.encode(
        torch.from_numpy(np.stack([render_scene(scene) for scene in scenes])).permute(0, 3, 1, 2)
    )
    features = model.encode_text(image_encoding, model.embed(input_ids), attention_mask).view(BATCH_SIZE, 3, -1)
    loss = F.cross_entropy(model.head(features[:, :2]).flatten(0, 1), torch.tensor([1, 0] * BATCH_SIZE))

    subjects = [scene[0] for scene in scenes]
    patch_indices = [1 + subject.top // CELL_SIZE * GRID_SIZE + subject.left // CELL_SIZE for subject in subjects]
    probe_inputs = [image_encoding.hidden_states[range(BATCH_SIZE), patch_indices], features[:, 2]]
    for probe, hidden_states in zip(probes, probe_inputs, strict=True):
        logits_by_concept = probe(hidden_states).split([len(words) for words in CONCEPTS.values()], dim=-1)
        for logits, (concept, words) in zip(logits_by_concept, CONCEPTS.items(), strict=True):
            labels = torch.tensor([words.index(getattr(subject, concept)) for subject in subjects])
            loss = loss + F.cross_entropy(logits, labels) / 2
    return loss


def _sample_captions(scene: Scene, rng: Random) -> list[str]:
    """Returns a true caption, a false caption, and a caption whose concept word is masked."""
    concept = rng.choice(list(CONCEPTS))
    words = [SYNONYMS[word] for word in sample_word_pair(scene, concept, rng)]
    return [format_caption(scene, concept, word) for word in [*words, "[MASK]"]]


if __name__ == "__main__":
    main()
