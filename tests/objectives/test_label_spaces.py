"""Equal classes of different tasks, tasks with one class, and the growing label space of `labels=seen`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import clbench
from clbench.data.classes import Classes, LabelledImage
from clbench.data.images import ImageArrays
from clbench.data.selection import Task
from clbench.data.sources.synthetic_scenes import CONCEPTS, SYNONYMS
from clbench.objectives.classification.classifier import Classifier
from clbench.objectives.classification.objective import Classification
from clbench.settings import Settings
from clbench.utils.label_spaces import assign_class_ids
from clbench_benchmarks import shapes
from hf_models import make_random_image, write_model
from support import make_small_blip

#: Colors that the pre-trained `tiny` recognizes under the template "{} square".
COLORS = sorted(SYNONYMS[color] for color in CONCEPTS["color"])


def write_benchmark(directory, classes_by_task, templates=None):
    """Writes one training and two test images of a colored square for each class, which is named after its color."""
    benchmark = shapes.load()
    rows = benchmark.tasks["known-color"]["test"]
    for task_index, (task, names) in enumerate(classes_by_task.items()):
        for name in names:
            images = [row.image for row in rows if row.label == name.lower()][10 * task_index :]
            for index, split in enumerate(["train", "test", "test"]):
                (class_directory := directory / task / split / name).mkdir(parents=True, exist_ok=True)
                benchmark.images.open(images[index]).save(class_directory / f"{index}.png")
    prompts = {"task": list(classes_by_task), "template": templates or "{} square"}
    pd.DataFrame(prompts).to_csv(directory / "prompts.csv", index=False)
    return directory


def run_benchmark(benchmark, settings, method="lora", backbone="tiny", **arguments):
    """Returns the run's row of `runs.csv`, its scores joined with their samples, and its directory."""
    output_directory = benchmark.with_name("runs")
    (run,) = clbench.run(
        benchmark=benchmark, backbone=backbone, method=method, out=output_directory, set=settings, **arguments
    ).itertuples()
    samples, scores = (pd.read_csv(output_directory / run.run / name) for name in ("samples.csv", "scores.csv"))
    return run, scores.merge(samples, on=["task", "sample"], how="left"), output_directory / run.run


def make_objective(classes_by_task, **settings):
    tasks = [Task(name, [], [], classes=classes) for name, classes in classes_by_task.items()]
    return Classification(
        tasks, ImageArrays({"x": np.asarray(make_random_image())}), make_small_blip(), Settings(**settings)
    )


def test_classes_with_a_common_prompt_or_name_share_an_id():
    tasks = [
        (["guinea pig", "red"], ["a {}", "{} car"]),
        (["dog", "Guinea_Pig"], ["a sketch of a {}", "A {}"]),
        (["red car", "dog"], ["{}"]),
    ]
    # "dog" of the last task stays distinct, because it has no prompt in common with the other.
    assert assign_class_ids(tasks, keep_equal_classes=False) == [[0, 1], [2, 0], [1, 5]]
    assert assign_class_ids(tasks, keep_equal_classes=True) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("labels", "second_names", "templates"),
    [("seen", COLORS[:2], None), ("all", [COLORS[0].title(), COLORS[1]], ["{} square", "{} Square"])],
)
def test_predicting_a_shared_class_is_correct_in_every_task(tmp_path, labels, second_names, templates):
    benchmark = write_benchmark(tmp_path / "data", {"indoor": COLORS[:2], "outdoor": second_names}, templates)
    run, scores, run_directory = run_benchmark(benchmark, {"epochs": 0, "labels": labels})
    assert (run.faa, run.caa, run.zero_shot_accuracy) == (100, 100, 100)
    assert scores.predicted.tolist() == scores.label.tolist()
    assert scores.predicted_task.tolist() == scores.task.map({1: "indoor", 2: "outdoor"}).tolist()

    row = scores.iloc[-1]
    table = clbench.load_run(run_directory).classify(benchmark / row.image)
    assert table.label.tolist() == COLORS[:2]
    assert table.score.max() - table.score.min() == pytest.approx(row.margin, abs=1e-4)
    assert table.probability.sum() == pytest.approx(1)


def test_homonyms_with_different_prompts_stay_distinct_and_are_listed(tmp_path, capsys):
    classes_by_task = {"indoor": COLORS[:2], "outdoor": COLORS[1:3]}
    benchmark = write_benchmark(tmp_path / "data", classes_by_task, ["{} square", "{} circle"])
    _, _, run_directory = run_benchmark(benchmark, {"epochs": 0, "labels": "all"})
    assert clbench.load_run(run_directory).classify(make_random_image()).label.tolist() == [*COLORS[:2], *COLORS[1:3]]
    assert f"no prompt in common, so they are different classes: {COLORS[1]}." in capsys.readouterr().err


