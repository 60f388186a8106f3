"""The publishable subset of a run record, which contains no local paths."""

import re
from pathlib import PureWindowsPath
from typing import Any

from clbench.results.record import RunRecord

#: These contain local paths. `label` repeats settings as they were typed, including paths.
_PRIVATE_FIELDS = {"references", "code", "files", "skipped_names", "label"}


def build_public_record(record: RunRecord) -> dict[str, Any]:
    """Returns `record` as JSON values, with every path in the settings reduced to its file name."""
    public_record = record.model_dump(mode="json", exclude=_PRIVATE_FIELDS)
    public_record["backbone"] = get_public_backbone_name(record)
    for key, value in public_record["settings"].items():
        if key != "tasks":  # A task name may contain a slash.
            public_record["settings"][key] = _strip_directories(value)
    return public_record


def get_public_backbone_name(record: RunRecord) -> str:
    """Returns the backbone's name without directories. A Hub id such as `owner/model` is unchanged."""
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", record.backbone)
    return record.backbone if is_on_hub else _strip_directories(record.backbone)


def _strip_directories(value: Any) -> Any:
    """Plugin options do not declare whether they are paths, so any string with a path separator is treated as one."""
    if isinstance(value, list):
        return [_strip_directories(item) for item in value]
    if isinstance(value, dict):
        return {_strip_directories(key): _strip_directories(item) for key, item in value.items()}
    if isinstance(value, str) and ("/" in value or "\\" in value):
        return PureWindowsPath(value).name  # Splits on both separators.
    return value
