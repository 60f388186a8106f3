"""Loaded and exported models reproduce the scores that the run saved."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from safetensors.torch import load_file, save_file

import clbench
from clbench import UserError
from clbench.api import load_run
from clbench.backbones import tiny
from clbench.planning.method import parse_method
from clbench.results.store import read_record
from clbench.tools.export.export import export
from clbench_benchmarks import scenes
from hf_models import make_random_image, write_model
from support import read_doc_example

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
TOLERANCE = {"atol": 1e-4, "rtol": 0}
#: Backbone, method, settings, and the rank of the exported adapter.
RUNS = {
    "zaf": ("tiny", "zaf", {"keep_weights": "all"}, 3),
    "layered": ("tiny", "layered-lora", {"lora.init": "normal", "keep_weights": "all"}, 6),
    "sd-lora": ("tiny", "sd-lora", {}, 6),
    "product": ("tiny", "ema-lora", {"ema-lora.form": "product", "lora.init": "normal"}, None),
    "untrained": ("tiny", "lora", {"epochs": 0, "lora.init": "normal"}, None),
    "captions": ("captions", "lora", {}, 3),
    "blip": ("blip", "joint", {}, 3),
    "clip": ("clip", "inflora", {}, 6),
    "siglip": ("siglip", "lora", {}, 3),
    "resized-blip": ("tiny", "lora", {"image_size": 32}, 3),
    "resized-clip": ("clip", "lora", {"image_size": 24}, 3),
    "magmax": ("siglip", "magmax", {"keep_weights": "all"}, None),
    "independent": ("clip", "independent", {}, 3),
    "moe": ("clip", "moe-adapters", {}, None),
}
POSITIVES = ["red circle", "Red circle above a cross!", "red circle (above a cross) above a CROSS."]
LABELS = {"first": ["Circle", "cross"], "second": ["red square", "dog"]}
USER_CODE = """
from dataclasses import dataclass
import torch
from clbench.training.plugins import Learner, Regulariser

@dataclass
class Shrink(Regulariser):
    def loss(self, strategy):
        return strategy.mb_output.square().mean()

@dataclass
class Doubled(Learner):
    def build(self, stage):
        self.backbone.head.requires_grad_(True)
        if stage == 0:
            self.backbone.head.register_forward_hook(lambda module, inputs, output: 2 * output)

class Shifts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("drawn", torch.randn(2))
        self.register_buffer("rows", torch.zeros(0, 2))

    def shift(self, module, inputs, output):
        return output + self.drawn + self.rows.sum(0)

