"""Every option that changes a model's outputs is in its fingerprint, or is rejected."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import clbench
from clbench import UserError
from clbench.models.pretrained.loader import load, load_text_only_bert
from clbench.results.store import read_record, write_record
from clbench.settings import Settings
from hf_models import write_model

PROCESSOR = "preprocessor_config.json"
TOKENIZER = "tokenizer_config.json"


@pytest.fixture(scope="module")
def copy_model(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    directories = {kind: write_model(kind, root / kind) for kind in ("clip", "siglip", "blip", "bert")}
    return lambda kind: shutil.copytree(directories[kind], tmp_path_factory.mktemp("copy") / kind)


def update_json(path, options, section=None):
    content = json.loads(path.read_text())
    (content if section is None else content[section]).update(options)
    path.write_text(json.dumps(content))


def load_model(directory):
    return load_text_only_bert(directory, None) if directory.name == "bert" else load(str(directory), Settings())


@pytest.mark.parametrize(
    ("kind", "file_name", "options"),
    [
        ("clip", PROCESSOR, {"do_resize": False}),
        ("clip", TOKENIZER, {"truncation_side": "left"}),
        ("siglip", TOKENIZER, {"padding_side": "left"}),
        ("siglip", TOKENIZER, {"pad_token": "<unk>"}),
        ("blip", TOKENIZER, {"strip_accents": False}),
        ("bert", TOKENIZER, {"do_lower_case": False}),
    ],
)
def test_an_option_changes_the_fingerprint(kind, file_name, options, copy_model):
    directory = copy_model(kind)
    fingerprint = load_model(directory).fingerprint()
    update_json(directory / file_name, options)
    assert load_model(directory).fingerprint() != fingerprint


def test_the_logit_scale_changes_the_fingerprint(copy_model):
    directory = copy_model("clip")
    fingerprint = load_model(directory).fingerprint()
    path = directory / "model.safetensors"
    save_file({name: value + (name == "logit_scale") for name, value in load_file(path).items()}, path)
    assert load_model(directory).fingerprint() != fingerprint


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_tokenizing_does_not_change_the_fingerprint(kind, copy_model):
    model = load_model(copy_model(kind))
    fingerprint = model.fingerprint()
    model.tokenizer([["red circle"]])
    model.tokenizer.encode_words("cross")
    assert model.fingerprint() == fingerprint


@pytest.mark.parametrize(
    ("kind", "file_name", "section", "options", "message"),
    [
        (
            "siglip",
            PROCESSOR,
            None,
            {"size": {"height": 12, "width": 12}, "do_pad": True, "pad_size": {"height": 16, "width": 16}},
            "do nothing else",
        ),
        ("clip", PROCESSOR, None, {"rescale_factor": 1 / 127.5}, "divide by 255"),
        ("clip", "config.json", "text_config", {"is_causal": False}, "is_causal=False"),
        ("clip", "config.json", "text_config", {"eos_token_id": 7}, "eos_token_id=7"),
        ("siglip", "config.json", "vision_config", {"vision_use_head": False}, "vision_use_head=False"),
        ("bert", "config.json", None, {"is_decoder": True}, "is_decoder=True"),
    ],
)
def test_an_option_that_would_be_ignored_is_rejected(kind, file_name, section, options, message, copy_model):
    directory = copy_model(kind)
    update_json(directory / file_name, options, section)
    with pytest.raises(UserError, match=message):
        load_model(directory)


def test_do_resize_changes_the_run_id_and_the_earlier_run_rejects_the_edited_model(copy_model, quick_run, tmp_path):
    directory = copy_model("clip")
    arguments = {"backbone": str(directory), "set": {"epochs": 0, "max_eval": 2, "tasks": "state"}}
    (first_id,) = quick_run(**arguments).run
    update_json(directory / PROCESSOR, {"do_resize": False})
    (second_id,) = quick_run(**arguments).run
    assert second_id != first_id
    first_scores, second_scores = (
        (tmp_path / "out" / name / "scores.csv").read_text() for name in (first_id, second_id)
    )
    assert first_scores != second_scores
    with pytest.raises(UserError, match="image processor, tokenizer or logit scale"):
        clbench.load_run(tmp_path / "out" / first_id)

    # Runs of clbench 0.2 recorded only the first part of the fingerprint.
    record = read_record(tmp_path / "out" / second_id)
    fingerprints = record.fingerprints.model_copy(update={"weights": record.fingerprints.weights.partition("-")[0]})
    versions = record.versions | {"clbench": "0.2.0"}
    write_record(
        record.model_copy(update={"fingerprints": fingerprints, "versions": versions}), tmp_path / "out" / second_id
    )
    assert not clbench.load_run(tmp_path / "out" / second_id).model.fit_image.processor.do_resize
