"""The optimizers that the setting `optimizer` can name."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import nn, optim

from clbench.settings import Settings
from clbench.training.lr_schedule import SCHEDULED_LR_KEY

SGD_MOMENTUM = 0.9
OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": partial(optim.AdamW, fused=True),
    "adam": partial(optim.Adam, fused=True),
    "sgd": partial(optim.SGD, momentum=SGD_MOMENTUM),
}


def make_optimizer(parameters: Iterable[nn.Parameter], settings: Settings, learning_rate: float) -> optim.Optimizer:
    group = {"params": list(parameters), SCHEDULED_LR_KEY: learning_rate}
    return OPTIMIZERS[settings.optimizer]([group], lr=learning_rate, weight_decay=settings.weight_decay)
