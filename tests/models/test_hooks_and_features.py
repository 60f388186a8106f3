"""Hooks and `Backbone.features`, against the hidden states of transformers' models."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from clbench import UserError
from clbench.backbones import tiny
from clbench.models.adapters.lora import add_lora
from clbench.models.backbone import Backbone
from clbench.models.blip.plain import convert_to_plain_blip
from clbench.models.inputs import Batch
from clbench.models.layers.base import EncoderLayer, ModuleWrapper
from clbench.settings import Settings
from clbench.training.plugins import Regulariser
from hf_models import CAPTIONS, IMAGE_SIZE
from support import Trainer, make_random_batch, make_small_blip

KINDS = ["clip", "siglip", "blip", "bert"]
IMAGES = torch.randint(
    256, (2, 3, IMAGE_SIZE, IMAGE_SIZE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


def make_batch(model):
    images = None if model.image_size is None else IMAGES
    return Batch(images, *model.tokenizer([CAPTIONS[:2], CAPTIONS[1:]]))


def compute_hf_outputs(kind, directory, model, batch):
    """Returns the outputs of transformers' image and text encoders, with their hidden states."""
    text = {"input_ids": batch.tokens.flatten(0, 1), "attention_mask": batch.mask.flatten(0, 1)}
    if kind == "bert":
        return None, transformers.BertModel.from_pretrained(directory)(**text, output_hidden_states=True)
    if kind == "blip":
        reference = transformers.BlipForImageTextRetrieval.from_pretrained(directory)
        text_encoder = reference.text_encoder
    else:
        reference = transformers.AutoModel.from_pretrained(directory)
        text_encoder = reference.text_model
    image = reference.vision_model(model.normalise(batch.images), output_hidden_states=True)
    if kind == "blip" and not batch.shares_captions:
        text["encoder_hidden_states"] = image.last_hidden_state.repeat_interleave(2, dim=0)
    return image, text_encoder(**text, output_hidden_states=True)


def get_encoder_layers(model, tower):
    modules = model.named_modules()
    return [module for name, module in modules if isinstance(module, EncoderLayer) and model.tower_of(name) == tower]


def compute_gradients(model, batch):
    model.zero_grad()
    model(batch).square().sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("shares_captions", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_features_match_transformers_hidden_states(kind, shares_captions, make_backbone, hf_directories):
    model = make_backbone(kind)
    batch = make_batch(model)
    if shares_captions:
        batch = Batch(batch.images, *model.tokenizer([CAPTIONS]), shares_captions=True, rows=(1, 2))
    image, text = compute_hf_outputs(kind, hf_directories[kind], model, batch)
    features = model.features(batch)

    assert torch.equal(features.text_mask, batch.mask.flatten(0, 1))
    for actual, expected_value in zip(features.text_layers, text.hidden_states[1:], strict=True):
        torch.testing.assert_close(actual[features.text_mask], expected_value[features.text_mask])
    assert features.text_embeddings.requires_grad
    if kind == "bert":
        assert (features.image_embeddings, features.image_layers) == (None, ())
    else:
        torch.testing.assert_close(features.image_layers, image.hidden_states[1:])

    if model.embeds_separately:
        torch.testing.assert_close(features.image_embeddings, model.image_embeddings(model.encode(IMAGES)))
        expected = model.text_embeddings(model.embed(batch.tokens), batch.mask)
    else:
        expected = F.normalize(text.last_hidden_state[:, 0])
    torch.testing.assert_close(features.text_embeddings, expected)


def test_plain_blip_gives_the_same_features():
    model = make_small_blip()
    plain_model = convert_to_plain_blip(model)
    batch = make_random_batch(model, 0)
    assert not any(isinstance(module, ModuleWrapper) for module in plain_model.modules())
    assert isinstance(model.vision_model, ModuleWrapper)
    assert plain_model.fingerprint() == model.fingerprint()
    torch.testing.assert_close(vars(plain_model.features(batch)), vars(model.features(batch)))


@pytest.mark.parametrize("gradient_checkpointing", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_on_any_module_fires_once_and_changes_nothing(kind, gradient_checkpointing, make_backbone):
    model = make_backbone(kind)
    batch = make_batch(model)
    add_lora(model, list(model.lora_sites()), rank=2)
    expected = compute_gradients(model, batch)
    model.gradient_checkpointing = gradient_checkpointing

    calls = Counter()
    # Containers are never called, and the nn.MultiheadAttention of SigLIP's pooling reads out_proj's weights directly.
    names = [
        name
        for name, module in model.named_modules()
        if model.tower_of(name)
        and not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterDict)
        and name != "vision_model.head.attention.out_proj"
    ]
    for name in names:
        module = model.get_submodule(name)
        module.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))
        module.register_forward_hook(lambda *_, name=name: calls.update([name]))
    torch.testing.assert_close(compute_gradients(model, batch), expected, rtol=1e-4, atol=1e-4)
    assert dict(calls) == dict.fromkeys(names, 2)


@pytest.mark.parametrize("child", ["key", "value.base_layer", "value.lora_A.default", "dropout"])
def test_cross_attention_calls_a_child_that_has_the_only_hook(child):
    model = make_small_blip()
    add_lora(model, list(model.lora_sites()), rank=2)
    calls = []
    hooked = model.text_encoder.encoder.layer[-1].crossattention.self.get_submodule(child)
    hooked.register_forward_hook(lambda *call: calls.append(call))
    model(make_random_batch(model, 0, captions_per_image=1, max_word_count=1))
    assert len(calls) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_layers_hooks_see_every_token_in_order_and_can_replace_them(kind, make_backbone):
    model = make_backbone(kind)
    batch = make_batch(model)
    original_logits, features = model(batch), model.features(batch)
    last_layer = get_encoder_layers(model, "text")[-1]
    captured = []
    with last_layer.register_forward_hook(lambda _, inputs, output: captured.extend([*inputs, output])):
        torch.testing.assert_close(model(batch), original_logits)
    torch.testing.assert_close(tuple(captured), features.text_layers)

    with last_layer.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1)):
        assert not torch.allclose(model(batch), original_logits)
    with last_layer.register_forward_hook(lambda _, inputs, output: output.flip(-1)):
        assert not torch.allclose(model(batch), original_logits)


