"""Elastic Weight Consolidation: penalizes changes to weights that earlier tasks' predictions depend on.

Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", PNAS 2017. The term is Avalanche's.

    term = weight * sum over earlier tasks k of sum(F_k * (w - w_k)^2)
    F_k = mean over task k's samples of E_{y ~ model}[(d log p(y) / d w)^2]

F is the diagonal of the Fisher information.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from avalanche.training.plugins import EWCPlugin
from avalanche.training.utils import copy_params_dict, zerolike_params_dict
from torch import Tensor

from clbench.settings import NonNegative
from clbench.training.context import TrainingContext
from clbench.training.sampler import get_chunk_sizes


@dataclass
class Ewc(EWCPlugin):
    weight: NonNegative = 1000.0
    #: Avalanche's F squares the mean gradient of whole batches, which shrinks as batches grow and as a task is learned.
    form: Literal["paper", "avalanche"] = "paper"

    search_space = {"weight": (10.0, 100.0, 1000.0, 10000.0, 100000.0)}

    def __post_init__(self) -> None:
        super().__init__(self.weight)

    def before_backward(self, strategy: TrainingContext, **kwargs: Any) -> None:
        """Adds Avalanche's penalty. Its own hook starts from a CPU tensor, which forces a device sync."""
        if strategy.stage == 0:
            return
        penalty = torch.zeros((), device=strategy.device)
        for task in range(strategy.stage):
            for name, value in strategy.model.named_parameters():
                if name in self.saved_params[task]:
                    delta = value - self.saved_params[task][name].expand(value.shape)
                    penalty += (self.importances[task][name].expand(value.shape) * delta.pow(2)).sum()
        strategy.loss += self.weight * penalty

    def after_training_exp(self, strategy: TrainingContext, **kwargs: Any) -> None:
        if self.form == "avalanche":
            super().after_training_exp(strategy, **kwargs)
            return
        self.importances[strategy.stage] = _estimate_fisher_information(strategy)
        self.saved_params[strategy.stage] = copy_params_dict(strategy.model)


def _estimate_fisher_information(strategy: TrainingContext) -> dict[str, Any]:
    """Returns an unbiased estimate of F for each trainable parameter, with one backward pass per batch.

    The samples' random logit gradients are independent with zero mean, so the square of their summed parameter
    gradient equals, in expectation, the sum of their squared gradients.
    """
    model, dataset = strategy.model.eval(), strategy.experience.dataset
    names, parameters = zip(*model.named_parameters(), strict=True)
    fisher = zerolike_params_dict(model)
    prediction_count = 0
    sizes = get_chunk_sizes(len(dataset), strategy.train_mb_size)
    for batch, _ in strategy.batch_loader.load_task_batches(dataset, sizes, strategy.stage, strategy.train_epochs):
        logits = model(batch.to(strategy.device).augment()).float()
        logit_gradients = sample_logit_gradients(logits.detach().softmax(dim=1))
        gradients = torch.autograd.grad(logits, parameters, logit_gradients, materialize_grads=True)
        for name, gradient in zip(names, gradients, strict=True):
            fisher[name].data += gradient.square()
        prediction_count += len(logits)
    for importance in fisher.values():
        importance.data /= prediction_count
    model.train()
    return fisher


def sample_logit_gradients(probabilities: Tensor) -> Tensor:
    """Samples a vector with covariance `diag(p) - p p^T` for each row p of `probabilities`, (batch, classes).

    That is the covariance of d log p(y) / d logits for y ~ p. Sampling y itself would almost always give a zero
    gradient for a confident model.
    """
    noise = torch.randn(probabilities.shape).to(probabilities.device) * probabilities.sqrt()
    return noise - probabilities * noise.sum(dim=1, keepdim=True)
