"""BLIP fine-tuned on NLVR2, with the head from that training."""

from clbench.models.backbone import Backbone
from clbench.models.blip.checkpoint import load_released_checkpoint
from clbench.settings import Settings

RELEASE = "model_base_nlvr.pth"


def load(settings: Settings) -> Backbone:
    return load_released_checkpoint(RELEASE, settings, has_classifier=True)
