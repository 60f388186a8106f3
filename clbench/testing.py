"""`check_plugin`, which tests a plugin on a few samples of a benchmark."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clbench.execution.client import run_in_server


def check_plugin(
    plugin: type | str,
    *,
    learner: str = "lora",
    backbone: str | Path = "tiny",
    benchmark: str | Path = "scenes",
    data: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
) -> None:
    """Raises AssertionError unless `plugin` affects training, changes no frozen weight, is deterministic and resumes.

    `plugin` is a class or a part of `--method`. Unless it is a learner itself, it is added to `learner`. The other
    arguments are those of `clbench.run`. The check trains on a few rows of the benchmark's first three tasks, and
    raises UserError for any input that `clbench.run` would reject.
    """
    part = plugin if isinstance(plugin, str) else f"{plugin.__module__}:{plugin.__name__}"
    _check_in_server(part, learner=learner, backbone=backbone, benchmark=benchmark, data=data, settings=set or {})


@run_in_server
def _check_in_server(part: str, **arguments: Any) -> None:
    from clbench.tools.plugin_check import run_plugin_checks

    run_plugin_checks(part, **arguments)
