"""Distills the pre-trained model on wild data, on every task.

Zheng et al. 2023, "Preventing Zero-Shot Transfer Degradation in Continual Learning of Vision-Language Models" (ZSCL).

    weight * T^2 * cross_entropy(wild logits / T, softmax(pre-trained model's wild logits / T))

The form "zscl" is the authors' own term, which scores the wild images against all the wild captions.
"""

from dataclasses import dataclass

from torch import Tensor

from clbench.errors import RunError
from clbench.models.backbone import Backbone
from clbench.objectives.classification.caption_embeddings import embed_captions_cached
from clbench.settings import NonNegative, Positive
from clbench.training.context import TrainingContext
from clbench.training.plugins import Learner, Regulariser, frozen_copy

from ._distillation import DistillationForm, compute_soft_cross_entropy, compute_zscl_loss, find_form_error


@dataclass
class ReferenceDistill(Regulariser):
    weight: NonNegative = 1.0
    temperature: Positive = 2.0
    form: DistillationForm = "predictions"

    uses_wild = True
    rebuilt = ("reference",)
    search_space = {"weight": (0.25, 0.5, 1.0, 2.0, 4.0)}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        if backbone.pretrained_head() is None:
            return "this backbone has no pre-trained matching head, so the teacher's predictions would be random"
        return find_form_error(self.form, backbone)

    def prepare(self, strategy: TrainingContext) -> None:
        reference = frozen_copy(strategy.backbone)
        reference.add_module("head", reference.pretrained_head())
        self.reference = strategy.prepare_teacher(reference.requires_grad_(False))

    def loss(self, strategy: TrainingContext) -> Tensor:
        wild = strategy.wild
        if self.form == "zscl":
            if not strategy.has_original_wild_tokens():
                raise RunError(
                    "A plugin changed the tokens of strategy.wild, but reference-distill.form=zscl reads all the wild "
                    "captions rather than the batch's tokens. Set reference-distill.form=predictions."
                )
            student = strategy.backbone
            encoded = student.encode_batch(wild)
            texts = embed_captions_cached(
                self.reference, strategy.batch_loader.sampler.get_wild_captions(strategy.stage)
            )
            return self.weight * compute_zscl_loss(student, encoded, self.reference, wild, texts, self.temperature)
        logits = strategy.wild_logits()
        target = strategy.objective.teacher_logits(self.reference, wild)
        return self.weight * self.temperature**2 * compute_soft_cross_entropy(logits, target, self.temperature)
