import copy

import pytest

from clbench.backbones import captions
from clbench.models.pretrained.loader import load
from clbench.settings import Settings
from hf_models import write_model


@pytest.fixture(scope="session")
def hf_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("hf_models")
    return {kind: write_model(kind, root / kind) for kind in ("clip", "siglip", "blip", "bert")}


@pytest.fixture(scope="session")
def make_backbone(hf_directories):
    """Returns a function that makes a new copy of the small backbone `kind`, in eval mode."""
    models = {kind: load(str(hf_directories[kind]), Settings()) for kind in ("clip", "siglip", "blip")}
    models["bert"] = captions.load(Settings(checkpoint=hf_directories["bert"]))
    return lambda kind: copy.deepcopy(models[kind]).eval()
