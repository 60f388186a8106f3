"""The outputs of a run, before they are saved."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

#: `compute_sample_outputs` of the evaluated models. The key is the number of tasks learned, and the model's task
#: number, which is None unless each task has a separate model.
SampleOutputs = dict[tuple[int, int | None], list[np.ndarray]]


@dataclass
class RunResult:
    """Checkpoints store the first six fields. The others are set when the run ends."""

    #: Each task's `Objective.score`, by the number of tasks learned.
    scores: dict[int, list[np.ndarray]] = field(default_factory=dict)
    eval_seconds: list[float] = field(default_factory=list)
    #: The values of `Plugin.measure`, by name and then by the number of tasks learned.
    measurements: dict[str, dict[int, float]] = field(default_factory=dict)
    #: The device and the library versions of each process that executed part of the run.
    environments: list[dict[str, str]] = field(default_factory=list)
    #: The state of the final evaluated model that `Learner.final_weights` omits. `weights` includes it.
    undeclared_state: dict[str, Tensor] = field(default_factory=dict)
    sample_outputs: SampleOutputs = field(default_factory=dict)

    losses: list[dict[str, float]] = field(default_factory=list)
    train_seconds: list[float] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    #: With `keep_weights=all`, the files that hold the weights after each task but the last.
    intermediate_weight_files: list[Path] = field(default_factory=list)
    #: In the last stage.
    trainable_parameter_count: int = 0
