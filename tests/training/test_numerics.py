"""Losses and scores may change only together with NUMERICS, so that incomparable runs are never pooled."""

import json
from pathlib import Path

import pandas as pd
import pytest

import clbench
from clbench.training.numerics import NUMERICS
from hf_models import write_model

STORED_PATH = Path(__file__).parent / "losses" / f"numerics-{NUMERICS}.json"
SMALL_RUN = {"tasks": "state,size", "max_train": 8, "max_eval": 4, "batch_size": 4, "lr": 1e-3, "device": "cpu"}
#: With a random B, no student equals its teacher. Otherwise the gradient would be the sign of a rounding error.
ANTIDOTE = {"method": "layered-lora+antidote", "set": {"lora.init": "normal", "epochs": 2}}
RECIPE = {"steps": 3, "warmup_steps": 1, "label_smoothing": 0.2, "augment": "crop"}
CASES = {
    "matching on BLIP": {"benchmark": "scenes", **ANTIDOTE},
    "matching on CLIP": {"benchmark": "scenes", "backbone": "clip", **ANTIDOTE},
    "protocol paper": {
        "benchmark": "scenes",
        "method": "layered-lora+antidote",
        "protocol": "paper",
        "set": {"epochs": 2, "augment": "paper"},
    },
    "classification on BLIP": {"benchmark": "shapes", **ANTIDOTE},
    "classification on CLIP": {"benchmark": "shapes", "backbone": "clip", "method": "wise-ft", "set": RECIPE},
}
#: Rounding differs between CPUs, which changes these values by less than 1e-4.
TOLERANCE = 5e-4


def compute_values(case, directory):
    """Returns each step's loss, and then the first column of numbers in the last evaluation's scores."""
    backbone = write_model("clip", directory / "clip") if "backbone" in case else "tiny"
    runs = clbench.run(**case | {"backbone": backbone, "set": SMALL_RUN | case["set"]}, out=directory / "out")
    losses, scores = (pd.read_csv(directory / "out" / runs.run[0] / name) for name in ("losses.csv", "scores.csv"))
    last_scores = scores.query("after_task == 2").select_dtypes("float").iloc[:, 0]
    return [round(value, 6) for value in (*losses.loss, *last_scores)]


def test_losses_match_the_stored_values(tmp_path):
    actual = {name: compute_values(case, tmp_path / str(index)) for index, (name, case) in enumerate(CASES.items())}
    (tmp_path / STORED_PATH.name).write_text(json.dumps(actual, indent=1) + "\n")
    assert STORED_PATH.is_file(), f"NUMERICS is new. Add {tmp_path / STORED_PATH.name} to {STORED_PATH.parent}."
    stored = json.loads(STORED_PATH.read_text())
    hint = "The numerics have changed. If that is intended, increment NUMERICS. Never rewrite a stored file."
    assert actual == {name: pytest.approx(values, abs=TOLERANCE) for name, values in stored.items()}, hint
