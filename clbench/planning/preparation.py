"""Loads and validates a run's data and model, so that invalid input fails before any training."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from clbench.data.benchmark import Benchmark, Sample
from clbench.data.images import ImageStore, compute_image_fingerprint
from clbench.data.selection import Selection, Task
from clbench.data.wild.selection import WildData
from clbench.errors import UserError, make_unknown_name_error
from clbench.models.backbone import Backbone
from clbench.objectives.objective import Objective
from clbench.objectives.registry import OBJECTIVES, select_tasks
from clbench.planning.data_notes import describe_data
from clbench.planning.plan import RunConfig
from clbench.planning.sources import Source
from clbench.planning.stages import count_steps, make_stages
from clbench.settings import Settings
from clbench.training.lr_schedule import LRSchedule
from clbench.training.plugins import Learner, Plugin
from clbench.training.sampler import TrainBatchSampler
from clbench.utils.console import stderr_console
from clbench.utils.devices import choose_device, get_default_precision
from clbench.utils.digests import compute_json_digest


@dataclass(frozen=True)
class RunInputs:
    """A run's data and its pre-trained model, which are loaded without importing the method's plugins."""

    run_config: RunConfig
    #: Shared between runs. Every run trains a copy.
    pretrained: Backbone
    benchmark: Benchmark
    selection: Selection
    objective: Objective
    data_fingerprint: str
    weights_fingerprint: str

    @property
    def tasks(self) -> list[Task]:
        return self.selection.tasks

    @property
    def learned_task_count(self) -> int:
        """The number of tasks, excluding evaluation-only tasks."""
        return sum(task.is_learned for task in self.tasks)


@dataclass(frozen=True)
class PreparedRun(RunInputs):
    """The input of `run_experiment`: `RunInputs` with the stages, the sampler and the LR schedule."""

    #: The training samples of each stage.
    stages: list[list[Sample]]
    stage_step_counts: list[int]
    sampler: TrainBatchSampler
    lr_schedule: LRSchedule
    fingerprints: dict[str, str | None]

    def build_plugins(self) -> tuple[Learner, list[Any]]:
        """Returns new instances of the learner and of the method's other plugins."""
        return self.run_config.method.build_plugins(self.run_config.values)

    @property
    def step_count(self) -> int:
        return sum(self.stage_step_counts)

    @cached_property
    def compatibility_error(self) -> str | None:
        """Why the method cannot work with this backbone, objective or schedule, or None."""
        has_boundaries = self.sampler.settings.blend is None
        return self.run_config.method.find_compatibility_error(
            self.run_config.values, self.pretrained, has_boundaries, self.objective.name, self.stage_step_counts
        )

    @cached_property
    def run_id(self) -> str:
        """The run id, which is also the name of the run directory."""
        task_names = [task.name for task in self.tasks]
        digest = compute_json_digest([self.run_config.compute_settings_digest(), self.fingerprints, task_names])
        return f"{self.run_config.id_prefix}-{digest[:8]}"

    @property
    def required_memory_bytes(self) -> int:
        """The bytes of host memory that the method's plugins declare."""
        learner, others = self.build_plugins()
        stage_sizes = [len(samples) for samples in self.stages]
        plugins = [plugin for plugin in (learner, *others) if isinstance(plugin, Plugin)]
        return sum(plugin.estimate_host_memory(stage_sizes) for plugin in plugins)

    @property
    def notes(self) -> list[str]:
        name = self.run_config.benchmark.name
        return describe_data(name, self.benchmark, self.selection) + self.objective.describe_tasks()

    @property
    def estimated_cost(self) -> float:
        """A rough estimate of the compute, which serves only to schedule long runs first."""
        learner, *others = self.run_config.method.infos
        # The unit is one forward and backward pass of the model in training. A teacher has no backward pass.
        passes = 1.0
        for plugin in others:
            teacher_count = {"none": 0, "last": 1, "all": len(self.stages)}[plugin.needs_earlier]
            passes += 0.1 + teacher_count / 2
            if plugin.uses_wild:
                passes += 1
        if learner.trains_everything:
            passes *= 4 / 3
        parameter_count = sum(parameter.numel() for parameter in self.pretrained.parameters())
        return self.step_count * self.sampler.settings.batch_size * parameter_count * passes


def prepare_runs(plan: Iterable[RunConfig], data_directory: Path | None) -> list[PreparedRun]:
    """Prepares the runs in the current process, and prints how their data was split and filtered."""
    preparer = RunPreparer(data_directory)
    runs = []
    for run_config in plan:
        precision = get_default_precision(choose_device(run_config.settings.device))
        runs.append(preparer(run_config.apply_default("precision", precision)))
    print_notes(note for run in runs for note in run.notes)
    return runs


def print_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        stderr_console.print(note, soft_wrap=True)


