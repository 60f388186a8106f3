"""Caches a pre-trained image encoder's outputs on disk, across epochs, evaluations, seeds and methods.

Results must not depend on the cache's contents. Matmul rounding depends on the batch size, so entries are always
computed at a fixed batch size, and are keyed by everything that affects their exact values.
"""

from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch, to_device
from clbench.utils.cache import KeyValueCache
from clbench.utils.devices import describe_hardware, get_library_versions
from clbench.utils.digests import compute_json_digest
from clbench.utils.seeding import fork_device_rng, make_numpy_rng

CACHE_NAME = "image-embeddings"
#: Batching gains little on a CPU, and padding would waste compute.
CPU_BATCH_SIZE = 1
GPU_BATCH_SIZE = 64


class ImageCache:
    """Caches image embeddings for a dual encoder and its copies, while their image encoder equals the pre-trained one.

    Construct it from the pre-trained model, on the run's device and under its autocast. `identity` identifies the
    weights and the numerical settings.
    """

    def __init__(self, pretrained: Backbone, identity: list[Any]) -> None:
        device = next(pretrained.parameters()).device
        self._structure = _get_encoder_structure(pretrained)
        self._probe_output = _encode_probe(pretrained)
        environment = [describe_hardware(device), get_library_versions()]
        self._namespace = compute_json_digest([identity, *environment, self._probe_output.tolist()])
        self._entries = KeyValueCache(CACHE_NAME)
        self._is_enabled = True
        self._validity_by_model: WeakKeyDictionary[Backbone, tuple[Any, bool]] = WeakKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def encode(self, model: Backbone, batch: Batch) -> Tensor:
        """Returns `model.encode(batch.images)`, (images, embed_dim)."""
        is_cacheable = batch.has_original_images and bool(batch.image_keys)
        if batch.images is None or not is_cacheable or not self._is_valid_for(model):
            return model.encode(batch.images)
        keys = [compute_json_digest([self._namespace, key]) for key in batch.image_keys]
        cached_entries = self._entries.get_many(keys)
        missing_indices = {key: index for index, key in enumerate(keys) if key not in cached_entries}
        if missing_indices:
            encoded = _encode_in_fixed_batches(model, batch.images[list(missing_indices.values())]).float().cpu()
            new_entries = {key: row.numpy().tobytes() for key, row in zip(missing_indices, encoded, strict=True)}
            self._entries.put_many(new_entries)
            cached_entries |= new_entries
        buffer = bytearray(b"".join(cached_entries[key] for key in keys))
        outputs = torch.frombuffer(buffer, dtype=torch.float32).view(len(keys), -1)
        return to_device(outputs, self._probe_output.device).to(self._probe_output.dtype)

    def _is_valid_for(self, model: Backbone) -> bool:
        """Compares `model` with the pre-trained model on a fixed probe image, whenever its encoder may have changed."""
        if not self._is_enabled or _get_encoder_structure(model) != self._structure:
            return False
        versions = [(id(weight), weight._version, weight.requires_grad) for weight in _get_image_parameters(model)]
        signature = (model.training, versions)
        if model not in self._validity_by_model or self._validity_by_model[model][0] != signature:
            probe_output = _encode_probe(model)
            is_valid = not probe_output.requires_grad and torch.equal(probe_output, self._probe_output)
            self._validity_by_model[model] = (signature, is_valid)
        return self._validity_by_model[model][1]

    def start_stage(self, training_model: Backbone) -> None:
        """Disables the cache for the rest of the run if `training_model` has trainable image encoder parameters."""
        if any(parameter.requires_grad for parameter in _get_image_parameters(training_model)):
            self._is_enabled = False
        self._validity_by_model.clear()  # An update through `.data` does not increment `_version`.


def _get_image_parameters(model: Backbone) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if model.tower_of(name) == "image"]


def _get_encoder_structure(model: Backbone) -> tuple[Any, ...]:
    """Returns the classes of the image encoder's modules, and whether an instance overrides their methods."""
    modules = {name: module for name, module in model.named_modules() if model.tower_of(name) == "image"}
    classes = {name: (type(module), "forward" in vars(module)) for name, module in modules.items()}
    return type(model), "encode" in vars(model), classes


def _encode_probe(model: Backbone) -> Tensor:
    assert model.image_size is not None
    device = next(model.parameters()).device
    noise = make_numpy_rng("probe").integers(256, size=(1, 3, model.image_size, model.image_size), dtype="uint8")
    # Dropout must not advance the run's RNG state.
    with fork_device_rng(device):
        return model.encode(torch.from_numpy(noise).to(device))


def _encode_in_fixed_batches(model: Backbone, images: Tensor) -> Tensor:
    batch_size = CPU_BATCH_SIZE if images.is_cpu else GPU_BATCH_SIZE
    outputs = []
    for chunk in images.split(batch_size):
        padded = chunk.new_zeros(batch_size, *chunk.shape[1:])
        padded[: len(chunk)] = chunk
        outputs.append(model.encode(padded)[: len(chunk)])
    return torch.cat(outputs)
