"""The checks of `check_plugin`. Each run executes in a separate child process."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from clbench.errors import RunError, UserError
from clbench.execution.experiment import Experiment
from clbench.execution.run_result import RunResult, SampleOutputs
from clbench.execution.validation import validate_plan
from clbench.execution.verification import find_restore_error
from clbench.planning.method import read_part
from clbench.planning.plan import RunConfig, make_plan
from clbench.planning.plugin_info import PluginInfo
from clbench.planning.preparation import RunPreparer
from clbench.planning.request import make_request
from clbench.results.store import ADAPTERS_FILE
from clbench.settings import flatten
from clbench.training.checkpointing.files import CannotResumeError
from clbench.training.plugin_validation.hook_checks import overrides_measure
from clbench.training.plugin_validation.probes import FrozenWeightProbe, Interrupter, InterruptionError, LossTermProbe
from clbench.training.plugins import Learner, Regulariser
from clbench.training.weights.saved_weights import serialize_weights
from clbench.user_code.references import install_code
from clbench.utils.console import stderr_console
from clbench.utils.devices import use_thread_count
from clbench.utils.processes import call_in_child

#: The caller's `set` overrides these.
DEFAULT_SETTINGS = {"epochs": 2, "max_train": 24, "max_eval": 8, "batch_size": 8, "device": "cpu"}
#: With three tasks, a plugin has to preserve its state across two task boundaries.
TASK_COUNT = 3

#: Each task's scores after the last stage.
FinalScores = list[np.ndarray]


@dataclass(frozen=True)
class ProbeResult:
    """The probes' results for a run with the plugin."""

    scores: FinalScores
    #: The results of LossTermProbe's `find_gradient_error` and `explain_no_effect`.
    inactive_term_reason: str | None
    no_change_reason: str | None
    #: Whether the plugin only records measurements, and so need not change the scores.
    only_measures: bool
    #: The content of the weights file, and the expected outputs of the model restored from it.
    weights: bytes
    sample_outputs: SampleOutputs
    stage_count: int


def run_plugin_checks(
    part: str,
    learner: str,
    backbone: str | Path,
    benchmark: str | Path,
    data: str | Path | None,
    settings: Mapping[str, Any],
) -> None:
    """Raises AssertionError if the plugin `part` fails a check. See `check_plugin` for the arguments."""
    info = read_part(part).info
    preparer = RunPreparer(None if data is None else Path(data))
    request = {"benchmark": benchmark, "backbone": backbone, "data": data}
    plan = _make_small_plan(part, info, learner, request, flatten(settings))
    run, *baselines = validate_plan(plan, preparer)
    if run.compatibility_error:
        raise UserError(run.compatibility_error)

    probed = call_in_child(partial(_run_with_probes, run.run_config, preparer, info.name))
    # A term without a gradient may still change the scores, by drawing random numbers.
    if probed.inactive_term_reason:
        raise AssertionError(f"{part} changes nothing by its loss: {probed.inactive_term_reason}.")
    for baseline in [] if probed.only_measures else baselines:
        if _are_equal(probed.scores, call_in_child(partial(_run_without_probes, baseline.run_config, preparer))):
            raise AssertionError(_describe_no_change(part, baseline.run_config, probed.no_change_reason))

    if not _are_equal(probed.scores, call_in_child(partial(_run_without_probes, run.run_config, preparer))):
        raise AssertionError(
            f"{part} is not deterministic. Use the global generators of torch, numpy or random, which each run seeds."
        )
    if not _are_equal(probed.scores, _run_with_interruptions(run.run_config, preparer)):
        raise AssertionError(f"{part} gives different scores when resumed. Keep all of its state in its attributes.")
    if restore_error := call_in_child(partial(_find_restore_error, run.run_config, preparer, probed)):
        raise AssertionError(f"load_run would not return the evaluated model. {restore_error}")


def _make_small_plan(
    part: str, info: PluginInfo, learner: str, request: dict[str, Any], settings: dict[str, Any]
) -> list[RunConfig]:
    """Returns the run with the plugin, and then the runs from which it has to differ."""
    options = {key: value for key, value in settings.items() if key.startswith(f"{info.name}.")}
    overrides = DEFAULT_SETTINGS | {key: value for key, value in settings.items() if key not in options}
    if "steps" in settings and "epochs" not in settings:
        del overrides["epochs"]

    methods: list[dict[str, Any]]
    if info.is_learner:
        methods = [{"name": part, "set": options}, {"name": learner, "set": {"epochs": 0}}]
    else:
        methods = [{"name": f"{learner}+{part}", "set": options}]
    if part != learner:
        methods.append({"name": learner})

    # A request requires an output directory, although planning writes nothing to it.
    with TemporaryDirectory() as output_directory:
        arguments = request | {"method": methods, "out": output_directory}
        if "tasks" not in overrides:
            full_request = make_request(arguments | {"set": overrides})
            tasks = call_in_child(partial(_get_first_tasks, make_plan(full_request)[0], full_request.data))
            if tasks:
                overrides["tasks"] = tasks
        return make_plan(make_request(arguments | {"set": overrides}))


