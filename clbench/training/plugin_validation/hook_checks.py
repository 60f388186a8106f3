"""Lists the Avalanche hooks that fire in a run, and validates that a plugin relies on no others."""

import inspect
from difflib import get_close_matches
from types import CodeType, FunctionType

from avalanche.core import BaseSGDPlugin

from clbench.training.plugins import Learner, Plugin, Regulariser
from clbench.utils.signatures import get_signature

#: The hooks of an epoch and its steps, in the order in which they first fire.
EPOCH_HOOKS = (
    "before_training_epoch",
    "before_training_iteration",
    "before_forward",
    "after_forward",
    "before_backward",
    "after_backward",
    "before_update",
    "after_update",
    "after_training_iteration",
    "after_training_epoch",
)
#: All hooks of a stage, in the same order.
TRAINING_HOOKS = (
    "before_training",
    "before_train_dataset_adaptation",
    "after_train_dataset_adaptation",
    "before_training_exp",
    *EPOCH_HOOKS,
    "after_training_exp",
    "after_training",
)
#: These never fire, because clbench evaluates outside Avalanche's loop.
EVALUATION_HOOKS = tuple(name for name in dir(BaseSGDPlugin) if "_eval" in name)

#: The accessors of the results of `strategy.evaluator`, which are always empty.
_METRIC_READERS = ("get_last_metrics", "get_all_metrics", "last_metric_results", "all_metric_results")
#: The difflib similarity to a hook's name at which a method name counts as a misspelling.
_MISSPELLING_CUTOFF = 0.9


def get_overridden_hooks(plugin: BaseSGDPlugin) -> list[str]:
    return [name for name in TRAINING_HOOKS if _is_overridden(plugin, name)]


def overrides_measure(plugin_class: type) -> bool:
    return issubclass(plugin_class, Plugin) and plugin_class.measure is not Plugin.measure


def find_hook_error(plugin: BaseSGDPlugin) -> str | None:
    """Returns an error message if any of the plugin's code would never run, or None."""
    for name in EVALUATION_HOOKS:
        if _is_overridden(plugin, name):
            return (
                f"it defines {name}, and evaluation hooks never fire, because clbench evaluates outside "
                "Avalanche's loop. A learner's `snapshot` returns the model that is evaluated"
            )

    for name in _METRIC_READERS:
        if _is_referenced(name, plugin):
            return f"it reads {name}, and Avalanche's evaluator computes no metrics here. Read `strategy.loss`"
    if _is_referenced("mb_task_id", plugin):
        return "it reads mb_task_id, and a batch here has no task labels. The task index is `strategy.stage`"
    for name in _get_added_methods(plugin):
        if _is_hook_like(name) and not _is_referenced(name, plugin):
            (nearest,) = get_close_matches(name, TRAINING_HOOKS, n=1, cutoff=0)
            return f"nothing calls its method {name}. The nearest hook that fires is {nearest}"

    for name in get_overridden_hooks(plugin):
        try:
            get_signature(getattr(plugin, name)).bind("strategy")
        except TypeError:
            return f"its hook {name} can't be called. Define it as {name}(self, strategy, **kwargs)"

    if isinstance(plugin, Learner | Regulariser):
        return None
    if "loss" in _get_methods(plugin) and not _is_referenced("loss", plugin):
        return "nothing calls its method loss. Subclass clbench.training.plugins.Regulariser"
    if not get_overridden_hooks(plugin) and not overrides_measure(type(plugin)):
        return "it overrides no hook that fires, so it would do nothing. docs/avalanche.md lists the hooks"
    return None


def _is_overridden(plugin: BaseSGDPlugin, hook: str) -> bool:
    method = getattr(plugin, hook)
    return getattr(method, "__func__", method) is not getattr(BaseSGDPlugin, hook)


def _get_methods(plugin: BaseSGDPlugin) -> dict[str, FunctionType]:
    return dict(inspect.getmembers(type(plugin), inspect.isfunction))


def _get_added_methods(plugin: BaseSGDPlugin) -> list[str]:
    """Returns the names of the plugin's methods that neither Learner nor Regulariser declares."""
    declared = {*dir(Learner), *dir(Regulariser)}
    return [name for name in _get_methods(plugin) if name not in declared]


def _is_hook_like(name: str) -> bool:
    # `pre_adapt` and `post_adapt` belong to Avalanche's newer interface, which its templates do not call either.
    if name.startswith(("before_", "after_")) or name in ("pre_adapt", "post_adapt"):
        return True
    return bool(get_close_matches(name, TRAINING_HOOKS, cutoff=_MISSPELLING_CUTOFF))


def _is_referenced(name: str, plugin: BaseSGDPlugin) -> bool:
    """Returns whether any other method of `plugin` uses an attribute or a global called `name`."""
    other_methods = [method for method_name, method in _get_methods(plugin).items() if method_name != name]
    pending = [inspect.unwrap(method).__code__ for method in other_methods]
    while pending:
        code = pending.pop()
        if name in code.co_names:
            return True
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return False