@dataclass
class Growing(Learner):
    def build(self, stage):
        self.backbone.head.requires_grad_(True)
        if stage == 0:
            self.backbone.shifts = Shifts()
            self.backbone.head.register_forward_hook(self.backbone.shifts.shift)
        self.backbone.shifts.rows = torch.cat([self.backbone.shifts.rows, torch.randn(1, 2)])

    def final_weights(self):
        return {"shifts.rows": self.backbone.shifts.rows}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Returns a directory with two matching tasks in t.csv, and two classification tasks in labels.csv."""
    root = tmp_path_factory.mktemp("export")
    rows = []
    for index in range(12):
        make_random_image(30 + 3 * index).save(root / f"{index}.png")
        task, split = ("first", "second")[index % 2], "train" if index < 8 else "test"
        rows.append([task, f"{index}.png", POSITIVES[index % 3], "blue square", split])
    pd.DataFrame(rows, columns=["task", "image", "positive", "negative", "split"]).to_csv(root / "t.csv", index=False)

    labels = [
        {"task": task, "image": image, "label": LABELS[task][index // 2 % 2], "split": split}
        for index, (task, image, _, _, split) in enumerate(rows)
    ]
    pd.DataFrame(labels).to_csv(root / "labels.csv", index=False)
    templates = [(task, template) for task in LABELS for template in ("a {}", "The small {}.")]
    pd.DataFrame(templates, columns=["task", "template"]).to_csv(root / "prompts.csv", index=False)
    return root


def train_run(root, backbone, method, values, output_directory, table="t.csv"):
    rank = {"lora.rank": 3} if "lora.rank" in parse_method(method).resolve_options({}) else {}
    values = {"device": "cpu", "epochs": 1, "batch_size": 2, "lr": 3e-3, **rank, **values}
    runs = clbench.run(benchmark=str(root / table), backbone=backbone, method=method, set=values, out=output_directory)
    return output_directory / runs.run[0]


@pytest.fixture(scope="module")
def get_finished_run(root):
    @cache
    def train_once(name):
        backbone, method, values, _ = RUNS[name]
        if backbone == "captions":
            values = {"checkpoint": write_model("bert", root / name / "bert")}
        elif backbone != "tiny":
            backbone = str(write_model(backbone, root / name / backbone))
        return train_run(root, backbone, method, values, root / name / "runs")

    return train_once


def read_saved_scores(run, root, task=None, after_task=2):
    """Returns each test image with its two captions, and their scores."""
    rows = pd.read_csv(run / "scores.csv").query(f"after_task == {after_task}").merge(pd.read_csv(run / "triplets.csv"))
    rows = rows if task is None else rows[rows.task == task]
    cases = [(str(root / row.image), [row.positive, row.negative]) for row in rows.itertuples()]
    return cases, rows[["positive_score", "negative_score"]].to_numpy()


def read_card_code(directory):
    return re.search(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[1]


def run_code(code, directory):
    namespace = {}
    with chdir(directory):
        exec(code, namespace)
    return namespace


def score_with_card_code(directory, cases):
    assert "clbench" not in read_card_code(directory)
    score = run_code(read_card_code(directory), directory)["score"]
    return [score(*case).tolist() for case in cases]


def assert_contains_no_local_path(output_directory, *directories):
    for file in output_directory.rglob("*.*"):
        assert not any(directory.name.encode() in file.read_bytes() for directory in directories), file


def score_with_predictor(predictor, cases):
    return [predictor.score(*case).log_odds for case in cases]


@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("independent", "moe")])
def test_predictor_and_card_code_reproduce_saved_scores(name, get_finished_run, root, tmp_path):
    cases, expected = read_saved_scores(get_finished_run(name), root)
    np.testing.assert_allclose(score_with_predictor(load_run(get_finished_run(name)), cases), expected, **TOLERANCE)
    output_directory = export(get_finished_run(name), tmp_path / "new/model")
    np.testing.assert_allclose(score_with_card_code(output_directory, cases), expected, **TOLERANCE)
    adapter = output_directory / "adapter/adapter_config.json"
    assert (json.loads(adapter.read_text())["r"] if adapter.exists() else None) == RUNS[name][3]
    assert list(output_directory.parent.iterdir()) == [output_directory]
    assert_contains_no_local_path(output_directory, root, tmp_path)


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        *[(name, None) for name in ("layered", "captions", "blip", "clip", "magmax", "resized-blip", "resized-clip")],
        ("captions", "captions"),
        ("siglip", "some/name"),
    ],
)
def test_export_can_be_used_as_backbone(name, backbone, get_finished_run, root, tmp_path):
    output_directory = export(get_finished_run(name), tmp_path / "model")
    values = {} if backbone is None else {"checkpoint": output_directory}
    next_run = train_run(root, backbone or str(output_directory), "lora", values, tmp_path / "runs")
    zero_shot_rows = pd.read_csv(next_run / "scores.csv").query("after_task == 0")
    _, final_scores = read_saved_scores(get_finished_run(name), root)
    np.testing.assert_allclose(zero_shot_rows[["positive_score", "negative_score"]], final_scores, **TOLERANCE)
    assert read_record(next_run).head == "pre-trained"

    cases, expected = read_saved_scores(next_run, root)
    second_export = export(next_run, tmp_path / "again")
    np.testing.assert_allclose(score_with_card_code(second_export, cases), expected, **TOLERANCE)
    assert_contains_no_local_path(second_export, root, tmp_path)


@pytest.mark.parametrize(
    ("name", "removed", "message"),
    [
        ("moe", None, "added modules"),
        ("clip", "head.safetensors", "lacks head"),
        ("zaf", "adapter/adapter_config.json", "lacks adapter"),
    ],
)
def test_incomplete_export_is_rejected_as_backbone(name, removed, message, get_finished_run, root, tmp_path):
    output_directory = export(get_finished_run(name), tmp_path / "model")
    if removed:
        (output_directory / removed).unlink()
    with pytest.raises(UserError, match=message):
        train_run(root, str(output_directory), "lora", {}, tmp_path / "runs")


def assert_classifies_as_saved(run, root, classify):
    """`classify` takes an image and a task name, and returns the scores indexed by class name."""
    rows = pd.read_csv(run / "scores.csv").query("after_task == 2").merge(pd.read_csv(run / "samples.csv"))
    assert len(rows) == 4
    for row in rows.itertuples():
        scores = classify(root / row.image, list(LABELS)[row.task - 1])
        assert scores.idxmax() == row.predicted
        assert scores[row.label] - scores.drop(row.label).max() == pytest.approx(row.margin, abs=1e-4)


@pytest.mark.parametrize("kind", ["clip", "siglip", "blip"])
def test_classification_run_reproduces_predictions_when_loaded_exported_and_continued(kind, root, tmp_path):
    run = train_run(root, str(write_model(kind, tmp_path / kind)), "lora", {}, tmp_path / "runs", "labels.csv")
    predictor = load_run(run)
    assert_classifies_as_saved(run, root, lambda image, task: predictor.classify(image, task).set_index("label").score)

    output_directory = export(run, tmp_path / "model")
    card = run_code(read_card_code(output_directory), output_directory)

    def classify_with_card_code(image, task):
        classes, templates = card["tasks"][task]
        return pd.Series(card["classify"](image, classes, templates).tolist(), index=classes)

    assert_classifies_as_saved(run, root, classify_with_card_code)
    assert_contains_no_local_path(output_directory, root, tmp_path)
    next_run = train_run(root, str(output_directory), "lora", {"epochs": 0}, tmp_path / "runs", "labels.csv")
    assert_classifies_as_saved(next_run, root, classify_with_card_code)
    assert (output_directory / "head.safetensors").exists() == (kind == "blip")


def test_learner_classifier_is_restored(root, tmp_path):
    clip = str(write_model("clip", tmp_path / "clip"))
    run = train_run(root, clip, "rail", {"labels": "all"}, tmp_path / "runs", "labels.csv")
    classify = run_code(read_card_code(export(run, tmp_path / "model")), run.parent)["classify"]
    assert_classifies_as_saved(run, root, lambda image, task: classify(image).set_index("label").score)
    assert classify(root / "0.png", classes=["cat", "cow"]).score.sum() == pytest.approx(1)


def test_classify_accepts_any_classes_and_rejects_invalid_input(get_finished_run, root):
    predictor, image = load_run(get_finished_run("zaf")), root / "0.png"
    table = predictor.classify(image, classes=["circle", "cross"], templates="red {}")
    np.testing.assert_allclose(table.score, predictor.score(image, ["red circle", "red cross"]).log_odds, **TOLERANCE)
    assert table.probability.sum() == pytest.approx(1)
    for arguments, message in [
        ({}, "no classes"),
        ({"task": "first", "classes": ["a"]}, "not both"),
        ({"classes": []}, "one or more"),
        ({"classes": ["a"], "templates": ["a photo"]}, "has no {}"),
    ]:
        with pytest.raises(UserError, match=message):
            predictor.classify(image, **arguments)


def get_stored_run(name):
    (record,) = (STORED_DIRECTORY / name).glob("*/run.json")
    return record.parent


def write_stored_cases(run, directory):
    """Returns some of a stored run's test images as files, with their captions and their final scores."""
    scores = pd.read_csv(run / "scores.csv")
    rows = scores[scores.after_task == scores.after_task.max()].merge(pd.read_csv(run / "triplets.csv"))[::5]
    images = scenes.load(None).images
    cases = []
    for row in rows.itertuples():
        images.open(row.image).save(directory / f"{row.image}.png")
        cases.append((directory / f"{row.image}.png", [row.positive, row.negative]))
    return cases, rows[["positive_score", "negative_score"]].to_numpy()