def _get_first_tasks(run: RunConfig, data: Path | None) -> list[str]:
    """Returns the names of the first TASK_COUNT tasks with training rows, or [] with `class_groups`."""
    if run.settings.class_groups is not None:
        return []
    benchmark = run.benchmark.load(data)
    names: list[str] = []
    for name in benchmark.tasks:
        if len(names) < TASK_COUNT and benchmark.tasks[name].get("train"):
            names.append(name)
    return names


def _run_with_probes(run_config: RunConfig, preparer: RunPreparer, plugin_name: str) -> ProbeResult:
    loss_probe = LossTermProbe(plugin_name)
    with TemporaryDirectory() as directory:
        result = _run_experiment(run_config, preparer, Path(directory), [FrozenWeightProbe(), loss_probe])
    plugin = loss_probe.plugin
    only_measures = overrides_measure(type(plugin)) and not isinstance(plugin, Learner | Regulariser)
    learned_task_count = max(result.scores)
    return ProbeResult(
        scores=_get_final_scores(result),
        inactive_term_reason=loss_probe.find_gradient_error(),
        no_change_reason=loss_probe.explain_no_effect(),
        only_measures=only_measures and bool(result.measurements),
        weights=serialize_weights(result.weights),
        sample_outputs={key: value for key, value in result.sample_outputs.items() if key[0] == learned_task_count},
        stage_count=len(result.train_seconds),
    )


def _run_without_probes(run_config: RunConfig, preparer: RunPreparer) -> FinalScores:
    with TemporaryDirectory() as directory:
        return _get_final_scores(_run_experiment(run_config, preparer, Path(directory), []))


def _run_with_interruptions(run_config: RunConfig, preparer: RunPreparer) -> FinalScores:
    """Interrupts the run in every epoch, and resumes it each time in a new process."""

    def resume(directory: Path, interrupter: Interrupter) -> FinalScores | Interrupter:
        try:
            return _get_final_scores(_run_experiment(run_config, preparer, directory, [interrupter]))
        except InterruptionError:
            return interrupter

    result: FinalScores | Interrupter = Interrupter()
    with TemporaryDirectory() as directory:
        while isinstance(result, Interrupter):
            result = call_in_child(partial(resume, Path(directory), result))
    return result


def _run_experiment(config: RunConfig, preparer: RunPreparer, directory: Path, observers: list[Any]) -> RunResult:
    install_code(config.get_code_by_reference().values())
    run = preparer(config)
    with stderr_console.capture(), use_thread_count(run.sampler.settings.threads):
        try:
            return Experiment(run, directory / "checkpoints", lambda **_: None, observers=observers).execute()
        except CannotResumeError as error:
            raise AssertionError(f"A run can't be resumed: {error}") from None
        except RunError as error:
            raise AssertionError(str(error)) from None


def _find_restore_error(run_config: RunConfig, preparer: RunPreparer, probed: ProbeResult) -> str | None:
    with TemporaryDirectory() as directory:
        Path(directory, ADAPTERS_FILE).write_bytes(probed.weights)
        install_code(run_config.get_code_by_reference().values())
        inputs = preparer.load_inputs(run_config)
        return find_restore_error(inputs, probed.sample_outputs, Path(directory), probed.stage_count)


def _get_final_scores(result: RunResult) -> FinalScores:
    return result.scores[max(result.scores)]


def _are_equal(first: FinalScores, second: FinalScores) -> bool:
    return all(np.array_equal(*pair) for pair in zip(first, second, strict=True))


def _describe_no_change(part: str, baseline: RunConfig, reason: str | None) -> str:
    if baseline.settings.epochs == 0:
        return (
            f"{part} changes nothing: it scores exactly as the untrained model. Check that the weights that `build` "
            "makes trainable are used in scoring, and that `snapshot` holds them."
        )
    message = f"{part} changes nothing: it scores exactly as {baseline.label}."
    if reason:
        message += f" The likely cause is that {reason}."
    return message
