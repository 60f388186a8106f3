"""Sends the Python API's training commands to a server process, to isolate every run from the caller's state.

A script or a notebook may have patched a library, registered a global hook or initialized CUDA. The server starts
with the first command, and later commands reuse it.
"""

import codecs
import json
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from enum import Enum
from functools import partial, wraps
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from clbench.errors import ProcessDiedError, UserError
from clbench.execution.server import Command, TorchOptions, is_command_process
from clbench.user_code.caller_modules import collect_caller_modules
from clbench.user_code.importer import SourceImporter
from clbench.utils.console import stderr_console
from clbench.utils.processes import POLL_INTERVAL_SECONDS, describe_exit
from clbench.utils.signals import INTERRUPT_SIGNAL, call_on_termination

_SERVER_SCRIPT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from clbench.execution.server import serve; serve(int(sys.argv[2]))"
)
_READ_SIZE_BYTES = 2**16

_idle_servers: list["ServerProcess"] = []
os.register_at_fork(after_in_child=_idle_servers.clear)


def run_in_server[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorates a module-level function, so that the server executes it unless this is a command process."""

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if any(isinstance(finder, SourceImporter) for finder in sys.meta_path):
            raise UserError(
                "A file that defines a plugin, benchmark or backbone starts runs while clbench imports it. Put that "
                "call under `if __name__ == '__main__':`, or name the definition as __main__:NAME."
            )
        if is_command_process():
            return function(*args, **kwargs)
        command = _serialize_command(partial(wrapper, *_convert_argument(args), **_convert_argument(kwargs)))
        server = _acquire_server()
        result, error = pickle.loads(server.request(command))
        if not isinstance(error, KeyboardInterrupt | ProcessDiedError):  # its one-shot signal handler may have fired
            _idle_servers.append(server)
        if error is not None:
            raise error
        return result

    return wrapper


class ServerProcess:
    """A handle to one server process, which is killed when this object is garbage collected."""

    def __init__(self, environment: dict[str, str], terminal_streams: set[str]) -> None:
        self.configuration = (environment, terminal_streams)
        self._connection, server_end = Pipe()
        streams = {name: None if name in terminal_streams else subprocess.PIPE for name in ("stdout", "stderr")}
        with server_end:
            descriptor = server_end.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _SERVER_SCRIPT, json.dumps(_get_sys_path()), str(descriptor)],
                env=environment,
                pass_fds=[descriptor],
                stdout=streams["stdout"],
                stderr=streams["stderr"],
            )
        #: The name in `sys` and the decoder of each piped stream, by its file descriptor.
        self._pipes = {
            getattr(self._process, name).fileno(): (name, codecs.getincrementaldecoder("utf-8")("replace"))
            for name in streams.keys() - terminal_streams
        }
        weakref.finalize(self, _kill_server, self._process, os.getpid())

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def request(self, command: bytes) -> bytes:
        """Returns the pickled (result, error) of `command`, and forwards the server's output while it waits."""
        with call_on_termination(self._interrupt_command), suppress(EOFError, ConnectionError):
            self._connection.send_bytes(command)
            self._wait_for_reply()
            return self._connection.recv_bytes()
        raise ProcessDiedError(describe_exit(self._process.wait()))

    def _interrupt_command(self) -> None:
        """Stops the command, and waits until it has written its checkpoints. A second interrupt kills it."""
        self._process.send_signal(INTERRUPT_SIGNAL)
        try:
            self._wait_for_reply()
        finally:
            self._process.kill()

    def _wait_for_reply(self) -> None:
        while self.is_alive and not self._connection.poll():
            wait([self._connection, *self._pipes], POLL_INTERVAL_SECONDS)
            self._copy_output()
        self._copy_output()

    def _copy_output(self) -> None:
        while descriptors := wait(list(self._pipes), timeout=0):
            for descriptor in descriptors:
                assert isinstance(descriptor, int)
                name, decoder = self._pipes[descriptor]
                chunk = os.read(descriptor, _READ_SIZE_BYTES)
                if not chunk:
                    del self._pipes[descriptor]
                print(decoder.decode(chunk), end="", file=getattr(sys, name), flush=True)


def _acquire_server() -> ServerProcess:
    """Returns an idle server, or a new one if the environment has changed: libraries read it when they are imported."""
    terminal_streams = {name for name in ("stdout", "stderr") if _is_terminal(name)}
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"}
    if stderr_console.is_jupyter:  # a notebook can render colors and a single progress bar
        environment |= {"TTY_COMPATIBLE": "1", "COLUMNS": str(stderr_console.width)}
    with suppress(IndexError):
        while True:
            server = _idle_servers.pop()
            if server.is_alive and server.configuration == (environment, terminal_streams):
                return server
    return ServerProcess(environment, terminal_streams)


def _is_terminal(stream_name: str) -> bool:
    stream = getattr(sys, stream_name)
    return stream is not None and stream is getattr(sys, f"__{stream_name}__") and stream.isatty()


def _serialize_command(call: partial[Any]) -> bytes:
    arguments_text = repr([call.args, call.keywords])
    if call.keywords.get("config") is not None:
        with suppress(OSError):  # the command reports it
            arguments_text += Path(call.keywords["config"]).read_text(encoding="utf-8", errors="replace")
    command = Command(
        function=call,
        working_directory=Path.cwd(),
        sys_path=_get_sys_path(),
        caller_modules=collect_caller_modules(arguments_text),
        torch_options=_get_torch_options(),
    )
    try:
        return pickle.dumps(command)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(f"An argument cannot be pickled for the server process: {error}. Use built-in types.") from None


def _get_torch_options() -> TorchOptions | None:
    torch = sys.modules.get("torch")
    return None if torch is None else TorchOptions(torch.get_num_threads(), torch.get_deterministic_debug_mode())


def _convert_argument(value: Any) -> Any:
    """Recursively converts iterators and dict views to lists, and enum members to their values."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: _convert_argument(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_convert_argument, value))
    return list(map(_convert_argument, value)) if isinstance(value, Iterator | KeysView | ValuesView) else value


def _get_sys_path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


def _kill_server(process: subprocess.Popen[bytes], owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finalizer
        with process:
            process.kill()
