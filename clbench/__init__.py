"""Continual-learning benchmarks for vision-language models."""

from clbench.api import (
    check_data,
    demo,
    doctor,
    export,
    fetch_data,
    inspect,
    list_plugins,
    load_run,
    metrics,
    report,
    reproduce,
    run,
    speed,
    status,
    streams,
    tune,
)
from clbench.errors import RunError, UserError

#: Named after `clbench list`. It is not in `__all__`, where it would shadow the built-in.
list = list_plugins

__all__ = [
    "RunError",
    "UserError",
    "check_data",
    "demo",
    "doctor",
    "export",
    "fetch_data",
    "inspect",
    "load_run",
    "metrics",
    "report",
    "reproduce",
    "run",
    "speed",
    "status",
    "streams",
    "tune",
]
