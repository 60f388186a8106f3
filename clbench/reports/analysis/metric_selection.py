"""Selects and describes the metrics that a report's tables show."""

import math
from collections.abc import Sequence

from clbench.errors import UserError, make_unknown_name_error
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.results.metrics import ALL_METRICS, METRIC_INFO

DEFAULT_METRICS = ("faa", "caa", "ffm", "learned", "held_out_accuracy")
#: A method that learns little scores well on these.
FORGETTING_METRICS = ("ffm", "bwt")


def get_metric_title(metric: str) -> str:
    return METRIC_INFO[metric].title


def get_metric_sign(metric: str) -> int:
    """Returns 1 if higher is better, and -1 if lower is better."""
    return 1 if METRIC_INFO[metric].higher_is_better else -1


def select_metrics(requested: Sequence[str], seed_groups: Sequence[SeedGroup]) -> list[str]:
    """Returns the `requested` metrics or, if there are none, the default metrics that the runs have."""
    if not requested:
        return filter_measured_metrics(seed_groups, DEFAULT_METRICS)
    names = [name.strip().lower() for text in requested for name in text.split(",")]
    for name in names:
        if name not in ALL_METRICS:
            raise make_unknown_name_error("metric", name, ALL_METRICS)
        if not _is_measured(name, seed_groups):
            available = ", ".join(filter_measured_metrics(seed_groups, ALL_METRICS))
            raise UserError(f"None of these runs has the metric {name}. Choose from: {available}.")
    return list(dict.fromkeys(names))


def filter_measured_metrics(seed_groups: Sequence[SeedGroup], candidates: Sequence[str]) -> list[str]:
    """Returns the `candidates` that any seed group has. Falls back to FAA, so that missing runs are still shown."""
    return [name for name in candidates if _is_measured(name, seed_groups)] or ["faa"]


def _is_measured(name: str, seed_groups: Sequence[SeedGroup]) -> bool:
    return any(not math.isnan(seed_group.compute_mean(name)) for seed_group in seed_groups)
