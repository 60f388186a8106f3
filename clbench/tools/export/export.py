"""Exports a finished run's model for use without clbench."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from clbench.errors import UserError
from clbench.models.pretrained.finetuned_parts import TRAINING_FILE
from clbench.models.pretrained.hub import silence_transformers
from clbench.tools.export.model_card import render_model_card, render_scoring_code
from clbench.tools.export.model_files import write_model_files
from clbench.tools.export.public_record import build_public_record
from clbench.tools.export.restoring import RestoredRun, restore_run
from clbench.utils.paths import exists, is_dir
from clbench.utils.seeding import make_numpy_rng

#: Maximum difference between the scoring code and clbench, in log-odds or logits. Rounding errors are far smaller.
SCORE_TOLERANCE = 0.01


def export(
    run_directory: Path,
    output_directory: Path,
    task: str | None = None,
    trust_code: bool = False,
    after_task: int | None = None,
) -> Path:
    """Writes the model atomically to `output_directory`, which must be new or empty, and returns its resolved path.

    The other arguments are those of `load_run`.
    """
    output_directory = Path(output_directory).resolve()
    try:
        _validate_output_directory(output_directory)
    except OSError as error:
        raise _make_write_error(output_directory, error) from None
    restored = restore_run(Path(run_directory), task, trust_code, after_task)
    try:
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=output_directory.parent, prefix=".exporting-") as staging, silence_transformers():
            model_directory = Path(staging, "model")
            model_directory.mkdir()
            write_model_files(restored, model_directory)
            _write_training_record(restored, model_directory)
            card = render_model_card(restored, needs_trust_code=trust_code)
            (model_directory / "README.md").write_text(card, encoding="utf-8")
            _validate_scoring_code(restored, model_directory)
            if exists(output_directory):
                output_directory.rmdir()
            model_directory.rename(output_directory)
    except OSError as error:
        raise _make_write_error(output_directory, error) from None
    return output_directory


def _validate_output_directory(output_directory: Path) -> None:
    is_empty_directory = is_dir(output_directory) and not any(output_directory.iterdir())
    is_available = is_empty_directory or not exists(output_directory)
    if not is_available or output_directory == Path.cwd():
        raise UserError(f"--out {output_directory} is in use. Pass a new or empty directory, not the current one.")


def _make_write_error(output_directory: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write to the directory {output_directory} ({error}). Choose another --out.")


def _write_training_record(restored: RestoredRun, model_directory: Path) -> None:
    """Writes the public record with a list of the fine-tuned files, so that an incomplete copy can be detected."""
    trained_files = [file for pattern in ("adapter/*", "head.*", "added.*") for file in model_directory.glob(pattern)]
    training_record = build_public_record(restored.record)
    training_record["exported_after_task"] = restored.after_task
    training_record["exported_files"] = sorted(file.relative_to(model_directory).as_posix() for file in trained_files)
    # If it were named run.json, the export would be mistaken for a run directory.
    (model_directory / TRAINING_FILE).write_text(json.dumps(training_record, indent=1), encoding="utf-8")


def _validate_scoring_code(restored: RestoredRun, model_directory: Path) -> None:
    """Raises UserError if the learner or backbone changes the forward pass in a way that the weights do not capture."""
    code = render_scoring_code(restored, model_directory)
    if code is None:
        return
    namespace: dict[str, Any] = {}
    exec(code, namespace)
    image_path = model_directory.with_name("noise.png")
    Image.fromarray(make_numpy_rng("export").integers(256, size=(60, 90, 3), dtype=np.uint8)).save(image_path)
    max_difference = restored.build_predictor().compute_export_error(namespace, image_path)
    if np.isnan(max_difference) or max_difference >= SCORE_TOLERANCE:
        raise UserError(
            f"Cannot export {restored.record.run}: its scores in transformers differ by {max_difference:.3g}, expected "
            f"less than {SCORE_TOLERANCE}. Its learner or backbone changes more than weights. Use load_run."
        )