@pytest.mark.parametrize("name", ["format1_shipped_tiny", "format2"])
def test_stored_run_loads_and_exports_with_empty_cache(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path / "cache"))
    run = get_stored_run(name)
    cases, expected = write_stored_cases(run, tmp_path)
    np.testing.assert_allclose(score_with_predictor(load_run(run), cases), expected, **TOLERANCE)
    np.testing.assert_allclose(score_with_card_code(export(run, tmp_path / "model"), cases), expected, **TOLERANCE)


def test_captions_are_cleaned_for_a_run_that_cleaned_them(tmp_path):
    run = get_stored_run("format1_shipped_tiny")
    cases, expected = write_stored_cases(run, tmp_path)
    cases = [(image, [f"{positive.upper()}!", f"({negative})"]) for image, (positive, negative) in cases]
    np.testing.assert_allclose(score_with_predictor(load_run(run), cases), expected, **TOLERANCE)
    np.testing.assert_allclose(score_with_card_code(export(run, tmp_path / "model"), cases), expected, **TOLERANCE)
    with pytest.raises(UserError, match="Cannot score"):
        load_run(run).score(cases[0][0], ["red", "..."])


def test_format1_run_loads_only_matching_tiny_weights_from_cache(tmp_path, monkeypatch):
    cache_directory = tmp_path / "cache"
    cache_directory.mkdir()
    monkeypatch.setenv("CLBENCH_CACHE", str(cache_directory))
    (cache_directory / "tiny-0.safetensors").write_bytes(b"cut")
    shutil.copy(tiny.WEIGHTS_PATH, cache_directory / "tiny-2.safetensors")
    with pytest.raises(UserError, match=r"5fb3ae76.*that machine's cache"):
        export(get_stored_run("format1"), tmp_path / "model")

    # Replace the shipped weights, so that only the cache has those of the run.
    perturbed_weights = {name: value + 0.01 for name, value in load_file(tiny.WEIGHTS_PATH).items()}
    save_file(
        perturbed_weights, cache_directory / "tiny-1.safetensors", {"vocabulary": json.dumps(tiny.read_vocabulary())}
    )
    monkeypatch.setattr(tiny, "WEIGHTS_PATH", cache_directory / "tiny-1.safetensors")
    run = get_stored_run("format1_shipped_tiny")
    cases, expected = write_stored_cases(run, tmp_path)
    np.testing.assert_allclose(score_with_predictor(load_run(run), cases), expected, **TOLERANCE)


