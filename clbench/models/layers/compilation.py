"""Compiles encoder layers with `torch.compile`, and raises an error rather than silently falling back to eager mode."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from clbench.errors import RunError

#: Dynamo recompiles for student or teacher, train or eval mode, and the last layer. Its default of 8 is too low.
RECOMPILE_LIMIT = 64


def compile_layer(layer: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs `layer` compiled, and raises RunError once it exceeds `RECOMPILE_LIMIT`."""

    def run_compiled(*inputs: Any) -> Any:
        try:
            with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, fail_on_recompile_limit_hit=True):
                return _compile_cached(layer)(*inputs)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            raise RunError(
                f"An encoder layer exceeded the limit of {RECOMPILE_LIMIT} recompilations, so torch.compile does not "
                "benefit this method. Set compile=false. TORCH_LOGS=recompiles shows the failing guards."
            ) from None

    return run_compiled


@cache
def _compile_cached(layer: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `layer` once, so that layers of the same shape and copies of a model share the code."""
    return torch.compile(layer)
