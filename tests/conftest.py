"""Shared fixtures. They import torch lazily, so that the xdist controller process does not import it."""

import gc
import os
from pathlib import Path

import pytest

import clbench
from call_log import CallLog
from clbench.execution.server import mark_command_process


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    """Excludes the imported modules from garbage collection, which would otherwise take 10% of the test time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """An empty cache directory, so that first use is covered. Set CLBENCH_TEST_CACHE to reuse one across sessions."""
    directory = Path(os.environ.get("CLBENCH_TEST_CACHE") or tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLBENCH_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session", autouse=True)
def fork_runs_from_this_process():
    """Makes the API behave as the command line does, so that a test's patches reach its runs."""
    with mark_command_process():
        yield


@pytest.fixture(autouse=True)
def skip_needless_forks(request):
    """Only runs with user code are forked, unless the test has the mark `forks`."""
    from inline_runs import execute_runs_inline

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("forks"):
            execute_runs_inline(patch)
        yield


@pytest.fixture
def call_log(tmp_path_factory):
    return CallLog(tmp_path_factory.mktemp("calls") / "log.pickle")


@pytest.fixture
def data(tmp_path):
    from support import write_data_directory

    return write_data_directory(tmp_path / "data")


@pytest.fixture
def quick_run(tmp_path):
    """Calls `clbench.run` on a few samples of three tasks."""

    def run(method="lora", out="out", set=None, **arguments):
        small_settings = {"epochs": 2, "max_train": 24, "max_eval": 16, "batch_size": 8, "tasks": "state,size,spatial"}
        arguments = {"benchmark": "scenes", "backbone": "tiny", **arguments}
        small_settings = {key: value for key, value in small_settings.items() if key not in arguments.get("grid", {})}
        return clbench.run(
            method=method, out=tmp_path / out, set={"device": "cpu", **small_settings, **(set or {})}, **arguments
        )

    return run


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Repeats a test on a GPU if one is available, with the kernel settings of a run."""
    import torch

    from clbench.utils.devices import use_reproducible_kernels

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    selected_device = torch.device(request.param)
    with use_reproducible_kernels(selected_device):
        yield selected_device
