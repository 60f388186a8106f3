"""CLIP, SigLIP and BLIP in transformers' format, against transformers' classes."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from clbench import UserError
from clbench.data.images import ImageArrays
from clbench.data.loading.collation import Collator
from clbench.models.dual_encoder.model import CALIBRATION_CAPTIONS
from clbench.models.heads import CosineHead
from clbench.models.inputs import Batch
from clbench.models.pretrained.loader import load, load_text_only_bert
from clbench.settings import Settings
from hf_models import CAPTIONS, IMAGE_SIZE, make_random_image
from support import Trainer, make_random_batch

DUAL_ENCODER_KINDS = ["clip", "siglip"]
IMAGES = [make_random_image(45, 28), make_random_image(23, 50)]


@pytest.fixture(scope="module")
def models(hf_directories):
    return {kind: load(str(hf_directories[kind]), Settings()).eval() for kind in [*DUAL_ENCODER_KINDS, "blip"]}


def collate_batch(model, captions=CAPTIONS):
    images = ImageArrays({str(index): np.asarray(image) for index, image in enumerate(IMAGES)})
    collator = Collator(images, model.tokenizer, model.image_size, resize_fn=model.fit_image)
    return collator([["0", *captions], ["1", *captions]])


def make_hf_inputs(directory, captions, padding):
    text = transformers.AutoTokenizer.from_pretrained(directory)(
        captions, padding=padding, truncation=True, max_length=40, return_tensors="pt"
    )
    pixel_values = transformers.AutoImageProcessor.from_pretrained(directory)(IMAGES, return_tensors="pt").pixel_values
    return text, pixel_values


def copy_and_edit(directory, tmp_path, file, edit):
    copy_directory = shutil.copytree(directory, tmp_path / "edited")
    content = json.loads((copy_directory / file).read_text())
    edit(content)
    (copy_directory / file).write_text(json.dumps(content))
    return str(copy_directory)


@pytest.mark.parametrize("kind", DUAL_ENCODER_KINDS)
def test_dual_encoder_scales_and_shifts_transformers_cosines(kind, hf_directories, models):
    model, reference = models[kind], transformers.AutoModel.from_pretrained(hf_directories[kind])
    text, pixel_values = make_hf_inputs(hf_directories[kind], CAPTIONS, True if kind == "clip" else "max_length")
    mask = text.attention_mask if kind == "clip" else None
    output, (scale, bias) = reference(text.input_ids, pixel_values, mask), model.head.compute_scale_and_bias()
    logits = model(collate_batch(model))
    expected = scale * (output.image_embeds @ output.text_embeds.T).flatten() + bias
    torch.testing.assert_close(logits[:, 1] - logits[:, 0], expected)


@pytest.mark.parametrize("captions", [CAPTIONS, ["solid"]], ids=["projected", "unprojected"])
def test_blip_logits_match_transformers_with_the_enc_token(captions, hf_directories, models):
    reference = transformers.BlipForImageTextRetrieval.from_pretrained(hf_directories["blip"])
    text, pixel_values = make_hf_inputs(hf_directories["blip"], captions * 2, True)
    text.input_ids[:, 0] = reference.config.text_config.vocab_size - 1
    expected = reference(
        text.input_ids, pixel_values.repeat_interleave(len(captions), 0), attention_mask=text.attention_mask
    )
    torch.testing.assert_close(models["blip"](collate_batch(models["blip"], captions)), expected.itm_score)
    assert models["blip"].pretrained_head() is models["blip"].head


@pytest.mark.parametrize("kind", DUAL_ENCODER_KINDS)
def test_head_starts_and_resets_at_zero_log_odds_on_a_gray_image(kind, models):
    model = copy.deepcopy(models[kind])
    gray_batch = Batch(torch.full((1, 3, IMAGE_SIZE, IMAGE_SIZE), 128), *model.tokenizer([CALIBRATION_CAPTIONS]))
    initial_logits = model(gray_batch)
    assert initial_logits[:, 1].mean().abs() < 1e-5 < initial_logits[:, 1].std()
    torch.nn.init.constant_(model.head.change, 0.01)
    assert not model.pretrained_head().change.any()
    model.reset_head()
    assert torch.equal(model(gray_batch), initial_logits)


def test_adamw_fits_the_head_in_a_short_task():
    """The scale must grow ninefold and the bias fall by 7, at the 14 steps per epoch of vg-7's first task."""
    torch.manual_seed(0)
    labels = torch.tensor([1, 0] * 56 * 14)
    cosines = 0.08 + 0.02 * labels + 0.015 * torch.randn(len(labels))
    head, settings = CosineHead(torch.tensor(0.05)), Settings()
    optimizer = torch.optim.AdamW(head.parameters(), settings.lr, weight_decay=settings.weight_decay)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.epochs)
    for _ in range(settings.epochs):
        for step in torch.arange(len(labels)).chunk(14):
            optimizer.zero_grad()
            F.cross_entropy(head(cosines[step]), labels[step]).backward()
            optimizer.step()
        scheduler.step()
    optimal_log_odds = 0.02 / 0.015**2 * (cosines - 0.09)  # for two Gaussian classes
    assert (
        F.cross_entropy(head(cosines), labels)
        < F.binary_cross_entropy_with_logits(optimal_log_odds, labels.float()) + 0.005
    )


