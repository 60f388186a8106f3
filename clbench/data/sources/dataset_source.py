"""The location of a user's dataset, and its sidecar files, which are checked if ignoring them could change a result."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from clbench.utils.paths import is_dir, is_file
from clbench.utils.spreadsheets import read_cells
from clbench.utils.table_formats import TABLE_SUFFIXES

#: The suffixes of the tables that clbench reads, and of other files that may hold a list of templates or names.
LIST_SUFFIXES = (*TABLE_SUFFIXES, ".xls", ".ods", ".yaml", ".yml", ".toml", ".names", ".pbtxt")
_MAX_TEXT_BYTES = 10 * 2**20


@dataclass(frozen=True)
class DatasetSource:
    #: The file or directory that `--benchmark` names.
    path: Path
    #: The directory of `prompts.csv` and `classes.csv`.
    directory: Path
    #: Directories of tasks, splits or shards, in which such files would be misplaced.
    subdirectories: Collection[Path] = ()
    #: The names of files that are part of the dataset's distribution, and that its format is known to supersede.
    ignored_files: Collection[str] = ()

    @classmethod
    def from_path(cls, path: Path, subdirectories: Iterable[Path] = ()) -> "DatasetSource":
        directory = path if is_dir(path) else path.parent
        return cls(path, directory, sorted(set(subdirectories) - {directory}))

    @property
    def name(self) -> str:
        """The task's name in a layout that has no task level."""
        return self.path.name if self.path == self.directory else self.path.stem

    @cached_property
    def sidecar_files(self) -> list[Path]:
        """The tables and lists in `directory` and `subdirectories`, without `path`, hidden files and lock files."""
        paths = [path for directory in (self.directory, *self.subdirectories) for path in directory.iterdir()]
        paths = [path for path in paths if is_list_file(path) and not path.name.startswith((".", "~$"))]
        return sorted(path for path in paths if path != self.path and is_file(path))


def is_list_file(path: Path) -> bool:
    return path.suffix.lower() in LIST_SUFFIXES


def read_sidecar_text(path: Path) -> str:
    """Returns the start of the file as text, with a line for each row of a table. Undecodable bytes are replaced."""
    if path.suffix.lower() in (".xlsx", ".parquet") and path.stat().st_size <= _MAX_TEXT_BYTES:
        return "\n".join(",".join(cells) for cells in read_cells(path).values())
    with path.open("rb") as file:
        content = file.read(_MAX_TEXT_BYTES)
    return content.decode(json.detect_encoding(content), errors="replace")
