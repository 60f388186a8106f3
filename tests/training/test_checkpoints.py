"""Plugin state survives serialization, and corrupt checkpoints never change a run's results."""

import shutil
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from safetensors.torch import load, load_file, save, save_file

from clbench.data.classes import LabelledImage
from clbench.data.triplets import Triplet
from clbench.execution.experiment import Experiment, run_experiment
from clbench.models.inputs import Batch
from clbench.planning.plan import make_plan
from clbench.planning.preparation import prepare_runs
from clbench.planning.request import make_request
from clbench.training.checkpointing.serialization import SerializationError, StateDecoder, StateEncoder
from clbench.training.plugin_validation.probes import InterruptionError
from support import CPU


@dataclass
class Node:
    values: list


def save_and_load(value, live_objects=None):
    encoder = StateEncoder(live_objects or {})
    content = save(encoder.to_tensors(encoder.encode(value)))
    decoder = StateDecoder(load(content), live_objects or {}, CPU, None)
    return decoder.decode(decoder.encoded)


def test_state_survives_a_round_trip():
    shared, head = torch.arange(3.0), torch.nn.Linear(1, 1)
    samples = (Triplet("a", "b", "c"), LabelledImage("a", "cat", "pets"))
    state = {
        (1, "a"): [shared, shared, Node([np.float32(0.1), np.eye(2, dtype=bool), float("inf")])],
        "batch": Batch(torch.ones(1, 3, 2, 2, dtype=torch.uint8), shared.long(), shared.bool(), rows=samples),
        "others": (deque([1], 2), defaultdict(list, x=[{2}]), samples, torch.zeros, CPU, head),
    }
    loaded = save_and_load(state, {"head": head})
    assert repr(loaded) == repr(state)
    assert loaded[1, "a"][0] is loaded[1, "a"][1]
    assert loaded["others"][-1] is head


def test_reference_cycle_survives_a_round_trip():
    node = Node([])
    node.values.append(node)
    loaded = save_and_load(node)
    assert loaded.values[0] is loaded


@pytest.mark.parametrize("value", [lambda: 0, iter([]), torch.nn.Linear(1, 1), torch.nn.Parameter(torch.ones(1))])
def test_values_that_need_pickle_are_rejected(value):
    with pytest.raises(SerializationError):
        StateEncoder({}).encode([Node([value])])


def test_loading_imports_nothing():
    decoder = StateDecoder(StateEncoder({}).to_tensors(["defined", "this", "s", 1]), {}, CPU, None)
    with pytest.raises(KeyError, match="this"):
        decoder.decode(decoder.encoded)


class LastEpochInterrupter(SupervisedPlugin):
    def before_training_epoch(self, strategy, **kwargs):
        if (strategy.stage, strategy.epoch) == (2, 1):
            raise InterruptionError


def ignore_progress(**progress):
    pass


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory):
    """Returns a run, its checkpoints from the middle of task 3, and its result without an interruption."""
    directory = tmp_path_factory.mktemp("interrupted_run")
    settings = {"tasks": "state,size,spatial", "epochs": 2, "max_train": 4, "max_eval": 4, "device": "cpu"}
    request = {"benchmark": "scenes", "backbone": "tiny", "method": "lora+si", "set": settings, "out": directory}
    (run,) = prepare_runs(make_plan(make_request(request)), None)
    with pytest.raises(InterruptionError):
        Experiment(run, directory / "saved", ignore_progress, observers=[LastEpochInterrupter()]).execute()
    return run, directory / "saved", Experiment(run, directory / "uninterrupted", ignore_progress).execute()


def replace_with_unrelated_file(path):
    for checkpoint_path in path.parent.iterdir():
        checkpoint_path.unlink()
    path.with_name("Thumbs.db").touch()


CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "another stage's": lambda path: shutil.copy(path.with_name("stage1-end.safetensors"), path),
    "without a format": lambda path: save_file(load_file(path), path.with_name("stage3-end.safetensors")),
    "unrelated file": replace_with_unrelated_file,
}


@pytest.mark.parametrize(
    ("file_stem", "corruption", "message"),
    [
        ("stage1-end", "missing", "stage1-end.safetensors is missing"),
        ("stage2-end", "missing", "stage2-end.safetensors is missing"),
        ("stage3-epoch", "missing", "resumes"),
        ("stage2-end", "empty", "stage2-end.safetensors is empty"),
        ("stage3-epoch", "truncated", "stage3-epoch.safetensors is empty, truncated"),
        ("stage2-end", "another stage's", "was written as stage1-end.safetensors"),
        ("stage2-end", "without a format", "another version of clbench"),
        ("stage2-end", "unrelated file", ""),
    ],
)
def test_corrupt_checkpoint_is_reported_and_does_not_change_the_result(
    interrupted_run, tmp_path, capsys, file_stem, corruption, message
):
    run, saved_directory, expected = interrupted_run
    directory = shutil.copytree(saved_directory, tmp_path / "checkpoints")
    CORRUPTIONS[corruption](directory / f"{file_stem}.safetensors")
    result = run_experiment(run, directory, tmp_path / "logs", ignore_progress)
    assert message in capsys.readouterr().err
    assert result.losses == expected.losses
    np.testing.assert_equal(result.scores, expected.scores)
