"""Detects before training that a plugin would fail or have no effect, in particular one of Avalanche's.

docs/avalanche.md lists the same plugins, which a test verifies.
"""

from collections.abc import Sequence
from typing import Any

from avalanche.core import BaseSGDPlugin
from avalanche.training import plugins
from avalanche.training.storage_policy import ClassBalancedBuffer, ParametricBuffer

from clbench.errors import UserError
from clbench.training.plugin_validation.hook_checks import EPOCH_HOOKS, find_hook_error, get_overridden_hooks
from clbench.training.plugins import Learner, Regulariser

IMPORTANCE_PLUGINS = (plugins.EWCPlugin, plugins.MASPlugin, plugins.RWalkPlugin)
REHEARSAL_PLUGINS = (plugins.ReplayPlugin, plugins.AGEMPlugin)
SUPPORTED_PLUGINS = (*IMPORTANCE_PLUGINS, *REHEARSAL_PLUGINS, plugins.FromScratchTrainingPlugin)

_NEEDS_TENSORS = "it stores its inputs as one tensor, and a batch here holds both images and captions"
_NEEDS_CLASSES = "it needs an output unit for each class and a `targets` list, and a model here scores captions"
_NEEDS_CLASSIFIER = "it fits the `eval_classifier` of Avalanche's TrainEvalModel, and a model here has none"
_NEEDS_GENERATOR = "it needs a generator of inputs, and there is none for images with captions"

#: The reason why each Avalanche plugin outside SUPPORTED_PLUGINS is unsupported, by class name.
UNSUPPORTED_PLUGINS = {
    "BiCPlugin": _NEEDS_CLASSES,
    "CWRStarPlugin": _NEEDS_CLASSES,
    "CoPEPlugin": "it replaces the last layer by prototypes and predicts in an evaluation hook, which never fires",
    "Clock": "it only counts steps, and `strategy.clock` already does",
    "CurrentDataFeCAMUpdate": _NEEDS_CLASSIFIER,
    "CurrentDataNCMUpdate": _NEEDS_CLASSIFIER,
    "EarlyStoppingPlugin": (
        "it waits for validation metrics during a task, and none are computed, so it would never stop. "
        "Choose `epochs` with `eval_split=validation`"
    ),
    "EvaluationPlugin": "clbench evaluates outside Avalanche's loop. The setting `loggers` reports on a run",
    "FeCAMOracle": _NEEDS_CLASSIFIER,
    "FeatureDistillationPlugin": "it reads task labels and `model.features`, and a run here has neither",
    "GDumbPlugin": "it balances its memory by a `targets` list, which the data lacks, and swaps the model for a copy",
    "GEMPlugin": f"{_NEEDS_TENSORS}. Use 'agem'",
    "GSS_greedyPlugin": f"{_NEEDS_TENSORS}. Use 'replay'",
    "GenerativeReplayPlugin": _NEEDS_GENERATOR,
    "LFLPlugin": "it needs the `get_features` of Avalanche's BaseModel, and a model here has none",
    "LRSchedulerPlugin": (
        "its scheduler is tied to one optimizer before the run, and each task gets a new optimizer. "
        "Make the scheduler in `before_training_exp`, as docs/avalanche.md shows"
    ),
    "LwFPlugin": f"{_NEEDS_CLASSES}. Use 'distill'",
    "MIRPlugin": "it balances its memory by a `targets` list, which the data lacks, and indexes a batch as a tensor",
    "MemoryFeCAMUpdate": _NEEDS_CLASSIFIER,
    "MemoryNCMUpdate": _NEEDS_CLASSIFIER,
    "NCMOracle": _NEEDS_CLASSIFIER,
    "PPPloss": "it is the loss of CoPEPlugin, and not a plugin",
    "RARPlugin": "it perturbs its inputs as one tensor, and a batch here holds both images and captions",
    "SynapticIntelligencePlugin": (
        "on a CPU its saved weights alias the model's, so it measures no importance, and on a GPU it clips "
        "nearly all of it. Use 'si'"
    ),
    "TrainGeneratorAfterExpPlugin": _NEEDS_GENERATOR,
    # These are defined outside avalanche.training.plugins.
    "BaseLogger": "it logs the metrics of Avalanche's evaluator, which computes none here. Use the setting `loggers`",
    "ICaRLLossPlugin": _NEEDS_CLASSES,
    "MaskedCrossEntropy": _NEEDS_CLASSES,
    "PackNetPlugin": "it needs a model made of Avalanche's PackNet modules",
    "PeriodicEval": "clbench evaluates outside Avalanche's loop, after each task",
    "_ExpertGatePlugin": "it needs Avalanche's ExpertGate model",
    "_ICaRLPlugin": _NEEDS_CLASSIFIER,
}

#: The option that must be positive for the plugin to have an effect, and the attribute that stores it.
_POSITIVE_OPTIONS = {
    plugins.EWCPlugin: ("ewc_lambda", "ewc_lambda"),
    plugins.MASPlugin: ("lambda_reg", "_lambda"),
    plugins.RWalkPlugin: ("ewc_lambda", "ewc_lambda"),
    plugins.ReplayPlugin: ("mem_size", "mem_size"),
    plugins.AGEMPlugin: ("patterns_per_experience", "patterns_per_experience"),
}


