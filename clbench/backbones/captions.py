"""The text-only baseline: a small pre-trained BERT that never sees the image."""

from clbench.models.backbone import Backbone
from clbench.models.pretrained.loader import load_text_only_bert
from clbench.settings import Settings

MODEL = "google/bert_uncased_L-2_H-128_A-2"


def load(settings: Settings) -> Backbone:
    """Loads `MODEL` with a new head, or the BERT or export in `settings.checkpoint`."""
    return load_text_only_bert(settings.checkpoint or MODEL, settings.tokenizer)
