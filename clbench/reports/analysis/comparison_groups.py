"""Partitions runs into groups whose results are comparable."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from clbench import paper
from clbench.errors import UserError
from clbench.reports.analysis.seed_groups import SeedGroup, assign_names, build_seed_groups
from clbench.results.imported.data_description import (
    TASK_COUNT,
    TASK_NAMES,
    TASK_SIZES,
    describe_run_data,
)
from clbench.results.run_tables import disambiguate_run_names
from clbench.results.runs import SETUP_COLUMNS, Run, format_assignments, format_setting_value, get_changed_keys
from clbench.utils import registry
from clbench.utils.grouping import group_by

#: Two clbench runs are comparable only if they agree in these fields and in their label spaces.
_COMPARISON_FIELDS = (*SETUP_COLUMNS, "data_fingerprint", "weights_fingerprint")


@dataclass(eq=False)
class ComparisonGroup:
    """Seed groups with the same data, backbone and protocol. `group["benchmark"]` returns a field of its runs."""

    seed_groups: list[SeedGroup]
    #: The changed settings that all seed groups share.
    shared_settings: dict[str, str]
    #: The fields that describe the runs' data, by column name.
    description: dict[str, str]
    title: str = ""

    def __getitem__(self, field_name: str) -> Any:
        values = (seed_group[field_name] for seed_group in self.seed_groups if seed_group[field_name] is not None)
        return next(values, None)

    @property
    def conditions(self) -> list[str]:
        """The protocol and the shared settings, as text."""
        protocol = [f"protocol {self['protocol']}"] if self["protocol"] else []
        return protocol + format_assignments(self.shared_settings)


@dataclass
class _RunCluster:
    """The runs of a group under construction, and the description that further runs must match."""

    description: dict[str, str]
    runs: list[Run]


def group_runs(runs: list[Run]) -> list[ComparisonGroup]:
    """Returns the comparison groups, with unique titles, in the ZAF paper's order."""
    runs = disambiguate_run_names(runs)
    methods = set(registry.find_installed_plugins("method"))
    native_runs = [run for run in runs if _is_native_run(run)]
    native = [
        _RunCluster(describe_run_data(partition[0], methods), partition)
        for partition in group_by(native_runs, _get_comparison_key)
    ]
    external: list[_RunCluster] = []

    imported = {run: describe_run_data(run, methods) for run in runs if not _is_native_run(run)}
    partitions = group_by(imported, lambda run: frozenset(imported[run].items()))
    # Longest descriptions first, so that a run with a short one is matched against every possible group.
    for partition in sorted(partitions, key=lambda partition: -len(imported[partition[0]])):
        description = imported[partition[0]]
        matches = [group for group in native + external if _matches_description(description, group.description)]
        if len(matches) == 1:
            matches[0].runs += partition
            matches[0].description = description | matches[0].description
        else:
            external.append(_RunCluster(description, partition))
    _validate_task_counts(imported)

    groups = sorted(map(_build_group, native + external), key=_get_group_sort_key)
    _assign_titles(groups)
    return groups


def get_seed_groups(groups: Iterable[ComparisonGroup]) -> list[SeedGroup]:
    return [seed_group for group in groups for seed_group in group.seed_groups]


def get_sort_key(name: str | None, order: tuple[str, ...]) -> tuple[int, str]:
    """Returns a key that sorts the names in `order` first, and the others alphabetically."""
    index = order.index(name) if name in order else len(order)
    return index, name or ""


def _is_native_run(run: Run) -> bool:
    """Returns whether `run` is from a run directory or clbench's `runs.csv`, whose fingerprints cover its data."""
    return run.has_provenance and bool(run["settings_fingerprint"])


def _get_comparison_key(run: Run) -> tuple[Any, ...]:
    labels = run.settings.get("labels", "task")
    keeps_equal_classes = run.settings.get("keep_equal_classes", run["protocol"] == "paper")
    return labels, keeps_equal_classes, *(run[field_name] for field_name in _COMPARISON_FIELDS)


