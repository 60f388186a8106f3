"""open_clip checkpoints, against the computation of open_clip's layers written with torch's own modules."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from transformers import AutoTokenizer

from clbench import UserError
from clbench.models.inputs import Batch
from clbench.models.pretrained import open_clip_loader
from clbench.models.pretrained.loader import load
from clbench.planning.sources import find_source
from clbench.settings import Settings
from hf_models import CAPTIONS, make_random_image, write_model

CONFIG_NAME = "open_clip_config.json"
WEIGHTS_NAME = "open_clip_model.safetensors"
VOCAB_SIZE = 54
MEAN = [0.3, 0.5, 0.6]
STD = [0.2, 0.3, 0.4]


def make_config():
    vision = {"image_size": 16, "patch_size": 4, "width": 16, "head_width": 8, "layers": 2, "mlp_ratio": 1.5}
    text = {"context_length": 40, "vocab_size": VOCAB_SIZE, "width": 12, "heads": 3, "layers": 2, "mlp_ratio": 2}
    return {
        "model_cfg": {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text},
        "preprocess_cfg": {"mean": MEAN, "std": STD},
    }


class Block(nn.Module):
    def __init__(self, hidden_size, num_heads):
        super().__init__()
        self.ln_1 = nn.LayerNorm(hidden_size)
        self.attn = nn.MultiheadAttention(hidden_size, num_heads, batch_first=True)
        self.ln_2 = nn.LayerNorm(hidden_size)
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(hidden_size, 24), "c_proj": nn.Linear(24, hidden_size)})

    def forward(self, hidden_states, activation, mask=None):
        normalized = self.ln_1(hidden_states)
        hidden_states = hidden_states + self.attn(normalized, normalized, normalized, attn_mask=mask)[0]
        return hidden_states + self.mlp.c_proj(activation(self.mlp.c_fc(self.ln_2(hidden_states))))


def make_transformer(hidden_size, num_heads):
    return nn.ModuleDict({"resblocks": nn.ModuleList(Block(hidden_size, num_heads) for _ in range(2))})


class ReferenceClip(nn.Module):
    """Has open_clip's parameter names and layouts."""

    def __init__(self):
        super().__init__()
        self.visual = nn.Module()
        self.visual.conv1 = nn.Conv2d(3, 16, 4, stride=4, bias=False)
        self.visual.class_embedding = nn.Parameter(torch.empty(16))
        self.visual.positional_embedding = nn.Parameter(torch.empty(17, 16))
        self.visual.ln_pre = nn.LayerNorm(16)
        self.visual.transformer = make_transformer(16, 2)
        self.visual.ln_post = nn.LayerNorm(16)
        self.visual.proj = nn.Parameter(torch.empty(16, 8))
        self.token_embedding = nn.Embedding(VOCAB_SIZE, 12)
        self.positional_embedding = nn.Parameter(torch.empty(40, 12))
        self.transformer = make_transformer(12, 3)
        self.ln_final = nn.LayerNorm(12)
        self.text_projection = nn.Parameter(torch.empty(12, 8))
        self.logit_scale = nn.Parameter(torch.empty(()))
        torch.manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, pixel_values, tokens, activation):
        visual = self.visual
        patches = visual.conv1(pixel_values).flatten(2).mT
        hidden_states = torch.cat([visual.class_embedding.expand(len(patches), 1, -1), patches], dim=1)
        hidden_states = visual.ln_pre(hidden_states + visual.positional_embedding)
        for block in visual.transformer.resblocks:
            hidden_states = block(hidden_states, activation)
        images = visual.ln_post(hidden_states[:, 0]) @ visual.proj

        length = tokens.shape[1]
        hidden_states = self.token_embedding(tokens) + self.positional_embedding[:length]
        for block in self.transformer.resblocks:
            hidden_states = block(hidden_states, activation, nn.Transformer.generate_square_subsequent_mask(length))
        texts = self.ln_final(hidden_states[torch.arange(len(tokens)), tokens.argmax(-1)]) @ self.text_projection
        return self.logit_scale.exp() * F.normalize(images) @ F.normalize(texts).T


@pytest.fixture(scope="module")
def reference():
    return ReferenceClip()


@pytest.fixture(scope="module")
def transformers_directory(tmp_path_factory):
    return write_model("clip", tmp_path_factory.mktemp("models") / "clip")


@pytest.fixture
def directory(reference, transformers_directory, tmp_path):
    directory = tmp_path / "open_clip"
    AutoTokenizer.from_pretrained(transformers_directory).save_pretrained(directory)
    (directory / CONFIG_NAME).write_text(json.dumps(make_config()))
    save_file(reference.state_dict(), directory / WEIGHTS_NAME)
    return directory


def edit_config(directory, key, value):
    config = make_config()
    *section_names, name = key.split(".")
    section = config
    for section_name in section_names:
        section = section[section_name]
    section[name] = value
    (directory / CONFIG_NAME).write_text(json.dumps(config))


def get_fingerprint(backbone, **settings):
    return load(str(backbone), Settings(**settings)).fingerprint()


