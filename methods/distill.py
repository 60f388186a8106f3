"""Distills the previous task's model on the current batch.

Li and Hoiem 2016, "Learning without Forgetting".

    weight * cross_entropy(logits / T, softmax(teacher's logits / T))

The form "zscl" is the LwF of ZSCL's code: it uses ZSCL's loss, and also applies to the first task.
"""

from dataclasses import dataclass

from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.settings import NonNegative, Positive
from clbench.training.context import TrainingContext
from clbench.training.plugins import Learner, Regulariser, frozen_copy

from ._distillation import (
    DistillationForm,
    compute_soft_cross_entropy,
    compute_zscl_loss,
    embed_batch_captions,
    find_form_error,
)


@dataclass
class Distill(Regulariser):
    weight: NonNegative = 1.0
    temperature: Positive = 2.0
    form: DistillationForm = "predictions"

    needs_earlier = "last"
    rebuilt = ("pretrained",)
    search_space = {"weight": (0.25, 0.5, 1.0, 2.0, 4.0)}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        return super().refusal(learner, backbone) or find_form_error(self.form, backbone)

    def acts_on(self, stage: int) -> bool:
        return stage > 0 or self.form == "zscl"

    def prepare(self, strategy: TrainingContext) -> None:
        if self.acts_on(0):
            self.pretrained = strategy.prepare_teacher(frozen_copy(strategy.backbone))

    def loss(self, strategy: TrainingContext) -> Tensor:
        teacher = strategy.earlier[-1] if strategy.earlier else self.pretrained
        batch = strategy.mb_x
        if self.form == "zscl":
            student = strategy.backbone
            text_embeddings = embed_batch_captions(teacher, batch)
            term = compute_zscl_loss(student, strategy.encoded, teacher, batch, text_embeddings, self.temperature)
        else:
            teacher_logits = strategy.objective.teacher_logits(teacher, batch)
            term = compute_soft_cross_entropy(strategy.mb_output, teacher_logits, self.temperature)
        return self.weight * term