def _matches_description(run_fields: dict[str, str], group_fields: dict[str, str]) -> bool:
    """Returns whether a group's description agrees with every field of an imported run's description."""
    if "data_fingerprint" in run_fields and run_fields["data_fingerprint"] == group_fields.get("data_fingerprint"):
        return all(group_fields.get(key, value) == value for key, value in run_fields.items())
    for key, value in run_fields.items():
        if key in group_fields:
            agrees = group_fields[key] == value
        elif key in (TASK_COUNT, TASK_SIZES):
            agrees = True  # `runs.csv` does not have these fields.
        else:
            agrees = value == group_fields.get("benchmark")  # For example, a column named `dataset`.
        if not agrees:
            return False
    return True


def _validate_task_counts(imported: dict[Run, dict[str, str]]) -> None:
    """Raises if an imported run's tasks are a prefix of another run's, and nothing else distinguishes the two."""
    representatives = {
        frozenset(description.items()): run for run, description in imported.items() if run.cells
    }.values()

    def get_non_task_fields(run: Run) -> frozenset[tuple[str, str]]:
        task_fields = {TASK_COUNT, TASK_NAMES, TASK_SIZES}
        return frozenset(item for item in imported[run].items() if item[0] not in task_fields)

    for partition in group_by(representatives, get_non_task_fields):
        for shorter in partition:
            for longer in partition:
                if _is_task_prefix(shorter, longer) and "tasks" not in shorter.settings:
                    raise UserError(
                        f"The numbers of tasks differ: {shorter['label']} in {shorter.file} has "
                        f"{shorter.learned_task_count} and {longer['label']} in {longer.file} has "
                        f"{longer.learned_task_count}. Remove the unfinished run, or specify each run's benchmark."
                    )


def _is_task_prefix(shorter: Run, longer: Run) -> bool:
    if shorter.learned_task_count >= longer.learned_task_count:
        return False
    names = {cell.task: cell.task_name for cell in longer.cells if cell.task_name}
    return all(names.get(cell.task, cell.task_name) == cell.task_name for cell in shorter.cells if cell.task_name)


def _build_group(cluster: _RunCluster) -> ComparisonGroup:
    seed_groups = build_seed_groups(cluster.runs)
    with_provenance = [seed_group for seed_group in seed_groups if seed_group.has_provenance] or seed_groups
    shared = _find_shared_settings([seed_group.all_runs[0] for seed_group in with_provenance])
    assign_names(seed_groups, shared)
    seed_groups.sort(key=lambda seed_group: (get_sort_key(seed_group["method"], paper.METHODS), seed_group.name))
    return ComparisonGroup(seed_groups, shared, cluster.description)


def _find_shared_settings(runs: list[Run]) -> dict[str, str]:
    shared = {}
    for key in get_changed_keys(runs):
        is_option = "." in key
        # Methods that lack a plugin option are ignored when comparing it.
        relevant_runs = [run for run in runs if key in run.settings or not is_option]
        values = {format_setting_value(run.settings.get(key)) for run in relevant_runs}
        is_method_specific = is_option and len({run["method"] for run in relevant_runs}) == 1
        if len(values) == 1 and not is_method_specific:
            shared[key] = values.pop()
    return shared


def _get_group_sort_key(group: ComparisonGroup) -> tuple[Any, ...]:
    backbone_key = get_sort_key(group["backbone"], paper.BACKBONES)
    return backbone_key, get_sort_key(group["benchmark"], paper.BENCHMARKS), group.conditions


def _assign_titles(groups: list[ComparisonGroup]) -> None:
    """Titles each group by its setup. Duplicate titles get the differing fields, the fingerprints or a number."""
    for duplicates in group_by(groups, _format_base_title):
        counts = Counter(item for group in duplicates for item in group.description.items())
        for group in duplicates:
            if not group["data_fingerprint"]:
                differing = {
                    key: value for key, value in group.description.items() if counts[key, value] < len(duplicates)
                }
                group.shared_settings |= differing
    for duplicates in group_by(groups, _format_base_title):
        for group in duplicates:
            group.title = _format_base_title(group)
            if len(duplicates) > 1 and group["data_fingerprint"]:
                group.title += f", data {group['data_fingerprint']:.8}, weights {group['weights_fingerprint']!s:.8}"
    for duplicates in group_by(groups, lambda group: group.title):
        for number, group in enumerate(duplicates[1:], start=2):
            group.title += f" ({number})"


def _format_base_title(group: ComparisonGroup) -> str:
    parts = [group["benchmark"], group["backbone"], *group.conditions]
    return ", ".join(filter(None, parts)) or "unnamed benchmark"