@pytest.mark.parametrize("kind", DUAL_ENCODER_KINDS)
def test_text_routers_read_a_token_that_depends_on_the_caption(kind, models):
    model, router_inputs = copy.deepcopy(models[kind]), []
    for site in model.side_sites():
        if site.input_module.startswith("text_model"):
            model.get_submodule(site.input_module).register_forward_pre_hook(
                lambda _, inputs: router_inputs.append(inputs[0][:, 0])
            )
    model(collate_batch(model, ["red cat", "red cow"]))
    assert [bool((first[0] - first[1]).abs().max() > 1e-3) for first in router_inputs] == [True, True]


@pytest.mark.parametrize("kind", [*DUAL_ENCODER_KINDS, "blip"])
@pytest.mark.parametrize("method", ["zaf", "construct-vl", "zscl", "moe-adapters+distill"])
def test_methods_train_with_equal_gradients_under_gradient_checkpointing(method, kind, models):
    def train_two_stages(gradient_checkpointing):
        model = copy.deepcopy(models[kind])
        trainer = Trainer(method, model, {"lora.rank": 2, "lora.init": "normal", "weight-ensemble.every": 1})
        model.gradient_checkpointing = gradient_checkpointing
        task, wild = ([make_random_batch(model, seed + step) for step in range(2)] for seed in (0, 10))
        return [trainer.start_stage(stage).train(task, wild)[-1] for stage in range(2)]

    (first, second), (_, checkpointed) = train_two_stages(False), train_two_stages(True)
    terms = second.keys() & {"antidote", "pseudo-replay", "reference-distill", "distill"}
    assert [second[term] > 0 for term in terms] == [True]
    if kind in DUAL_ENCODER_KINDS:
        assert second["gradients"].keys() == second["weights"].keys()
        assert first["weights"]["head.change"].all()
        assert ("head.change" in second["weights"]) == (method == "zscl")
    torch.testing.assert_close(checkpointed["gradients"], second["gradients"])


@pytest.mark.parametrize("kind", DUAL_ENCODER_KINDS)
def test_lora_targets_all_linear_layers_of_both_encoders(kind, models):
    assert len(models[kind].lora_sites()) == 2 * 2 * 6


