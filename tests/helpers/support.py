"""Small models, fixed batches and data directories for the tests."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from PIL import Image
from transformers import BertTokenizer

from clbench.data.triplets import Triplet
from clbench.models.blip.model import Architecture, Blip
from clbench.models.inputs import Batch
from clbench.objectives.matching.objective import Matching
from clbench.planning.method import parse_method
from clbench.settings import make_settings
from clbench.training.batch_loader import TrainBatchLoader
from clbench.training.lr_schedule import LRSchedule
from clbench.training.sampler import TrainBatchSampler
from clbench.training.strategy import Strategy
from clbench.training.streams import make_train_stream

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
REAL_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA_DIRECTORY.is_dir(), reason="the real data is not in ../shared/data")

CPU = torch.device("cpu")
WORDS = ["red", "blue", "wet", "dry", "cat", "dog", "on", "under"]
SMALL_ARCHITECTURE = Architecture(
    16, 2, 32, 2, 2, patch_size=4, image_size=16, max_positions=64, text_dropout=0, drop_path=0
)


def make_bert_tokenizer(tokens=("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS)):
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def make_small_blip(architecture=SMALL_ARCHITECTURE, new_head=False):
    """Returns a BLIP model whose random weights are large enough that each of them affects the output."""
    model = Blip(architecture, make_bert_tokenizer())
    torch.manual_seed(0)
    for name, value in model.named_parameters():
        is_norm_weight = "norm" in name.lower() and name.endswith("weight")
        torch.nn.init.normal_(value, mean=float(is_norm_weight), std=0.3)
    model.head_is_new = new_head
    return model.eval()


def make_random_batch(model, seed, image_count=3, captions_per_image=2, max_word_count=3):
    rng = np.random.default_rng(seed)
    shape = (image_count, 3, model.image_size, model.image_size)
    pixels = torch.from_numpy(rng.integers(256, size=shape, dtype="uint8"))
    texts = [
        [" ".join(rng.choice(WORDS, rng.integers(1, max_word_count + 1))) for _ in range(captions_per_image)]
        for _ in pixels
    ]
    return Batch(pixels, *model.tokenizer(texts))


def make_labels(batch):
    return torch.tensor([1, 0] * len(batch))


class FixedBatchLoader(TrainBatchLoader):
    """Yields the same batches in every epoch."""

    def __init__(self, settings, collator):
        super().__init__(TrainBatchSampler(settings, seed=0), collator)
        self.batches = []
        self.wild_set = []

    def load_task_batches(self, rows, sizes, stage, epoch):
        return ([batch, make_labels(batch)] for batch in self.batches)

    def load_wild_batches(self, sizes, stage, epoch):
        return iter(self.wild_set)


class StepRecorder(SupervisedPlugin):
    """Records each step's logits, losses and gradients, and the trainable weights after the update."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def after_backward(self, strategy, **kwargs):
        gradients = {
            name: parameter.grad.clone()
            for name, parameter in strategy.backbone.named_parameters()
            if parameter.grad is not None
        }
        self.steps.append(
            {"logits": strategy.mb_output.detach(), "loss": strategy.loss.item(), "gradients": gradients}
            | {name: term.item() for name, term in strategy.loss_terms.items()}
        )

    def after_update(self, strategy, **kwargs):
        trainable_weights = {
            name: parameter.detach().clone()
            for name, parameter in strategy.backbone.named_parameters()
            if parameter.requires_grad
        }
        self.steps[-1]["weights"] = trainable_weights


class Trainer:
    """Runs the real strategy and plugins on batches that the test supplies."""

    def __init__(self, method, backbone, values=None, plugins=(), device=CPU):
        values = {"epochs": 1, "recompute": False, **(values or {})}
        self.learner, self.regularizers = parse_method(method).build_plugins(values)
        self.backbone, self.recorder = backbone, StepRecorder()
        objective = Matching([], None, backbone, make_settings(values))
        self.batch_loader = FixedBatchLoader(objective.settings, replace(objective.collator, image_size=None))
        self.strategy = Strategy(
            backbone=backbone,
            objective=objective,
            learner=self.learner,
            plugins=[*self.regularizers, *plugins, self.recorder],
            batch_loader=self.batch_loader,
            lr_schedule=LRSchedule(objective.settings),
            device=device,
        )

    def start_stage(self, stage):
        self.strategy.start_stage(stage)
        return self

    def train(self, batches, wild=()):
        """Returns the `StepRecorder` entry of each step."""
        self.batch_loader.batches[:], self.batch_loader.wild_set[:], self.recorder.steps = batches, wild, []
        self.strategy.train(make_train_stream([[Triplet("", "", "")]], self.batch_loader.collator)[0])
        return self.recorder.steps


def write_task_file(path, triplets):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps([[image, {"POS": [positive], "NEG": [negative]}] for image, positive, negative in triplets])
    )


def write_data_directory(directory, image_count=40):
    """Writes the task files of vg-7 and vaw-5, and a wild file, for `image_count` noise images."""
    names = [f"VG_100K/{index}.jpg" for index in range(image_count)]
    (directory / "images/VG_100K").mkdir(parents=True)
    for index, name in enumerate(names):
        pixels = np.random.default_rng(index).integers(256, size=(50, 70, 3), dtype="uint8")
        Image.fromarray(pixels).save(directory / "images" / name)
    concepts = ["state", "action", "size", "material", "color"]
    files = [f"Attribute/{source}/{concept}" for source in ("vg", "vaw") for concept in concepts]
    for file in [*files, "Relation/vg/spatial", "Relation/vg/action"]:
        write_task_file(directory / f"data/{file}.json", [(name, f"Wet {file}.", f"dry {file}") for name in names])
    write_task_file(directory / "zero_shot.json", [(name, f"red {name}", f"blue {name}") for name in names])
    return directory


def read_doc_example(page, language):
    """Returns the first code block in `language` on the docs page `page`."""
    return re.search(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)[1]
