"""Finds the files of a Hugging Face Parquet dataset, and the split of each."""

import re
from collections import defaultdict
from pathlib import Path

from clbench.data.sources.tables.columns import parse_split_name
from clbench.errors import UserError, format_truncated_list

#: As `datasets` names its files. Some versions append a hash.
_SHARD_NAME = re.compile(r"(?P<split>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})(-\w+)?")
_SHARD_PATTERNS = ("*.parquet", "*/*.parquet", "*/*/*.parquet")


def find_parquet_files(directory: Path) -> list[Path]:
    """Returns the Parquet files up to two levels below `directory`, without hidden files and directories."""
    paths = [path for pattern in _SHARD_PATTERNS for path in directory.glob(pattern, case_sensitive=False)]
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts))


def get_shard_split(shard: Path) -> str | None:
    """Returns the split that the relative path `shard` names, or None if it names no split."""
    match = _SHARD_NAME.fullmatch(shard.stem)
    words = [*shard.parent.parts, *re.split(r"[\W_\d]+", shard.stem)]
    splits = set(filter(None, map(parse_split_name, words)))
    if match is not None and splits:
        declared_split = match["split"].rpartition("-")[2]
        if not any(map(parse_split_name, [declared_split, *shard.parent.parts])):
            splits.add(declared_split)  # Such as train_extra or test_v2, which must not be merged into train or test.
    if len(splits) > 1:
        raise UserError(
            f"The split of {shard} is ambiguous: {' or '.join(sorted(splits))}. "
            "Rename the file after one of train, validation and test, or move it out of the dataset."
        )
    return next(iter(splits), None)


def validate_shards(directory: Path, shards: list[Path]) -> None:
    """Raises UserError unless `shards`, relative to `directory`, are all the files of one dataset configuration."""
    configurations = {Path(*(part for part in shard.parent.parts if not parse_split_name(part))) for shard in shards}
    if len(configurations) > 1:
        raise UserError(
            f"{directory} has Parquet files in several subdirectories, which are separate dataset configurations: "
            f"{format_truncated_list(sorted(map(str, configurations)))}. Pass one of them as --benchmark."
        )
    shards_without_split = [shard for shard in shards if get_shard_split(shard) is None]
    if 0 < len(shards_without_split) < len(shards):
        raise UserError(
            f"{directory / shards_without_split[0]} is in none of the splits train, validation and test. "
            "Rename it after one of them, or move it out of the dataset."
        )
    _validate_shard_indices(directory, shards)


def _validate_shard_indices(directory: Path, shards: list[Path]) -> None:
    matches_by_prefix = defaultdict(list)
    for shard in shards:
        if match := _SHARD_NAME.fullmatch(shard.stem):
            matches_by_prefix[shard.parent / match["split"]].append(match)
    for prefix, matches in matches_by_prefix.items():
        expected_count = max(int(match["count"]) for match in matches)
        distinct_count = len({match["index"] for match in matches})
        if not len(matches) == distinct_count == expected_count:
            raise UserError(
                f"{directory / prefix}-*.parquet: expected {expected_count} shards, one for each index, but found "
                f"{format_truncated_list(match.string for match in matches)}. "
                "Download the missing shards, and remove stale ones."
            )
