"""The schema of `run.json`."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

FORMAT_VERSION = 3
#: The column prefix of a metric that `AccuracyCell` has no field for, which distinguishes it from a setting.
METRIC_PREFIX = "metric."


class _FrozenModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class References(_FrozenModel):
    """The names or paths that load the run's components, on the machine that ran it."""

    benchmark: str
    backbone: str
    method: str
    checkpoint: str | None = None
    tokenizer: str | None = None


class TaskRecord(_FrozenModel):
    name: str
    #: The numbers of training rows and of evaluated rows.
    train: int
    evaluation: int
    #: False for an evaluation-only task. Those come after the learned tasks.
    is_learned: bool = True
    #: For classification, the task's class names and prompt templates.
    classes: list[str] | None = None
    templates: list[str] | None = None
    #: Each class's id, which equal classes of different tasks share. Format 2 treated all classes as distinct.
    class_ids: list[int] | None = None


class Fingerprints(_FrozenModel):
    """Digests of the inputs that determine the results, other than the settings."""

    data: str
    wild: str | None
    weights: str
    method: str


class AccuracyCell(_FrozenModel):
    """The metrics of one task at one point of the training. Accuracies are in percent."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[Annotated[str, Field(pattern=r"^metric\.")], float | None] = Field(init=False)

    #: The number of tasks learned, and the 1-based number of the evaluated task.
    after_task: int
    task: int
    task_name: str
    accuracy: float
    #: Matching only.
    pairwise_accuracy: float | None = None
    #: The number of evaluated rows. Another tool's file may lack it.
    n: int | None = None
    #: Under `labels=seen`, the accuracy over the label space that the task has after the run's last task.
    final_space_accuracy: float | None = None

    @classmethod
    def get_column_name(cls, metric_name: str) -> str:
        return metric_name if metric_name in cls.model_fields else METRIC_PREFIX + metric_name


class StoredFile(_FrozenModel):
    """A file of the run directory, as it was written."""

    size: int
    sha256: str
    #: If the modification time and the size are unchanged, a quick check skips hashing the file.
    modified_ns: int


class RunRecord(_FrozenModel):
    """The content of `run.json`. A run that has not been executed has no accuracies."""

    format_version: int = FORMAT_VERSION
    run: str
    benchmark: str
    backbone: str
    method: str
    references: References
    #: The path of each source snapshot in the run directory, by the reference of its component.
    code: dict[str, str] = Field(default_factory=dict)
    label: str
    protocol: str
    seed: int
    #: Every setting that the run reads, by its dotted key, and the keys of those that differ from their defaults.
    settings: dict[str, Any]
    changed: list[str]
    #: The value of `NUMERICS`. Runs of different versions are never pooled.
    numerics: int
    objective: str
    #: The file that lists the evaluated rows.
    samples_file: str
    #: False for an upper bound, such as joint training, which does not learn the tasks in sequence.
    sequential: bool
    stores_data: bool
    head: str
    split: str
    cleans_captions: bool
    #: Class prompts are canonicalized, as SigLIP's are. Formats 1 and 2 used them as written.
    canonicalizes_prompts: bool = False
    #: `Selection.sample_count`: the benchmark's rows in all splits.
    samples: int
    tasks: list[TaskRecord]
    wild_rows: list[int] | None
    #: The number of dropped rows, by reason. Format 1 did not count them.
    dropped_rows: dict[str, int] | None
    skipped_names: list[str]
    fingerprints: Fingerprints
    versions: dict[str, str]
    device: str
    hardware: str
    trainable_parameters: int
    planned_steps: int
    steps: int
    train_seconds: list[float]
    eval_seconds: list[float]
    #: In ISO 8601. Format 1 did not store it.
    finished_at: str | None = None
    accuracy: list[AccuracyCell]
    #: The values of `Plugin.measure` after each evaluation, by name, with None for a non-finite value.
    measurements: dict[str, list[float | None]] = Field(default_factory=dict)
    #: The run directory's other files by name, which `store.write_run` sets. Format 1 did not list them.
    files: dict[str, StoredFile] = Field(default_factory=dict)

    @property
    def learned_task_count(self) -> int:
        return sum(task.is_learned for task in self.tasks)

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_1(cls, saved: Any) -> Any:
        """Adds the fields that format 1 lacks. It supported only matching, and cleaned every caption."""
        if not isinstance(saved, dict) or saved.get("format_version") != 1 or "objective" in saved:
            return saved
        fields = {key: value for key, value in saved.items() if key not in ("triplets", "skipped_images")}
        return fields | {
            "numerics": 1,
            "objective": "matching",
            "samples_file": "triplets.csv",
            "cleans_captions": True,
            "samples": saved.get("triplets"),
            "dropped_rows": None,
        }
