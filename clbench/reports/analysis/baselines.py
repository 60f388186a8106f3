"""Selects the baseline that each seed group is compared with."""

from functools import partial
from typing import Any

from clbench.reports.analysis.comparison_groups import ComparisonGroup
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.results.runs import format_setting_value
from clbench.utils.grouping import group_by


def match_baselines(group: ComparisonGroup, baseline: str) -> dict[SeedGroup, SeedGroup]:
    """Maps each finished seed group to its baseline, omitting those that do not have exactly one.

    `baseline` is a seed group's name or a method. In a sweep, the match is that method's seed group with the same
    settings. Otherwise it is the seed group with that name.
    """
    finished = [seed_group for seed_group in group.seed_groups if seed_group.finished_runs]
    same_name = [seed_group for seed_group in finished if seed_group.name == baseline]
    same_method = [seed_group for seed_group in finished if seed_group["method"] == baseline]
    index = _SettingsIndex(finished, same_method)

    baselines = {}
    for seed_group in finished:
        candidates = _select_closest(seed_group, index.find_matches(seed_group)) or same_name or same_method
        if len(candidates) == 1 and seed_group is not candidates[0] and seed_group not in same_name:
            baselines[seed_group] = candidates[0]
    return baselines


class _SettingsIndex:
    """Looks up the candidates that match a seed group's settings, without a linear scan per seed group.

    Two seed groups match if they have the same source and agree on every changed setting that both have.
    """

    def __init__(self, seed_groups: list[SeedGroup], candidates: list[SeedGroup]) -> None:
        changed_keys = {key for seed_group in seed_groups for key in seed_group.finished_runs[0].changed_settings}
        self._keys = {
            seed_group: frozenset(changed_keys & seed_group.finished_runs[0].settings.keys())
            for seed_group in seed_groups
        }
        self._candidate_partitions = group_by(candidates, self._keys.__getitem__)
        self._by_values: dict[tuple[int, frozenset[str]], dict[tuple[Any, ...], list[SeedGroup]]] = {}

    def find_matches(self, seed_group: SeedGroup) -> list[SeedGroup]:
        matches = []
        for index, partition in enumerate(self._candidate_partitions):
            common_keys = self._keys[seed_group] & self._keys[partition[0]]
            if (index, common_keys) not in self._by_values:
                parts = group_by(partition, partial(_get_setting_values, keys=common_keys))
                self._by_values[index, common_keys] = {
                    _get_setting_values(part[0], common_keys): part for part in parts
                }
            matches += self._by_values[index, common_keys].get(_get_setting_values(seed_group, common_keys), [])
        return [candidate for candidate in matches if candidate is not seed_group]


def _get_setting_values(seed_group: SeedGroup, keys: frozenset[str]) -> tuple[Any, ...]:
    return seed_group["source"], *(
        format_setting_value(seed_group.finished_runs[0].settings[key]) for key in sorted(keys)
    )


def _select_closest(seed_group: SeedGroup, matches: list[SeedGroup]) -> list[SeedGroup]:
    """Returns the `matches` with the fewest changed settings, preferring those with the same numerics version."""
    candidates = [other for other in matches if other["numerics"] == seed_group["numerics"]] or matches
    min_count = min((len(other.finished_runs[0].changed_settings) for other in candidates), default=0)
    return [other for other in candidates if len(other.finished_runs[0].changed_settings) == min_count]