@pytest.mark.parametrize("quick_gelu", [False, True])
def test_logits_match_the_reference(quick_gelu, reference, directory):
    edit_config(directory, "model_cfg.quick_gelu", quick_gelu)
    model = load(str(directory), Settings())
    images = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    tokens, mask = model.tokenizer([CAPTIONS])
    pixel_values = (images / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    activation = (lambda x: x * torch.sigmoid(1.702 * x)) if quick_gelu else F.gelu
    expected = reference(pixel_values, tokens[0], activation)
    torch.testing.assert_close(model(Batch(images, tokens, mask, shares_captions=True)), expected)


@pytest.mark.parametrize(
    ("preprocess_config", "transform"),
    [
        ({}, lambda image: image.resize((32, 16), Image.Resampling.BICUBIC).crop((8, 0, 24, 16))),
        (
            {"resize_mode": "squash", "interpolation": "bilinear"},
            lambda image: image.resize((16, 16), Image.Resampling.BILINEAR),
        ),
    ],
)
def test_preprocessing_follows_the_config(preprocess_config, transform, directory):
    edit_config(directory, "preprocess_cfg", preprocess_config)
    image = make_random_image(56, 28)
    pixels = np.asarray(load(str(directory), Settings()).fit_image(image, 16), dtype=int)
    assert np.abs(pixels - np.asarray(transform(image))).max() <= 1


def test_every_file_layout_gives_the_same_model(reference, directory, tmp_path, monkeypatch):
    expected = get_fingerprint(directory)
    assert get_fingerprint(directory / WEIGHTS_NAME) == expected

    training_checkpoint = tmp_path / "epoch_3.pt"
    state_dict = {f"module.{name}": value for name, value in reference.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state_dict, "optimizer": {"state": {}}}, training_checkpoint)
    assert get_fingerprint(directory, checkpoint=training_checkpoint) == expected
    assert get_fingerprint("some/name", checkpoint=directory) == expected

    without_tokenizer = tmp_path / "without_tokenizer"
    without_tokenizer.mkdir()
    shutil.copy(directory / CONFIG_NAME, without_tokenizer)
    torch.save(reference.state_dict(), without_tokenizer / "open_clip_pytorch_model.bin")
    monkeypatch.setattr(open_clip_loader, "DEFAULT_TOKENIZER", str(directory))
    assert get_fingerprint(without_tokenizer) == expected


def test_a_symlinked_file_in_the_working_directory_is_a_backbone(directory, tmp_path, monkeypatch):
    expected = get_fingerprint(directory)
    (directory / WEIGHTS_NAME).rename(tmp_path / "blob")
    (directory / WEIGHTS_NAME).symlink_to(tmp_path / "blob")
    monkeypatch.chdir(directory)
    assert find_source("backbone", WEIGHTS_NAME).load(Settings()).fingerprint() == expected


def test_a_checkpoint_file_takes_the_config_of_a_transformers_backbone(reference, transformers_directory, tmp_path):
    torch.save(reference.state_dict() | {"context_length": torch.tensor(40)}, tmp_path / "weights.pth")
    model = load(str(transformers_directory), Settings(checkpoint=tmp_path / "weights.pth"))
    assert model.hf_config.text_config.hidden_act == "quick_gelu"
    assert torch.equal(model.visual_projection.weight, reference.visual.proj.T)


def test_transformers_weights_take_precedence_in_a_directory_with_both_formats(directory, transformers_directory):
    open_clip_fingerprint = get_fingerprint(directory)
    shutil.copytree(transformers_directory, directory, dirs_exist_ok=True)
    assert get_fingerprint(directory) == get_fingerprint(transformers_directory)
    (directory / "model.safetensors").unlink()
    assert get_fingerprint(directory) == open_clip_fingerprint


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model_cfg.vision_cfg.timm_model_name", "convnext_base", "timm_model_name='convnext_base'"),
        ("model_cfg.vision_cfg.layers", [3, 4, 6, 3], r"vision_cfg.layers=\[3"),
        ("model_cfg.vision_cfg.pool_type", "avg", "pool_type='avg'"),
        ("model_cfg.text_cfg.no_causal_mask", True, "no_causal_mask=True"),
        ("model_cfg.text_cfg.hf_tokenizer_name", "bert-base-uncased", "hf_tokenizer_name"),
        ("preprocess_cfg.resize_mode", "longest", "resize_mode='longest'"),
        ("model_cfg", {}, "lacks model_cfg.embed_dim"),
        ("model_cfg.text_cfg.heads", 5, "multiple of"),
        ("model_cfg.text_cfg.layers", 1, "unexpected keys: .*text_model.encoder.layers.1"),
        ("model_cfg.text_cfg.layers", 3, "missing keys: .*text_model.encoder.layers.2"),
        ("model_cfg.vision_cfg.image_size", 32, "shape mismatches: .*vision_model.embeddings.position_embedding"),
        ("model_cfg.text_cfg.vocab_size", 64, "needs a tokenizer with vocab_size=64"),
    ],
)
def test_an_unsupported_or_mismatched_config_is_rejected(key, value, message, directory):
    edit_config(directory, key, value)
    with pytest.raises(UserError, match=message):
        load(str(directory), Settings())


def test_load_errors_give_specific_hints(directory, transformers_directory, tmp_path):
    shutil.move(directory / WEIGHTS_NAME, tmp_path / "bare.safetensors")
    (tmp_path / "truncated.pt").write_bytes(b"PK")
    (tmp_path / "empty").mkdir()
    for backbone, message in [
        (tmp_path / "bare.safetensors", "QuickGELU.*--backbone MODEL --set checkpoint="),
        (directory, "Pass its weights file"),
        (tmp_path / "truncated.pt", "copy it again"),
        (transformers_directory / "model.safetensors", "pass its directory"),
        (tmp_path / "absent.pt", "There is no file or directory"),
        (tmp_path / "empty", "It needs config.json"),
    ]:
        with pytest.raises(UserError, match=message) as error:
            load(str(backbone), Settings())
        assert "local copy" not in str(error.value)
