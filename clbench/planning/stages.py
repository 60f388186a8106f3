"""Groups a run's tasks into training stages, and validates the schedule."""

from dataclasses import replace

from clbench.data.benchmark import Benchmark, Sample
from clbench.data.selection import Selection, Task
from clbench.data.wild.selection import select_wild
from clbench.errors import UserError, make_unknown_name_error
from clbench.planning.plan import RunConfig
from clbench.settings import Settings
from clbench.training.blending import blend_tasks
from clbench.training.lr_schedule import LRSchedule
from clbench.training.plugins import Regulariser
from clbench.training.sampler import TrainBatchSampler
from clbench.training.strategy import compute_batch_sizes


def make_stages(
    run_config: RunConfig, benchmark: Benchmark, selection: Selection
) -> tuple[list[list[Sample]], TrainBatchSampler, LRSchedule]:
    """Returns each stage's training samples, the sampler and the LR schedule. With `epochs=0` there is no stage."""
    settings = run_config.settings
    _validate_schedule(settings)
    tasks = [task for task in selection.tasks if task.is_learned and settings.epochs > 0]
    stages = [task.train for task in tasks]
    if stages and settings.blend is None:
        learner, _ = run_config.method.build_plugins(run_config.values)
        stages = learner.stages(stages)

    tasks_per_stage = len(tasks) if len(stages) == 1 else 1
    lr_schedule = LRSchedule(settings, _get_stage_learning_rates(run_config, tasks, stages), tasks_per_stage)
    sampler = TrainBatchSampler(settings, run_config.seed, tasks_per_stage=tasks_per_stage)
    if run_config.method.uses_wild:
        wild = select_wild(benchmark, stages, settings, selection, _count_wild_draws(sampler, stages))
        sampler = replace(sampler, wild=wild)
    if stages and settings.blend is not None:
        stages, sampler = blend_tasks(stages, sampler)
    return stages, sampler, lr_schedule


def count_steps(
    run_config: RunConfig, sampler: TrainBatchSampler, stages: list[list[Sample]], tasks: list[Task]
) -> list[int]:
    """Returns the number of optimizer steps in each stage. Raises UserError if a stage has too few."""
    learner, plugins = run_config.method.build_plugins(run_config.values)
    if not learner.takes_steps:
        return [0] * len(stages)
    regularizers = [plugin for plugin in plugins if isinstance(plugin, Regulariser)]
    has_stage_per_task = _has_stage_per_task(stages, tasks, sampler.settings)
    step_counts = []
    for stage, samples in enumerate(stages):
        step_count = sum(len(epoch) for epoch in compute_batch_sizes(sampler, regularizers, stage, len(samples)))
        name = f"Task '{tasks[stage].name}'" if has_stage_per_task else "The pooled data"
        if step_count == 0:
            raise _make_no_full_batch_error(name, sampler, stage, len(samples))
        if step_count < sampler.settings.warmup_steps:
            raise UserError(
                f"{name} has {step_count} steps, fewer than warmup_steps={sampler.settings.warmup_steps}, so it would "
                "never reach the peak learning rate. Lower warmup_steps."
            )
        step_counts.append(step_count)
    return step_counts


def _count_wild_draws(sampler: TrainBatchSampler, stages: list[list[Sample]]) -> int:
    """Returns an upper bound on the wild samples that a run draws: one per training sample of every step."""
    draw_count = 0
    for stage, samples in enumerate(stages):
        if sampler.steps_per_stage is None:
            draw_count += sampler.settings.epochs * len(samples)
        else:
            draw_count += sampler.steps_per_stage * min(sampler.get_batch_size(stage), len(samples))
    return draw_count


def _has_stage_per_task(stages: list[list[Sample]], tasks: list[Task], settings: Settings) -> bool:
    return settings.blend is None and len(stages) == sum(task.is_learned for task in tasks)


def _make_no_full_batch_error(name: str, sampler: TrainBatchSampler, stage: int, sample_count: int) -> UserError:
    batch_size = sampler.get_batch_size(stage)
    available = f"{sample_count} training rows"
    if sampler.wild is not None and sample_count >= batch_size:
        available = f"{len(sampler.wild.rows[stage])} wild rows"
    return UserError(
        f"{name} has {available}, fewer than a batch of {batch_size}, so with drop_last=true it has no batch. "
        "Lower batch_size or set drop_last=false."
    )


def _validate_schedule(settings: Settings) -> None:
    if settings.epochs == 0:
        return
    if settings.blend is not None and (settings.steps or settings.warmup_steps):
        raise UserError(
            f"A blended stream is counted in epochs and has a constant learning rate, but got steps={settings.steps} "
            f"and warmup_steps={settings.warmup_steps}. Set epochs instead."
        )
    if settings.steps is not None and settings.warmup_steps >= settings.steps:
        raise UserError(f"warmup_steps={settings.warmup_steps} must be less than steps={settings.steps}. Lower it.")
    if settings.closing_step and settings.steps is None:
        raise UserError("closing_step=true has no effect without steps. Set steps, or closing_step=false.")


def _get_stage_learning_rates(run_config: RunConfig, tasks: list[Task], stages: list[list[Sample]]) -> list[float]:
    """Returns each stage's peak learning rate, or an empty list if `lr` applies to all stages."""
    settings = run_config.settings
    names = [task.name for task in tasks]
    # Only the user's overrides are validated: a benchmark's defaults may name tasks that this run omits.
    for name in settings.task_lr:
        if tasks and f"task_lr.{name}" in run_config.overrides and name not in names:
            raise make_unknown_name_error("task in task_lr,", name, names)
    if not any(name in settings.task_lr for name in names):
        return []
    if not _has_stage_per_task(stages, tasks, settings):
        raise UserError("task_lr needs one stage per task, but the tasks are pooled or blended. Set only lr.")
    return [settings.task_lr.get(name, settings.lr) for name in names]
