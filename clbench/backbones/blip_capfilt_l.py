"""BLIP with a ViT-B, pre-trained on CapFilt-L captions, and a new head."""

from clbench.models.backbone import Backbone
from clbench.models.blip.checkpoint import load_released_checkpoint
from clbench.settings import Settings

RELEASE = "model_base_capfilt_large.pth"


def load(settings: Settings) -> Backbone:
    return load_released_checkpoint(RELEASE, settings, has_classifier=False)
