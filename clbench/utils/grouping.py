"""Groups items by a key function."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Returns one list for each distinct key. The groups and their items are in input order."""
    groups: dict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
