"""Writes, validates and reads a run directory. docs/results.md describes its files."""

import json
import re
from pathlib import Path

import pandas as pd

from clbench.errors import UserError
from clbench.results import format1, format2
from clbench.results.record import FORMAT_VERSION, RunRecord, StoredFile
from clbench.utils.digests import compute_file_digest
from clbench.utils.files import write_atomically
from clbench.utils.paths import exists, is_dir, is_file
from clbench.utils.spreadsheets import unescape_formula, write_csv

RECORD_FILE = "run.json"
ACCURACY_FILE = "accuracy.csv"
SCORES_FILE = "scores.csv"
LOSSES_FILE = "losses.csv"
ADAPTERS_FILE = "adapters.safetensors"
#: A class may be named "007" or "NA".
_TEXT_CONVERTERS = {"predicted": unescape_formula, "predicted_task": unescape_formula}
_RUN_ID_PATTERN = re.compile(r".+_seed\d+_[0-9a-f]{6}-[0-9a-f]{8}")


class CorruptFileError(UserError):
    """A file that clbench wrote is missing, truncated or modified."""

    def __init__(self, path: Path, reason: str) -> None:
        hint = f"Restore it, or move the directory {path.parent.name} elsewhere and rerun the command that created it."
        super().__init__(f"{path} {reason}. {hint}")
        self.path = path
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return type(self), (self.path, self.reason)


def write_run(
    staging_directory: Path,
    record: RunRecord,
    samples: pd.DataFrame,
    scores: pd.DataFrame,
    losses: pd.DataFrame,
    weights: bytes,
) -> None:
    """Writes a run's files to `staging_directory`, which the caller then renames to the run directory.

    The record is written last, and lists every file in the directory, including the snapshot of the user's source.
    """
    staging_directory.mkdir(parents=True, exist_ok=True)
    write_csv(pd.DataFrame(cell.model_dump() for cell in record.accuracy), staging_directory / ACCURACY_FILE)
    write_csv(samples, staging_directory / record.samples_file)
    write_csv(scores, staging_directory / SCORES_FILE)
    write_csv(losses, staging_directory / LOSSES_FILE)
    write_atomically(staging_directory / ADAPTERS_FILE, weights)

    files = {}
    for path in sorted(staging_directory.rglob("*")):
        if is_file(path) and path != staging_directory / RECORD_FILE and "__pycache__" not in path.parts:
            files[path.relative_to(staging_directory).as_posix()] = describe_file(path)
    write_record(record.model_copy(update={"files": files}), staging_directory)


def describe_file(path: Path) -> StoredFile:
    stat = path.stat()
    return StoredFile(size=stat.st_size, sha256=compute_file_digest(path), modified_ns=stat.st_mtime_ns)


def write_record(record: RunRecord, run_directory: Path) -> None:
    write_atomically(run_directory / RECORD_FILE, record.model_dump_json(indent=1).encode())


def is_run_directory(path: Path) -> bool:
    """Returns whether the path is a run directory, even if its record is missing."""
    if exists(path / RECORD_FILE):
        return True
    if exists(path / SCORES_FILE) and exists(path / ADAPTERS_FILE):
        return True
    return is_dir(path) and _RUN_ID_PATTERN.fullmatch(path.name) is not None


def read_record(run_directory: Path) -> RunRecord:
    """Reads `run.json` in any format up to `FORMAT_VERSION`, and applies the corrections of `format2`."""
    path = run_directory / RECORD_FILE
    _validate_nonempty(path)
    try:
        data = json.loads(path.read_bytes())
        version = data["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format_version {version}, expected at most {FORMAT_VERSION}. Upgrade clbench.")
        record = RunRecord.model_validate(data)
    except (OSError, ValueError, KeyError, TypeError):
        raise CorruptFileError(path, "is corrupt or not a clbench run record") from None
    if not _has_complete_matrix(record):
        raise CorruptFileError(path, "has an accuracy matrix that does not match its tasks")
    if format2.has_unmerged_classes(record):
        record = format2.recompute_accuracies(record, read_scores(run_directory, record))
    if format2.lacks_final_space_scores(record):
        record = format2.add_final_space_accuracies(record)
    return record


