"""Prints the step time and GPU utilization of a real run: BLIP at the paper's size, on synthetic JPEG files.

python scripts/gpu_busy.py [METHOD [SETTING=VALUE ...]]
"""

import subprocess
import sys
import threading
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from clbench.execution.experiment import run_experiment
from clbench.planning.plan import make_plan
from clbench.planning.preparation import prepare_runs
from clbench.planning.request import make_request
from clbench.tools.speed.random_models import build_paper_size_blip

ROWS_PER_TASK = 3500
IMAGE_COUNT = 200
EPOCHS = 3


def load(settings):
    return build_paper_size_blip()


def write_table(directory):
    """Writes two tasks. As in real data, most captions are short, and the padded length varies."""
    for index in range(IMAGE_COUNT):
        bands = [Image.effect_noise((200, 150), 64).resize((800, 600)) for _ in "RGB"]
        Image.merge("RGB", bands).save(directory / f"{index}.jpg")
    lines = ["task,image,positive,negative"]
    for row, length in enumerate(np.random.default_rng(0).geometric(0.6, 2 * ROWS_PER_TASK).clip(max=8)):
        prefix = "a " * length
        lines.append(f"task{row // ROWS_PER_TASK},{row % IMAGE_COUNT}.jpg,{prefix}b,{prefix}c")
    (directory / "tasks.csv").write_text("\n".join(lines))
    return directory / "tasks.csv"


class UtilizationMonitor:
    """Samples GPU utilization per reported activity. As a plugin, it would disable the teachers' weight cast cache."""

    def __init__(self):
        self.activity = "starting"
        self.samples = {}
        query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
        uuid = torch.cuda.get_device_properties(0).uuid
        self.process = subprocess.Popen([*query, f"--id=GPU-{uuid}"], stdout=subprocess.PIPE)
        threading.Thread(target=self._read_samples, daemon=True).start()

    def set_activity(self, activity, **progress):
        self.activity = activity

    def _read_samples(self):
        for line in self.process.stdout:
            self.samples.setdefault(self.activity, []).append(int(line))


def main(method="zaf", *settings):
    values = {"epochs": EPOCHS, "augment": "paper", "max_eval": 112} | dict(setting.split("=") for setting in settings)
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        request = {"benchmark": write_table(directory), "backbone": __file__, "method": method, "set": values}
        (run,) = prepare_runs(make_plan(make_request(request | {"out": directory / "out"})), None)
        monitor = UtilizationMonitor()
        try:
            result = run_experiment(run, directory / "checkpoints", directory / "logs", monitor.set_activity)
        finally:
            monitor.process.terminate()
    for activity, samples in monitor.samples.items():
        print(f"{activity}: {mean(samples):.0f}% GPU utilization over {len(samples) / 5:.1f} s.")
    for task, (seconds, steps) in enumerate(zip(result.train_seconds, run.stage_step_counts, strict=True), start=1):
        print(f"Task {task} took {1e3 * seconds / steps:.0f} ms per step over {steps} steps, including its setup.")


if __name__ == "__main__":
    main(*sys.argv[1:])
