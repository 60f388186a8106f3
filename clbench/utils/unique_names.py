"""Disambiguates paths that have the same name."""

from collections.abc import Iterable
from pathlib import PurePath


def make_unique_names(name: str, references: Iterable[str]) -> dict[str, str]:
    """Maps each path in `references` to `name`, prefixed with the fewest parent directories that make it unique.

    For example, `/x/a/data.csv` and `/x/b/data.csv` become `a/data` and `b/data`. A single path maps to `name`.
    """
    paths = {reference: PurePath(reference) for reference in references}
    for depth in range(max((len(path.parts) for path in paths.values()), default=0)):
        short_names = {reference: _prepend_parents(name, path, depth) for reference, path in paths.items()}
        full_names = {reference: _prepend_parents(path.name, path, depth) for reference, path in paths.items()}
        for names in (short_names, full_names):
            if len(set(names.values())) == len(paths):
                return names
    return {reference: reference for reference in paths}


def _prepend_parents(name: str, path: PurePath, depth: int) -> str:
    parents = path.parent.parts[-depth:] if depth else ()
    return PurePath(*parents, name).as_posix()
