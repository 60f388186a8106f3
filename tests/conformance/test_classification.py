"""clbench's loader, strategy and plugins against the outputs of ZSCL's code on a small CLIP."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from avalanche.core import SupervisedPlugin
from safetensors.torch import load_file

from clbench.data.loading.data_loader import PooledDataLoader
from clbench.execution.experiment import Experiment
from clbench.objectives.classification.classifier import Classifier
from clbench.planning.plan import make_plan
from clbench.planning.preparation import prepare_runs
from clbench.planning.request import make_request

VECTORS_DIRECTORY = Path(os.environ.get("CLBENCH_CONFORMANCE_CLIP") or Path(__file__).parent / "clip-vectors").resolve()
CASES = json.loads((VECTORS_DIRECTORY / "cases.json").read_text())
SETTINGS = CASES["settings"]
EXPECTED = load_file(VECTORS_DIRECTORY / "expected.safetensors")
COSINE_TOLERANCE = 2e-5
LOSS_TOLERANCE = 1e-4

#: Maps each method name in the vectors to clbench's method and its options.
METHODS = {
    "continual-ft": ("continual-ft", {}),
    "wise-ft": ("wise-ft", {"wise-ft.trained_share": SETTINGS["trained_share"]}),
    "lwf": ("continual-ft+distill", {"distill.form": "zscl", "distill.temperature": SETTINGS["temperature"]}),
    "zscl": (
        "zscl",
        {
            "reference-distill.form": "zscl",
            "reference-distill.temperature": SETTINGS["temperature"],
            "weight-ensemble.pull": SETTINGS["pull"],
            "weight-ensemble.every": SETTINGS["average_every"],
            "weight-ensemble.counts_from_zero": True,
        },
    ),
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """The vectors' data in a user's layout: a table with its prompts, and wild images and captions."""
    directory = shutil.copytree(
        VECTORS_DIRECTORY, tmp_path_factory.mktemp("conformance") / "data", copy_function=shutil.copyfile
    )
    directory.chmod(0o755)
    templates = [(task, template) for task, task_case in CASES["tasks"].items() for template in task_case["templates"]]
    pd.DataFrame(templates, columns=["task", "template"]).to_csv(directory / "prompts.csv", index=False)
    pd.DataFrame({"caption": CASES["reference"]["captions"]}).to_csv(directory / "captions.csv", index=False)
    (directory / "wild").mkdir()
    for index, image in enumerate(CASES["reference"]["images"]):
        shutil.copyfile(directory / image, directory / "wild" / f"{index}{Path(image).suffix}")
    return directory


def prepare_run(data_directory, method, options):
    names = ("steps", "warmup_steps", "lr", "weight_decay", "label_smoothing", "batch_size")
    values = {name: SETTINGS[name] for name in names} | {"closing_step": True, "device": "cpu", **options}
    if method == "zscl":
        values |= {"wild.source": data_directory / "wild", "wild.captions": data_directory / "captions.csv"}
    request = {
        "benchmark": data_directory / "tasks.csv",
        "backbone": data_directory / "model",
        "method": method,
        "set": values,
    }
    (run,) = prepare_runs(make_plan(make_request(request | {"out": data_directory.parent / "out"})), None)
    return run


@torch.no_grad()
def assert_cosines(run, model, prefix):
    classifier = Classifier(model.eval(), run.objective.classes)
    assert [task.name for task in run.tasks] == list(CASES["tasks"])
    for index, task in enumerate(run.tasks):
        logits = torch.cat(
            [
                classifier(batch, [index])
                for batch in run.objective.load_image_batches(task.evaluation, PooledDataLoader())
            ]
        )
        columns = [task.classes.names.index(name) for name in CASES["tasks"][task.name]["classes"]]
        cosines = logits[:, columns] / model.logit_scale
        expected = EXPECTED[f"{prefix}/{task.name}"].float()
        torch.testing.assert_close(cosines, expected, atol=COSINE_TOLERANCE, rtol=0)


def assert_predictions(run, scores, prefix):
    """Asserts that the saved `scores` predict the classes with the highest expected cosines."""
    for task, task_scores in zip(run.tasks, scores, strict=True):
        classes = CASES["tasks"][task.name]["classes"]
        expected = EXPECTED[f"{prefix}/{task.name}"]
        predictions = run.objective.build_score_table(task_scores, task).predicted
        for cosines, predicted in zip(expected, predictions, strict=True):
            assert cosines[classes.index(predicted)] > cosines.max() - 2 * COSINE_TOLERANCE


class SnapshotRecorder(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.models = []

    def after_training(self, strategy, **kwargs):
        self.models.append(strategy.learner.snapshot())


def test_zero_shot(data_directory, tmp_path):
    run = prepare_run(data_directory, "continual-ft", {"epochs": 0})
    assert_cosines(run, run.pretrained, "zero-shot")
    result = Experiment(run, tmp_path, lambda **_: None).execute()
    assert_predictions(run, result.scores[0], "zero-shot")


@pytest.mark.parametrize("method", METHODS)
def test_training_matches_zscls_code(data_directory, tmp_path, method, device):
    name, options = METHODS[method]
    run = prepare_run(data_directory, name, options | {"device": device.type, "precision": "float32", "workers": 0})
    recorder = SnapshotRecorder()
    result = Experiment(run, tmp_path, lambda **_: None, observers=[recorder]).execute()
    assert len(recorder.models) == len(CASES["tasks"])
    for task, model in enumerate(recorder.models, start=1):
        losses = torch.tensor([row["loss"] for row in result.losses if row["stage"] == task])
        expected = EXPECTED[f"{method}/task{task}/losses"].float()
        torch.testing.assert_close(losses, expected, atol=LOSS_TOLERANCE, rtol=0)
        assert_cosines(run, model.cpu(), f"{method}/task{task}")
        assert_predictions(run, result.scores[task], f"{method}/task{task}")
