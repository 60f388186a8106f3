"""Detects module hooks that disable an encoder's fast path.

A hook that is a module or a module's method, such as an adapter's, is part of the model. It lives as long as the model,
so it can be compiled and rerun by gradient checkpointing. Any other hook is external.
"""

from collections.abc import Callable
from typing import Any

from torch import nn


def with_shortcuts[Hook: Callable[..., Any]](hook: Hook) -> Hook:
    """Marks the function `hook` as part of the model, so that encoders stay on their fast path, and returns it.

    Such a hook may receive only the first token in an encoder's last layer, and a dual encoder's captions in reverse
    token order. With gradient checkpointing, it runs again in the backward pass.
    """
    vars(hook)["is_part_of_model"] = True
    return hook


def get_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the forward and backward hooks of `module`, excluding those of its submodules."""
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def find_hooked_modules(root: nn.Module) -> list[nn.Module]:
    # This runs on every forward pass, and `root.modules()` is several times slower because it builds module names.
    hooked_modules = []
    queue: list[Any] = [root]
    for module in queue:
        if module is None:
            continue
        if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
            hooked_modules.append(module)
        queue += module._modules.values()
    return hooked_modules


def has_any_hook(module: nn.Module) -> bool:
    """Returns whether `module` or any submodule has a hook."""
    return bool(find_hooked_modules(module))


def has_external_hook(module: nn.Module) -> bool:
    """Returns whether `module` or any submodule has a hook that is not part of the model."""
    return any(not _is_part_of_model(hook) for hooked in find_hooked_modules(module) for hook in get_hooks(hooked))


def _is_part_of_model(hook: Callable[..., Any]) -> bool:
    owner = getattr(hook, "__self__", hook)
    return isinstance(owner, nn.Module) or getattr(hook, "is_part_of_model", False)
