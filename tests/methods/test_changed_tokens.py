"""A distillation term follows a plugin's changes to a batch's tokens, or raises an error."""

from dataclasses import replace

import pytest
import torch
from avalanche.core import SupervisedPlugin

from clbench.errors import RunError
from clbench.execution.experiment import Experiment
from clbench.models.inputs import Batch
from clbench.planning.plan import make_plan
from clbench.planning.preparation import RunPreparer
from clbench.planning.request import make_request
from hf_models import write_model

SETTINGS = {"epochs": 1, "max_train": 4, "max_eval": 1, "batch_size": 4, "tasks": "state,pattern", "workers": 0}


class BatchEditor(SupervisedPlugin):
    """Applies `edit` to the task batch, or to the wild batch."""

    def __init__(self, edit, edits_wild):
        super().__init__()
        self.edit = edit
        self.edits_wild = edits_wild

    def before_training_iteration(self, strategy, **kwargs):
        if not self.edits_wild:
            strategy.mbatch[0] = self.edit(strategy, strategy.mb_x)
        elif strategy.stage > 0:
            strategy.wild = self.edit(strategy, strategy.wild)


def make_other_captions(batch):
    return ["z" * (index + 1) for index in range(len(batch.captions))]


def collate_other_captions(strategy, batch):
    return replace(strategy.batch_loader.collator, augment="none").collate_with_shared_captions(
        batch.rows, make_other_captions(batch)
    )


def replace_tokens(strategy, batch):
    tokens, mask = strategy.backbone.tokenizer([make_other_captions(batch)])
    return replace(batch, tokens=tokens, mask=mask)


def edit_tokens_in_place(strategy, batch):
    batch.tokens[..., 1] = 7
    return batch


def copy_batch(strategy, batch):
    return Batch(batch.images, batch.tokens.clone(), batch.mask.clone(), shares_captions=True)


@pytest.fixture(scope="module")
def compute_term(tmp_path_factory):
    backbone = str(write_model("clip", tmp_path_factory.mktemp("models") / "clip"))
    preparer = RunPreparer(data_directory=None)

    def compute_term(name, form, edit=None):
        """Returns the term of the regularizer `name` in the last step."""
        settings = SETTINGS | {"device": "cpu", "augment": "none", f"{name}.form": form}
        request = {"benchmark": "shapes", "backbone": backbone, "method": f"lora+{name}", "set": settings, "out": ""}
        (run_config,) = make_plan(make_request(request))
        observers = [] if edit is None else [BatchEditor(edit, edits_wild=name == "reference-distill")]
        checkpoints = tmp_path_factory.mktemp("checkpoints")
        return (
            Experiment(preparer(run_config), checkpoints, lambda **_: None, observers=observers)
            .execute()
            .losses[-1][name]
        )

    return compute_term


@pytest.mark.parametrize("form", ["zscl", "predictions"])
def test_distill_follows_changed_tokens(form, compute_term):
    expected = compute_term("distill", form, collate_other_captions)
    torch.testing.assert_close(compute_term("distill", form, replace_tokens), expected, rtol=1e-5, atol=0)
    original = compute_term("distill", form)
    assert original != pytest.approx(expected, rel=1e-4)
    assert original != pytest.approx(compute_term("distill", form, edit_tokens_in_place), rel=1e-4)


@pytest.mark.parametrize("edit", [replace_tokens, edit_tokens_in_place])
def test_reference_distill_in_form_zscl_rejects_changed_tokens(edit, compute_term):
    with pytest.raises(RunError, match=r"reference-distill\.form=predictions"):
        compute_term("reference-distill", "zscl", edit)


def test_reference_distill_in_form_zscl_accepts_a_copy_of_the_tokens(compute_term):
    expected = compute_term("reference-distill", "zscl")
    assert compute_term("reference-distill", "zscl", copy_batch) == pytest.approx(expected, rel=1e-5)
