"""Rejects archives, images and other unsupported binary files that are passed as tables."""

import json
import tarfile
import zipfile
from pathlib import Path

from clbench.errors import UserError

ARCHIVE_SUFFIXES = (".tar", ".tgz", ".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst")
#: The suffixes of each file type, and its description and hint for the error message.
# fmt: off
_FILE_TYPES = [
    (ARCHIVE_SUFFIXES, "an archive", "Extract it, and pass the extracted directory or table."),
    ((".xls", ".xlsb", ".ods", ".numbers"), "a spreadsheet in an unsupported format", "Save it as .xlsx."),
    ((".arrow", ".feather"), "an Arrow file", "Convert it to Parquet, as with Dataset.to_parquet."),
    (
        (".npy", ".npz", ".pkl", ".pickle", ".pt", ".pth", ".h5", ".hdf5", ".mat", ".tfrecord", ".mdb", ".safetensors"),
        "a file of serialized arrays or objects",
        "Load it in Python, and write its rows as a .csv table and any images as image files.",
    ),
    (
        (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic"),
        "an image",
        "Pass the dataset's directory, or a table that lists its images.",
    ),
]
# fmt: on
_HEADER_BYTES = 4096


def validate_file_type(path: Path) -> None:
    """Raises UserError if the suffix of `path` is that of a binary format which is not a supported table."""
    for suffixes, description, hint in _FILE_TYPES:
        if path.suffix.lower() in suffixes:
            raise UserError(f"{path} is {description}, not a table that clbench reads. {hint}")


def validate_text_file(path: Path) -> None:
    """Raises UserError if the content of `path` is binary, whatever its suffix."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None
    text = header.decode(json.detect_encoding(header), errors="replace")
    if "\0" not in text and not header.startswith(b"%PDF"):
        return
    hint = "Pass a table, such as a .csv, .xlsx, .json or .parquet file."
    if header.startswith(b"PAR1"):
        hint = "It is a Parquet file: give it the suffix .parquet."
    elif zipfile.is_zipfile(path) or tarfile.is_tarfile(path):
        hint = "It is an archive: extract it, or give it the suffix .xlsx if it is a workbook."
    raise UserError(f"{path} cannot be read as a table (it is not text). {hint}")
