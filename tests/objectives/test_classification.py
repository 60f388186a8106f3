"""Compares classification with reference values from transformers, and with explicit formulas."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers

import clbench
from clbench.data.classes import Classes, LabelledImage
from clbench.data.images import ImageArrays
from clbench.data.selection import Task
from clbench.models import image_cache
from clbench.objectives.classification.classifier import Classifier
from clbench.objectives.classification.objective import Classification
from clbench.objectives.matching.objective import Matching
from clbench.planning.method import import_plugin_class, parse_method
from clbench.settings import Settings
from clbench.training.plugins import Learner
from clbench.utils import registry
from hf_models import make_random_image, write_model
from support import make_small_blip

CLASSES = {"pets": ["cat", "dog"], "land": ["field", "river", "town"], "birds": ["crow", "owl"]}
TEMPLATES = {"pets": ["a {}", "my {} asleep"], "land": ["{} from above"], "birds": ["a {}"]}
SMALL_SHAPES = {"epochs": 1, "max_train": 16, "max_eval": 8, "batch_size": 8, "tasks": "state,size,known-color"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Three tasks of noise images, of which `birds` is only evaluated, with a small CLIP and a small SigLIP."""
    root = tmp_path_factory.mktemp("classes")
    image_width = 20
    for task, names in CLASSES.items():
        for split in ["test"] if task == "birds" else ["train", "test"]:
            for name in names:
                (class_directory := root / "data" / task / split / name).mkdir(parents=True)
                for index in range(3):
                    image_width += 1
                    make_random_image(image_width).save(class_directory / f"{index}.png")
    prompts = [(task, template) for task, templates in TEMPLATES.items() for template in templates]
    pd.DataFrame(prompts, columns=["task", "template"]).to_csv(root / "data/prompts.csv", index=False)
    for kind in ("clip", "siglip"):
        write_model(kind, root / kind)
    return root


def run_benchmark(root, output_directory, method="lora", backbone="clip", **settings):
    """Returns the run's row of `runs.csv`, and its scores joined with their samples."""
    runs = clbench.run(
        benchmark=root / "data", backbone=root / backbone, method=method, out=output_directory, set=settings
    )
    samples, scores = (pd.read_csv(output_directory / runs.run[0] / name) for name in ("samples.csv", "scores.csv"))
    return runs.iloc[0], scores.merge(samples, on=["task", "sample"], how="left")


@torch.no_grad()
def compute_reference_embeddings(root, kind, images):
    """Returns the image embeddings, the class embeddings by task, and the logit scale."""
    model = transformers.AutoModel.from_pretrained(root / kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / kind)
    pil_images = [transformers.image_utils.load_image(str(root / "data" / image)) for image in images]
    pixels = transformers.AutoImageProcessor.from_pretrained(root / kind)(pil_images, return_tensors="pt").pixel_values
    by_task = {}
    for task, names in CLASSES.items():
        by_template = []
        for template in TEMPLATES[task]:
            prompts = [template.format(name) for name in names]
            tokens = tokenizer(prompts, padding="max_length", max_length=40, return_tensors="pt").input_ids
            output = model(input_ids=tokens, pixel_values=pixels)
            by_template.append(output.text_embeds)
        by_task[task] = F.normalize(sum(by_template), dim=-1)
    return output.image_embeds, by_task, model.logit_scale.exp()


@pytest.mark.parametrize(("kind", "labels"), [("siglip", "task"), ("clip", "seen"), ("clip", "all")])
def test_zero_shot_predictions_match_transformers_in_every_label_space(root, tmp_path, kind, labels):
    _, scores = run_benchmark(root, tmp_path, backbone=kind, epochs=0, labels=labels)
    images, classes, scale = compute_reference_embeddings(root, kind, scores.image)
    tasks = list(CLASSES)
    assert sorted(set(scores.after_task)) == [0, 1, 2]
    for row, image in zip(scores.itertuples(), images, strict=True):
        task_name = tasks[row.task - 1]
        candidates = {"task": {task_name}, "seen": {task_name, *tasks[: row.after_task]}, "all": set(tasks)}[labels]
        logits = {
            (task, name): float(scale * image @ embedding)
            for task in candidates
            for name, embedding in zip(CLASSES[task], classes[task], strict=True)
        }
        assert (row.predicted_task, row.predicted) == max(logits, key=logits.get)
        true_logit = logits.pop((task_name, row.label))
        assert row.margin == pytest.approx(true_logit - max(logits.values()), abs=1e-4)
        assert row.right == (row.margin > 0)


