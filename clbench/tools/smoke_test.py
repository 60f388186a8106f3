"""Smoke tests: real runs of a few steps on synthetic images, which show whether a method works on a device."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from avalanche.core import SupervisedPlugin

from clbench.errors import UserError
from clbench.execution.experiment import Experiment
from clbench.planning.method import import_plugin_class
from clbench.planning.plan import make_plan
from clbench.planning.preparation import PreparedRun, RunPreparer
from clbench.planning.request import make_request
from clbench.training.plugin_validation.probes import InterruptionError
from clbench.training.plugins import Learner
from clbench.utils import registry
from clbench.utils.console import stderr_console
from clbench.utils.devices import use_thread_count

#: Two steps on each of two tasks. A higher learning rate would amplify rounding differences.
SMOKE_TEST_SETTINGS = {
    "epochs": 1,
    "max_train": 8,
    "max_eval": 4,
    "batch_size": 4,
    "lr": 1e-4,
    "augment": "paper",
    "workers": 0,
    "threads": 1,
}
#: (benchmark, backbone, tasks). A method runs on the first entry that it is compatible with.
CANDIDATE_SETUPS = (
    ("scenes", "tiny", "state,size"),
    ("shapes", "clbench.tools.speed.random_models:build_small_clip", "state,pattern"),
)


def make_runnable_method(name: str) -> str:
    """Returns the installed method `name`, prefixed with `lora+` if it does not include a learner."""
    is_combination = registry.find_installed_plugins("method")[name].combined_methods
    return name if is_combination or issubclass(import_plugin_class(name), Learner) else f"lora+{name}"


class SmokeTestRunner:
    """Runs smoke tests, and caches their data and models."""

    def __init__(self) -> None:
        self._preparer = RunPreparer(data_directory=None)

    def compute_losses(
        self, method: str, values: Mapping[str, Any], observers: Sequence[SupervisedPlugin] = ()
    ) -> list[float]:
        """Returns each step's loss under the settings `values`, resuming whenever an observer interrupts the run.

        Raises UserError if `method` is compatible with none of CANDIDATE_SETUPS.
        """
        with TemporaryDirectory() as directory, stderr_console.capture():
            run = self._prepare_run(method, values)
            checkpoint_directory = Path(directory, "checkpoints")
            with use_thread_count(run.sampler.settings.threads):
                while True:
                    with suppress(InterruptionError):
                        experiment = Experiment(run, checkpoint_directory, lambda **_: None, observers=observers)
                        return [step["loss"] for step in experiment.execute().losses]

    def _prepare_run(self, method: str, values: Mapping[str, Any]) -> PreparedRun:
        for benchmark, backbone, tasks in CANDIDATE_SETUPS:
            request = {"benchmark": benchmark, "backbone": backbone, "method": method, "out": ""}
            overrides = {**SMOKE_TEST_SETTINGS, "tasks": tasks, **values}
            (run_config,) = make_plan(make_request(request | {"set": overrides}))
            run = self._preparer(run_config)
            if run.compatibility_error is None:
                return run
        raise UserError(run.compatibility_error)


def compute_max_relative_difference(losses: Sequence[float], reference: Sequence[float]) -> float:
    """Returns `max(abs(losses - reference)) / max(abs(reference))`."""
    differences = [abs(loss - reference_loss) for loss, reference_loss in zip(losses, reference, strict=True)]
    if not differences:  # The learner takes no training steps.
        return 0.0
    return max(differences) / max(abs(loss) for loss in reference)
