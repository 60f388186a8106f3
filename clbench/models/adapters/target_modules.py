"""Selects LoRA's target modules from the options `lora.towers` and `lora.sites`."""

from collections.abc import Sequence

from torch import nn

from clbench.errors import UserError
from clbench.models.backbone import Backbone

_QKV_KINDS = ("query", "key", "value")
_ATTENTION_KINDS = (*_QKV_KINDS, "attention-output")


def get_linear_layer_names(model: nn.Module, prefix: str) -> list[str]:
    """Returns the qualified names of the linear layers in the submodule `prefix`."""
    modules = model.get_submodule(prefix).named_modules(prefix=prefix)
    return [name for name, module in modules if isinstance(module, nn.Linear)]


def select_target_modules(backbone: Backbone, towers: str, selectors: Sequence[str] | None) -> dict[str, float]:
    """Returns the entries of `backbone.lora_sites()` in `towers` that match `selectors`, each of which must match.

    A selector is a `SiteKind`, "attention", or a suffix of a module name as in peft's `target_modules`.
    """
    sites = {name: std for name, std in backbone.lora_sites().items() if towers in ("both", backbone.tower_of(name))}
    if not sites:
        raise UserError(f"lora.towers={towers}, but the backbone has no {towers} encoder. Change lora.towers.")
    if not selectors:
        return sites

    requested = set(selectors)
    if "attention" in requested:
        requested = (requested - {"attention"}) | set(_ATTENTION_KINDS)
    selected = set()
    for selector in sorted(requested):
        matches = [name for name in sites if selector in _get_selectors(backbone, name)]
        if not matches:
            suffixes = sorted({name.rpartition(".")[2] for name in sites})
            choices = ", ".join(dict.fromkeys(["attention", *_ATTENTION_KINDS, "mlp", *suffixes]))
            raise UserError(f"lora.sites has '{selector}', which matches no layer. Choose from: {choices}.")
        selected.update(matches)

    has_fused_qkv = any(backbone.site_kind(name) == "qkv" for name in selected)
    if has_fused_qkv and "qkv" not in requested and requested.intersection(_QKV_KINDS) not in (set(), set(_QKV_KINDS)):
        raise UserError(
            f"lora.sites={','.join(selectors)}, but the image encoder has a fused qkv layer. Select all three or none "
            "of query, key and value, or set lora.towers=text."
        )
    return {name: std for name, std in sites.items() if name in selected}


def _get_selectors(backbone: Backbone, name: str) -> set[str]:
    """Returns every selector that matches the layer `name`."""
    parts = name.split(".")
    suffixes = {".".join(parts[start:]) for start in range(len(parts))}
    kind = backbone.site_kind(name)
    return {kind, *suffixes, *(_QKV_KINDS if kind == "qkv" else ())}
