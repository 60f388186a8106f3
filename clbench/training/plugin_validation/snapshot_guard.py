"""Fails a run in which a frozen snapshot reads parameters of the model in training."""

from contextlib import nullcontext
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from clbench.errors import RunError
from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.training.context import TrainingContext
from clbench.utils.devices import autocast
from clbench.utils.seeding import fork_device_rng


class SnapshotGuard(SupervisedPlugin):
    """Validates the teachers at the first step of every stage."""

    def __init__(self) -> None:
        super().__init__()
        self._batch: Batch | None = None

    def before_training_iteration(self, strategy: TrainingContext, **kwargs: Any) -> None:
        if strategy.step > 0 and self._batch is not None:
            return
        self._batch = _get_minimal_batch(strategy.mb_x)
        attributes = [value for plugin in strategy.plugins for value in vars(plugin).values()]
        for model in dict.fromkeys(strategy.earlier[-1:] + [item for item in attributes if isinstance(item, Backbone)]):
            if model is not strategy.backbone or model in strategy.earlier:
                self.validate(model, strategy)

    def validate(self, snapshot: Backbone, strategy: TrainingContext) -> None:
        """Runs `snapshot` on one image, and raises RunError if that reads a trainable parameter of the backbone."""
        if self._batch is None:
            return
        device = strategy.device
        mode = _ParameterAccessMode(strategy.backbone)
        stance = torch.compiler.set_stance("force_eager") if snapshot.compile_layers else nullcontext()
        with torch.no_grad(), fork_device_rng(device), stance, autocast(device, strategy.settings.precision), mode:
            snapshot(self._batch)
        if mode.accessed_names:
            raise RunError(
                f"The method's snapshot reads the parameter {mode.accessed_names[0]} of the model in training, so a "
                "teacher's outputs would equal the student's. A snapshot is a deep copy, which does not copy what a "
                "closure or a lambda refers to. Move such code into an nn.Module, and add that to the backbone."
            )


def _get_minimal_batch(batch: Batch) -> Batch:
    """Returns the first image of `batch` with two captions."""
    images = None if batch.images is None else batch.images[:1]
    tokens = batch.tokens[:1, :2]
    mask = batch.mask[:1, :2]
    return Batch(images, tokens, mask, shares_captions=batch.shares_captions, rows=batch.rows[:1])


class _ParameterAccessMode(TorchFunctionMode):
    """Records which trainable parameters of `model`, or views of them, are passed to any torch function."""

    def __init__(self, model: Backbone) -> None:
        super().__init__()
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad and value.numel()}
        self.names_by_address = {value.untyped_storage().data_ptr(): name for name, value in trainable.items()}
        self.accessed_names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
            if is_dense and value.untyped_storage().data_ptr() in self.names_by_address:
                self.accessed_names.append(self.names_by_address[value.untyped_storage().data_ptr()])
        return func(*args, **(kwargs or {}))