def test_a_hook_that_is_removed_before_the_backward_pass_keeps_its_gradient(make_backbone):
    def compute_hooked_gradient(gradient_checkpointing):
        model = make_backbone("clip")
        model.gradient_checkpointing = gradient_checkpointing
        with get_encoder_layers(model, "image")[0].self_attn.register_forward_hook(
            lambda _, inputs, output: output + 1
        ):
            logits = model(make_batch(model))
        return torch.autograd.grad(logits.sum(), model.vision_model.embeddings.class_embedding)

    torch.testing.assert_close(compute_hooked_gradient(True), compute_hooked_gradient(False))


def test_slow_path_does_not_change_parallel_adapter_outputs(make_backbone):
    model = Trainer("moe-adapters", make_backbone("clip")).start_stage(0).backbone.eval()
    for parameter in model.mixtures.parameters():
        nn.init.normal_(parameter, std=0.3)
    batch = make_batch(model)
    original_logits = model(batch)
    get_encoder_layers(model, "text")[0].register_forward_hook(lambda *_: None)
    torch.testing.assert_close(model(batch), original_logits)


def test_layers_and_copies_share_compiled_code_and_hooks_still_fire(make_backbone):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    first, second = make_backbone("siglip"), make_backbone("siglip")
    expected = first.encode(IMAGES)
    first.compile_layers = second.compile_layers = True
    calls = []
    with torch.compiler.set_stance(force_backend=record_graph):
        torch.testing.assert_close([first.encode(IMAGES), second.encode(IMAGES)], [expected, expected])
        get_encoder_layers(first, "image")[1].mlp.register_forward_hook(lambda *call: calls.append(call))
        first.encode(IMAGES)
    assert (len(calls), len(graphs)) == (1, 1)


@dataclass
class HiddenStateDistillation(Regulariser):
    """Distills the output of every layer of the image encoder, or of the child `site` of each, with forward hooks."""

    site: str = ""

    needs_earlier = "last"

    def capture_outputs(self, model, images):
        outputs = []
        sites = [layer.get_submodule(self.site) for layer in model.vision_model.encoder.layers]
        handles = [site.register_forward_hook(lambda _, inputs, output: outputs.append(output)) for site in sites]
        model.encode(images)
        for handle in handles:
            handle.remove()
        return outputs

    def loss(self, strategy):
        student_outputs = self.capture_outputs(strategy.backbone, strategy.mb_x.images)
        teacher_outputs = self.capture_outputs(strategy.earlier[-1], strategy.mb_x.images)
        return sum(
            F.mse_loss(actual, expected_value)
            for actual, expected_value in zip(student_outputs, teacher_outputs, strict=True)
        )


@pytest.mark.parametrize("site", ["", "mlp"])
@pytest.mark.parametrize("kind", ["tiny", "clip"])
def test_distilling_through_hooks_changes_the_training(kind, site, make_backbone):
    def train_and_get_weights(plugins, gradient_checkpointing):
        model = tiny.load(Settings()) if kind == "tiny" else make_backbone(kind)
        trainer = Trainer("lora", model, {"lora.rank": 2, "lr": 0.01, "recompute": gradient_checkpointing}, plugins)
        batches = [make_random_batch(model, seed) for seed in range(3)]
        trainer.start_stage(0).train(batches[:1])
        return trainer.start_stage(1).train(batches)[-1]["weights"]

    baseline = train_and_get_weights([], gradient_checkpointing=False)
    distilled = train_and_get_weights([HiddenStateDistillation(site)], gradient_checkpointing=False)
    assert max((baseline[name] - distilled[name]).abs().max() for name in baseline) > 1e-3
    torch.testing.assert_close(
        train_and_get_weights([HiddenStateDistillation(site)], gradient_checkpointing=True), distilled
    )


class MinimalBackbone(Backbone):
    """Implements only the abstract methods, and has submodules whose names collide with `Backbone` methods."""

    def __init__(self):
        super().__init__()
        self.features = nn.Flatten()
        self.text_embeddings = nn.Embedding(5, 3)
        self.logit_scale = nn.Parameter(torch.tensor(2.0))
        self.head = nn.Linear(3, 2)

    def encode(self, images, reused=False):
        return self.features(images)

    def embed(self, tokens):
        return self.text_embeddings(tokens)

    def score(self, encoded, embedded, mask):
        return self.classify(self.logit_scale * encoded[:, None] * embedded.sum(2)).flatten(0, 1)

    def lora_sites(self):
        return {}

    def side_sites(self):
        return []


def test_a_custom_backbone_needs_only_the_abstract_methods():
    model = MinimalBackbone()
    tokens = torch.tensor([[[1], [2], [3]]])
    batch = Batch(torch.rand(2, 3, 1, 1), tokens, tokens > 0, shares_captions=True)
    pair = model.head(2 * batch.images[1].flatten() * model.text_embeddings.weight[3])
    torch.testing.assert_close(model(batch)[1, 2], pair[1] - pair[0])
    with pytest.raises(UserError, match="no image encoder that supports prompts"):
        model.add_prompter("image", None)
