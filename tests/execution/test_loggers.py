"""The arguments that the W&B logger passes to a mock of `wandb.init`."""

import os
from types import SimpleNamespace

import pytest
import wandb

from clbench.execution.loggers import open_logger

RUN = SimpleNamespace(
    run_id="scenes_tiny_lora_seed0", run_config=SimpleNamespace(get_portable_settings=lambda: {"lr": 0.1})
)


@pytest.fixture(autouse=True)
def init_calls(monkeypatch):
    calls = []
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(wandb, "init", lambda **arguments: calls.append(arguments))
    monkeypatch.setattr(wandb, "run", SimpleNamespace(_label=lambda repo: None))
    monkeypatch.setattr(wandb, "finish", lambda: None)
    return calls


def finish_run(log_directory):
    with open_logger("wandb", RUN, log_directory):
        pass


def test_environment_variables_override_the_defaults(init_calls, tmp_path, monkeypatch):
    finish_run(tmp_path)
    for name, value in {"PROJECT": "mine", "NAME": "first", "DIR": "scratch", "SAVE_CODE": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    finish_run(tmp_path)
    default_arguments, user_arguments = (
        [call[key] for key in ("project", "name", "dir", "save_code")] for call in init_calls
    )
    assert default_arguments == ["clbench", RUN.run_id, tmp_path, False]
    assert user_arguments == ["mine", "first", "scratch", None]
    assert init_calls[1]["config"] == {"lr": 0.1, "run": RUN.run_id}


def test_only_an_interrupted_run_in_the_same_directory_is_resumed(init_calls, tmp_path):
    with pytest.raises(KeyboardInterrupt), open_logger("wandb", RUN, tmp_path / "first"):
        raise KeyboardInterrupt
    for directory in ("second", "first", "first"):
        finish_run(tmp_path / directory)
    interrupted_id, other_directory_id, resumed_id, repeated_id = (call["id"] for call in init_calls)
    assert resumed_id == interrupted_id
    assert len({interrupted_id, other_directory_id, repeated_id}) == 3
    assert {call["resume"] for call in init_calls} == {"allow"}