def stores_data(plugin_class: type) -> bool:
    return issubclass(plugin_class, REHEARSAL_PLUGINS) or getattr(plugin_class, "stores_data", False)


def validate_plugin_class(plugin_class: type) -> None:
    """Raises UserError if `plugin_class` is, or derives from, one of UNSUPPORTED_PLUGINS."""
    for base in plugin_class.__mro__:
        if not _is_from_avalanche(base) or base.__name__ not in UNSUPPORTED_PLUGINS:
            continue
        subject = f"Avalanche's {base.__name__}"
        if base is not plugin_class:
            subject = f"{plugin_class.__name__} is a subclass of {subject}, which"
        reason = UNSUPPORTED_PLUGINS[base.__name__]
        raise UserError(f"{subject} is not supported: {reason}. docs/avalanche.md lists the supported plugins.")


def find_plugin_error(plugin: BaseSGDPlugin, learner: Learner, step_counts: Sequence[int] = ()) -> str | None:
    """Returns why `plugin` cannot work with `learner`, or None. `step_counts` has one entry per stage."""
    return find_hook_error(plugin) or _find_learner_error(plugin, learner) or _find_option_error(plugin, step_counts)


def find_weight_penalty_error(learner: Learner) -> str | None:
    """Returns why the parameters of `learner` cannot be regularized toward their earlier values, or None."""
    if not learner.is_sequential:
        return "it depends on earlier tasks' weights, and this learner does not learn tasks sequentially"
    if learner.restarts_parameters:
        return "it regularizes parameters toward their earlier values, and this learner reinitializes them per task"
    return None


def find_rehearsal_error(learner: Learner) -> str | None:
    """Returns why `learner` cannot use exemplars of earlier tasks, or None."""
    if not learner.is_sequential:
        return "it rehearses earlier tasks, and this learner does not learn tasks sequentially"
    return None


def _is_from_avalanche(class_or_method: Any) -> bool:
    return class_or_method.__module__.startswith("avalanche.")


def _find_learner_error(plugin: BaseSGDPlugin, learner: Learner) -> str | None:
    if plugin is not learner and not learner.takes_steps and _needs_steps(plugin):
        return "it acts on gradient steps, and this learner takes none"
    if isinstance(plugin, (*IMPORTANCE_PLUGINS, plugins.FromScratchTrainingPlugin)):
        return find_weight_penalty_error(learner)
    if isinstance(plugin, REHEARSAL_PLUGINS):
        return find_rehearsal_error(learner)
    return None


def _needs_steps(plugin: BaseSGDPlugin) -> bool:
    if isinstance(plugin, (Regulariser, *SUPPORTED_PLUGINS)):
        return True
    return any(name in EPOCH_HOOKS for name in get_overridden_hooks(plugin))


def _find_option_error(plugin: Any, step_counts: Sequence[int]) -> str | None:
    """Returns an error message if an option would make an Avalanche plugin fail or have no effect, or None."""
    if isinstance(plugin, plugins.ReplayPlugin) and (error_message := _find_replay_error(plugin)):
        return error_message
    if isinstance(plugin, plugins.RWalkPlugin) and len(step_counts) > 1 and plugin.delta_t > step_counts[0]:
        return (
            f"it updates its scores every delta_t={plugin.delta_t} steps, and the first task has only "
            f"{step_counts[0]}, so it would divide by zero. Lower delta_t"
        )

    # A hook of a subclass may set the remaining options during training.
    if not all(_is_from_avalanche(getattr(plugin, name)) for name in get_overridden_hooks(plugin)):
        return None
    for plugin_class, (option, attribute) in _POSITIVE_OPTIONS.items():
        if isinstance(plugin, plugin_class) and not _is_positive(getattr(plugin, attribute)):
            return f"it expected a positive number, got {option}={getattr(plugin, attribute)!r}"
    if isinstance(plugin, plugins.AGEMPlugin) and plugin.sample_size < len(step_counts):
        return f"it needs one sample per task, got sample_size={plugin.sample_size} for {len(step_counts)} tasks"
    return None


def _find_replay_error(plugin: Any) -> str | None:
    policy = plugin.storage_policy
    groups_by_label = isinstance(policy, ParametricBuffer) and policy.groupby in ("class", "task")
    if groups_by_label or isinstance(policy, ClassBalancedBuffer):
        return "its storage policy needs a list of `targets` or of task labels, and the data has neither"
    if plugin.task_balanced_dataloader:
        return "task_balanced_dataloader needs task labels, and the data has none. Unset that option"
    for option in ("batch_size", "batch_size_mem"):
        value = getattr(plugin, option)
        is_positive_integer = isinstance(value, int) and value > 0
        if value is not None and not is_positive_integer:
            return f"it expected a positive integer, got {option}={value!r}"
    return None


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0