def test_paths_in_settings_are_reduced_to_file_names(root, tmp_path):
    pd.read_csv(root / "t.csv").query("split == 'train'").to_csv(root / "wild.csv", index=False)
    run = train_run(root, "tiny", "zaf", {"wild.source": root / "wild.csv"}, tmp_path / "runs")
    output_directory = export(run, tmp_path / "model")
    assert_contains_no_local_path(output_directory, root, tmp_path)
    assert json.loads((output_directory / "training.json").read_text())["settings"]["wild.source"] == "wild.csv"


def test_names_are_escaped_in_model_card(root, tmp_path):
    names = {"first": "<img src=x> *a* [b](http://c) &amp; \\", "second": "```python\nprint('d/e') # \"\n```"}
    pd.read_csv(root / "t.csv").replace({"task": names}).to_csv(root / "_odd_ <b>.csv", index=False)
    run = train_run(root, "tiny", "independent", {}, tmp_path / "runs", "_odd_ <b>.csv")
    record = read_record(run)
    output_directory = export(run, tmp_path / "model", record.tasks[1].name)

    blocks = MarkdownIt().parse((output_directory / "README.md").read_text())
    tokens = [token for block in blocks for token in block.children or []]
    assert {token.type for token in tokens} == {"text", "softbreak", "code_inline"}
    assert [block.type for block in blocks].count("fence") == 1
    rendered_text = "".join(token.content for token in tokens if token.type == "text")
    for name in [record.benchmark, *(task.name for task in record.tasks)]:
        assert " ".join(name.split()) in rendered_text


