"""Declares and validates the settings, except for plugin options, and defines the two protocols."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from clbench.errors import UserError


def _parse_none(value: Any) -> Any:
    """Returns None for the string "none", in any case."""
    is_none = isinstance(value, str) and value.lower() == "none"
    return None if is_none else value


def _parse_list(value: Any) -> Any:
    """Splits a string at commas and whitespace."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


Value = TypeVar("Value")
OrNone = Annotated[Value | None, BeforeValidator(_parse_none)]
TupleOf = Annotated[tuple[Value, ...], BeforeValidator(_parse_list)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Augment = Literal["none", "crop", "paper"]

# scripts/generate_docs.py writes each field's docstring to docs/settings.md.
_PYDANTIC_CONFIG = ConfigDict(use_attribute_docstrings=True)


@dataclass(frozen=True, config=_PYDANTIC_CONFIG)
class WildSettings:
    """The settings whose keys start with `wild.`."""

    source: Annotated[str, BeforeValidator(str)] = "clean"
    """The wild data: `clean`, `released`, `generated` (the default without a wild file), another name or a path."""
    captions: OrNone[Path] = None
    """A table of unpaired wild captions, for classification."""
    size: OrNone[PositiveInt] = None
    """The size of a fixed random sample of the wild rows. For a large source, the default is the number drawn."""
    reshuffle: bool = True
    """Reshuffles the wild rows in each epoch. Otherwise each epoch restarts the same order."""
    shuffle_group: OrNone[PositiveInt] = None
    """Shuffles the wild captions within groups of this many rows. If unset, across the batch."""


@dataclass(frozen=True, config=_PYDANTIC_CONFIG)
class Settings:
    """The defaults are those of protocol `fair`. A backbone or a benchmark may declare others."""

    epochs: NonNegativeInt = 12
    """Epochs on each task. With 0, the model is only evaluated."""
    steps: OrNone[PositiveInt] = None
    """Optimizer steps on each task, instead of `epochs`. The cosine schedule then advances on every step."""
    closing_step: bool = False
    """Adds one step at a learning rate of zero after `steps`, as ZSCL's code does."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear learning rate warmup at the start of each task."""
    batch_size: PositiveInt = 56
    """Triplets or labeled images in each step."""
    first_batch_factor: PositiveInt = 1
    """Multiplies the batch size on the first task, and for `joint`."""
    drop_last: bool = False
    """Drops an epoch's incomplete last batch. A task without a full batch is then an error."""
    optimizer: Annotated[Literal["adamw", "adam", "sgd"], BeforeValidator(lambda name: str(name).lower())] = "adamw"
    """`adamw`, `adam`, or `sgd` with a momentum of 0.9. Each task has a new optimizer."""
    lr: Positive = 1.25e-3
    """The peak learning rate. The default for full fine-tuning is 1e-5."""
    task_lr: dict[str, Positive] = field(default_factory=dict, hash=False)
    """One task's learning rate, instead of `lr`, as in `task_lr.mnist=5e-5`."""
    weight_decay: NonNegative = 0.05
    """The weight decay of every trainable parameter."""
    label_smoothing: Fraction = 0.0
    """The label smoothing of the cross-entropy."""
    teacher_dropout: bool = False
    """Runs the teachers with dropout and drop path."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """`float32`, or `bfloat16` autocast, which is the default on a GPU that supports it."""

    tasks: OrNone[TupleOf[str]] = None
    """The tasks to use, in order, as in `tasks=size,state`, or the name of an order."""
    class_groups: OrNone[PositiveInt] = None
    """Splits each dataset's classes into this many tasks."""
    shots: OrNone[PositiveInt] = None
    """Few-shot training images of each class, as a random sample that is the same for every seed."""
    labels: Literal["task", "seen", "all"] = "task"
    """The label space: the image's `task` (task-incremental), the classes `seen` (class-incremental), or `all`."""
    max_train: OrNone[PositiveInt] = None
    """Training rows of each task, as a random sample that is the same for every seed."""
    max_eval: OrNone[PositiveInt] = None
    """Evaluated rows of each task, sampled in the same way."""
    eval_split: Literal["test", "validation"] = "test"
    """The evaluated split. Use `validation` to tune hyperparameters."""
    hold_out: bool = True
    """Holds out a tenth of the training images for validation, in datasets without that split."""
    augment: Augment = "none"
    """`none`, a mild random `crop`, or the ZAF `paper`'s augmentation, which its three benchmarks use by default."""
    image_size: OrNone[PositiveInt] = None
    """The image height and width in pixels. If unset, the backbone's."""
    flip_any_image: bool = False
    """Lets `augment=paper` flip an image whose captions mention left or right."""
    keep_equal_captions: bool = False
    """Keeps triplets whose two captions have equal tokens."""
    keep_equal_classes: bool = False
    """Treats classes of different tasks as distinct even if they have the same prompt."""
    keep_leaked_rows: bool = False
    """Keeps training and wild rows that copy a validation or test image, and validation rows that copy a test image."""
    wild: WildSettings = field(default_factory=WildSettings)
    skip_bad_images: bool = False
    """Skips the rows of missing and unreadable images, which otherwise stop the command."""
    keep_weights: Literal["final", "all"] = "final"
    """Saves the `final` model, or `all` evaluated models, one after each task."""

    blend: OrNone[Fraction] = None
    """Removes the task boundaries, and overlaps consecutive tasks by this fraction."""
    blend_warmup: OrNone[PositiveInt] = None
    """Warmup steps of a blended stream. If unset, half of the first task's steps."""
    blend_period: OrNone[PositiveInt] = None
    """Steps that count as an epoch in a blended stream. If unset, the mean epoch length."""

    checkpoint: OrNone[Path] = None
    """A local copy of the backbone: a file for the paper's BLIPs, an open_clip checkpoint, or a directory."""
    tokenizer: OrNone[Path] = None
    """A local directory with the backbone's tokenizer."""
    device: OrNone[str] = None
    """The device, such as `cpu` or `cuda:1`. If unset, a GPU if there is one."""
    workers: OrNone[NonNegativeInt] = None
    """Data loader workers, which never change results. If unset, 0 on a CPU and up to 12 with a GPU."""
    threads: OrNone[PositiveInt] = None
    """torch's thread count, which affects rounding on a CPU. If unset, torch's default."""
    recompute: OrNone[bool] = None
    """Gradient checkpointing. If unset, it is enabled if the activations would exceed half of the free memory."""
    compile: bool = False
    """Applies `torch.compile` to each encoder layer, which changes rounding and dropout masks."""
    loggers: TupleOf[Literal["tensorboard", "wandb"]] = ()
    """Sends the losses and accuracies to `tensorboard`, `wandb` or both."""


#: These are excluded from a run's id. For the paths, the id covers the content instead.
MACHINE_SETTINGS = ("device", "workers", "threads", "recompute", "compile", "loggers")
LOCAL_SETTINGS = ("checkpoint", "tokenizer", "wild.captions", *MACHINE_SETTINGS)
#: These change the training or evaluation samples, their scoring, or the pre-trained model.
DATA_SETTINGS = (
    *("tasks", "class_groups", "shots", "labels", "max_train", "max_eval", "hold_out", "keep_equal_captions"),
    *("keep_equal_classes", "keep_leaked_rows", "skip_bad_images", "checkpoint", "tokenizer"),
)

#: Defaults for full fine-tuning, which a backbone or a benchmark may override.
FULL_FINE_TUNING: dict[str, Any] = {"lr": 1e-5}


#: A plugin declares its options' values under a protocol in `protocol_options`.
PROTOCOLS: dict[str, dict[str, Any]] = {
    "fair": {},
    "paper": {
        "first_batch_factor": 2,
        "drop_last": True,
        "teacher_dropout": True,
        "hold_out": False,
        "flip_any_image": True,
        "keep_equal_captions": True,
        "keep_equal_classes": True,
        "keep_leaked_rows": True,
        "wild.source": "released",
        "wild.reshuffle": False,
        "wild.shuffle_group": 8,
    },
}


def make_settings(values: Mapping[str, Any]) -> Settings:
    """Validates `values`, which has dotted keys, and returns the settings. Plugin options are ignored."""
    names = {setting.name for setting in fields(Settings)}
    nested: dict[str, Any] = {"wild": {}, "task_lr": {}}
    for key, value in values.items():
        group, dot, name = key.partition(".")
        if dot and group in ("wild", "task_lr"):
            nested[group][name] = value
        elif key in names:
            nested[key] = value
    try:
        return Settings(**nested)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(part for part in first_error["loc"] if isinstance(part, str))
        raise UserError(f"Setting {key}={values.get(key)}: {first_error['msg']}.") from None


def flatten(values: Any, prefix: str = "") -> dict[str, Any]:
    """Returns nested dataclasses or mappings as one mapping with dotted keys."""
    items = vars(values).items() if is_dataclass(values) else values.items()
    flat: dict[str, Any] = {}
    for name, value in items:
        if is_dataclass(value) or isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def validate_option(key: str, value: Any, annotation: Any) -> Any:
    """Returns `value` converted to the type `annotation`. Raises UserError, naming `key`, if it is invalid."""
    adapter = TypeAdapter(annotation)
    if _parse_none(value) is None and annotation is not Any:
        with suppress(ValidationError):  # "none" stays a string unless the type allows None.
            return adapter.validate_python(None)
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise UserError(f"Setting {key}={value}: {error.errors()[0]['msg']}.") from None
