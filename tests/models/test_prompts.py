"""Prompts, against transformers' models with the same words or tokens inserted manually."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from clbench import UserError
from clbench.models.inputs import Batch
from clbench.models.prompts import Prompter, Prompts
from clbench.testing import check_plugin
from hf_models import CAPTIONS, IMAGE_SIZE
from support import read_doc_example

TOWERS = [(kind, tower) for kind in ("clip", "siglip", "blip") for tower in ("image", "text")] + [("bert", "text")]
IMAGES = torch.randint(
    256, (3, 3, IMAGE_SIZE, IMAGE_SIZE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


class FixedPrompter(Prompter):
    needs_query = False

    def __init__(self, **prompts):
        super().__init__()
        self.prompts = Prompts(**prompts)

    def forward(self, queries):
        return self.prompts


class LinearPrompter(Prompter):
    """Projects each query to two tokens, a prefix for the last layer, and a loss."""

    def __init__(self, size):
        super().__init__()
        self.last_layer_index = size.layers - 1
        self.projection = nn.Linear(size.width, 4 * size.width)

    def forward(self, queries):
        self.queries = queries
        parts = self.projection(queries).unflatten(1, (4, -1))
        return Prompts(
            parts[:, :2], {self.last_layer_index: (parts[:, 2:3], parts[:, 3:])}, parts.square().mean((1, 2))
        )


def make_batch(model, rows=slice(None)):
    images = None if model.image_size is None else IMAGES[rows]
    return Batch(images, *model.tokenizer([[caption] for caption in CAPTIONS[rows]]))


def add_linear_prompter(model, tower):
    torch.manual_seed(0)
    model.add_prompter(tower, LinearPrompter(model.tower_sizes()[tower]))
    return model


def load_hf_encoder(kind, tower, directory):
    if kind == "bert":
        return transformers.BertModel.from_pretrained(directory)
    if kind == "blip":
        model = transformers.BlipForImageTextRetrieval.from_pretrained(directory)
        return model.vision_model if tower == "image" else model.text_encoder
    model = transformers.AutoModel.from_pretrained(directory)
    return model.vision_model if tower == "image" else model.text_model


def make_hf_inputs(model, tower, batch):
    if tower == "image":
        return {"pixel_values": model.normalise(batch.images)}
    return {"input_ids": batch.tokens[:, 0], "attention_mask": batch.mask[:, 0]}


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_word_embedding_prompts_equal_a_caption_prefix(kind, make_backbone):
    model = make_backbone(kind)
    captions = ["red circle", "a small cross", "solid"]
    prefixed_captions = [f"a big {caption}" for caption in captions]
    expected = model(Batch(IMAGES, *model.tokenizer([prefixed_captions]), shares_captions=True))
    model.add_prompter("text", FixedPrompter(tokens=model.embed_words("a big")[None]))
    torch.testing.assert_close(model(Batch(IMAGES, *model.tokenizer([captions]), shares_captions=True)), expected)


@pytest.mark.parametrize("kind", ["blip", "bert"])
def test_bert_prompt_tokens_follow_the_first_token_and_shift_no_positions(kind, make_backbone, hf_directories):
    model = make_backbone(kind)
    batch = make_batch(model)
    words = torch.tensor(model.tokenizer.encode_words("red cross")).expand(3, -1)
    tokens, mask = batch.tokens[:, 0], batch.mask[:, 0]
    inputs = {
        "input_ids": torch.cat([tokens, words], dim=1),
        "attention_mask": F.pad(mask, (0, 2), value=True),
        "position_ids": torch.tensor([[*range(tokens.shape[1]), 1, 2]]),
    }
    if kind == "blip":
        inputs["encoder_hidden_states"] = model.encode(IMAGES).hidden_states
    expected = model.head(load_hf_encoder(kind, "text", hf_directories[kind])(**inputs).last_hidden_state[:, 0])
    model.add_prompter("text", FixedPrompter(tokens=model.embed_words("red cross")[None]))
    torch.testing.assert_close(model(batch), expected)


@pytest.mark.parametrize("kind", ["clip", "siglip", "blip"])
def test_image_prompt_tokens_match_transformers_layers_and_are_not_pooled(kind, make_backbone, hf_directories):
    model = make_backbone(kind)
    reference = load_hf_encoder(kind, "image", hf_directories[kind])
    tokens = torch.randn(3, 2, 16)
    first, last = reference.encoder.layers
    first.register_forward_pre_hook(lambda _, inputs: (torch.cat([inputs[0], tokens], dim=1), *inputs[1:]))
    last.register_forward_hook(lambda _, inputs, output: output[:, :-2])
    expected = reference(model.normalise(IMAGES))
    model.add_prompter("image", FixedPrompter(tokens=tokens))
    if kind == "blip":
        torch.testing.assert_close(model.encode(IMAGES).hidden_states, expected.last_hidden_state)
    else:
        project = model.visual_projection if kind == "clip" else nn.Identity()
        torch.testing.assert_close(model.encode(IMAGES), project(expected.pooler_output))


@pytest.mark.parametrize(("kind", "tower"), TOWERS)
def test_a_prefix_joins_the_keys_and_values_of_its_layer(kind, tower, make_backbone):
    model = make_backbone(kind)
    batch = make_batch(model)
    keys, values = torch.randn(2, 3, 2, model.tower_sizes()[tower].width)
    model.add_prompter(tower, FixedPrompter(prefixes={1: (keys, values)}))
    fast_path_logits = model(batch)

    name = next(name for name in model.lora_sites() if model.tower_of(name) == tower and ".1." in name)
    attention = model.get_submodule(name.rpartition(".")[0])
    calls = []
    with attention.register_forward_hook(lambda _, inputs, output: calls.append((*inputs, output))):
        torch.testing.assert_close(model(batch), fast_path_logits)
    ((hidden_states, output),) = calls

    if (kind, tower) == ("blip", "image"):
        query, key, value = attention.qkv(hidden_states).chunk(3, dim=-1)
        project = attention.projection
    elif model.embeds_separately:
        query, key, value = (
            attention.q_proj(hidden_states),
            attention.k_proj(hidden_states),
            attention.v_proj(hidden_states),
        )
        project = attention.out_proj
    else:
        query, key, value = attention.query(hidden_states), attention.key(hidden_states), attention.value(hidden_states)
        project = nn.Identity()

    num_heads = 2 if tower == "image" else 3
    for sample in range(3):
        length = hidden_states.shape[1] if tower == "image" else int(batch.mask[sample].sum())
        for token in (0, length - 1):
            visible_length = token + 1 if (kind, tower) == ("clip", "text") else length
            all_keys = torch.cat([keys[sample], key[sample, :visible_length]]).unflatten(1, (num_heads, -1))
            all_values = torch.cat([values[sample], value[sample, :visible_length]]).unflatten(1, (num_heads, -1))
            scores = (all_keys * query[sample, token].view(num_heads, -1)).sum(-1) / all_keys.shape[-1] ** 0.5
            attention_output = (scores.softmax(0)[..., None] * all_values).sum(0).flatten()
            torch.testing.assert_close(output[sample, token], project(attention_output))


@pytest.mark.parametrize(("kind", "tower"), TOWERS)
def test_queries_match_transformers_pooled_output(kind, tower, make_backbone, hf_directories):
    model = add_linear_prompter(make_backbone(kind), tower)
    batch = make_batch(model)
    output = load_hf_encoder(kind, tower, hf_directories[kind])(**make_hf_inputs(model, tower, batch))
    if (kind, tower) == ("siglip", "text"):
        expected = output.last_hidden_state[:, -1]
    elif model.embeds_separately:
        expected = output.pooler_output
    else:
        expected = output.last_hidden_state[:, 0]
    model(batch)
    queries = model.prompters[tower].queries
    assert not queries.requires_grad
    torch.testing.assert_close(queries, expected)


@pytest.mark.parametrize(("kind", "tower"), TOWERS)
def test_logits_do_not_depend_on_other_samples_in_the_batch(kind, tower, make_backbone):
    model = make_backbone(kind)
    unprompted_logits = model(make_batch(model))
    batched_logits = add_linear_prompter(model, tower)(make_batch(model))
    unbatched_logits = torch.cat([model(make_batch(model, slice(row, row + 1))) for row in range(3)])
    torch.testing.assert_close(batched_logits, unbatched_logits)
    assert not torch.allclose(batched_logits, unprompted_logits, atol=1e-3)

    shared_caption_logits = model(
        Batch(make_batch(model).images, *model.tokenizer([CAPTIONS]), shares_captions=True, rows=(1, 2, 3))
    )
    if not model.embeds_separately:
        torch.testing.assert_close(shared_caption_logits.diagonal(), batched_logits[:, 1] - batched_logits[:, 0])
    features = model.features(make_batch(model))
    assert features.text_mask.shape == features.text_layers[0].shape[:2]


@pytest.mark.parametrize(("kind", "tower"), TOWERS)
def test_prompters_support_gradient_checkpointing_and_deepcopy(kind, tower, make_backbone):
    def compute_gradient(gradient_checkpointing):
        model = add_linear_prompter(make_backbone(kind).requires_grad_(False), tower)
        model.gradient_checkpointing = gradient_checkpointing
        logits = model(make_batch(model))
        model_copy = copy.deepcopy(model)
        assert model_copy.prompt_loss() is None
        torch.testing.assert_close(model_copy(make_batch(model)), logits)
        ((name, weight), _) = ((name, value) for name, value in model.named_parameters() if value.requires_grad)
        assert model.tower_of(name) == tower
        return torch.autograd.grad(logits[:, 1].sum(), weight)[0]

    expected_gradient = compute_gradient(gradient_checkpointing=False)
    assert expected_gradient.unflatten(0, (4, -1)).flatten(1).any(1).all()
    torch.testing.assert_close(compute_gradient(gradient_checkpointing=True), expected_gradient)


def test_the_prompt_loss_is_that_of_the_latest_pass_with_gradients(make_backbone, monkeypatch):
    model = add_linear_prompter(add_linear_prompter(make_backbone("blip"), "image"), "text")
    model(make_batch(model))
    expected = sum(prompter.projection(prompter.queries).square().mean() for prompter in model.prompters.values())

    model(make_batch(model, slice(1)))
    monkeypatch.setattr("clbench.models.blip.model.IMAGE_CHUNK_SIZE", 2)
    model(make_batch(model))
    with torch.no_grad():
        model(make_batch(model, slice(1)))
    torch.testing.assert_close(model.prompt_loss(), expected)
    assert model.prompt_loss().requires_grad


def test_queries_are_computed_without_dropout(make_backbone):
    model = add_linear_prompter(make_backbone("blip"), "image")
    model.encode(IMAGES)
    expected = model.prompters["image"].queries
    model.vision_model.encoder.drop_path = 0.9
    model.train().encode(IMAGES)
    assert torch.equal(model.prompters["image"].queries, expected)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"tokens": torch.zeros(2, 12)}, r"shape \(2, 12\)"),
        ({"tokens": torch.zeros(2, 2, 12)}, r"Expected \(3, length, 12\)"),
        ({"tokens": torch.zeros(1, 40, 12)}, "at most 37 fit"),
        ({"prefixes": {2: (torch.zeros(1, 1, 12), torch.zeros(1, 1, 12))}}, "prefix for layer 2"),
    ],
)
def test_invalid_prompts_are_rejected(prompts, message, make_backbone):
    model = make_backbone("siglip")
    model.add_prompter("text", FixedPrompter(**prompts))
    with pytest.raises(UserError, match=message):
        model(make_batch(model))


def test_an_image_cache_skips_no_prompts_and_no_hooks(make_backbone):
    class StaleCache:
        def encode(self, model, batch):
            return torch.zeros(3, 8)

    model = make_backbone("clip")
    model.image_cache = StaleCache()
    assert not model.encode_batch(make_batch(model)).any()
    with model.vision_model.encoder.layers[0].register_forward_hook(lambda *_: None):
        assert model.encode_batch(make_batch(model)).all()
    assert add_linear_prompter(model, "image").encode_batch(make_batch(model)).all()


def test_the_manuals_prompt_learner_trains_repeats_and_resumes(tmp_path):
    file = tmp_path / "pool.py"
    file.write_text(read_doc_example("prompts.md", "python"))
    check_plugin(f"{file}:PromptPool", set={"tasks": "state,size", "max_train": 16, "max_eval": 4})
