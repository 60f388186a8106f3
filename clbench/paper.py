"""The backbones, benchmarks, methods and task orders of the ZAF paper's tables."""

BACKBONES = ("blip", "blip-capfilt-l", "blip-nlvr")
BENCHMARKS = ("vg-vaw-7", "vg-7", "vaw-5")
#: The only backbone of Tables 2 and 3.
MAIN_BACKBONE = "blip-nlvr"

TABLE1 = ("joint", "continual-ft", "lora", "layered-lora", "lwf", "zscl", "moe-adapters", "construct-vl", "zaf")
TABLE2 = ("continual-ft", "lora", "layered-lora", "lwf", "moe-adapters", "zscl", "construct-vl", "zaf")
#: Table 3: each method without and with the antidote.
ANTIDOTE_PAIRS = {
    "lora": "lora+antidote",
    "layered-lora": "layered-lora+antidote",
    "moe-adapters": "moe-adapters+antidote",
    "construct-vl": "construct-vl+antidote",
    "ema-lora": "zaf",
}
TABLE3 = ("joint", *(method for pair in ANTIDOTE_PAIRS.items() for method in pair))
ZERO_SHOT = ("ema-lora", "zaf")
METHODS = tuple(dict.fromkeys([*TABLE1, *ZERO_SHOT, *TABLE3]))

#: The paper's task orders, by the names that the setting `tasks` accepts.
TASK_ORDERS = {
    "order1": ("state", "action", "size", "spatial", "material", "relation-action", "color"),
    "order2": ("spatial", "size", "material", "relation-action", "color", "state", "action"),
    "order3": ("spatial", "material", "state", "action", "size", "relation-action", "color"),
}


def select_main_backbones(backbones: list[str]) -> list[str]:
    """Returns the `backbones` for Tables 2 and 3, which omit the paper's other two if MAIN_BACKBONE is present."""
    if MAIN_BACKBONE not in backbones:
        return backbones
    return [name for name in backbones if name == MAIN_BACKBONE or name not in BACKBONES]
