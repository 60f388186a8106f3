"""Downloads a dataset with torchvision. Its directory appears atomically, once the download is complete."""

import shutil
from contextlib import suppress
from pathlib import Path

from clbench.data.sources.torchvision.specs import DatasetSpec
from clbench.errors import UserError
from clbench.utils.console import stderr_console
from clbench.utils.locks import make_lock


def is_dataset_present(spec: DatasetSpec, data_directory: Path) -> bool:
    return any((data_directory / spec.directory_name).glob("*"))


def download_dataset(spec: DatasetSpec, data_directory: Path) -> None:
    """Downloads atomically with torchvision. Raises UserError with instructions for a manual setup if it cannot."""
    if not spec.is_downloadable:
        raise UserError(f"{spec.torchvision_class} is missing. {spec.format_download_hint(data_directory)}")
    lock_path = data_directory / f".{spec.directory_name}.lock"
    try:
        data_directory.mkdir(parents=True, exist_ok=True)
        with make_lock(lock_path):
            if not is_dataset_present(spec, data_directory):
                _download_and_move(spec, data_directory)
    except Exception as error:  # torchvision propagates any network or archive exception
        error_message = " ".join(str(error).split()).rstrip(".")
        hint = spec.format_manual_setup_hint(data_directory)
        raise UserError(f"Could not download {spec.torchvision_class}: {error_message}. {hint}") from None
    finally:
        with suppress(OSError):
            lock_path.unlink()


def _download_and_move(spec: DatasetSpec, data_directory: Path) -> None:
    # torchvision accepts a partially extracted directory as complete, so each attempt uses an empty staging directory.
    staging_directory = data_directory / f".{spec.directory_name}.download"
    shutil.rmtree(staging_directory, ignore_errors=True)
    stderr_console.print(f"Downloading {spec.torchvision_class}")
    try:
        any_split = next(iter(spec.split_sizes))
        spec.build_dataset(staging_directory, any_split, download=True)
        (staging_directory / spec.directory_name).replace(data_directory / spec.directory_name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
