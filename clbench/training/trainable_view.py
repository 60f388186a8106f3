"""The wrapper of the backbone that plugins get as `strategy.model`."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.training.plugins import Regulariser, get_plugin_name
from clbench.utils.devices import autocast


class TrainableView(nn.Module):
    """Exposes only the trainable parameters, so that plugins such as EWC do not copy the frozen ones."""

    def __init__(self, backbone: Backbone, device: torch.device, precision: str) -> None:
        super().__init__()
        self.backbone = backbone
        #: The modules and parameters that regularizers list in `owned`. They are trained, but are in no snapshot.
        self.owned = nn.Module()
        self.device = device
        self.precision = precision

    def register_owned(self, regularizers: Iterable[Regulariser]) -> None:
        for regularizer in regularizers:
            for name in regularizer.owned:
                setattr(self.owned, f"{get_plugin_name(type(regularizer))}/{name}", getattr(regularizer, name))

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, value) for name, value in super().named_parameters(*args, **kwargs) if value.requires_grad)

    def forward(self, batch: Batch) -> Tensor:
        with autocast(self.device, self.precision):
            return self.backbone(batch)