@pytest.mark.parametrize("name", ["zaf", "layered", "magmax"])
def test_model_after_earlier_task_reproduces_its_scores(name, get_finished_run, root, tmp_path):
    cases, expected = read_saved_scores(get_finished_run(name), root, after_task=1)
    np.testing.assert_allclose(
        score_with_predictor(load_run(get_finished_run(name), after_task=1), cases), expected, **TOLERANCE
    )
    output_directory = export(get_finished_run(name), tmp_path / "model", after_task=1)
    np.testing.assert_allclose(score_with_card_code(output_directory, cases), expected, **TOLERANCE)
    assert "after task 1 of the run's 2" in (output_directory / "README.md").read_text()


@pytest.mark.parametrize(("after_task", "message"), [(0, "from 1 to 2"), (3, "from 1 to 2"), (1, "keep_weights=all")])
def test_unavailable_after_task_is_rejected(after_task, message, get_finished_run):
    with pytest.raises(UserError, match=message):
        load_run(get_finished_run("sd-lora"), after_task=after_task)


def test_card_code_runs_without_clbench(get_finished_run, root, tmp_path):
    cases, expected = read_saved_scores(get_finished_run("layered"), root)
    output_directory = export(get_finished_run("layered"), tmp_path)
    code = read_card_code(output_directory)
    script = f"import sys\nsys.modules['clbench'] = None\n{code}\nprint([score(*case).tolist() for case in {cases}])"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=output_directory, capture_output=True, text=True, check=True
    )
    np.testing.assert_allclose(json.loads(result.stdout), expected, **TOLERANCE)
    assert "MISSING" not in result.stderr


def test_independent_run_has_one_model_per_task(get_finished_run, root, tmp_path):
    run = get_finished_run("independent")
    for number, task in enumerate(["first", "second"], start=1):
        cases, expected = read_saved_scores(run, root, number)
        np.testing.assert_allclose(score_with_predictor(load_run(run, task), cases), expected, **TOLERANCE)
        np.testing.assert_allclose(
            score_with_card_code(export(run, tmp_path / task, task), cases), expected, **TOLERANCE
        )
    for directory, task, message in [
        (run, None, "first, second"),
        (run, "frist", "first"),
        (get_finished_run("zaf"), "first", "one"),
    ]:
        with pytest.raises(UserError, match=message):
            load_run(directory, task)


def test_card_code_uses_clbench_for_added_modules(get_finished_run, root, tmp_path):
    run = get_finished_run("moe")
    cases, expected = read_saved_scores(run, root)
    output_directory = export(run, tmp_path / "model")
    score = run_code(read_card_code(output_directory), run.parent)["score"]
    np.testing.assert_allclose([score(*case).log_odds for case in cases], expected, **TOLERANCE)
    saved_weights = load_file(run / "adapters.safetensors")
    assert load_file(output_directory / "added.safetensors").keys() == {
        name for name in saved_weights if not name.startswith(("head.", "attributes/"))
    }


