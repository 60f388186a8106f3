"""The `Backbone` interface: shared captions, tokenization, image sizes and module names."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from clbench import UserError
from clbench.models import backbone
from clbench.models.inputs import Batch
from hf_models import CAPTIONS, IMAGE_SIZE, make_random_image

IMAGES = torch.randint(
    256, (2, 3, IMAGE_SIZE, IMAGE_SIZE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


def make_shared_caption_batch(model):
    images = None if model.image_size is None else IMAGES
    return Batch(images, *model.tokenizer([CAPTIONS]), shares_captions=True, rows=("first", "second"))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_dual_encoder_logits_match_transformers_for_shared_captions(kind, make_backbone, hf_directories):
    model = make_backbone(kind)
    reference = transformers.AutoModel.from_pretrained(hf_directories[kind])
    batch = make_shared_caption_batch(model)
    expected = reference(batch.tokens[0], model.normalise(IMAGES)).logits_per_image
    torch.testing.assert_close(model(batch), expected - getattr(reference, "logit_bias", 0))


def test_clip_pools_at_the_first_eos_token_like_transformers(make_backbone, hf_directories):
    model = make_backbone("clip")
    captions = ["a photo of a cat.", "red, not blue", "plain"]  # Punctuation is unknown, and so maps to EOS.
    text = model.tokenizer.pretrained(captions, padding=True, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(hf_directories["clip"])(
        pixel_values=model.normalise(IMAGES), **text
    )
    logits = model(Batch(IMAGES, *model.tokenizer([captions]), shares_captions=True))
    torch.testing.assert_close(logits, expected.logits_per_image)


@pytest.mark.parametrize("kind", ["blip", "bert"])
def test_pairwise_log_odds_are_computed_in_chunks(kind, make_backbone, monkeypatch):
    model = make_backbone(kind)
    batch = make_shared_caption_batch(model)
    pair_logits = model(Batch(batch.images, *model.tokenizer([CAPTIONS, CAPTIONS])))
    monkeypatch.setattr(backbone, "MAX_TOKENS_PER_CHUNK", 4 * batch.tokens.shape[-1])
    chunk_sizes = []
    model.head.register_forward_hook(lambda module, inputs, output: chunk_sizes.append(len(output)))
    torch.testing.assert_close(model(batch), (pair_logits[:, 1] - pair_logits[:, 0]).view(2, 3))
    assert chunk_sizes == [4, 2]


def test_a_moved_batch_keeps_its_rows_and_is_copied_asynchronously_only_to_cuda(make_backbone, monkeypatch):
    batch = make_shared_caption_batch(make_backbone("clip"))
    non_blocking_by_device = {}
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, device, non_blocking: non_blocking_by_device.update({device: non_blocking})
    )
    moved_batches = [batch.to(device) for device in ("cpu", "mps", "cuda:1")]
    assert non_blocking_by_device == {"cpu": False, "mps": False, "cuda:1": True}
    assert (moved_batches[0].shares_captions, moved_batches[0].rows) == (True, batch.rows)


@pytest.mark.parametrize("kind", ["clip", "siglip", "blip"])
def test_tokenizer_encode_matches_batched_input_ids(kind, make_backbone):
    tokenizer = make_backbone(kind).tokenizer
    captions = [*CAPTIONS, "RED Circle"]
    tokens, mask = tokenizer([captions])
    ids = tokenizer.encode(captions)
    assert ids == [tuple(row[row_mask].tolist()) for row, row_mask in zip(tokens[0], mask[0], strict=True)]
    assert ids[0] == ids[-1]
    assert tokenizer.do_lower_case == (kind == "siglip")


def test_pickled_tokenizer_omits_its_cache(make_backbone):
    tokenizer = make_backbone("blip").tokenizer
    tokenizer([["an unmistakable caption"]])
    assert b"unmistakable" not in pickle.dumps(tokenizer)
    assert torch.equal(pickle.loads(pickle.dumps(tokenizer))([CAPTIONS])[0], tokenizer([CAPTIONS])[0])


@pytest.mark.parametrize("kind", ["clip", "siglip", "blip"])
def test_set_image_size_interpolates_like_transformers(kind, make_backbone, hf_directories):
    model = make_backbone(kind)
    original_fingerprint = model.fingerprint()
    model.set_image_size(IMAGE_SIZE)
    assert model.fingerprint() == original_fingerprint
    with pytest.raises(UserError, match="multiple"):
        model.set_image_size(IMAGE_SIZE + 1)

    model.set_image_size(24)
    assert model.configuration()["image_size"] == 24
    images = torch.from_numpy(np.array(model.fit_image(make_random_image(), 24))).permute(2, 0, 1)[None]
    assert images.shape == (1, 3, 24, 24)
    options = {"pixel_values": model.normalise(images), "interpolate_pos_encoding": True}
    if kind == "blip":
        reference = transformers.BlipForImageTextRetrieval.from_pretrained(hf_directories[kind])
        torch.testing.assert_close(
            model.encode(images).hidden_states, reference.vision_model(**options).last_hidden_state
        )
    else:
        reference = transformers.AutoModel.from_pretrained(hf_directories[kind])
        torch.testing.assert_close(model.encode(images), reference.get_image_features(**options).pooler_output)
    assert make_backbone(kind).fingerprint() == original_fingerprint


def test_text_only_backbone_rejects_image_size(make_backbone):
    with pytest.raises(UserError, match="text-only"):
        make_backbone("bert").set_image_size(32)


def test_every_site_and_parameter_has_its_kind_and_tower(make_backbone):
    clip, blip = make_backbone("clip"), make_backbone("blip")
    kinds = Counter(map(clip.site_kind, clip.lora_sites()))
    assert kinds == {"query": 4, "key": 4, "value": 4, "attention-output": 4, "mlp": 8}
    kinds = Counter(map(blip.site_kind, blip.lora_sites()))
    assert kinds == {"qkv": 2, "query": 4, "key": 4, "value": 4, "attention-output": 6, "mlp": 8}
    assert [name for name, _ in clip.named_parameters() if clip.tower_of(name) is None] == ["head.change"]
    assert (clip.tower_of("visual_projection.weight"), blip.tower_of("text_encoder")) == ("image", "text")


@pytest.mark.parametrize("kind", ["blip", "clip", "siglip"])
def test_patch_map_preserves_patch_positions(kind, make_backbone):
    model = make_backbone(kind)
    images = torch.zeros(2, 3, IMAGE_SIZE, IMAGE_SIZE)
    images[1, :, 4:8, 8:12] = 255  # the patch in row 1 and column 2
    hidden_states = model.vision_model.embeddings(model.normalise(images))
    with_prompts = torch.cat([hidden_states, torch.randn(2, 3, hidden_states.shape[-1])], dim=1)
    grid = model.patch_map(with_prompts)
    assert grid.shape == (2, 4, 4, 16)
    assert (grid[0] != grid[1]).any(-1).nonzero().tolist() == [[1, 2]]
