"""`clbench inspect`: shows the examples that a run forgot, with their images."""

from contextlib import suppress
from pathlib import Path

import pandas as pd
from PIL import Image

from clbench.data.images import ImageStore
from clbench.errors import UserError
from clbench.planning.sources import find_source, is_code_reference
from clbench.reports.analysis.forgotten import build_forgotten_table, find_forgotten_examples
from clbench.reports.html.inspection import PAGE_FILE, validate_output_directory, write_inspection
from clbench.reports.tables.rendering import print_table
from clbench.results.record import RunRecord
from clbench.results.store import is_run_directory, read_record
from clbench.utils.console import stderr_console


def inspect_run(
    run_directory: Path, output_directory: Path, data_directory: Path | None = None, trust_code: bool = False
) -> pd.DataFrame:
    """Writes `forgotten.csv` and `inspect.html` to `output_directory`, and returns the rows of the CSV file.

    Only the images need the benchmark. If it cannot be loaded, or is user code and `trust_code` is false, the page
    omits the images and gives the reason.
    """
    if not is_run_directory(run_directory):
        raise UserError(f"{run_directory} is not a run directory. Expected a directory that contains run.json.")
    validate_output_directory(output_directory)
    record = read_record(run_directory)
    forgotten = find_forgotten_examples(run_directory, record)

    images = None
    hint = "They are unreadable. Check that the benchmark's images exist, and pass their directory as --data."
    try:
        images = _load_benchmark_images(record, data_directory, trust_code)
    except UserError as error:
        hint = str(error)

    def read_image(name: str) -> Image.Image | None:
        if images is not None:
            with suppress(Exception):  # A corrupt image can raise almost any exception.
                return images.open(name)
        return None

    missing_count = write_inspection(forgotten, output_directory, read_image, hint)
    print_table(build_forgotten_table(forgotten))
    if missing_count:
        stderr_console.print(f"{missing_count} images are missing from the page. {hint}", soft_wrap=True)
    stderr_console.print(f"Examples: {output_directory / PAGE_FILE}", soft_wrap=True)
    return forgotten.examples


def _load_benchmark_images(record: RunRecord, data_directory: Path | None, trust_code: bool) -> ImageStore:
    reference = record.references.benchmark
    if is_code_reference("benchmark", reference) and not trust_code:
        raise UserError(f"Loading the images would execute {reference}. Pass --trust-code if you trust it.")
    return find_source("benchmark", reference).load(data_directory).images