@pytest.mark.parametrize("kind", ["clip", "blip"])
@pytest.mark.parametrize(
    ("file", "edit"),
    [
        ("config.json", lambda config: config["vision_config"].update(num_attention_heads=4)),
        ("preprocessor_config.json", lambda config: config.update(resample=0)),
    ],
)
def test_the_fingerprint_follows_the_configuration_and_not_the_path(kind, file, edit, hf_directories, models, tmp_path):
    shutil.copytree(hf_directories[kind], tmp_path / "copy")
    assert load("some/name", Settings(checkpoint=tmp_path / "copy")).fingerprint() == models[kind].fingerprint()
    assert (
        load(copy_and_edit(hf_directories[kind], tmp_path, file, edit), Settings()).fingerprint()
        != models[kind].fingerprint()
    )


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config.json", lambda config: config.update(model_type="siglip2"), "NaFlex"),
        ("config.json", lambda config: config["text_config"].update(num_hidden_layers=3), "lacks the weights"),
        ("config.json", lambda config: config["text_config"].update(num_hidden_layers=1), "unexpected keys"),
        ("preprocessor_config.json", lambda config: config.update(do_resize=False), "16 x 16"),
        ("preprocessor_config.json", lambda config: config.update(do_normalize=False), "normalize"),
    ],
)
def test_an_unsupported_or_inconsistent_model_is_rejected(file, edit, message, hf_directories, tmp_path):
    with pytest.raises(UserError, match=message):
        load(copy_and_edit(hf_directories["siglip"], tmp_path, file, edit), Settings())


def test_other_models_and_tokenizers_are_rejected(hf_directories, tmp_path):
    with pytest.raises(UserError, match="type 'bert'"):
        load(str(hf_directories["bert"]), Settings())
    with pytest.raises(UserError, match="Could not load"):
        load(str(tmp_path), Settings())
    with pytest.raises(UserError, match="the model's own"):
        load(str(hf_directories["clip"]), Settings(tokenizer=hf_directories["siglip"]))
    with pytest.raises(UserError, match="the model's own"):
        load(str(hf_directories["blip"]), Settings(tokenizer=hf_directories["clip"]))


def test_blips_default_of_eight_text_heads_prints_a_warning(hf_directories, tmp_path, capsys):
    default = {"hidden_size": 768, "num_attention_heads": 8, "num_hidden_layers": 0}
    directory = copy_and_edit(
        hf_directories["blip"], tmp_path, "config.json", lambda config: config["text_config"].update(default)
    )
    with pytest.raises(UserError, match="Could not load"):  # The saved weights have a smaller hidden_size.
        load(directory, Settings())
    assert "8 text attention heads" in " ".join(capsys.readouterr().err.split())


def test_a_blip_without_a_matching_head_is_rejected(hf_directories, tmp_path):
    file = shutil.copytree(hf_directories["blip"], tmp_path / "blip") / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(file).items() if "itm_head" not in name}, file)
    with pytest.raises(UserError, match="lacks the weights itm_head"):
        load(str(file.parent), Settings())


HF_MODEL_CLASSES = {
    "clip": transformers.CLIPModel,
    "siglip": transformers.SiglipModel,
    "blip": transformers.BlipForImageTextRetrieval,
    "bert": transformers.BertModel,
}


def load_backbone(kind, directory, tokenizer=None):
    if kind == "bert":
        return load_text_only_bert(directory, tokenizer)
    return load(str(directory), Settings(tokenizer=tokenizer))


def write_adapter(kind, base_directory, directory, **options):
    """Copies the model to `directory`, saves a random LoRA next to its weights, and returns the peft model."""
    shutil.copytree(base_directory, directory)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=r".*(q_proj|query)", init_lora_weights=False, **options)
    peft_model = peft.get_peft_model(HF_MODEL_CLASSES[kind].from_pretrained(base_directory), config)
    peft_model.save_pretrained(directory)
    return peft_model


