"""The plugin base classes. A subclass is a dataclass whose fields are its options."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn

from clbench.data.benchmark import Sample
from clbench.models.adapters.lora import merge_and_unload
from clbench.models.backbone import Backbone
from clbench.models.copying import copy_model
from clbench.settings import Settings
from clbench.training.context import TrainingContext
from clbench.training.distances import SquaredDistance
from clbench.training.optimizers import make_optimizer
from clbench.utils import registry


class Plugin(SupervisedPlugin):
    """The base class of every part of a method. A plain Avalanche plugin gets these defaults."""

    #: Whether it stores training data of earlier tasks. Reports flag such methods.
    stores_data: ClassVar[bool] = False
    #: The names of the objectives that it supports, or None for all.
    objectives: ClassVar[tuple[str, ...] | None] = None
    #: Why it supports no other objective, for the error message.
    objectives_reason: ClassVar[str] = ""
    #: The attributes that checkpoints omit, because `build`, `prepare` or a hook recreates them.
    rebuilt: ClassVar[tuple[str, ...]] = ()
    #: The option values that a protocol sets, by protocol name and then by option name.
    protocol_options: ClassVar[dict[str, dict[str, Any]]] = {}
    #: The values that `clbench tune` tries, by option name.
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {}
    #: The options that are output paths, which the run id excludes.
    outputs: ClassVar[tuple[str, ...]] = ()

    def refusal(self, learner: "Learner", backbone: Backbone) -> str | None:
        """Returns why it is incompatible with `learner` or `backbone`, or None if it is compatible."""
        return None

    def needs_boundaries(self, learner: "Learner") -> bool:
        """Returns whether it needs task boundaries, which the setting `blend` removes."""
        hooks = ("before_training_exp", "after_training_exp")
        return any(getattr(type(self), hook) is not getattr(SupervisedPlugin, hook) for hook in hooks)

    def estimate_host_memory(self, stage_sizes: Sequence[int]) -> int:
        """Returns the peak bytes that it allocates on the CPU. `stage_sizes` counts each stage's training samples."""
        return 0

    def measure(self, strategy: TrainingContext) -> dict[str, float]:
        """Returns metrics to record, by name. It is called under `torch.no_grad` after each task's evaluation."""
        return {}


class Learner(Plugin):
    """Defines which parameters are trained and which weights are evaluated."""

    #: Whether it trains all weights, and so defaults to the learning rate for full fine-tuning.
    trains_everything: ClassVar[bool] = False
    #: Whether every task continues from the previous one. Otherwise it is an upper bound, evaluated only at the end.
    is_sequential: ClassVar[bool] = True
    #: Whether it evaluates an average of weights.
    evaluates_average: ClassVar[bool] = False
    #: Whether it reinitializes its parameters for every task, which precludes a penalty toward their earlier values.
    restarts_parameters: ClassVar[bool] = False
    #: Whether it works without task boundaries. It is not inherited, since a subclass may do more at a boundary.
    is_boundary_free: ClassVar[bool] = False
    #: Whether it takes gradient steps. Otherwise it fits its model in `after_training_exp`.
    takes_steps: ClassVar[bool] = True
    #: The settings whose defaults it overrides.
    default_settings: ClassVar[dict[str, Any]] = {}
    rebuilt: ClassVar[tuple[str, ...]] = ("backbone",)

    #: The model in training, which is set before the first call to `build`.
    backbone: Backbone

    @abstractmethod
    def build(self, stage: int) -> None:
        """Adds or unfreezes the parameters to train, before any of the stage's hooks fire. `stage` counts from 0."""

    def loss(self, strategy: TrainingContext) -> Tensor | None:
        """Returns an auxiliary loss term for this step, or None."""
        return None

    def make_optimizer(self, parameters: Iterable[nn.Parameter], settings: Settings, rate: float) -> Any:
        """Returns a stage's optimizer. `rate` is the peak learning rate. The LR schedule skips a custom optimizer."""
        return make_optimizer(parameters, settings, rate)

    def stages(self, tasks: list[list[Sample]]) -> list[list[Sample]]:
        """Takes the training samples of each task, and returns those of each stage."""
        return tasks

    def snapshot(self) -> Backbone:
        """Returns a frozen copy of the current model, for evaluation and as a teacher."""
        return frozen_copy(self.backbone)

    def evaluated(self, tasks: int) -> Iterator[tuple[Backbone, list[int]]]:
        """Yields every model to evaluate with the indices of its tasks. `tasks` is the number of tasks."""
        yield self.snapshot(), list(range(tasks))

    def teacher(self, previous: Backbone) -> Backbone:
        """Returns `antidote`'s teacher for the next epoch. `previous` is the model at the end of the previous task."""
        return previous

    def final_weights(self) -> dict[str, Tensor]:
        """Returns the trained weights to save. Any other state of the evaluated model is saved in addition.

        A key is the name of one of these:

        - a parameter or buffer of the model that `build` creates;
        - a LoRA factor with a prefix from `by_task`, if the tasks' LoRAs are summed;
        - a linear layer, for a delta that is added to its weight.
        """
        return trainable_weights(self.backbone)

    def needs_boundaries(self, learner: "Learner") -> bool:
        return not vars(type(self)).get("is_boundary_free")

    def train_new_head(self, train: bool) -> None:
        """Sets `requires_grad` of a randomly initialized head to `train`. A pre-trained head stays frozen."""
        self.backbone.head.requires_grad_(train and self.backbone.head_is_new)


