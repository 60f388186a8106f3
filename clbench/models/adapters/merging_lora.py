"""A LoRA layer with less memory traffic in bfloat16.

peft's layer casts its input to float32 and back, and then scales and adds a second full-size output. On a GPU, those
elementwise operations take longer than the matmuls. This layer instead merges `B A` into the much smaller weight.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from clbench.models.hooks import has_any_hook

#: Scaling by a power of two is exact, so a fused scale-and-add is bitwise equal to the two separate operations.
_EXACT_SCALES = tuple(0.5**power for power in range(9))


class MergingLoraLinear(LoraLinear):
    """Has the parameters and state dict of peft's layer. Its outputs differ only under bfloat16 autocast."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Maps (..., in_features) to (..., out_features)."""
        adapters = self.active_adapters
        if args or kwargs or len(adapters) != 1 or self.merged or self.disable_adapters:
            return super().forward(x, *args, **kwargs)
        (adapter,) = adapters
        base = self.base_layer
        lora_a = self.lora_A[adapter]
        lora_b = self.lora_B[adapter]
        scale = self.scaling[adapter]

        dtype = _get_compute_dtype(x)
        if dtype == torch.float32:
            # The same operations as peft's layer, without its checks, which slow down small models.
            output = base(x)
            lora_output = lora_b(lora_a(self.lora_dropout[adapter](x)))
            if scale in _EXACT_SCALES:
                return torch.add(output, lora_output, alpha=scale)
            return output + lora_output * scale
        if dtype != torch.bfloat16 or not self._can_merge():
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return _MergedLinear.apply(x.bfloat16(), base.weight, base.bias, lora_a.weight, lora_b.weight, scale)

    def _can_merge(self) -> bool:
        """Returns whether the base layer is a frozen `nn.Linear`, and no child has a hook that merging would bypass."""
        if type(self.base_layer) is not nn.Linear:
            return False
        if any(parameter.requires_grad for parameter in self.base_layer.parameters()):
            return False
        return not any(has_any_hook(child) for child in self.children())


class _MergedLinear(torch.autograd.Function):
    """Computes `x (W + scale B A)^T + bias`, without the full-size weight gradient that autograd would need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        # Sum in float32 and round once, as evaluation snapshots do.
        merged_weight = torch.addmm(weight.float(), b, a, alpha=scale).bfloat16()
        ctx.save_for_backward(x, merged_weight, a, b)
        ctx.scale = scale
        return F.linear(x, merged_weight, None if bias is None else bias.bfloat16())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, merged_weight, a, b = ctx.saved_tensors
        x_needs_grad, _, _, a_needs_grad, b_needs_grad, _ = ctx.needs_input_grad
        flat_x = x.reshape(-1, x.shape[-1])
        flat_grad_output = grad_output.reshape(len(flat_x), -1)

        grad_x = grad_a = grad_b = None
        if x_needs_grad:
            grad_x = (flat_grad_output @ merged_weight).view(x.shape)
        if a_needs_grad:
            grad_a = ctx.scale * ((flat_grad_output @ b.bfloat16()).T @ flat_x).float()
        if b_needs_grad:
            grad_b = ctx.scale * (flat_grad_output.T @ (flat_x @ a.bfloat16().T)).float()
        return grad_x, None, None, grad_a, grad_b, None


def _get_compute_dtype(x: Tensor) -> torch.dtype | None:
    """Returns the autocast dtype if autocast is enabled, float32 if `x` is float32, and otherwise None."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return torch.float32 if x.dtype == torch.float32 else None
