"""The process that executes commands for the Python API. It forks a child for each, and runs no user code."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from clbench.execution.preloading import preload_libraries
from clbench.user_code.caller_modules import set_caller_modules
from clbench.user_code.source_files import CodeFile
from clbench.utils.processes import POLL_INTERVAL_SECONDS, call_and_serialize, call_in_child, make_interrupt_handler
from clbench.utils.serialization import unpickle_without_imports
from clbench.utils.signals import INTERRUPT_SIGNAL

_is_command_process = False


@dataclass(frozen=True)
class TorchOptions:
    """The caller's global torch options that its runs inherit."""

    thread_count: int
    deterministic_debug_mode: int


@dataclass(frozen=True)
class Command:
    """A call of an API function, with the state of the caller's process that it depends on."""

    function: Callable[[], Any]
    working_directory: Path
    sys_path: list[str]
    caller_modules: Mapping[str, CodeFile]
    #: None if the caller has not imported torch.
    torch_options: TorchOptions | None


def is_command_process() -> bool:
    return _is_command_process


@contextmanager
def mark_command_process() -> Iterator[None]:
    """Declares that this process has executed no user code, so that runs may be forked from it directly."""
    global _is_command_process
    previous, _is_command_process = _is_command_process, True
    try:
        yield
    finally:
        _is_command_process = previous


def serve(descriptor: int) -> None:
    """Handles each pickled Command on the socket `descriptor`, until it is interrupted or its caller exits."""
    interrupt_once = make_interrupt_handler()
    signal.signal(signal.SIGINT, lambda signal_number, frame: None)  # the caller forwards Ctrl-C
    signal.signal(INTERRUPT_SIGNAL, interrupt_once)
    signal.signal(signal.SIGTERM, interrupt_once)
    threading.Thread(target=_interrupt_when_orphaned, args=(os.getppid(),), daemon=True).start()
    connection = Connection(descriptor)
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        preload_libraries()
        while True:
            execute = partial(_execute_command, connection.recv_bytes())
            connection.send_bytes(call_and_serialize(partial(call_in_child, execute)))
    os._exit(0)


def _execute_command(pickled_command: bytes) -> Any:
    import torch

    command: Command = unpickle_without_imports(pickled_command)
    os.chdir(command.working_directory)
    sys.path[:] = command.sys_path
    set_caller_modules(command.caller_modules)
    if command.torch_options is not None:
        torch.set_num_threads(command.torch_options.thread_count)
        torch.set_deterministic_debug_mode(command.torch_options.deterministic_debug_mode)
    with mark_command_process():
        return command.function()


def _interrupt_when_orphaned(caller_pid: int) -> None:
    while os.getppid() == caller_pid:
        time.sleep(POLL_INTERVAL_SECONDS)
    os.kill(os.getpid(), INTERRUPT_SIGNAL)
