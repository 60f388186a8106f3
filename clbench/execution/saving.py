"""Writes a finished run's directory, whose files docs/results.md describes."""

import math
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from clbench.execution.run_result import RunResult
from clbench.planning.plan import RunConfig
from clbench.planning.preparation import PreparedRun
from clbench.results.record import AccuracyCell, Fingerprints, References, RunRecord
from clbench.results.store import write_run
from clbench.training.numerics import NUMERICS
from clbench.training.weights.saved_weights import serialize_weights
from clbench.user_code.source_snapshot import save_snapshots
from clbench.utils.devices import get_library_versions


def save_run(run: PreparedRun, result: RunResult, temporary_directory: Path) -> None:
    """Writes the run's files to `temporary_directory`, which the caller publishes by renaming it."""
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir()
    code = save_snapshots(run.run_config.make_snapshots(), temporary_directory)
    finished_at = datetime.now(UTC).isoformat(timespec="seconds")
    record = make_record(run, result).model_copy(update={"finished_at": finished_at, "code": code})
    losses = pd.DataFrame(result.losses or {"stage": [], "epoch": [], "step": []})
    for path in result.intermediate_weight_files:
        shutil.copyfile(path, temporary_directory / path.name)
    samples, scores = _build_samples_table(run), _build_scores_table(run, result)
    write_run(temporary_directory, record, samples, scores, losses, serialize_weights(result.weights))


def make_record(run: PreparedRun, result: RunResult) -> RunRecord:
    """Returns the run's `run.json`. With an empty `result`, it describes a run that has not been executed."""
    run_config = run.run_config
    has_new_head = run.pretrained.head_is_new and run.objective.uses_head(run.pretrained)
    wild = run.sampler.wild

    def join_environments(key: str) -> str:
        """A resumed run can have several values of `key`, and an unexecuted run has none."""
        return " + ".join(dict.fromkeys(environment[key] for environment in result.environments))

    return RunRecord(
        run=run.run_id,
        benchmark=run_config.benchmark.name,
        backbone=run_config.backbone.name,
        method=run_config.method.name,
        references=_build_references(run_config),
        label=run_config.label,
        protocol=run_config.protocol,
        seed=run_config.seed,
        settings=run_config.get_effective_settings(),
        changed=run_config.get_changed_keys(),
        numerics=NUMERICS,
        objective=run.objective.name,
        samples_file=run.objective.samples_file,
        sequential=run_config.method.learner_info.is_sequential,
        stores_data=run_config.method.stores_data,
        head="new" if has_new_head else "pre-trained",
        split=run.benchmark.split,
        cleans_captions=run.benchmark.cleans_captions,
        canonicalizes_prompts=run.pretrained.canonicalizes_prompts,
        samples=run.selection.sample_count,
        tasks=run.objective.build_task_records(),
        wild_rows=None if wild is None else [len(rows) for rows in wild.rows],
        dropped_rows=run.selection.dropped_rows,
        skipped_names=sorted(run.selection.bad_images.names),
        fingerprints=Fingerprints.model_validate(run.fingerprints),
        versions={name: join_environments(name) or version for name, version in get_library_versions().items()},
        device=join_environments("device"),
        hardware=join_environments("hardware"),
        trainable_parameters=result.trainable_parameter_count,
        planned_steps=run.step_count,
        steps=len(result.losses),
        train_seconds=result.train_seconds,
        eval_seconds=result.eval_seconds,
        accuracy=_build_accuracy_cells(run, result),
        measurements=_collect_measurements(result),
    )


def _build_references(run_config: RunConfig) -> References:
    checkpoint = run_config.settings.checkpoint
    tokenizer = run_config.settings.tokenizer
    return References(
        benchmark=run_config.benchmark.reference,
        backbone=run_config.backbone.reference,
        method=run_config.method.reference,
        checkpoint=str(checkpoint.absolute()) if checkpoint else None,
        tokenizer=str(tokenizer.absolute()) if tokenizer else None,
    )


def _build_accuracy_cells(run: PreparedRun, result: RunResult) -> list[AccuracyCell]:
    cells = []
    for after_task, task_scores in result.scores.items():
        for number, (task, scores) in enumerate(zip(run.tasks, task_scores, strict=True), start=1):
            metrics = run.objective.compute_metrics(scores, task)
            fields = {AccuracyCell.get_column_name(name): value for name, value in metrics.items()}
            cells.append(AccuracyCell(after_task=after_task, task=number, task_name=task.name, n=len(scores), **fields))
    return cells


def _collect_measurements(result: RunResult) -> dict[str, list[float | None]]:
    """Returns each measurement after each evaluated task, with None for a missing or non-finite value."""
    measurements = {}
    for name, values_by_task in result.measurements.items():
        values = [values_by_task.get(after_task, math.nan) for after_task in result.scores if after_task > 0]
        measurements[name] = [value if math.isfinite(value) else None for value in values]
    return measurements


def _build_samples_table(run: PreparedRun) -> pd.DataFrame:
    columns = list(run.objective.sample_columns)
    tables = {number: pd.DataFrame(task.evaluation)[columns] for number, task in enumerate(run.tasks, start=1)}
    return pd.concat(tables, names=["task", run.objective.index_column]).reset_index()


def _build_scores_table(run: PreparedRun, result: RunResult) -> pd.DataFrame:
    tables = {}
    for after_task, task_scores in result.scores.items():
        for number, (task, scores) in enumerate(zip(run.tasks, task_scores, strict=True), start=1):
            tables[after_task, number] = run.objective.build_score_table(scores, task)
    return pd.concat(tables, names=["after_task", "task", run.objective.index_column]).reset_index()
