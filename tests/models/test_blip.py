"""BLIP and the text-only BERT, and the loading of released checkpoints."""

import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from transformers import BertModel

from blip_vectors import load_vector_checkpoint
from clbench import UserError
from clbench.backbones import blip, blip_capfilt_l, blip_nlvr, captions
from clbench.data.triplets import Triplet
from clbench.models.blip import checkpoint
from clbench.models.blip.plain import convert_to_plain_blip
from clbench.models.layers.base import ImageEncoding
from clbench.models.pretrained.hub import load_bert_tokenizer
from clbench.settings import Settings
from paper_size import write_paper_size_checkpoint
from support import SMALL_ARCHITECTURE, Trainer, make_random_batch, make_small_blip

VECTORS_DIRECTORY = Path(__file__).parents[1] / "conformance" / "vectors"


def count_parameters(parameters):
    return sum(parameter.numel() for parameter in parameters)


@pytest.mark.parametrize("backbone", [blip, blip_nlvr])
def test_paper_size_file_loads_with_the_papers_parameter_counts(backbone, tmp_path):
    path = tmp_path / "model.pth"
    saved_state = write_paper_size_checkpoint(path, nlvr=backbone is blip_nlvr)
    model = backbone.load(Settings(checkpoint=path))
    path.unlink()
    assert count_parameters(model.parameters()) == 223_941_122
    assert model.head_is_new == (backbone is blip)
    assert model.tokenizer([["wet floor"]])[0].tolist() == [[[30523, 4954, 2723, 102]]]
    positions = model.vision_model.embeddings.position_embedding
    assert positions.shape == (1, 577, 768)
    assert torch.equal(positions[:, 0], saved_state["visual_encoder.pos_embed"][:, 0])
    assert model.text_encoder.encoder.layer[0].crossattention.self.num_heads == 12
    assert {layer.p for layer in model.text_encoder.modules() if isinstance(layer, torch.nn.Dropout)} == {0.1}
    assert model.architecture.drop_path == 0.1

    method, expected = ("lora", 6_193_152) if backbone is blip else ("moe-adapters", 27_103_104)
    assert (len(model.lora_sites()), len(model.side_sites())) == (168, 36)
    trainer = Trainer(method, model).start_stage(0).start_stage(1)
    assert count_parameters(trainer.strategy.model.parameters()) == expected


@pytest.mark.parametrize(("captions_per_image", "words"), [(1, 1), (2, 3), (5, 30)])
def test_logits_match_transformers_forward(captions_per_image, words):
    model = make_small_blip()
    batch = make_random_batch(model, 0, captions_per_image=captions_per_image, max_word_count=words)
    pixel_values = ((batch.images - model.pixel_mean) / model.pixel_std).repeat_interleave(captions_per_image, dim=0)
    plain_model = convert_to_plain_blip(model)
    hidden_states = plain_model.text_encoder(
        input_ids=batch.tokens.flatten(0, 1),
        attention_mask=batch.mask.flatten(0, 1),
        encoder_hidden_states=plain_model.vision_model(pixel_values).last_hidden_state,
    ).last_hidden_state
    torch.testing.assert_close(model(batch), model.head(hidden_states[:, 0]))


def test_unprojected_attention_scales_the_value_bias_under_dropout():
    model = make_small_blip()
    attention, hf_attention = (
        variant.text_encoder.encoder.layer[0].crossattention.self for variant in (model, convert_to_plain_blip(model))
    )
    hidden_states, image = torch.randn(1, 2, 16), torch.randn(1, 17, 16)
    dropout_scales = 2.0 * (torch.arange(17) % 3 == 0)
    attention.dropout.forward = lambda weights: weights * dropout_scales
    expected, _ = hf_attention(hidden_states, encoder_hidden_states=image)
    torch.testing.assert_close(attention(hidden_states, image=ImageEncoding(image)), expected)


def test_a_hook_on_the_keys_is_never_bypassed():
    model = make_small_blip()
    batch = make_random_batch(model, 0)
    original_logits = model(batch)
    model.text_encoder.encoder.layer[-1].crossattention.self.key.register_forward_hook(lambda *call: 2 * call[-1])
    assert not torch.allclose(model(batch), original_logits)