def test_protocol_paper_does_not_merge_equal_classes(tmp_path):
    benchmark = write_benchmark(tmp_path / "data", {"indoor": COLORS[:2], "outdoor": COLORS[:2]})
    run, scores, _ = run_benchmark(benchmark, {"epochs": 0, "labels": "all"}, protocol="paper")
    assert run.faa == 50
    assert scores.predicted.tolist() == scores.label.tolist()


def test_a_shared_class_has_the_highest_logit_of_its_tasks():
    classes = {"a": Classes(("cat", "dog"), ("wet {}", "{}")), "b": Classes(("red", "cat", "dog"), ("dry {}", "{}"))}
    objective, model = make_objective(classes), make_small_blip()
    batch, _ = objective.collator.collate_labeled([LabelledImage("x", "cat", "a")])
    ((wet_cat, wet_dog, dry_red, dry_cat, dry_dog),) = Classifier(model, objective.classes)(batch, [0, 1])
    merged = Classifier(model, objective.classes, objective.class_ids)(batch, [0, 1])
    assert merged.tolist() == [[max(wet_cat, dry_cat), max(wet_dog, dry_dog), dry_red]]


@pytest.mark.parametrize(
    ("keep_equal_classes", "expected_captions", "expected_labels", "expected_logits"),
    [(False, ("cat", "dog", "red"), [1, 1], [4, 5]), (True, ("cat", "dog", "Dog", "red"), [1, 2], [6, 7])],
)
def test_a_mixed_batch_deduplicates_prompts_with_equal_tokens(
    keep_equal_classes, expected_captions, expected_labels, expected_logits
):
    classes = {"a": Classes(("cat", "dog"), ("{}",)), "b": Classes(("Dog", "red"), ("{}",))}
    objective = make_objective(classes, keep_equal_classes=keep_equal_classes)
    batch, labels = objective.collator.collate_labeled([LabelledImage("x", "dog", "a"), LabelledImage("x", "Dog", "b")])
    assert (batch.captions, labels.tolist()) == (expected_captions, expected_labels)
    logits = torch.arange(2 * len(batch.captions)).view(2, -1)
    assert objective.own_logits(logits, batch)[1].tolist() == expected_logits


def test_rail_regresses_onto_shared_classes_as_onto_one_task(tmp_path):
    benchmark = write_benchmark(tmp_path / "data", {"indoor": COLORS[:2], "outdoor": COLORS[:2]})
    clip = write_model("clip", tmp_path / "clip")
    _, scores, run_directory = run_benchmark(benchmark, {"labels": "seen"}, "rail", clip)

    images = sorted(benchmark.glob("*/*/*/*.png"))
    table = pd.DataFrame({"task": "both", "image": [str(path.relative_to(tmp_path)) for path in images]})
    table["label"], table["split"] = [path.parent.name for path in images], [path.parts[-3] for path in images]
    table.to_csv(tmp_path / "both.csv", index=False)
    (tmp_path / "prompts.csv").write_text("task,template\nboth,{} square\n")
    _, expected_scores, _ = run_benchmark(tmp_path / "both.csv", {}, "rail", clip)

    final_scores = scores.query("after_task == 2")
    expected_margins = expected_scores.query("after_task == 1").margin
    np.testing.assert_allclose(sorted(final_scores.margin), sorted(expected_margins), atol=1e-3)
    row = final_scores.iloc[-1]
    loaded = clbench.load_run(run_directory).classify(benchmark / row.image).set_index("label").score
    assert loaded[row.label] - loaded.drop(row.label).max() == pytest.approx(row.margin, abs=1e-4)


def test_a_task_with_one_class_trains_against_the_earlier_classes(tmp_path):
    benchmark = write_benchmark(tmp_path / "data", {"step1": COLORS[:2], "step2": COLORS[2:3]})
    # Label smoothing keeps the loss of a confident model above 0, unless there is only one class.
    settings = {"epochs": 1, "labels": "seen", "lr": 1e-5, "label_smoothing": 0.1}
    run, scores, run_directory = run_benchmark(benchmark, settings)
    assert (run.faa, run.zero_shot_accuracy) == (100, 100)
    assert scores.margin.isna().tolist() == ((scores.after_task == 0) & (scores.task == 2)).tolist()
    assert (pd.read_csv(run_directory / "losses.csv").loss > 0).all()

    objective = make_objective(
        {name: Classes(names, ("{}",)) for name, names in {"a": ("cat", "dog"), "b": ("red",), "c": ("wet",)}.items()}
    )
    batch, labels = objective.collator.collate_labeled([LabelledImage("x", "red", "b")])
    assert (batch.captions, labels.tolist()) == (("cat", "dog", "red"), [2])