class RunPreparer:
    """Prepares runs, and loads each benchmark and backbone only once."""

    def __init__(self, data_directory: Path | None) -> None:
        self._load_benchmark = cache(lambda source: _load_benchmark(source, data_directory))
        self._load_backbone = cache(_load_backbone)
        #: Keyed by `id(config)`. The value references the config, so that its id is not reused.
        self._preloaded: dict[int, tuple[RunConfig, RunInputs]] = {}

    def __call__(self, config: RunConfig) -> PreparedRun:
        """Prepares the run. This executes all of the run's user code in the current process."""
        inputs = self.load_inputs(config)
        if isinstance(inputs, PreparedRun):
            return inputs
        stages, sampler, lr_schedule = make_stages(inputs.run_config, inputs.benchmark, inputs.selection)
        step_counts = count_steps(inputs.run_config, sampler, stages, inputs.tasks)
        uses_images = inputs.pretrained.image_size is not None
        fingerprints = {
            "data": inputs.data_fingerprint,
            "wild": None if sampler.wild is None else _compute_wild_fingerprint(sampler.wild, uses_images),
            "weights": inputs.weights_fingerprint,
            "method": config.compute_code_fingerprint(),
        }
        return PreparedRun(
            **vars(inputs),
            stages=stages,
            stage_step_counts=step_counts,
            sampler=sampler,
            lr_schedule=lr_schedule,
            fingerprints=fingerprints,
        )

    def load_inputs(self, config: RunConfig) -> RunInputs:
        """Loads the run's data and model. This executes a user's benchmark or backbone, but no plugin."""
        if id(config) in self._preloaded:
            return self._preloaded[id(config)][1]
        benchmark = self._load_benchmark(config.benchmark)
        if not benchmark.wild:
            config = config.apply_default("wild.source", "generated")
        if benchmark.augment:
            config = config.apply_default("augment", "paper")
        backbone, weights_fingerprint = self._get_backbone(config)
        selection = select_tasks(benchmark, config.settings, backbone)
        objective = OBJECTIVES[benchmark.objective](selection.tasks, benchmark.images, backbone, config.settings)
        data_fingerprint = _compute_data_fingerprint(objective, benchmark.images, backbone.image_size is not None)
        return RunInputs(config, backbone, benchmark, selection, objective, data_fingerprint, weights_fingerprint)

    def preload(self, config: RunConfig) -> None:
        """Loads everything that needs no user code, so that forked children inherit it."""
        if not config.has_user_code:
            self._preloaded[id(config)] = config, self(config)
        elif config.benchmark.code is None and config.backbone.code is None:
            self._preloaded[id(config)] = config, self.load_inputs(config)
        elif config.benchmark.code is None:
            self._load_benchmark(config.benchmark)
        elif config.backbone.code is None:
            self._get_backbone(config)

    def _get_backbone(self, config: RunConfig) -> tuple[Backbone, str]:
        settings = config.settings
        return self._load_backbone(config.backbone, settings.checkpoint, settings.tokenizer, settings.image_size)


def _load_benchmark(source: Source, data_directory: Path | None) -> Benchmark:
    benchmark = source.load(data_directory)
    if not isinstance(benchmark, Benchmark):
        raise UserError(f"{source.reference} must return a Benchmark, got {type(benchmark)}. See docs/extending.md.")
    if benchmark.objective not in OBJECTIVES:
        raise make_unknown_name_error(f"objective of {source.reference},", benchmark.objective, OBJECTIVES)
    return benchmark


def _load_backbone(
    source: Source, checkpoint: Path | None, tokenizer: Path | None, image_size: int | None
) -> tuple[Backbone, str]:
    """Returns the model and the fingerprint of its weights."""
    model = source.load(Settings(checkpoint=checkpoint, tokenizer=tokenizer))
    if not isinstance(model, Backbone):
        raise UserError(f"{source.reference} must return a Backbone, got {type(model)}. See docs/extending.md.")
    if image_size is not None:
        model.set_image_size(image_size)
    return model, model.fingerprint()


def _compute_data_fingerprint(objective: Objective, images: ImageStore, uses_images: bool) -> str:
    groups = [rows for task in objective.tasks for rows in (task.train, task.evaluation)]
    is_learned_flags = [task.is_learned for task in objective.tasks]
    image_digest = _hash_images(groups, images) if uses_images else None
    return compute_json_digest([groups, objective.get_task_metadata(), is_learned_flags, image_digest])


def _compute_wild_fingerprint(wild: WildData, uses_images: bool) -> str:
    image_digest = _hash_images(wild.rows, wild.images) if uses_images else None
    return compute_json_digest([wild.rows, wild.captions or wild.source_captions, image_digest])


def _hash_images(groups: Iterable[Iterable[Sample]], images: ImageStore) -> str:
    return compute_image_fingerprint(images, {row.image for rows in groups for row in rows})
