"""Saves and loads checkpoints, so that a resumed run is identical to an uninterrupted one.

There is one file for the end of every finished stage, and one for the last saved epoch of the current stage. Teachers
and merged weights are not saved: a resumed run recreates them by building every stage and loading its checkpoint. In
the current stage it then fires the start hooks and loads the epoch. RNGs are reseeded every epoch, so none is saved.
"""

import math
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from clbench.training.checkpointing import files, module_attributes
from clbench.training.checkpointing.files import CannotResumeError, CheckpointKind
from clbench.training.checkpointing.serialization import SerializationError, StateDecoder, StateEncoder
from clbench.training.context import TrainingContext
from clbench.training.plugins import get_plugin_name
from clbench.training.strategy import Strategy
from clbench.utils.checksums import compute_tensor_checksum
from clbench.utils.console import stderr_console
from clbench.utils.devices import Timer
from clbench.utils.files import write_atomically
from clbench.utils.paths import is_file

#: After a save that takes longer than this, epochs are skipped so that saving stays within MAX_SAVE_TIME_FRACTION.
SLOW_SAVE_SECONDS = 0.5
MAX_SAVE_TIME_FRACTION = 0.02


class _ModelIndex:
    """The modules, parameters and buffers of `model`, by name."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.tensors: dict[str, Tensor] = {}
        for name, module in self.modules.items():
            self.tensors.update(module.named_parameters(name, recurse=False))
            self.tensors.update(module.named_buffers(name, recurse=False))

    def get_structure(self) -> dict[str, Any]:
        """Returns what must be equal in the model that saves a checkpoint and the model that loads it."""
        hooks = sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in self.modules.values())
        tensors = {name: [value.requires_grad, *value.shape] for name, value in self.tensors.items()}
        return {"hook_count": hooks, "tensors": tensors}

    def compute_frozen_checksums(self) -> dict[str, int]:
        sums = {name: compute_tensor_checksum(value) for name, value in self.tensors.items() if not value.requires_grad}
        if not sums:
            return {}
        # Stacking them needs only one device synchronization.
        return dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))


class Checkpointer(SupervisedPlugin):
    """Must be the last plugin. It saves the attributes of `stateful_objects`, except those listed in `rebuilt`."""

    def __init__(self, directory: Path, strategy: Strategy, stateful_objects: Sequence[Any], timer: Timer) -> None:
        super().__init__()
        self.directory = directory
        self.strategy = strategy
        self.stateful_objects = stateful_objects
        self.timer = timer
        self.writer = files.CheckpointWriter()
        self._next_save_time = -math.inf
        #: This file exists if the run's state cannot be serialized, and holds the error message.
        self.error_path = directory / "refusal.txt"
        if is_file(self.error_path):
            raise CannotResumeError(self.error_path.read_text(errors="replace") or f"{self.error_path} is empty.")

        directory.mkdir(parents=True, exist_ok=True)
        for temporary_path in directory.glob(".stage*"):
            temporary_path.unlink()
        self.has_checkpoint = bool(files.find_checkpoints(directory))

    def load_stage_checkpoint(self) -> bool:
        """Loads the checkpoint of the end of this stage, and returns whether it exists. Call it after `build`."""
        self._initial_checksums = _ModelIndex(self.strategy.model).compute_frozen_checksums()
        self._initial_attributes = module_attributes.get_attribute_signatures(self.strategy.model)
        return self.load_checkpoint("end")

    def save_stage_checkpoint(self) -> None:
        self.save_checkpoint("end")
        self.writer.flush()
        self._get_path("epoch").unlink(missing_ok=True)

    def before_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        self.load_checkpoint("epoch")

    def after_training_epoch(self, strategy: TrainingContext, **kwargs: Any) -> None:
        if time.monotonic() < self._next_save_time:
            return
        with self.timer.pause():
            start = time.monotonic()
            self.save_checkpoint("epoch")
            seconds = time.monotonic() - start
        if seconds > SLOW_SAVE_SECONDS:
            self._next_save_time = start + seconds / MAX_SAVE_TIME_FRACTION

    def save_checkpoint(self, kind: CheckpointKind) -> None:
        if is_file(self.error_path):
            return
        model = _ModelIndex(self.strategy.model)
        encoder = StateEncoder(self._get_live_objects(model))
        try:
            state_dict = self._encode_state_dict(encoder, model, kind)
        except SerializationError as error:
            self._disable(str(error))
            return
        self.writer.submit(self._get_path(kind), encoder.to_tensors(state_dict))

    def load_checkpoint(self, kind: CheckpointKind) -> bool:
        """Returns whether the checkpoint exists. Raises CannotResumeError if it cannot be loaded."""
        path = self._get_path(kind)
        if not is_file(path):
            return False
        model = _ModelIndex(self.strategy.model)
        collate_fn = self.strategy.batch_loader.collator.collate_labeled
        try:
            decoder = StateDecoder(load_file(path), self._get_live_objects(model), self.strategy.device, collate_fn)
            self._load_state_dict(decoder, model, kind)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise CannotResumeError(f"Cannot load checkpoint {path}: {error!r}.") from None
        self.timer.discard_elapsed()  # Rebuilding the stage does not count as training time.
        return True

    def _encode_state_dict(self, encoder: StateEncoder, model: _ModelIndex, kind: CheckpointKind) -> dict[str, Any]:
        # A hook may have modified a frozen weight, e.g. by merging an adapter.
        checksums = model.compute_frozen_checksums()
        weights = {}
        for name, value in model.tensors.items():
            if value.requires_grad or checksums[name] != self._initial_checksums.get(name):
                weights[name] = value.detach()
        changed_attributes = module_attributes.find_changed_attributes(self.strategy.model, self._initial_attributes)

        state_dict = {
            "was_on_cpu": self.strategy.device.type == "cpu",
            "structure": model.get_structure(),
            "attributes": [_encode_attributes(owner, encoder) for owner in self.stateful_objects],
            "weights": encoder.encode(weights),
            "module_attributes": encoder.encode(changed_attributes),
        }
        if kind == "epoch":
            try:
                state_dict["strategy"] = encoder.encode(self.strategy.state_dict())
            except SerializationError as error:
                raise SerializationError(f"its optimizer holds a {error}, which cannot be serialized.") from None
        return state_dict

    @torch.no_grad()
    def _load_state_dict(self, decoder: StateDecoder, model: _ModelIndex, kind: CheckpointKind) -> None:
        state_dict = decoder.encoded
        if state_dict["was_on_cpu"] and self.strategy.device.type != "cpu":
            raise CannotResumeError(f"its checkpoint was saved with device=cpu, but device={self.strategy.device}.")
        if state_dict["structure"] != model.get_structure():
            raise CannotResumeError("a plugin hook added or froze parameters, or added module hooks. Do so in `build`.")

        for owner, attributes in zip(self.stateful_objects, state_dict["attributes"], strict=True):
            for name, value in attributes.items():
                vars(owner)[name] = decoder.decode(value)
        for name, value in decoder.decode(state_dict["weights"]).items():
            model.tensors[name].copy_(value)
        module_attributes.set_attributes(self.strategy.model, decoder.decode(state_dict["module_attributes"]))
        if kind == "epoch":
            self.strategy.load_state_dict(decoder.decode(state_dict["strategy"]))

    def _get_path(self, kind: CheckpointKind) -> Path:
        return self.directory / files.get_file_name(self.strategy.stage + 1, kind)

    def _disable(self, error_message: str) -> None:
        """Deletes all checkpoints, and stores `error_message` for the process that would resume the run."""
        self.writer.discard()
        shutil.rmtree(self.directory)
        self.directory.mkdir()
        write_atomically(self.error_path, error_message.encode())
        stderr_console.print(f"If this run is interrupted, it will restart: {error_message}", soft_wrap=True)

    def _get_live_objects(self, model: _ModelIndex) -> dict[str, Any]:
        """Returns, by name, the objects that a resumed run has recreated before it loads a checkpoint."""
        names = ("model", "optimizer", "batch_loader", "sampler", "settings")
        return {
            "strategy": self.strategy,
            **{name: getattr(self.strategy, name) for name in names},
            **{f"module {name}": module for name, module in model.modules.items()},
            **{f"tensor {name}": tensor for name, tensor in model.tensors.items()},
            **{f"object {index}": owner for index, owner in enumerate(self.stateful_objects)},
            **{f"earlier {index}": teacher for index, teacher in enumerate(self.strategy.earlier)},
        }


def _encode_attributes(owner: Any, encoder: StateEncoder) -> dict[str, Any]:
    encoded = {}
    for name, value in vars(owner).items():
        if name in getattr(owner, "rebuilt", ()):
            continue
        try:
            encoded[name] = encoder.encode(value)
        except SerializationError as error:
            raise SerializationError(
                f"the attribute '{name}' of {get_plugin_name(type(owner))} holds a {error}, which cannot be serialized "
                "as tensors and JSON. If a hook recreates it, list it in `rebuilt`. If it is a module that a "
                "regularizer's loss trains, list it in `owned`."
            ) from None
    return encoded