def test_rail_is_kernel_ridge_regression_fused_with_the_zero_shot_softmax(root, tmp_path):
    run, scores = run_benchmark(root, tmp_path, "rail", labels="all")
    assert (run.steps, run.stores_data) == (0, True)
    all_classes = [(task, name) for task, names in CLASSES.items() for name in names]
    for learned, count in ((1, 2), (2, 5)):
        train = [(f"{task}/train/{name}/{i}.png", (task, name)) for task, name in all_classes[:count] for i in range(3)]
        train_embeddings, classes, _ = compute_reference_embeddings(root, "clip", [image for image, _ in train])
        rows = scores.query(f"after_task == {learned}")
        test_embeddings = compute_reference_embeddings(root, "clip", rows.image)[0]
        targets = np.eye(len(all_classes))[[all_classes.index(pair) for _, pair in train]]
        train_kernel, test_kernel = (
            np.exp(-0.1 * torch.cdist(x.double(), train_embeddings.double()).numpy() ** 2)
            for x in (train_embeddings, test_embeddings)
        )
        regression = test_kernel @ np.linalg.inv(train_kernel + 0.001 * np.eye(len(train))) @ targets
        zero_shot = (100 * test_embeddings @ torch.cat(list(classes.values())).T).softmax(-1).numpy()
        fused = np.where(zero_shot.argmax(1)[:, None] < count, 0.2 * zero_shot + 0.8 * regression, zero_shot)
        true_indices = [all_classes.index((list(CLASSES)[row.task - 1], row.label)) for row in rows.itertuples()]
        margins = [row[index] - np.delete(row, index).max() for row, index in zip(fused, true_indices, strict=True)]
        np.testing.assert_allclose(rows.margin, margins, atol=2e-3)


def test_a_frozen_image_tower_encodes_images_once_and_cache_hits_are_exact(root, tmp_path, monkeypatch):
    encoded = []
    encode = image_cache._encode_in_fixed_batches
    monkeypatch.setattr(
        image_cache, "_encode_in_fixed_batches", lambda model, images: encoded.extend(images) or encode(model, images)
    )
    frozen_image_tower = {"epochs": 2, "batch_size": 4, "lora.towers": "text"}
    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path / "first"))
    _, cold = run_benchmark(root, tmp_path / "cold", "zaf", **frozen_image_tower)
    assert len(encoded) == len(list(root.glob("data/*/*/*/*.png")))

    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path / "second"))
    run_benchmark(root, tmp_path / "other", "lora", **frozen_image_tower | {"batch_size": 7})
    encoded.clear()
    _, warm = run_benchmark(root, tmp_path / "warm", "zaf", **frozen_image_tower)
    assert not encoded
    pd.testing.assert_frame_equal(warm, cold, check_exact=True)

    _, cached = run_benchmark(root, tmp_path / "trained", "lora", epochs=2)
    monkeypatch.setattr(image_cache.ImageCache, "encode", lambda self, model, batch: model.encode(batch.images))
    _, uncached = run_benchmark(root, tmp_path / "uncached", "lora", epochs=2)
    np.testing.assert_allclose(cached.margin, uncached.margin, atol=1e-5)


CHANGING_PLUGINS = """
from dataclasses import replace
from avalanche.core import SupervisedPlugin

class Replacing(SupervisedPlugin):
    def before_forward(self, strategy, **kwargs):
        strategy.mbatch[0] = replace(strategy.mb_x, images=255 - strategy.mb_x.images)

class InPlace(SupervisedPlugin):
    def before_forward(self, strategy, **kwargs):
        strategy.mb_x.images.bitwise_not_()
"""


@pytest.mark.parametrize("plugin", ["Replacing", "InPlace"])
def test_images_that_a_plugin_changes_never_come_from_the_cache(root, tmp_path, monkeypatch, plugin):
    (tmp_path / "plugins.py").write_text(CHANGING_PLUGINS)
    method = f"lora+{tmp_path / 'plugins.py'}:{plugin}"
    frozen_image_tower = {"epochs": 2, "batch_size": 4, "lora.towers": "text"}
    _, unchanged = run_benchmark(root, tmp_path / "unchanged", "lora", **frozen_image_tower)
    _, cached = run_benchmark(root, tmp_path / "cached", method, **frozen_image_tower)
    monkeypatch.setattr(image_cache.ImageCache, "encode", lambda self, model, batch: model.encode(batch.images))
    _, uncached = run_benchmark(root, tmp_path / "uncached", method, **frozen_image_tower)
    np.testing.assert_allclose(cached.margin, uncached.margin, atol=1e-5)
    assert np.abs(cached.margin - unchanged.margin).max() > 1e-3


