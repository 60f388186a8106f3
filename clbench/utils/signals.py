"""Runs a callback before an exception or a signal terminates the process."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

#: A parent sends this to raise KeyboardInterrupt in its child. It cannot be SIGTERM, which Slurm jobs ignore.
INTERRUPT_SIGNAL = signal.SIGUSR1
#: SIGTERM comes from `kill` or preemption, SIGHUP from a closed terminal, and SIGUSR2 from Slurm before a time limit.
STOP_SIGNALS = (INTERRUPT_SIGNAL, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)


@contextmanager
def call_on_termination(callback: Callable[[], None], signals: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Calls `callback` if the block raises or one of `signals` arrives. The signal's previous handler runs next."""
    process_id = os.getpid()
    previous_handlers: dict[int, Any] = {}
    callback_lock = threading.Lock()

    def run_callback() -> None:
        if os.getpid() == process_id:  # a forked process inherits the handler
            with callback_lock:
                callback()

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if callback_lock.locked():  # the process is already terminating
            return
        run_callback()
        previous_handler = previous_handlers[signal_number]
        if callable(previous_handler):
            previous_handler(signal_number, frame)
        else:
            signal.signal(signal_number, previous_handler)
            signal.raise_signal(signal_number)

    if threading.current_thread() is threading.main_thread():  # only the main thread can set handlers
        for signal_number in signals:
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield
    except BaseException:
        run_callback()
        raise
    finally:
        for stop_signal, previous_handler in previous_handlers.items():
            signal.signal(stop_signal, previous_handler)