def test_user_code_requires_trust_code_and_loads_from_snapshot(root, tmp_path):
    code = tmp_path / "mine.py"
    code.write_text(USER_CODE)
    hooked_run = train_run(root, "tiny", f"{code}:Doubled", {}, tmp_path / "runs")
    regularized_run = train_run(root, "tiny", f"lora+{code}:Shrink", {}, tmp_path / "runs")
    with pytest.raises(UserError, match="trust_code"):
        load_run(hooked_run)
    with pytest.raises(UserError, match="trust-code"):
        export(hooked_run, tmp_path / "exports/model")

    code.write_text(USER_CODE.replace("2 * output", "3 * output"))
    cases, expected = read_saved_scores(hooked_run, root)
    np.testing.assert_allclose(
        score_with_predictor(load_run(hooked_run, trust_code=True), cases), expected, **TOLERANCE
    )
    with pytest.raises(UserError, match="scores in transformers differ"):
        export(hooked_run, tmp_path / "exports/model", trust_code=True)
    assert not any((tmp_path / "exports").iterdir())

    code.unlink()
    cases, expected = read_saved_scores(regularized_run, root)
    output_directory = export(regularized_run, tmp_path / "model", trust_code=True)
    np.testing.assert_allclose(score_with_card_code(output_directory, cases), expected, **TOLERANCE)
    assert_contains_no_local_path(output_directory, root, tmp_path)


def test_added_tensors_can_be_resized_and_frozen_ones_are_reinitialized(root, tmp_path):
    code = tmp_path / "mine.py"
    code.write_text(USER_CODE)
    run = train_run(root, "tiny", f"{code}:Growing", {}, tmp_path / "runs")
    cases, expected = read_saved_scores(run, root)
    np.testing.assert_allclose(score_with_predictor(load_run(run, trust_code=True), cases), expected, **TOLERANCE)


def test_score_accepts_pil_image_and_rejects_invalid_input(get_finished_run, root):
    predictor, pixels_16_bit = (
        load_run(get_finished_run("zaf")),
        np.asarray(make_random_image())[..., 0].astype(np.uint16) << 8,
    )
    Image.fromarray(pixels_16_bit).save(root / "deep.png")
    for name in ("0.png", "deep.png"):
        with Image.open(root / name) as image:
            table = predictor.score(image, "Red circle.")
        pd.testing.assert_frame_equal(table, predictor.score(root / name, ["Red circle."]))
    assert table.caption[0] == "Red circle."
    assert table.probability[0] == pytest.approx(1 / (1 + np.exp(-table.log_odds[0])), abs=1e-6)
    for image, captions in [("absent.png", "red"), ("t.csv", "red"), ("0.png", []), ("0.png", ["red", " "])]:
        with pytest.raises(UserError, match=r"Cannot read the image|Invalid captions"):
            predictor.score(root / image, captions)


def test_export_never_overwrites(get_finished_run, tmp_path):
    notes = tmp_path / "README.md"
    notes.write_text("mine")
    for output_directory in (tmp_path, notes, notes / "model"):
        with pytest.raises(UserError, match="--out"):
            export(get_finished_run("zaf"), output_directory)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_inconsistent_run_is_rejected(get_finished_run, root, tmp_path):
    with pytest.raises(UserError, match="Expected a run directory"):
        load_run(get_finished_run("zaf").parent)
    copied = shutil.copytree(get_finished_run("zaf"), tmp_path / "run")
    record = json.loads((copied / "run.json").read_text())
    record["references"]["method"] = "continual-ft"
    (copied / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="does not fit"):
        load_run(copied)
    (copied / "adapters.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"adapters\.safetensors is truncated"):
        load_run(copied)

    base = write_model("clip", tmp_path / "clip") / "model.safetensors"
    run = train_run(root, str(base.parent), "lora", {"epochs": 0}, tmp_path / "runs")
    save_file({name: value + (name == "text_projection.weight") for name, value in load_file(base).items()}, base)
    with pytest.raises(UserError, match="are not those"):
        load_run(run)


def test_docs_example(tmp_path):
    make_random_image().save(tmp_path / "photo.jpg")
    namespace = run_code(read_doc_example("export.md", "python"), tmp_path)
    np.testing.assert_allclose(
        score_with_card_code(tmp_path / "my-model", [(tmp_path / "photo.jpg", list(namespace["scores"].caption))])[0],
        namespace["scores"].log_odds,
        **TOLERANCE,
    )