@pytest.mark.parametrize("kind", HF_MODEL_CLASSES)
def test_an_adapter_beside_the_weights_is_applied(kind, hf_directories, tmp_path):
    peft_model = write_adapter(kind, hf_directories[kind], tmp_path / "adapted")
    merged = shutil.copytree(hf_directories[kind], tmp_path / "merged")
    peft_model.merge_and_unload().save_pretrained(merged)
    fingerprint = load_backbone(kind, tmp_path / "adapted").fingerprint()
    assert fingerprint == load_backbone(kind, merged).fingerprint()
    assert fingerprint != load_backbone(kind, hf_directories[kind]).fingerprint()


def test_whole_modules_that_an_adapter_saves_are_applied(hf_directories, tmp_path):
    peft_model = write_adapter(
        "clip", hf_directories["clip"], tmp_path / "adapted", modules_to_save=["text_projection"]
    )
    torch.nn.init.ones_(peft_model.text_projection.modules_to_save["default"].weight)
    peft_model.save_pretrained(tmp_path / "adapted")
    assert load_backbone("clip", tmp_path / "adapted").text_projection.weight.eq(1).all()


def rename_weights(path, old, new):
    save_file({name.replace(old, new): value.clone() for name, value in load_file(path).items()}, path)


def move_adapter(directory, subdirectory, move=shutil.move):
    (directory / subdirectory).mkdir()
    for file in directory.glob("adapter_*"):
        move(file, directory / subdirectory)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: (directory / "config.json").unlink(), "no base model"),
        (lambda directory: (directory / "adapter_model.safetensors").unlink(), "no adapter_model.safetensors"),
        (lambda directory: (directory / "adapter_config.json").unlink(), "would be ignored"),
        (lambda directory: (directory / "adapter_config.json").write_text("{"), "Could not apply"),
        (lambda directory: (directory / "adapter_model.safetensors").write_bytes(b"cut"), "Could not apply"),
        (
            lambda directory: rename_weights(directory / "adapter_model.safetensors", "text_model.", ""),
            "does not match",
        ),
        (
            lambda directory: rename_weights(directory / "model.safetensors", "text_projection", "x"),
            "lacks the weights",
        ),
        (lambda directory: peft.IA3Config().save_pretrained(directory), "only LoRA"),
        (lambda directory: move_adapter(directory, "named"), "named/adapter_model"),
        (lambda directory: move_adapter(directory, "adapter", shutil.copy), "Remove one"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_rejected(corrupt, message, hf_directories, tmp_path):
    write_adapter("clip", hf_directories["clip"], tmp_path / "adapted")
    corrupt(tmp_path / "adapted")
    with pytest.raises(UserError, match=message):
        load_backbone("clip", tmp_path / "adapted")


def test_a_checkpoint_does_not_replace_an_adapter(hf_directories, tmp_path):
    write_adapter("clip", hf_directories["clip"], tmp_path / "adapted")
    with pytest.raises(UserError, match="would replace"):
        load(str(tmp_path / "adapted"), Settings(checkpoint=hf_directories["clip"]))


@pytest.mark.parametrize("kind", HF_MODEL_CLASSES)
def test_padded_embeddings_change_no_score(kind, hf_directories, tmp_path):
    padded = shutil.copytree(hf_directories[kind], tmp_path / "padded")
    config = json.loads((padded / "config.json").read_text())
    text = config.get("text_config", config)
    padding = 64 - text["vocab_size"] % 64
    text["vocab_size"] += padding
    (padded / "config.json").write_text(json.dumps(config))
    weights = {name: value.clone() for name, value in load_file(padded / "model.safetensors").items()}
    for name, value in weights.items():
        if name.endswith(("token_embedding.weight", "word_embeddings.weight")):
            weights[name] = F.pad(value, (0, 0, 0, padding), value=1.0)
    save_file(weights, padded / "model.safetensors")

    unpadded_model = load_backbone(kind, hf_directories[kind]).eval()
    for tokenizer in (None, hf_directories[kind]):
        model = load_backbone(kind, padded, tokenizer).eval()
        model.head = unpadded_model.head
        assert torch.equal(model(collate_batch(model)), unpadded_model(collate_batch(unpadded_model)))