class Regulariser(Plugin):
    """Adds a loss term, which `losses.csv` lists under the plugin's name."""

    #: Whether it reads `strategy.wild`.
    uses_wild: ClassVar[bool] = False
    #: Which earlier models it reads from `strategy.earlier`. Unless "none", it is active from the second task on.
    needs_earlier: ClassVar[Literal["none", "last", "all"]] = "none"
    #: Whether an epoch ends when the wild set is exhausted, if that is smaller than the task.
    ends_epoch = False
    #: The attributes, created in `prepare`, that hold modules or parameters for the optimizer to train.
    owned: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def loss(self, strategy: TrainingContext) -> Tensor | None:
        """Returns the weighted loss term for this step, or None."""

    def prepare(self, strategy: TrainingContext) -> None:
        """Runs once before training, while `strategy.backbone` is still the pre-trained model."""

    def acts_on(self, stage: int) -> bool:
        """Returns whether `loss` is called in `stage`."""
        return stage > 0 or self.needs_earlier == "none"

    def refusal(self, learner: Learner, backbone: Backbone) -> str | None:
        if self.needs_earlier != "none" and not learner.is_sequential:
            return "it needs the model of an earlier task, and this learner does not learn tasks sequentially"
        return None

    def needs_boundaries(self, learner: Learner) -> bool:
        return self.needs_earlier != "none" or super().needs_boundaries(learner)


def get_plugin_name(plugin_class: type) -> str:
    """Returns the plugin's installed name, or else its class name."""
    return registry.find_installed_name(plugin_class.__module__, plugin_class.__name__) or plugin_class.__name__


def trainable_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns detached copies of the trainable parameters, by name."""
    return {name: value.detach().clone() for name, value in model.named_parameters() if value.requires_grad}


def squared_distance(model: nn.Module, weights: Mapping[str, Tensor]) -> Tensor:
    """Returns the squared L2 distance between the trainable parameters of `model` and the same-named `weights`."""
    parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
    return SquaredDistance.apply([weights[name] for name in parameters], *parameters.values())


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copies `weights` into the same-named parameters of `model`."""
    for name, value in weights.items():
        model.get_parameter(name).copy_(value)


def frozen_copy(
    model: Backbone, weights: Mapping[str, Tensor] | None = None, differences: dict[str, Tensor] | None = None
) -> Backbone:
    """Returns a frozen copy with `weights` loaded, and with its LoRA, or else the deltas `differences`, merged."""
    frozen = copy_model(model)
    frozen.gradient_checkpointing = False
    load_weights(frozen, weights or {})
    merge_and_unload(frozen, differences)
    return frozen.requires_grad_(False).eval()


def by_task(weights: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Merges the tasks' weights into one dict, with the key prefixes `task1/`, `task2/` and so on."""
    return {f"task{number}/{name}": value for number, task in enumerate(weights, 1) for name, value in task.items()}
