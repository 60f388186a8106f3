"""Decides whether a stage needs gradient checkpointing (activation checkpointing), if `recompute` is not set."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch

from clbench.data.loading.collation import Collator, ImageAndTexts
from clbench.training.trainable_view import TrainableView
from clbench.utils.resource_limits import get_available_host_memory

#: The fraction of free memory for activations. The rest is for gradients, optimizer state, teachers and backward.
ACTIVATION_MEMORY_FRACTION = 0.5


class ActivationMemoryEstimator:
    """Measures the activation memory per sample, and remeasures it only if a stage has longer captions."""

    def __init__(self, model: TrainableView, collator: Collator) -> None:
        self.model = model
        self.collator = collator
        self._measured_length = -1
        self._bytes_per_sample = 0

    def needs_gradient_checkpointing(self, samples: Iterable[ImageAndTexts], samples_per_step: int) -> bool:
        if samples_per_step <= 2:
            return False  # The measurement would need as much memory as the step.
        longest = max(samples, key=self.collator.get_text_length)
        if self.collator.get_text_length(longest) > self._measured_length:
            self._measured_length = self.collator.get_text_length(longest)
            # The difference cancels what does not depend on the batch size, such as saved weights.
            self._bytes_per_sample = self._measure_saved_bytes([longest] * 2) - self._measure_saved_bytes([longest])
        available_bytes = ACTIVATION_MEMORY_FRACTION * get_free_bytes(self.model.device)
        return samples_per_step * self._bytes_per_sample > available_bytes

    def _measure_saved_bytes(self, samples: list[ImageAndTexts]) -> int:
        """Returns the size of the tensors that a forward pass on `samples` saves for the backward pass."""
        storages = {}

        def record_storage(tensor: torch.Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        batch = self.collator.collate_labeled(samples)[0].to(self.model.device).augment()
        self.model.backbone.gradient_checkpointing = False
        stance = torch.compiler.set_stance("force_eager") if self.model.backbone.compile_layers else nullcontext()
        with stance, torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: torch.empty(0)):
            self.model(batch)
        return sum(storage.nbytes() for storage in storages.values())


def get_free_bytes(device: torch.device) -> int:
    """Returns the memory that this process can still allocate on `device`."""
    if device.type != "cuda":
        return get_available_host_memory()
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes
