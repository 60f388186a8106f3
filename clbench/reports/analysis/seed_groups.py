"""Groups the runs that differ only in their seed, and names each group."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from clbench.errors import UserError
from clbench.results.deduplication import GENERATED_ID_PREFIX
from clbench.results.metrics import PRIMARY_METRICS
from clbench.results.runs import FINGERPRINT_COLUMNS, Run, format_assignments, format_setting_value
from clbench.utils.digests import compute_json_digest
from clbench.utils.grouping import group_by

UNKNOWN_PROVENANCE_MARK = " \N{DAGGER}"
UNKNOWN_PROVENANCE_NOTE = "\N{DAGGER} comparability unknown: the file does not specify the data, protocol and split."

STORES_DATA_MARK = " \N{DOUBLE DAGGER}"
STORES_DATA_NOTE = "\N{DOUBLE DAGGER} stores training data of earlier tasks, which the paper's setting does not allow."


@dataclass(eq=False)
class SeedGroup:
    """The runs of one method and configuration, which differ only in their seed and are pooled."""

    #: Includes the runs that were planned but did not finish.
    all_runs: list[Run]
    name: str = ""

    def __getitem__(self, field_name: str) -> Any:
        return self.all_runs[0][field_name]

    @cached_property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.all_runs if run.is_finished]

    @property
    def has_provenance(self) -> bool:
        return self.all_runs[0].has_provenance

    @property
    def title(self) -> str:
        """The name, followed by any footnote marks."""
        title = self.name
        if self["stores_data"]:
            title += STORES_DATA_MARK
        if not self.has_provenance:
            title += UNKNOWN_PROVENANCE_MARK
        return title

    @property
    def hardware(self) -> str | None:
        """The hardware of the finished runs, or None if it is unknown or differs between them."""
        values = {run["hardware"] for run in self.finished_runs}
        return values.pop() if len(values) == 1 else None

    def get_values(self, column: str) -> np.ndarray:
        """Returns each finished run's value in a `column` of `runs.csv`."""
        return np.array([run.get_number(column) for run in self.finished_runs], dtype=float)

    def compute_mean(self, column: str) -> float:
        """Returns the mean of `column` over the finished runs, or NaN if any of them lacks it."""
        return float(self.get_values(column).mean()) if self.finished_runs else np.nan


def build_seed_groups(runs: list[Run]) -> list[SeedGroup]:
    """Returns the unnamed seed groups of one comparison group's `runs`."""
    return [SeedGroup(_deduplicate_seeds(partition)) for partition in group_by(runs, _compute_config_digest)]


def assign_names(seed_groups: list[SeedGroup], shared_settings: dict[str, str]) -> None:
    """Names each seed group by its label, and appends suffixes until the names are unique.

    `shared_settings` are the changed settings that the comparison group's title already shows.
    """
    for seed_group in seed_groups:
        seed_group.name = _format_base_name(seed_group, shared_settings)
    for format_suffixes in (
        _format_differing_settings,
        partial(_format_differing_field, "source", "{}"),
        partial(_format_differing_field, "numerics", "numerics {}"),
        _format_finish_times,
        _format_config_digests,
    ):
        for duplicates in group_by(seed_groups, lambda seed_group: seed_group.name):
            if len(duplicates) == 1:
                continue
            for seed_group, suffix in zip(duplicates, format_suffixes(duplicates), strict=True):
                if suffix:
                    seed_group.name += f" ({suffix})"


def _compute_config_digest(run: Run) -> str:
    """Returns a digest of the fields that must be equal in pooled runs."""
    fields = [run[key] for key in ("method", "source", "version", "numerics", *FINGERPRINT_COLUMNS)]
    if not run["settings_fingerprint"]:
        fields += [format_assignments(run.changed_settings), run["label"], run["head"]]
    return compute_json_digest(fields)


def _deduplicate_seeds(runs: list[Run]) -> list[Run]:
    unique_runs = []
    for first, *others in group_by(runs, _get_seed_or_run_id):
        finished = [run for run in (first, *others) if run.is_finished]
        results = {tuple(str(run.get_number(metric)) for metric in PRIMARY_METRICS) for run in finished}
        if len(results) > 1:
            seed = "no seed" if first["seed"] is None else f"seed={first['seed']}"
            raise UserError(
                f"{first['source'] or 'The input'} has {1 + len(others)} runs of {first['method']} with {seed}, the "
                "same settings and different results. Distinguish them in the column seed, run or label, or keep one."
            )
        unique_runs.append(first)
    return sorted(unique_runs, key=lambda run: run["seed"] or 0)


def _get_seed_or_run_id(run: Run) -> int | str | None:
    """Returns the seed or, if there is none, the run id from the imported file."""
    has_explicit_id = bool(run["run"]) and not run["run"].startswith(GENERATED_ID_PREFIX)
    return run["run"] if run["seed"] is None and has_explicit_id else run["seed"]


def _format_base_name(seed_group: SeedGroup, shared_settings: dict[str, str]) -> str:
    """Returns the label or method, with the settings that are absent from or contradict `shared_settings`."""
    changed = seed_group.all_runs[0].changed_settings
    labels = [run["label"] for run in seed_group.all_runs if run["label"] != run["method"]]
    settings = {
        key: value
        for key, value in changed.items()
        if key in shared_settings and format_setting_value(value) != shared_settings[key]
    }
    if seed_group.has_provenance and not labels:
        settings |= {key: value for key, value in changed.items() if key not in shared_settings}
    name = labels[0] if labels else seed_group["method"]
    return f"{name} ({', '.join(format_assignments(settings))})" if settings else name


def _format_differing_settings(duplicates: list[SeedGroup]) -> list[str]:
    """Formats each seed group's changed settings, except those common to all `duplicates`."""
    settings = [format_assignments(seed_group.all_runs[0].changed_settings) for seed_group in duplicates]
    counts = Counter(text for assignments in settings for text in assignments)
    return [", ".join(text for text in assignments if counts[text] < len(duplicates)) for assignments in settings]


def _format_differing_field(field_name: str, template: str, duplicates: list[SeedGroup]) -> list[str]:
    """Formats each seed group's `field_name` with `template`, if the values differ."""
    values = [seed_group[field_name] for seed_group in duplicates]
    is_constant = len(set(values)) == 1
    return ["" if is_constant or value is None else template.format(value) for value in values]


def _format_finish_times(duplicates: list[SeedGroup]) -> list[str]:
    """Formats each seed group's earliest finish time, which distinguishes two versions of a plugin."""
    timestamps = []
    for seed_group in duplicates:
        times = [run.record.finished_at for run in seed_group.finished_runs if run.record and run.record.finished_at]
        timestamp = min(times, default="")[: len("2000-01-01T00:00")]
        timestamps.append(timestamp.replace("T", " "))
    return timestamps


def _format_config_digests(duplicates: list[SeedGroup]) -> list[str]:
    return [f"variant {_compute_config_digest(seed_group.all_runs[0])[:6]}" for seed_group in duplicates]
