"""The options of `clbench speed`, and their expansion into step configs."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import ConfigDict, Field, PositiveInt, with_config

from clbench import paper
from clbench.errors import UserError
from clbench.models.backbone import Backbone
from clbench.models.blip.model import Blip
from clbench.models.blip.plain import convert_to_plain_blip
from clbench.models.dual_encoder.model import DualEncoder
from clbench.planning.plan import RunConfig, make_plan
from clbench.planning.request import OneOrMore, make_request
from clbench.tools.speed.fake_tensors import FakeCpuTensorMode
from clbench.tools.speed.plain_clip import PlainClip, convert_to_plain_clip
from clbench.tools.speed.random_models import build_paper_size_blip, build_paper_size_clip
from clbench.tools.speed.synthetic_data import SyntheticMtil, SyntheticTriplets
from clbench.tools.speed.workload import StepConfig
from clbench.utils.devices import choose_device, get_default_precision

#: The pseudo-method that measures evaluation instead of training.
EVAL_METHOD = "eval"
MTIL_BACKBONE = "openai/clip-vit-base-patch16"
#: The defaults of the options, without a benchmark and with `mtil`.
TRIPLET_DEFAULTS = {"backbone": paper.MAIN_BACKBONE, "method": [EVAL_METHOD, *paper.TABLE2], "tokens": 8}
MTIL_DEFAULTS = {
    "backbone": MTIL_BACKBONE,
    "method": [EVAL_METHOD, "continual-ft", "continual-ft+distill", "zscl"],
    "tokens": 12,
}
#: At the paper's model size, a CPU takes seconds per triplet.
CPU_BATCH_SIZE = 2
GPU_STEPS_PER_ROUND = 3


@with_config(ConfigDict(extra="forbid"))
@dataclass
class SpeedOptions:
    """The options of `clbench speed`. The defaults of `backbone`, `method` and `tokens` depend on `benchmark`."""

    backbone: str = ""
    method: OneOrMore[str] = field(default_factory=list)
    tokens: Annotated[int, Field(ge=3, le=512)] = 0
    benchmark: Literal["mtil"] | None = None
    implementation: OneOrMore[Literal["clbench", "plain"]] = field(default_factory=lambda: ["clbench", "plain"])
    task: PositiveInt = 4
    rounds: PositiveInt = 3
    flops_only: bool = False
    set: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        defaults = MTIL_DEFAULTS if self.benchmark else TRIPLET_DEFAULTS
        for name, default in defaults.items():
            if not getattr(self, name):
                setattr(self, name, default)
        if self.benchmark and self.tokens < 4:
            raise UserError(f"--tokens={self.tokens} is too short for 100 distinct class names. Expected at least 4.")


def build_step_configs(options: SpeedOptions) -> Iterator[list[tuple[str, StepConfig]]]:
    """Yields, for each method, the (implementation name, config) pairs to compare."""
    methods = ["lora" if name == EVAL_METHOD else name for name in options.method]
    request = {"benchmark": options.benchmark or "scenes", "backbone": options.backbone, "method": methods}
    run_configs = make_plan(make_request(request | {"set": options.set, "out": ""}))
    device = choose_device(run_configs[0].settings.device)
    models = _load_implementations(options, run_configs[0], device)

    for name, run_config in zip(options.method, run_configs, strict=True):
        configs = []
        for implementation, model in models.items():
            config = StepConfig(
                pretrained=model,
                method=None if name == EVAL_METHOD else run_config.method,
                values=_resolve_values(options, run_config, device),
                device=device,
                benchmark=SyntheticMtil(options.tokens) if options.benchmark else SyntheticTriplets(options.tokens),
                task=options.task,
                steps_per_round=1 if device.type == "cpu" else GPU_STEPS_PER_ROUND,
            )
            variants = _build_plain_variants(config) if implementation == "plain" else [config]
            configs += [(implementation, variant) for variant in variants]
        yield configs


def override_values(config: StepConfig, **values: Any) -> StepConfig:
    return replace(config, values={**config.values, **values})


def _resolve_values(options: SpeedOptions, run_config: RunConfig, device: torch.device) -> dict[str, Any]:
    run_config = run_config.apply_default("precision", get_default_precision(device))
    values = run_config.values
    if device.type == "cpu" and options.flops_only:
        values.setdefault("recompute", False)  # Otherwise the counts would depend on the available memory.
    elif device.type == "cpu" and options.benchmark and "batch_size" not in run_config.overrides:
        values["batch_size"] = CPU_BATCH_SIZE
    elif device.type == "cpu":
        values.setdefault("batch_size", CPU_BATCH_SIZE)
    return values


def _build_plain_variants(config: StepConfig) -> list[StepConfig]:
    """Returns `config` with the settings of the authors' code, and on a GPU also a float32 variant, as in that code."""
    config = override_values(config, recompute=False, compile=False)
    if isinstance(config.pretrained, PlainClip):
        # CLIP has no dropout, so this only disables the teacher's caption embedding cache, which ZSCL's code lacks.
        config = override_values(config, teacher_dropout=True)
    if config.device.type == "cpu" or config.values["precision"] == "float32":
        return [config]
    return [config, override_values(config, precision="float32")]


def _load_implementations(options: SpeedOptions, run_config: RunConfig, device: torch.device) -> dict[str, Backbone]:
    """Returns a model for each name in `options.implementation` that the backbone supports."""
    use_fake_tensors = options.flops_only and device.type == "cpu"
    if options.backbone in (*paper.BACKBONES, MTIL_BACKBONE):  # Random weights avoid the download.
        with FakeCpuTensorMode() if use_fake_tensors else nullcontext():
            model = build_paper_size_clip() if options.backbone == MTIL_BACKBONE else build_paper_size_blip()
    else:
        model = run_config.backbone.load(run_config.settings)
    if run_config.settings.image_size is not None:
        model.set_image_size(run_config.settings.image_size)

    models: dict[str, Backbone] = {"clbench": model}
    if isinstance(model, Blip):
        models["plain"] = convert_to_plain_blip(model)
    elif isinstance(model, DualEncoder) and model.is_clip and options.benchmark:
        models["plain"] = convert_to_plain_clip(model)
    requested_models: dict[str, Backbone] = {name: models[name] for name in options.implementation if name in models}
    if not requested_models:
        raise UserError(
            f"--implementation plain needs BLIP, or CLIP on mtil, got {options.backbone}. Use --implementation clbench."
        )
    return requested_models
