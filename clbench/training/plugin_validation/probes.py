"""Plugins that observe or interrupt a run for `check_plugin`, without changing its results."""

from collections.abc import Callable
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor

from clbench.training.context import TrainingContext
from clbench.training.plugin_validation.hook_checks import get_overridden_hooks
from clbench.training.plugins import Learner, Regulariser, get_plugin_name


class FrozenWeightProbe(SupervisedPlugin):
    """Raises AssertionError if a frozen parameter of the model or of a teacher changes during a stage's epochs."""

    def before_training_epoch(self, strategy: TrainingContext, **kwargs: Any) -> None:
        if strategy.epoch > 0:
            return
        models = {"the model": strategy.backbone}
        for number, teacher in enumerate(strategy.earlier, start=1):
            models[f"teacher {number}"] = teacher
        self.frozen_weights: dict[str, tuple[Tensor, Tensor]] = {}
        for owner, model in models.items():
            for name, value in model.named_parameters():
                if not value.requires_grad:
                    self.frozen_weights[f"{name} of {owner}"] = (value, value.clone())

    def after_training_epoch(self, strategy: TrainingContext, **kwargs: Any) -> None:
        for name, (value, initial_value) in self.frozen_weights.items():
            if not torch.equal(value, initial_value):
                raise AssertionError(f"The frozen weight {name} changed in task {strategy.stage + 1}.")


class InterruptionError(Exception):
    """Simulates a killed process."""


class Interrupter(SupervisedPlugin):
    """Interrupts the run once per epoch, after the first step."""

    def __init__(self) -> None:
        super().__init__()
        self.interrupted_epochs: set[tuple[int, int]] = set()

    def after_training_iteration(self, strategy: TrainingContext, **kwargs: Any) -> None:
        epoch = (strategy.stage, strategy.epoch)
        if epoch not in self.interrupted_epochs:
            self.interrupted_epochs.add(epoch)
            raise InterruptionError


class LossTermProbe(SupervisedPlugin):
    """Records what the plugin `plugin_name` adds to the loss in its `loss` or `before_backward`.

    It wraps those methods only for the duration of a step, so that no checkpoint has to serialize the wrappers.
    """

    def __init__(self, plugin_name: str) -> None:
        super().__init__()
        self.plugin_name = plugin_name
        self.stage_count = 0
        self.was_loss_called = False
        self.returned_term = False
        self.was_nonzero = False
        self.had_gradient = False
        self.hook_returned_tensor = False

    def before_training(self, strategy: TrainingContext, **kwargs: Any) -> None:
        self.stage_count += 1
        names = [get_plugin_name(type(plugin)) for plugin in strategy.plugins]
        self.plugin = strategy.plugins[names.index(self.plugin_name)]

    def after_forward(self, strategy: TrainingContext, **kwargs: Any) -> None:
        self.wrappers: dict[str, Any] = {"before_backward": self._wrap_hook(self.plugin.before_backward)}
        if isinstance(self.plugin, Learner | Regulariser):
            self.wrappers["loss"] = self._wrap_loss(self.plugin.loss)
        self.shadowed_attributes = {name: value for name, value in vars(self.plugin).items() if name in self.wrappers}
        vars(self.plugin).update(self.wrappers)

    def after_backward(self, strategy: TrainingContext, **kwargs: Any) -> None:
        for name in self.wrappers:
            del vars(self.plugin)[name]
        vars(self.plugin).update(self.shadowed_attributes)

    def find_gradient_error(self) -> str | None:
        """Returns an error message if the plugin returned a loss term that never had a gradient, or None."""
        if not self.returned_term or self.had_gradient:
            return None
        if not self.was_nonzero:
            return "its term is always zero"
        return "its term has no gradient. Look for `detach`, `no_grad`, `item` or a term of frozen weights alone"

    def explain_no_effect(self) -> str | None:
        """Returns a likely reason why a plugin that passes `find_gradient_error` had no effect, or None."""
        if self.hook_returned_tensor:
            return "its before_backward returns a tensor, which is ignored. Add it to `strategy.loss`"
        if self.had_gradient:
            return "its term has a gradient, but one too small to change a weight"
        if isinstance(self.plugin, Learner):
            return None

        hooks = get_overridden_hooks(self.plugin)
        if not isinstance(self.plugin, Regulariser) and not hooks:
            reason = "its `measure` returns no metric"
        elif not isinstance(self.plugin, Regulariser):
            reason = f"its hooks ({', '.join(hooks)}) fire, but add nothing to `strategy.loss`"
        elif self.was_loss_called:
            reason = "its `loss` never returns a term"
        else:
            reason = "its `loss` is never called, because its `acts_on` is false on every task"
        if self.stage_count == 1:
            reason += ", in a run of only one task"
        return reason

    def _wrap_loss(self, loss: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
        def wrapper(strategy: TrainingContext) -> Tensor | None:
            self.was_loss_called = True
            term = loss(strategy)
            if term is not None:
                self._record_term(term, strategy)
            return term

        return wrapper

    def _wrap_hook(self, hook: Callable[..., Any]) -> Callable[..., None]:
        def wrapper(strategy: TrainingContext, **kwargs: Any) -> None:
            # The hook may add in place, so it gets a clone, which is then compared with the original.
            original = strategy.loss
            strategy.loss = original.clone()
            clone_grad_fn = strategy.loss.grad_fn
            if isinstance(hook(strategy, **kwargs), Tensor):
                self.hook_returned_tensor = True
            if strategy.loss.grad_fn is not clone_grad_fn:
                self._record_term(strategy.loss - original, strategy)

        return wrapper

    def _record_term(self, term: Tensor, strategy: TrainingContext) -> None:
        self.returned_term = True
        if term.any():
            self.was_nonzero = True
        if term.requires_grad and not self.had_gradient:
            parameters = [value for group in strategy.optimizer.param_groups for value in group["params"]]
            parameters = [value for value in parameters if value.requires_grad]
            gradients = torch.autograd.grad(term.sum(), parameters, retain_graph=True, materialize_grads=True)
            self.had_gradient = any(gradient.any() for gradient in gradients)