def validate_run_directory(run_directory: Path, record: RunRecord) -> None:
    """Raises CorruptFileError if a file is missing, empty, modified or reordered."""
    if record.files:
        record_mtime_ns = (run_directory / RECORD_FILE).stat().st_mtime_ns
        for name, stored_file in record.files.items():
            # A file with the same mtime as the record may have been modified within that clock tick.
            _validate_checksum(run_directory / name, stored_file, trust_mtime=stored_file.modified_ns < record_mtime_ns)
        return

    checkers = {
        ACCURACY_FILE: format1.find_accuracy_error,
        record.samples_file: format1.find_triplets_error,
        SCORES_FILE: format1.find_scores_error,
        LOSSES_FILE: format1.find_losses_error,
        ADAPTERS_FILE: format1.find_weights_error,
    }
    for name, find_error in checkers.items():
        _validate_content(run_directory / name, record, find_error)


def read_samples(run_directory: Path, record: RunRecord) -> pd.DataFrame:
    """Returns the evaluated samples in order. `task` is 1-based, and the objective's columns are strings."""
    path = run_directory / record.samples_file
    _validate_table(path, record, format1.find_triplets_error)
    samples = pd.read_csv(path, dtype=str, na_filter=False).map(unescape_formula)
    return samples.astype(dict.fromkeys(samples.columns[:2], int))


def read_scores(run_directory: Path, record: RunRecord) -> pd.DataFrame:
    """Returns a row for each evaluated sample after each task. The column `right` is its fraction of correct answers.

    For triplets, the column `pair_right` is 1 if the positive caption scored higher than the negative one, otherwise 0.
    """
    path = run_directory / SCORES_FILE
    _validate_table(path, record, format1.find_scores_error)
    scores = pd.read_csv(path, converters=_TEXT_CONVERTERS, keep_default_na=False, na_values=[""])
    if "positive_score" in scores:
        positive = scores["positive_score"].to_numpy()
        negative = scores["negative_score"].to_numpy()
        if "right" not in scores:
            scores["right"] = format1.compute_correct_fraction(positive, negative)
        scores["pair_right"] = (positive > negative).astype(float)
    if format2.has_unmerged_classes(record):
        scores = format2.merge_equal_classes(record, scores, read_samples(run_directory, record))
    if format2.lacks_final_space_scores(record):
        scores = format2.add_final_space_scores(record, scores)
    return scores


def _has_complete_matrix(record: RunRecord) -> bool:
    """Returns whether the final evaluation is present, and every evaluation has one cell for each task."""
    cells = sorted((cell.after_task, cell.task) for cell in record.accuracy)
    rows = sorted({row for row, _ in cells})
    if not rows or rows[0] < 0 or rows[-1] != record.learned_task_count:
        return False
    return cells == [(row, task) for row in rows for task in range(1, len(record.tasks) + 1)]


def _validate_table(path: Path, record: RunRecord, find_error: format1.FileChecker) -> None:
    if path.name in record.files:
        _validate_checksum(path, record.files[path.name], trust_mtime=False)
    else:
        _validate_content(path, record, find_error)


def _validate_checksum(path: Path, stored_file: StoredFile, trust_mtime: bool) -> None:
    if stored_file.size or not is_file(path):
        _validate_nonempty(path)
    stat = path.stat()
    if stat.st_size < stored_file.size:
        raise CorruptFileError(
            path, f"is truncated or modified: it has {stat.st_size} bytes, expected {stored_file.size}"
        )
    is_unmodified = (stat.st_size, stat.st_mtime_ns) == (stored_file.size, stored_file.modified_ns)
    if trust_mtime and is_unmodified:
        return
    try:
        digest = compute_file_digest(path)
    except OSError as error:
        raise CorruptFileError(path, f"cannot be read ({error.strerror})") from None
    if digest != stored_file.sha256:
        raise CorruptFileError(path, "was modified or reordered after the run")


def _validate_content(path: Path, record: RunRecord, find_error: format1.FileChecker) -> None:
    _validate_nonempty(path)
    try:
        reason = find_error(path, record)
    except (OSError, ValueError, KeyError):
        reason = "is truncated or corrupt"
    if reason:
        raise CorruptFileError(path, reason)


def _validate_nonempty(path: Path) -> None:
    if not is_file(path):
        raise CorruptFileError(path, "is missing")
    if path.stat().st_size == 0:
        raise CorruptFileError(path, "is empty")
