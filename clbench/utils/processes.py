"""Forked child processes, which isolate the caller from a function's side effects."""

import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from clbench.errors import ProcessDiedError, RunError, UserError
from clbench.utils.serialization import unpickle_without_imports
from clbench.utils.signals import INTERRUPT_SIGNAL, call_on_termination

#: With this variable, `torch.cuda.is_available()` asks NVML. Otherwise it initializes the CUDA driver, which a forked
#: child then cannot use, and some libraries call it when they are imported.
NVML_CHECK_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"
POLL_INTERVAL_SECONDS = 0.2
#: After its result, a child waits this long for the non-daemon threads that the user's code has started.
EXIT_TIMEOUT_SECONDS = 30.0
#: The forking thread's stack becomes the child's main stack, and the default size can be as small as 2 MB.
STACK_BYTES = 64 * 2**20


class _SigtermInterrupt(KeyboardInterrupt):
    """Raised on SIGTERM. If only the child gets it, as from an OOM daemon, the parent raises ProcessDiedError."""


def call_in_child[Result](function: Callable[[], Result]) -> Result:
    """Returns `function()` or raises its exception. Raises ProcessDiedError if the child exits without either.

    The result is pickled, so it must hold no instance of a class from the user's code. If the caller is interrupted,
    so is the child, which may then write a checkpoint. A second interrupt kills it, as does the caller's exit.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_run_child, args=(function, sender))
    # The default action of these signals, and submitit's handler, end the caller without unwinding its stack.
    with receiver, sender, call_on_termination(lambda: _interrupt_child(process), (signal.SIGHUP, signal.SIGUSR2)):
        _start_from_new_thread(process)
        sender.close()
        message = _receive_message(receiver, process)
        process.join(EXIT_TIMEOUT_SECONDS)
        process.kill()
        process.join()
    if message is None:
        raise ProcessDiedError(describe_exit(process.exitcode))
    result, error = unpickle_without_imports(message)
    if error is not None:
        raise error
    return result


def describe_exit(exit_code: int | None) -> str:
    """Returns the error message for a process that exited with `exit_code`, which is negative for a signal."""
    if exit_code == -signal.SIGKILL:
        return "The process died of SIGKILL, which the kernel sends when memory runs out."
    if exit_code is not None and exit_code < 0:
        return f"The process died of signal {-exit_code} ({signal.strsignal(-exit_code)})."
    return f"The process died with exit status {exit_code}."


@contextmanager
def use_fork_start_method() -> Iterator[None]:
    """Uses "fork" within the block, including for a plugin's DataLoader. An explicit "spawn" is respected.

    A forked process starts immediately, and inherits the user's modules. With "forkserver" it would import torch again,
    fail to find those modules, and re-execute a script that has no `__main__` guard.
    """
    previous_method = multiprocessing.get_start_method(allow_none=True)
    if multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(previous_method, force=True)


def exit_with_parent() -> None:
    """Starts a thread that ends this child process as soon as its parent has exited."""

    def wait_and_exit() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def make_interrupt_handler() -> Callable[[int, FrameType | None], None]:
    """Returns a handler that raises KeyboardInterrupt once, as a signal may arrive directly and through a parent."""
    is_interrupted = False

    def interrupt_once(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        if not is_interrupted:
            is_interrupted = True
            raise _SigtermInterrupt if signal_number == signal.SIGTERM else KeyboardInterrupt

    return interrupt_once


def call_and_serialize(function: Callable[[], Any]) -> bytes:
    """Returns the pickled pair of the result of `function()` and its exception, one of which is None."""
    try:
        return pickle.dumps((function(), None))
    except BaseException as error:
        return pickle.dumps((None, _make_picklable_error(error)))


def _make_picklable_error(error: BaseException) -> BaseException:
    """Returns an equivalent of `error` that can be unpickled without importing the user's code."""
    for error_type in (UserError, ProcessDiedError, RunError, AssertionError):
        if isinstance(error, error_type):
            return error_type(str(error))
    if isinstance(error, _SigtermInterrupt):
        return ProcessDiedError(describe_exit(-signal.SIGTERM))
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt()
    child_traceback = "".join(traceback.format_exception(error))
    has_plain_arguments = all(type(argument) in (str, int, bytes) for argument in error.args)
    if type(error).__module__ == "builtins" and has_plain_arguments:
        error.add_note(f"Raised in a child process:\n{child_traceback}")
        return error
    return RuntimeError(child_traceback)


def _start_from_new_thread(process: BaseProcess) -> None:
    """Forks from a thread that has never used OpenMP.

    GNU OpenMP keeps a thread pool for each thread that has entered a parallel region. The pool's threads do not
    survive a fork, so a child forked from such a thread would deadlock in its first parallel torch operation.
    """
    errors = []

    def start() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # until the child has its own handlers
        try:
            process.start()
        except Exception as error:
            errors.append(error)

    previous_stack_bytes = threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=start, name="clbench")  # `top` shows the child under this name
    thread.start()
    threading.stack_size(previous_stack_bytes)
    thread.join()
    if errors:
        raise errors[0]


def _receive_message(receiver: Connection, process: BaseProcess) -> bytes | None:
    """Returns the child's message, or None if it exited without one. Its own children may keep the pipe open."""
    while process.is_alive() and not receiver.poll(POLL_INTERVAL_SECONDS):
        pass
    with suppress(EOFError, OSError):
        if receiver.poll():
            return receiver.recv_bytes()
    return None


def _interrupt_child(process: BaseProcess) -> None:
    """Raises KeyboardInterrupt in the child, and waits until it has exited."""
    if process.pid is None or not process.is_alive():
        return
    try:
        os.kill(process.pid, INTERRUPT_SIGNAL)
        process.join()
    finally:
        process.kill()
        process.join()


def _run_child(function: Callable[[], Any], sender: Connection) -> None:
    gc.freeze()  # a collection would copy every page that holds an inherited object
    exit_with_parent()
    _install_signal_handlers()
    with suppress(OSError):  # multiprocessing has replaced stdin with /dev/null, which would break breakpoint()
        sys.stdin = os.fdopen(0, closefd=False)

    message = call_and_serialize(function)
    _flush_open_files()
    signal.signal(INTERRUPT_SIGNAL, signal.SIG_DFL)  # an interrupted parent no longer reads the pipe
    sender.send_bytes(message)


def _install_signal_handlers() -> None:
    interrupt_once = make_interrupt_handler()
    signal.signal(signal.SIGINT, lambda signal_number, frame: None)  # the parent forwards Ctrl-C
    if signal.getsignal(signal.SIGTERM) in (signal.default_int_handler, signal.getsignal(INTERRUPT_SIGNAL)):
        signal.signal(signal.SIGTERM, interrupt_once)
    signal.signal(INTERRUPT_SIGNAL, interrupt_once)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _flush_open_files() -> None:
    """Flushes the files that the child opened and never closed. A forked process exits without finalizing them."""
    for instance in gc.get_objects():
        if issubclass(type(instance), io.IOBase):
            with suppress(OSError, ValueError):
                instance.flush()