@pytest.mark.parametrize("class_groups", [2, 6])
def test_an_untrained_model_neither_forgets_nor_transfers(tmp_path, class_groups):
    benchmark = write_benchmark(tmp_path / "data", {"colors": COLORS})
    settings = {"epochs": 0, "labels": "seen", "class_groups": class_groups}
    run, scores, _ = run_benchmark(benchmark, settings, backbone=write_model("clip", tmp_path / "clip"))
    assert scores.query("after_task == 0").right.mean() > run.faa / 100
    assert run.caa > run.faa
    assert run.zero_shot_accuracy == run.faa
    assert run.average == pytest.approx(run.faa)
    assert (run.ffm, run.bwt, run.fwt) == (0, 0, 0)


@pytest.mark.parametrize("name", ["format3", "format2_label_spaces/seen"])
def test_a_stored_classification_run_loads(name):
    (record_path,) = (Path(__file__).parents[1] / "stored" / name).glob("*/run.json")
    samples, scores = (pd.read_csv(record_path.with_name(table)) for table in ("samples.csv", "scores.csv"))
    row = scores.merge(samples).query("after_task == 3").iloc[-1]
    loaded = clbench.load_run(record_path.parent).classify(shapes.load().images.open(row.image))
    logits = loaded.set_index("label").score
    assert logits[row.label] - logits.drop(row.label).max() == pytest.approx(row.margin, abs=1e-4)


def test_the_final_label_space_scores_as_labels_all_does(tmp_path):
    benchmark = write_benchmark(tmp_path / "data", {"colors": COLORS})
    clip = write_model("clip", tmp_path / "clip")
    seen, seen_scores, _ = run_benchmark(benchmark, {"labels": "seen", "class_groups": 3}, "rail", clip)
    fixed, fixed_scores, _ = run_benchmark(benchmark, {"labels": "all", "class_groups": 3}, "rail", clip)
    assert seen_scores.final_space_right.tolist() == fixed_scores.right.tolist() != seen_scores.right.tolist()
    for metric in ("faa", "ffm", "bwt", "fwt", "transfer", "average", "zero_shot_accuracy", "future_accuracy"):
        assert getattr(seen, metric) == getattr(fixed, metric)


def test_the_model_card_canonicalizes_as_the_run_did(tmp_path, monkeypatch):
    benchmark = write_benchmark(tmp_path / "data", {"colors": COLORS[:2]}, ["A_{}_square."])
    siglip = write_model("siglip", tmp_path / "siglip")
    _, scores, run_directory = run_benchmark(benchmark, {"epochs": 0}, backbone=siglip)
    monkeypatch.chdir(clbench.export(run_directory, out=tmp_path / "export"))
    exec(Path("README.md").read_text().split("```python")[1].split("```")[0], card := {})
    row = scores.iloc[0]
    true_logit, other_logit = card["classify"](benchmark / row.image, *card["tasks"]["colors"]).tolist()
    assert true_logit - other_logit == pytest.approx(row.margin, abs=1e-4)


def test_siglip_trains_on_canonical_prompts_and_load_run_follows_the_record(tmp_path):
    benchmark = write_benchmark(tmp_path / "data", {"colors": COLORS[:2]}, ["A_{}_square."])
    siglip = write_model("siglip", tmp_path / "siglip")
    _, scores, run_directory = run_benchmark(benchmark, {"epochs": 1}, "coop", siglip)
    (benchmark / "prompts.csv").write_text("task,template\ncolors,a {} square\n")
    _, expected_scores, _ = run_benchmark(benchmark, {"epochs": 1}, "coop", siglip)
    pd.testing.assert_frame_equal(scores, expected_scores)

    row = scores.iloc[-1]
    predictor = clbench.load_run(run_directory)
    loaded = predictor.classify(benchmark / row.image).set_index("label").score
    assert loaded[row.label] - loaded.drop(row.label).max() == pytest.approx(row.margin, abs=1e-4)

    record_path = run_directory / "run.json"
    record_path.write_text(record_path.read_text().replace('"canonicalizes_prompts": true,', ""))
    assert clbench.load_run(run_directory).classes["colors"].get_prompts()[0] == f"A_{COLORS[0]}_square."
