"""The two forms of distillation that `distill` and `reference-distill` share."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from clbench.errors import RunError
from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.objectives.classification.caption_embeddings import embed_captions_cached

#: "predictions" compares the objective's own logits. "zscl" is `compute_zscl_loss`.
DistillationForm = Literal["predictions", "zscl"]


def find_form_error(form: DistillationForm, backbone: Backbone) -> str | None:
    """Returns an error message if `backbone` does not support `form`, and otherwise None."""
    if form == "zscl" and not backbone.embeds_separately:
        return "form=zscl needs a dual encoder, which embeds images and captions separately. Set form=predictions"
    return None


def compute_soft_cross_entropy(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Returns the batch mean. `logits` and `teacher_logits` have shape (batch, classes)."""
    return F.cross_entropy(logits / temperature, (teacher_logits / temperature).softmax(-1))


@torch.no_grad()
def embed_batch_captions(teacher: Backbone, batch: Batch) -> Tensor:
    """Returns the teacher's embeddings of the batch's tokens, which a plugin may have changed since collation."""
    if batch.has_original_captions:
        return embed_captions_cached(teacher, batch.captions)
    return teacher.text_embeddings(teacher.embed(batch.tokens), batch.mask)


def compute_zscl_loss(
    student: Backbone, encoded: Any, teacher: Backbone, batch: Batch, text_embeddings: Tensor, temperature: float
) -> Tensor:
    """Returns ZSCL's distillation loss. `encoded` is the student's encoding of the images of `batch`.

    Both models' image embeddings are scored against the teacher's `text_embeddings`. The loss is
    `temperature**2` times the sum of the image-to-text and text-to-image soft cross-entropies.
    """
    image_embeddings = student.image_embeddings(encoded)
    if not image_embeddings.requires_grad:
        raise RunError(
            "Distillation with form=zscl has a gradient only for the image encoder, which this method does not train. "
            "Set form=predictions."
        )
    teacher_embeddings = teacher.image_embeddings(teacher.encode_batch(batch))
    with torch.autocast(image_embeddings.device.type, enabled=False):
        logits = teacher.logit_scale * image_embeddings @ text_embeddings.T
        teacher_logits = teacher.logit_scale * teacher_embeddings @ text_embeddings.T
    image_to_text = compute_soft_cross_entropy(logits, teacher_logits, temperature)
    text_to_image = compute_soft_cross_entropy(logits.T, teacher_logits.T, temperature)
    return temperature**2 * (image_to_text + text_to_image)