def test_drop_path_rises_from_zero_with_depth():
    torch.manual_seed(0)
    model = make_small_blip(replace(SMALL_ARCHITECTURE, drop_path=0.1))
    images = make_random_batch(model, 0, image_count=1).images
    eval_output, train_output = (
        model.encode(images).hidden_states,
        model.train().encode(images.expand(4000, -1, -1, -1)).hidden_states,
    )
    unique_outputs, counts = train_output[:, 0, 0].round(decimals=3).unique(return_counts=True)
    # Only the last layer's two branches can drop: neither with probability 0.81, and both with 0.01.
    assert (counts.sort().values / 4000).tolist() == pytest.approx([0.01, 0.09, 0.09, 0.81], abs=0.02)
    assert not torch.isclose(unique_outputs, eval_output[0, 0, 0], atol=1e-3).any()


def test_captions_is_transformers_bert_and_takes_no_image():
    model = captions.load(Settings()).eval()
    texts = ["wet floor", "a man standing on a very long surfboard"]
    tokens, mask = model.tokenizer([texts])
    hf_output = BertModel.from_pretrained(captions.MODEL)(
        **model.tokenizer.pretrained(texts, padding=True, return_tensors="pt")
    )
    assert model.image_size is None
    torch.testing.assert_close(
        model.score(None, model.embed(tokens), mask), model.head(hf_output.last_hidden_state[:, 0])
    )


def load_edited_checkpoint(tmp_path, edit, file_name="nlvr.pth", has_classifier=True):
    saved_state = torch.load(VECTORS_DIRECTORY / file_name)
    edit(saved_state["model"])
    torch.save(saved_state, tmp_path / file_name)
    return load_vector_checkpoint(tmp_path / file_name, VECTORS_DIRECTORY, has_classifier)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop("cls_head.2.bias"), r"missing keys: 1 \(head.2.bias"),
        (
            lambda weights: weights.update({"text_encoder.extra": torch.ones(1)}),
            r"unexpected keys: 1 \(text_encoder.extra",
        ),
        (lambda weights: weights.update({"visual_encoder.norm.bias": torch.ones(3)}), r"is \(3,\), expected \(32,\)"),
        (lambda weights: weights.update(extra=Triplet("", "", "")), "plain tensors"),
    ],
)
def test_a_mismatched_checkpoint_is_rejected(tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        load_edited_checkpoint(tmp_path, edit)


def test_the_itm_head_is_loaded_but_not_a_submodule(tmp_path):
    model = load_edited_checkpoint(tmp_path, lambda weights: None, "base.pth", has_classifier=False)
    assert torch.equal(
        model.pretrained_head().weight, torch.load(VECTORS_DIRECTORY / "base.pth")["model"]["itm_head.weight"]
    )
    assert not any("itm" in name for name, _ in model.named_parameters())


def test_a_release_is_downloaded_once_and_a_failed_download_gives_a_hint(tmp_path, monkeypatch):
    server_directory = tmp_path / "served"
    server_directory.mkdir()
    (server_directory / "model_base.pth").write_bytes(b"weights")
    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoint, "load_checkpoint", lambda path, *rest: path.read_bytes())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=server_directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(checkpoint, "RELEASE_BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        assert blip.load(Settings()) == b"weights"
        (server_directory / "model_base.pth").unlink()
        assert blip.load(Settings()) == b"weights"
        with pytest.raises(UserError, match=r"model_base_capfilt_large\.pth.*checkpoint=PATH"):
            blip_capfilt_l.load(Settings())
        server.shutdown()


def test_a_tokenizer_directory_without_a_vocabulary_is_rejected(tmp_path):
    with pytest.raises(UserError, match="tokenizer"):
        load_bert_tokenizer(tmp_path)


def test_the_fingerprint_depends_on_num_heads():
    assert (
        make_small_blip().fingerprint()
        == make_small_blip().fingerprint()
        != make_small_blip(replace(SMALL_ARCHITECTURE, num_heads=4)).fingerprint()
    )
