"""Verifies that the models restored from a run's saved weights give the outputs of the evaluated models."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from clbench.execution.run_result import SampleOutputs
from clbench.models.backbone import Backbone
from clbench.models.copying import copy_model
from clbench.models.inputs import Batch
from clbench.planning.method import load_plugin
from clbench.planning.plugin_options import make_plugin, resolve_option_values
from clbench.planning.preparation import RunInputs
from clbench.results.store import describe_file, read_record, write_record
from clbench.training.weights.restoration import WeightMismatchError, restore_model
from clbench.training.weights.saved_weights import SavedWeights, get_weights_file_name
from clbench.user_code.references import get_importer
from clbench.utils.console import stderr_console
from clbench.utils.devices import choose_device, use_reproducible_kernels, use_thread_count
from clbench.utils.files import write_atomically
from clbench.utils.paths import is_dir
from clbench.utils.seeding import fork_seeded_rngs

#: A run directory has this file if its model failed verification. It holds the error message.
RESTORE_ERROR_FILE = "restore-error.txt"
#: On float32 logits. Merging a LoRA in another order or on another device changes them by about 1e-5.
ABSOLUTE_TOLERANCE = 1e-3
RELATIVE_TOLERANCE = 1e-4
_HINT = (
    "Create the learner's modules and hooks in `build`, without relying on what its other methods compute. Keep all "
    "that the model reads in parameters, buffers or tensor and number attributes of those modules, not in the plugin, "
    "a closure, a global or a global hook."
)
MAX_IMAGE_COUNT = 4
MAX_CAPTION_COUNT = 4


def verify_saved_run(run: RunInputs, sample_outputs: SampleOutputs, run_directory: Path) -> None:
    """Checks the files that `save_run` wrote to `run_directory`, before the directory is published.

    The scores of a run that fails the check are valid, so the run is kept. A RESTORE_ERROR_FILE is added, so that
    `load_run` and `export` reject it.
    """
    record = read_record(run_directory)
    error_message = find_restore_error(run, sample_outputs, run_directory, stage_count=len(record.train_seconds))
    if error_message is None:
        return
    path = run_directory / RESTORE_ERROR_FILE
    write_atomically(path, error_message.encode())
    write_record(record.model_copy(update={"files": record.files | {path.name: describe_file(path)}}), run_directory)
    stderr_console.print(
        f"The scores of {record.run} are saved, but load_run and export will reject its model. {error_message}",
        soft_wrap=True,
    )


def find_restore_error(
    run: RunInputs, sample_outputs: SampleOutputs, weights_directory: Path, stage_count: int
) -> str | None:
    """Restores each saved model, and returns an error message for the first that differs from the evaluated one."""
    settings = run.run_config.settings
    device = choose_device(settings.device)
    for (after_task, task_number), evaluated_outputs in sample_outputs.items():
        path = weights_directory / get_weights_file_name(after_task, run.learned_task_count)
        groups = SavedWeights.from_tensors(load_file(path)).select_groups(task_number)
        try:
            with use_thread_count(settings.threads), use_reproducible_kernels(device):
                model = _restore_saved_model(run, groups, min(after_task, stage_count), device)
                outputs = compute_sample_outputs(run, model, device)
                del model  # Frees it before the next one is restored.
        except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except WeightMismatchError as error:
            return f"{path.name} does not match the model that `build` creates: {error}. {_HINT}"
        except Exception as error:  # The learner's `build` and its modules may raise anything.
            return f"Restoring the model from {path.name} raised {type(error).__name__}: {error}. {_HINT}"
        expected = np.stack(evaluated_outputs)
        if not np.allclose(outputs, expected, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE):
            return (
                f"The logits of the model restored from {path.name} differ from those of the evaluated model by up to "
                f"{np.abs(outputs - expected).max():.3g}. {_HINT}"
            )
    return None


def _restore_saved_model(
    run: RunInputs, groups: list[dict[str, torch.Tensor]], stage_count: int, device: torch.device
) -> Backbone:
    model = copy_model(run.pretrained).to(device)
    # As `load_run` does, it imports no other part of the method.
    learner_code = run.run_config.method.parts[0].code
    learner_class = load_plugin(learner_code, get_importer([learner_code]))
    with TemporaryDirectory() as output_directory:
        learner = make_plugin(learner_class, _redirect_outputs(run, learner_class, Path(output_directory)))
        return restore_model(model, learner, groups, seed=run.run_config.seed, stage_count=stage_count).merge_lora()


def _redirect_outputs(run: RunInputs, learner_class: type, output_directory: Path) -> dict[str, Any]:
    """Returns the learner's options with its output paths in `output_directory`.

    Otherwise the second instance of the learner could overwrite what the first wrote during training.
    """
    options = resolve_option_values(learner_class, run.run_config.values)
    for key in run.run_config.method.get_output_keys() & options.keys():
        path = options[key]
        if path and isinstance(path, str | Path):
            options[key] = str(output_directory if is_dir(Path(path)) else output_directory / Path(path).name)
    return options


@torch.no_grad()
def compute_sample_outputs(run: RunInputs, model: Backbone, device: torch.device) -> np.ndarray:
    """Returns the flattened logits of `model`, which is on `device` and in eval mode.

    They are computed in float32 at any `precision`, because bfloat16 rounding would hide small differences.
    """
    compiler_stance = torch.compiler.set_stance("force_eager") if model.compile_layers else nullcontext()
    with fork_seeded_rngs("sample outputs"), compiler_stance:
        outputs = run.objective.compute_verification_outputs(model, _make_sample_batch(run).to(device))
    return torch.cat([output.float().flatten() for output in outputs]).cpu().numpy()


def _make_sample_batch(run: RunInputs) -> Batch:
    """Returns evenly spaced evaluation samples of all tasks, without the keys of the image embedding cache."""
    samples = [sample for task in run.tasks for sample in task.evaluation]
    samples = [samples[index] for index in _get_spaced_indices(len(samples), MAX_IMAGE_COUNT)]
    batch, _ = replace(run.objective.collator, augment="none").collate_labeled(samples)
    caption_indices = _get_spaced_indices(batch.tokens.shape[1], MAX_CAPTION_COUNT)
    tokens = batch.tokens[:, caption_indices]
    mask = batch.mask[:, caption_indices]
    return Batch(batch.images, tokens, mask, shares_captions=batch.shares_captions, rows=batch.rows)


def _get_spaced_indices(length: int, max_count: int) -> list[int]:
    return np.linspace(0, length - 1, min(max_count, length), dtype=int).tolist()