def test_a_task_that_is_only_evaluated_is_scored_after_every_task(root, tmp_path):
    run, scores = run_benchmark(root, tmp_path, epochs=1)
    birds = scores.query("task == 3")
    assert list(birds.after_task.unique()) == [0, 1, 2]
    assert run.held_out_accuracy == pytest.approx(100 * birds.query("after_task == 2").right.mean())
    by_task = scores.query("after_task == 2 and task < 3").groupby("task").right.mean()
    assert run.faa == pytest.approx(100 * by_task.mean())
    assert json.loads((tmp_path / run.run / "run.json").read_text())["head"] == "pre-trained"


def make_objective(model, **classes_by_task):
    tasks = [Task(name, [], [], classes=classes) for name, classes in classes_by_task.items()]
    images = ImageArrays({name: np.asarray(make_random_image(20 + index)) for index, name in enumerate("xyz")})
    return Classification(tasks, images, model, Settings())


def test_a_backbone_that_matches_pairs_averages_its_log_odds_over_the_templates():
    model = make_small_blip()
    objective = make_objective(model, pets=Classes(("cat", "dog"), ("wet {}", "{} on dry")))
    batch, _ = objective.collator.collate_labeled([LabelledImage("x", "dog", "pets")])
    pairs = model(objective.collator([("x", "wet cat", "wet dog", "cat on dry", "dog on dry")]))
    log_odds = (pairs[:, 1] - pairs[:, 0]).view(2, 2)
    torch.testing.assert_close(model(batch), log_odds[:1])
    torch.testing.assert_close(Classifier(model, objective.classes)(batch, [0]), log_odds.mean(0, keepdim=True))


def test_a_mixed_batch_has_the_distinct_prompts_of_its_tasks():
    names_by_task = {"a": ("cat", "dog"), "b": ("red", "blue"), "c": ("wet", "dog")}
    objective = make_objective(
        make_small_blip(), **{task: Classes(names, ("{}",)) for task, names in names_by_task.items()}
    )
    samples = [LabelledImage("x", "dog", "c"), LabelledImage("y", "cat", "a"), LabelledImage("z", "wet", "c")]
    batch, labels = objective.collator.collate_labeled(samples)
    assert (batch.captions, labels.tolist()) == (("cat", "dog", "wet"), [1, 0, 2])
    sample_logits = objective.own_logits(torch.arange(9).view(3, 3), batch)
    assert [logits.tolist() for logits in sample_logits] == [[2, 1], [3, 4], [8, 7]]


def test_the_distance_is_total_variation_and_equals_the_matching_distance_for_two_classes():
    objective = make_objective(make_small_blip())
    first, second = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]), torch.tensor([[0.2, 0.4, 0.4], [0.1, 0.1, 0.8]])
    assert objective.distance(first.log(), second.log()) == pytest.approx(0.15)
    matching = Matching([], None, make_small_blip(), Settings())
    assert objective.distance(first[:, :2], second[:, 1:]) == pytest.approx(
        matching.distance(first[:, :2], second[:, 1:])
    )


def test_every_installed_method_changes_the_scores_or_is_rejected(tmp_path):
    plugin_names = [
        name for name, entry in registry.find_installed_plugins("method").items() if not entry.combined_methods
    ]
    methods = [name if issubclass(import_plugin_class(name), Learner) else f"lora+{name}" for name in plugin_names]
    rejected = {"lora+pseudo-replay": "only for matching", "rail": "needs a dual encoder"}
    for method, reason in rejected.items():
        with pytest.raises(clbench.UserError, match=reason):
            clbench.run(benchmark="shapes", backbone="tiny", method=method, out=tmp_path, set=SMALL_SHAPES)
    accepted = [method for method in methods if method not in rejected]
    settings = SMALL_SHAPES | {"epochs": 2, "weight-ensemble.every": 1}
    runs = clbench.run(benchmark="shapes", backbone="tiny", method=accepted, out=tmp_path, set=settings)
    assert list(runs.method) == [parse_method(method).name for method in accepted]
    # A-GEM acts only on a gradient that opposes its memory's, and these few steps have none.
    effective_runs = runs.run[runs.method != "lora+agem"]
    assert len({(tmp_path / run / "scores.csv").read_bytes() for run in effective_runs}) == len(effective_runs)


def test_a_benchmark_with_no_training_rows_can_be_evaluated(root, tmp_path):
    run, scores = run_benchmark(root, tmp_path, epochs=0, tasks="birds")
    assert run.faa == pytest.approx(100 * scores.right.mean())
