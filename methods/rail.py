"""RAIL: kernel ridge regression on frozen image embeddings, fused with the zero-shot prediction.

Xu et al. 2024, "Advancing Cross-domain Discriminability in Continual Learning of Vision-Language Models", dual form.

    regression(x) = K(x, X) (K(X, X) + ridge * I)^-1 Y,  where K(a, b) = exp(-gamma * |a - b|^2)

X holds the embeddings of all training images so far, and Y their one-hot labels. If the zero-shot prediction is a
learned class, the score is (1 - fusion) * softmax + fusion * regression, and otherwise the softmax alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from clbench.models.backbone import Backbone
from clbench.objectives.classification.classifier import Rescorer
from clbench.objectives.classification.objective import Classification
from clbench.settings import Fraction, Positive
from clbench.training.context import TrainingContext
from clbench.training.plugins import Learner
from clbench.utils.devices import autocast

ZERO_SHOT_SCALE = 100


@dataclass
class Rail(Learner):
    gamma: Positive = 0.1
    ridge: Positive = 0.001
    fusion: Fraction = 0.8

    objectives = ("classification",)
    objectives_reason = "it regresses onto classes, which triplets do not have"
    takes_steps = False
    stores_data = True
    search_space = {"gamma": (0.01, 0.1, 1.0), "ridge": (0.0001, 0.001, 0.01)}

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        return None if backbone.embeds_separately else "it needs a dual encoder, such as CLIP or SigLIP"

    def estimate_host_memory(self, stage_sizes: Sequence[int]) -> int:
        """`compute_rbf_kernel` holds three float64 (N, N) matrices at once, for N training images."""
        return 3 * torch.float64.itemsize * sum(stage_sizes) ** 2

    def build(self, stage: int) -> None:
        if stage == 0:
            self.backbone.add_module("rescorer", KernelRidge(self.gamma, self.fusion))
            self.embeddings: list[Tensor] = []
            self.labels: list[int] = []

    @torch.no_grad()
    def after_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        objective = cast(Classification, strategy.objective)
        samples = objective.tasks[strategy.stage].train
        with autocast(strategy.device, strategy.settings.precision):
            for batch in objective.load_image_batches(samples, strategy.batch_loader.data_loader):
                encoded = self.backbone.eval().encode_batch(batch.to(strategy.device))
                self.embeddings.append(self.backbone.image_embeddings(encoded))
        self.labels += [objective.class_id_by_name[sample.task, sample.label] for sample in samples]

        # The system is ill-conditioned, so it is solved in float64, and on the CPU since some GPUs lack float64.
        embeddings = torch.cat(self.embeddings).cpu().double()
        learned_class_count = sum(len(classes.names) for classes in objective.classes[: strategy.stage + 1])
        targets = F.one_hot(torch.tensor(self.labels), learned_class_count).double()
        kernel_matrix = compute_rbf_kernel(embeddings, embeddings, self.gamma)
        kernel_matrix.diagonal().add_(self.ridge)
        self.coefficients = torch.linalg.solve(kernel_matrix, targets).float()

    def snapshot(self) -> Backbone:
        model = super().snapshot()
        for name, value in self.final_weights().items():
            setattr(model.rescorer, name.removeprefix("rescorer."), value)
        return model

    def final_weights(self) -> dict[str, Tensor]:
        return {"rescorer.embeddings": torch.cat(self.embeddings), "rescorer.coefficients": self.coefficients}


class KernelRidge(Rescorer):
    #: (training images, embedding_dim) and (training images, learned classes). Learned classes have the lowest ids.
    embeddings: Tensor
    coefficients: Tensor

    def __init__(self, gamma: float, fusion: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.fusion = fusion
        self.register_buffer("embeddings", torch.empty(0, 0))
        self.register_buffer("coefficients", torch.empty(0, 0))

    def forward(self, embeddings: Tensor, cosines: Tensor, class_ids: Tensor) -> Tensor:
        zero_shot = (ZERO_SHOT_SCALE * cosines).softmax(-1)
        is_learned = class_ids < self.coefficients.shape[1]
        similarities = compute_rbf_kernel(embeddings.cpu().double(), self.embeddings.cpu().double(), self.gamma)
        learned_scores = (similarities @ self.coefficients.cpu().double()).to(cosines)
        regression = torch.zeros_like(zero_shot)
        regression[:, is_learned] = learned_scores[:, class_ids[is_learned]]
        fused = (1 - self.fusion) * zero_shot + self.fusion * regression
        predicts_learned = is_learned[zero_shot.argmax(-1)]
        return torch.where(predicts_learned[:, None], fused, zero_shot)


def compute_rbf_kernel(first: Tensor, second: Tensor, gamma: float) -> Tensor:
    """Returns the (m, n) kernel matrix of L2-normalized embeddings, (m, embedding_dim) and (n, embedding_dim)."""
    squared_distances = 2 - 2 * first @ second.T
    return (-gamma * squared_distances).exp()
