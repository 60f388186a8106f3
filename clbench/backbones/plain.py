"""blip-nlvr through transformers' stock forward passes: the baseline of 'clbench speed'."""

from clbench.models.backbone import Backbone
from clbench.models.blip.checkpoint import load_released_checkpoint
from clbench.models.blip.plain import convert_to_plain_blip
from clbench.settings import Settings


def load(settings: Settings) -> Backbone:
    return convert_to_plain_blip(load_released_checkpoint("model_base_nlvr.pth", settings, has_classifier=True))
