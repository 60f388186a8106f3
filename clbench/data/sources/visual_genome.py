"""Extracts a benchmark's images from Visual Genome: from a local copy, or else from its two downloaded archives."""

import zipfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from clbench.data.images.decoding import MAX_IMAGE_BYTES
from clbench.errors import UserError, format_truncated_list
from clbench.utils.console import make_progress_bar
from clbench.utils.download import download_file
from clbench.utils.files import write_atomically
from clbench.utils.paths import exists, is_dir

ARCHIVES = {"VG_100K": "images.zip", "VG_100K_2": "images2.zip"}
_LOCAL_COPY_HINT = "If you have Visual Genome's directories or archives, pass them with --visual-genome PATH."


def fetch_images(names: Sequence[str], output_directory: Path, local_sources: Sequence[Path], base_url: str) -> None:
    """Adds the images `names` to `output_directory`, from `local_sources` or else from the archives at `base_url`."""
    # Output paths are built only from `names`, never from an archive's entries.
    unsafe_names = [name for name in names if Path(name).anchor or ".." in Path(name).parts]
    if unsafe_names:
        raise UserError(
            f"The image paths {format_truncated_list(unsafe_names)} escape {output_directory}. Correct the task files."
        )
    for source in local_sources:
        if not _find_missing_images(names, output_directory):
            break
        if _copy_images(names, source, output_directory) == 0:
            raise UserError(
                f"{source} contains none of the images, such as {names[0]}. "
                "Pass an archive, or a directory that contains the images or VG_100K and VG_100K_2."
            )
    for subdirectory, archive_file in ARCHIVES.items():
        archive_names = [name for name in names if name.startswith(f"{subdirectory}/")]
        _download_and_extract(
            archive_names, base_url + archive_file, output_directory / f".{archive_file}", output_directory
        )
    if missing := _find_missing_images(names, output_directory):
        raise UserError(
            f"Visual Genome lacks {format_truncated_list(missing)}. Put them in {output_directory}. {_LOCAL_COPY_HINT}"
        )


def _find_missing_images(names: Sequence[str], output_directory: Path) -> list[str]:
    return [name for name in names if not exists(output_directory / name)]


def _download_and_extract(names: Sequence[str], url: str, archive: Path, output_directory: Path) -> None:
    if _find_missing_images(names, output_directory):
        download_file(url, archive, _LOCAL_COPY_HINT, validate=lambda path: _open_archive(path).close())
        _copy_images(names, archive, output_directory)
    # An archive that lacks an image is not deleted, or every retry would download it again.
    if exists(archive) and not _find_missing_images(names, output_directory):
        archive.unlink()


def _copy_images(names: Sequence[str], source: Path, output_directory: Path) -> int:
    """Copies the images missing from `output_directory`. Returns how many of `names` exist in `source`."""
    match_count = 0
    with ExitStack() as stack:
        root: Path | zipfile.Path = source
        if not is_dir(source):
            root = zipfile.Path(stack.enter_context(_open_archive(source)))
        progress = stack.enter_context(make_progress_bar())
        for name in progress.track(names, task_id=progress.add_task(source.name, detail="")):
            image = _find_image(root, name)
            if image is None:
                continue
            match_count += 1
            target = output_directory / name
            if not exists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(target, _read_image_bytes(image))
    return match_count


def _find_image(root: Path | zipfile.Path, name: str) -> Path | zipfile.Path | None:
    # The search is not recursive, because other datasets also have a 1.jpg.
    for relative_path in (name, f"images/{name}", Path(name).name):
        if (root / relative_path).is_file():
            return root / relative_path
    return None


def _open_archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise UserError(f"{path} is not a valid zip archive. Replace it.") from None


def _read_image_bytes(image: Path | zipfile.Path) -> bytes:
    try:
        with image.open("rb") as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"{image} can't be extracted ({error}). Delete that archive and download it again.") from None
    if len(content) > MAX_IMAGE_BYTES:
        raise UserError(f"{image} is over {MAX_IMAGE_BYTES >> 20} MB, the limit for an image. Replace it.")
    return content
