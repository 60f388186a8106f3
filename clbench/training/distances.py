"""The squared L2 distance between two lists of tensors, with a few kernel launches instead of six per tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class SquaredDistance(torch.autograd.Function):
    """`SquaredDistance.apply(targets, *parameters)` is differentiable with respect to `parameters`."""

    @staticmethod
    def forward(ctx: Any, targets: list[Tensor], *parameters: Tensor) -> Tensor:
        differences = torch._foreach_sub(list(parameters), targets)
        ctx.save_for_backward(*differences)
        squares = torch._foreach_mul(differences, differences)
        return torch.stack([square.sum() for square in squares]).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *torch._foreach_mul(list(ctx.saved_tensors), 2 * gradient)
