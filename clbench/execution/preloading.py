"""Imports the libraries in the process that runs are forked from."""

import atexit
import gc
import os
import sys
from importlib import import_module

from clbench.utils.processes import NVML_CHECK_VARIABLE

PRELOADED_MODULE = "clbench.execution.run_process"
STDERR_DESCRIPTOR = 2


def preload_libraries() -> None:
    """Imports torch, transformers and Avalanche, and excludes their objects from garbage collection.

    `gc.freeze` saves seconds, mostly at exit, but prevents finalization. Call it only in a process that clbench owns.
    """
    os.environ[NVML_CHECK_VARIABLE] = "1"
    # The tokenizers' thread pool does not survive a fork either, and they would warn of that in every run.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if PRELOADED_MODULE in sys.modules:
        return
    atexit.register(_silence_leak_reports)  # before the libraries' handlers, so that it runs after them
    gc.disable()
    try:
        import_module(PRELOADED_MODULE)
        gc.freeze()
    finally:
        gc.enable()


def _silence_leak_reports() -> None:
    """Extensions built with nanobind would list their frozen objects as leaks. Python's own messages still show."""
    sys.stderr = sys.__stderr__ = os.fdopen(os.dup(STDERR_DESCRIPTOR), "w", buffering=1)  # type: ignore[misc]
    os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR_DESCRIPTOR)
