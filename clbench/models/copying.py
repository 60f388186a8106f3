"""Fast deep copies of a model, for evaluation snapshots and teachers."""

import copy
from collections import OrderedDict
from typing import Any

from torch import nn


def copy_model[Model: nn.Module](model: Model) -> Model:
    """Equivalent to `copy.deepcopy(model)`, which spends up to half its time on empty hook dictionaries."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            if type(value) in (OrderedDict, dict, set) and not value:
                memo[id(value)] = type(value)()
    return copy.deepcopy(model, memo)
