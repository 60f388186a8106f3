"""Builds the table `plan.csv`."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from clbench.planning.plan import RunConfig
from clbench.planning.sources import Source
from clbench.utils.unique_names import make_unique_names


def deduplicate_runs(plan: Iterable[RunConfig]) -> list[RunConfig]:
    unique_configs: dict[Any, RunConfig] = {}
    for config in plan:
        references = (config.benchmark.reference, config.backbone.reference, config.method.reference)
        key = (references, config.label, config.compute_settings_digest(), repr(config.settings))
        unique_configs.setdefault(key, config)
    return list(unique_configs.values())


def build_plan_table(plan: Sequence[tuple[str, RunConfig]]) -> pd.DataFrame:
    """Returns a row for each (run id, config) pair, with a column for each overridden setting."""
    benchmarks = _get_display_names([config.benchmark for _, config in plan])
    backbones = _get_display_names([config.backbone for _, config in plan])
    rows = []
    for run_id, config in plan:
        row = {
            "run": run_id,
            "benchmark": benchmarks[config.benchmark.reference],
            "backbone": backbones[config.backbone.reference],
            "method": config.method.name,
            "seed": config.seed,
            "label": config.label,
            "protocol": config.protocol,
        }
        settings = config.get_effective_settings()
        rows.append(row | {key: format_cell(value) for key, value in settings.items() if key in config.overrides})
    return pd.DataFrame(rows)


def format_cell(value: Any) -> Any:
    """Joins a list or tuple with commas, and returns any other value unchanged."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _get_display_names(sources: Sequence[Source]) -> dict[str, str]:
    """Returns a unique name for each reference, also for different paths with the same base name."""
    display_names: dict[str, str] = {}
    for name in {source.name for source in sources}:
        display_names |= make_unique_names(name, {source.reference for source in sources if source.name == name})
    return display_names
