"""The shipped weights of `tiny`, and the script that generates them."""

import sys

import torch

import pretrain_tiny
from clbench.backbones import tiny
from clbench.settings import Settings
from clbench.utils.devices import use_thread_count


def test_shipped_weights_have_the_fingerprint_of_stored_runs():
    assert tiny.load(Settings()).fingerprint() == "e1af774f39f27785256c0aaeb4b82b665472a681a397eeebff7892d73013cff6"


def test_the_script_writes_a_file_that_tiny_loads(tmp_path, monkeypatch):
    shipped_vocabulary = tiny.read_vocabulary()
    monkeypatch.setattr(pretrain_tiny, "STEP_COUNT", 3)
    monkeypatch.setattr(sys, "argv", ["pretrain_tiny.py", str(tmp_path / "new.safetensors")])
    with use_thread_count(1):
        pretrain_tiny.main()
    monkeypatch.setattr(tiny, "WEIGHTS_PATH", tmp_path / "new.safetensors")
    assert tiny.read_vocabulary() == shipped_vocabulary
    assert all(torch.isfinite(parameter).all() for parameter in tiny.load(Settings()).parameters())
