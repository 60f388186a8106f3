"""Restores a finished run's model from its run directory."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from clbench.backbones import tiny
from clbench.errors import UserError, make_unknown_name_error
from clbench.execution.verification import RESTORE_ERROR_FILE
from clbench.models.backbone import Backbone
from clbench.objectives.objective import Objective
from clbench.objectives.predictor import Predictor
from clbench.objectives.registry import get_objective_class
from clbench.planning.stored_plugins import activate_snapshots, load_stored_backbone, load_stored_learner
from clbench.results.record import RunRecord
from clbench.results.store import RECORD_FILE, read_record, validate_run_directory
from clbench.settings import Settings
from clbench.training.weights.restoration import RestoredModel, WeightMismatchError, restore_model
from clbench.training.weights.saved_weights import SavedWeights, get_weights_file_name
from clbench.utils.devices import get_library_versions
from clbench.utils.paths import is_file

_PREPROCESSING_LIBRARIES = ("clbench", "transformers", "tokenizers")


@dataclass(frozen=True)
class RestoredRun(RestoredModel):
    """A run's model, with its LoRA weights not yet merged."""

    record: RunRecord
    #: The model's task, if the run has a separate model for each task.
    task: str | None
    #: The number of tasks that it has learned.
    after_task: int

    @property
    def objective_class(self) -> type[Objective]:
        return get_objective_class(self.record.objective)

    def build_predictor(self) -> Predictor:
        """Merges the LoRA weights into `model` in place, so it must be called only once."""
        return self.objective_class.predictor_class(self.merge_lora(), self.record)


def restore_run(run_directory: Path, task: str | None, trust_code: bool, after_task: int | None) -> RestoredRun:
    """The arguments are those of `clbench.load_run`."""
    if not is_file(run_directory / RECORD_FILE):
        raise UserError(f"{run_directory} has no {RECORD_FILE}. Expected a run directory, a subdirectory of --out.")
    record = read_record(run_directory)
    validate_run_directory(run_directory, record)
    if RESTORE_ERROR_FILE in record.files:
        error_message = (run_directory / RESTORE_ERROR_FILE).read_text(encoding="utf-8")
        raise UserError(f"The model of {record.run} cannot be restored, although its scores are valid. {error_message}")
    if after_task is None:
        after_task = record.learned_task_count
    path = _get_weights_path(run_directory, record, after_task)
    groups = _load_weight_groups(path, record, task, after_task)
    # A zero-shot run has no stages, and so never built its learner.
    learner = load_stored_learner(record, run_directory, trust_code) if record.train_seconds else None
    model = _load_pretrained_backbone(record, run_directory, trust_code)
    stage_count = min(after_task, len(record.train_seconds))
    try:
        with activate_snapshots(record, run_directory, trust_code):
            restored = restore_model(model, learner, groups, seed=record.seed, stage_count=stage_count)
    except WeightMismatchError as error:
        raise UserError(
            f"{path} does not fit the model that its learner builds now: {error}. "
            "Use the version of the learner that made the run."
        ) from None
    return RestoredRun(restored.model, restored.lora, restored.added, record, task, after_task)


def _get_weights_path(run_directory: Path, record: RunRecord, after_task: int) -> Path:
    task_count = record.learned_task_count
    name = get_weights_file_name(after_task, task_count)
    if after_task == task_count:
        return run_directory / name
    if after_task not in range(1, task_count):
        raise UserError(f"{record.run} has no model for after_task={after_task}. Choose from 1 to {task_count}.")
    if name not in record.files:
        raise UserError(
            f"{record.run} did not save its weights for after_task={after_task}. Saving them requires "
            "--set keep_weights=all, and a method that learns the tasks in sequence."
        )
    return run_directory / name


def _load_weight_groups(path: Path, record: RunRecord, task: str | None, after_task: int) -> list[dict[str, Tensor]]:
    """Returns the state dicts for `task`, without their task prefix. Later ones override earlier ones."""
    try:
        saved = SavedWeights.from_tensors(load_file(path))
    except (OSError, SafetensorError):
        raise UserError(f"{path} is missing or corrupt. Restore it, or delete the run and run it again.") from None
    if record.sequential or not saved.by_task:
        if task is not None:
            raise UserError(f"{record.run} has one model for all tasks, but got task={task}. Omit task.")
        return saved.select_groups(None)
    task_names = [task_record.name for task_record in record.tasks[:after_task]]
    if task is None:
        raise UserError(f"{record.run} has a model for each task. Name the task: one of {', '.join(task_names)}.")
    if task not in task_names:
        raise make_unknown_name_error("task", task, task_names)
    return saved.select_groups(task_names.index(task) + 1)


def _load_pretrained_backbone(record: RunRecord, run_directory: Path, trust_code: bool) -> Backbone:
    """Raises UserError unless the backbone has the fingerprint that the run recorded."""
    source = load_stored_backbone(record, run_directory, trust_code)
    references = record.references
    checkpoint = Path(references.checkpoint) if references.checkpoint else None
    tokenizer = Path(references.tokenizer) if references.tokenizer else None
    model: Backbone = source.load(Settings(checkpoint=checkpoint, tokenizer=tokenizer))
    image_size = record.settings.get("image_size")
    if image_size is not None:
        model.set_image_size(image_size)

    weights_digest, _, options_digest = model.fingerprint().partition("-")
    expected_weights_digest, _, expected_options_digest = record.fingerprints.weights.partition("-")
    if weights_digest == expected_weights_digest:
        # Another release of these libraries may serialize the same options differently.
        versions = get_library_versions()
        has_same_libraries = all(record.versions.get(name) == versions[name] for name in _PREPROCESSING_LIBRARIES)
        if has_same_libraries and options_digest != expected_options_digest:
            raise UserError(
                f"The image processor, tokenizer or logit scale of '{source.name}' is not the one that {record.run} "
                "used. Restore the model's files."
            )
        return model
    if references.backbone == "tiny" and record.format_version == 1:
        return tiny.load_from_cache(record.fingerprints.weights)
    raise UserError(
        f"The weights of '{source.name}' here are not those that {record.run} started from. "
        f"Set references.checkpoint in its {RECORD_FILE} to the original checkpoint."
    )
