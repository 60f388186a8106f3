"""Times the commands on inputs of several sizes, each in a separate process. Imports are timed separately.

The rows of `clbench.run` and `clbench.tune` include the imports of their server process.

python scripts/scaling.py OUT.csv [GROUP ...]

Each GROUP, such as `report` or `inspect`, selects a group of cases. `siglip` downloads that model.
"""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import pandas as pd
from PIL import Image

import clbench
from clbench import cli, paper
from clbench.data.sources.synthetic_scenes import SHAPES
from resource_usage import get_cpu_seconds, get_peak_gigabytes

# The simulated run directories come from the test helpers.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "helpers"))
import simulation

RUN_MODULES = ["clbench.execution.runner", "clbench.backbones.tiny"]
PRELOADED_MODULES = [*RUN_MODULES, "clbench.reports.report", "clbench.tools.inspection"]
WORDS = ["red", "wet", "old", "tall", "cat", "dog", "on", "under", "table", "road"]
SIGLIP = "google/siglip2-base-patch16-224"
COLUMNS = ["command", "input", "cpu_seconds", "peak_gb"]


def write_images(directory, count):
    """Writes `count` distinct images of smooth noise, named by index."""
    for index in range(count):
        path = directory / f"{index}.jpg"
        if not path.exists():
            pixels = np.random.default_rng(index).integers(256, size=(12, 16, 3), dtype="uint8")
            Image.fromarray(pixels).resize((320, 240)).save(path)


def write_table(directory, tasks, rows, words, images):
    """Writes a table of random triplets and its images, and returns the table's path."""
    write_images(directory, images)
    rng = np.random.default_rng(0)
    captions = [" ".join(sampled_words) for sampled_words in rng.choice(WORDS, (2 * tasks * rows, words))]
    table = {
        "task": np.repeat(range(tasks), rows),
        "image": [f"{index}.jpg" for index in rng.integers(images, size=tasks * rows)],
        "positive": captions[::2],
        "negative": captions[1::2],
    }
    path = directory / f"{tasks}x{rows}x{words}.csv"
    pd.DataFrame(table).to_csv(path, index=False)
    return path


def write_runs(directory, run_count, tasks):
    """Writes `run_count` simulated runs, with ten methods per seed, and returns `directory`."""
    names = [f"t{task}" for task in range(tasks)]
    for index in range(run_count):
        seed, method = divmod(index, 10)
        simulation.write_run(directory, paper.METHODS[method], seed, task_names=names)
    return directory


def run_cli(*arguments):
    """Runs a command in this process."""
    status = cli.main(list(map(str, arguments)))
    if status:
        raise RuntimeError(f"clbench {arguments[0]} exited with status {status}.")


def generate_run_cases(directory):
    """Like every generator in CASES, yields (command name, input description, function to time)."""
    for tasks, rows, words in [(5, 100, 3), (5, 1000, 3), (5, 100, 40), (20, 100, 3)]:
        table = write_table(directory, tasks, rows, words, images=500)
        options = ["--benchmark", table, "--backbone", "tiny", "--method", "zaf", "--set", "epochs=2"]
        job = partial(run_cli, "run", *options, "--out", table.with_suffix(""))
        yield "run", f"{tasks} tasks of {rows} rows, {words} words", job
    arguments = {"benchmark": directory / "5x100x3.csv", "backbone": "tiny", "method": "zaf", "set": {"epochs": 2}}
    yield "clbench.run", "5 tasks of 100 rows, 3 words", partial(clbench.run, **arguments, out=directory / "python")


def generate_tune_cases(directory):
    for rows, methods, trials in [(100, 1, 3), (100, 1, 30), (100, 3, 10), (1000, 1, 3)]:
        table = write_table(directory, tasks=5, rows=rows, words=3, images=500)
        options = ["--benchmark", table, "--backbone", "tiny", "--set", "epochs=1", "--trials", trials]
        options += ["--method", *["lora", "layered-lora", "ema-lora"][:methods]]
        job = partial(run_cli, "tune", *options, "--out", directory / f"tuned{rows}x{methods}x{trials}")
        yield "tune", f"{methods} x {trials} trials on 5 tasks of {rows} rows", job
    arguments = {"benchmark": directory / "5x100x3.csv", "backbone": "tiny", "method": "lora", "set": {"epochs": 1}}
    job = partial(clbench.tune, **arguments, trials=3, out=directory / "python-tuned")
    yield "clbench.tune", "1 x 3 trials on 5 tasks of 100 rows", job


def write_class_table(directory, classes, images_per_class):
    """Writes a table of two tasks with labeled noise, of which half is for testing, and returns its path."""
    count = 2 * classes * images_per_class
    write_images(directory, count)
    indices = np.arange(count)
    # The classes' names are made of words that `tiny` knows, so that no two become the same tokens.
    names = [" ".join(words) for words in islice(product(SHAPES, repeat=5), classes)]
    table = {
        "task": indices // (count // 2),
        "image": [f"{index}.jpg" for index in indices],
        "label": [names[index // images_per_class % classes] for index in indices],
        "split": np.where(indices % 2, "test", "train"),
    }
    path = directory / f"classes{classes}x{images_per_class}.csv"
    pd.DataFrame(table).to_csv(path, index=False)
    return path


def generate_table_cases(directory, backbone, method, sizes, settings):
    """Yields a CLI run for each entry of `sizes`, and a Python API run for the first."""
    for classes, images_per_class in sizes:
        table = write_class_table(directory, classes, images_per_class)
        options = ["--benchmark", table, "--backbone", backbone, "--method", method]
        options += ["--set", *(f"{key}={value}" for key, value in settings.items())]
        description = f"{method} on {backbone}, 2 tasks of {classes} classes of {images_per_class} images"
        yield "run", description, partial(run_cli, "run", *options, "--out", mkdtemp(dir=directory))
        if (classes, images_per_class) == sizes[0]:
            arguments = {"benchmark": table, "backbone": backbone, "method": method, "set": settings}
            yield "clbench.run", description, partial(clbench.run, **arguments, out=mkdtemp(dir=directory))


def generate_classification_cases(directory):
    yield from generate_table_cases(directory, "tiny", "zaf", [(10, 20), (10, 200), (100, 2)], {"epochs": 1})
    for method in ("l2p", "dualprompt", "coda-prompt", "coop", "lora+derpp", "lora+l2"):
        yield from generate_table_cases(directory, "tiny", method, [(10, 20), (10, 200)], {"epochs": 1})


def generate_siglip_cases(directory):
    """The embedding cache is cold for the first case of each size, and warm for the later ones."""
    for method, options in {"rail": {}, "coop": {}, "lora": {"lora.towers": "text"}}.items():
        yield from generate_table_cases(directory, SIGLIP, method, [(2, 4), (2, 40)], {"epochs": 1, **options})
    yield from generate_table_cases(directory, SIGLIP, "l2p", [(2, 2)], {"epochs": 1})


def generate_data_cases(directory):
    for tasks, rows, words, images in [(7, 9000, 3, 1000), (7, 90000, 3, 10000), (20, 3150, 40, 1000)]:
        table = write_table(directory, tasks, rows, words, images)
        description = f"{tasks * rows:,} rows, {words} words, {images:,} images"
        yield "data check", description, partial(run_cli, "data", "check", "--benchmark", table)


def generate_report_cases(directory):
    for runs, tasks in [(10, 7), (100, 7), (1000, 7), (100, 20)]:
        inputs = write_runs(directory / f"{runs}x{tasks}", runs, tasks)
        job = partial(run_cli, "report", inputs, "--baseline", "lora", "--out", directory / f"report{runs}x{tasks}")
        yield "report", f"{runs:,} runs of {tasks} tasks", job
    yield "clbench.status", "1,000 runs of 7 tasks", partial(clbench.status, directory / "1000x7")


def generate_inspect_cases(directory):
    """The simulated runs name their images by index, as the tables do, so the page includes the images."""
    tasks, default_count = 5, simulation.SAMPLES_PER_TASK
    for rows in (1000, 10_000, 100_000):
        simulation.SAMPLES_PER_TASK = rows // tasks
        table = write_table(directory, tasks, rows=100, words=3, images=simulation.SAMPLES_PER_TASK // 2)
        references = {"benchmark": str(table), "backbone": "tiny", "method": "lora"}
        run = simulation.write_run(directory / f"inspected{rows}", task_names=list("abcde"), references=references)
        simulation.SAMPLES_PER_TASK = default_count
        job = partial(run_cli, "inspect", run, "--out", directory / f"inspection{rows}")
        yield "inspect", f"{rows:,} test rows in {tasks} tasks", job


CASES = {
    "run": generate_run_cases,
    "tune": generate_tune_cases,
    "classify": generate_classification_cases,
    "siglip": generate_siglip_cases,
    "data": generate_data_cases,
    "report": generate_report_cases,
    "inspect": generate_inspect_cases,
}


def measure_job(job):
    """Returns a job's CPU seconds, and the peak memory of its largest process in gigabytes."""
    start = get_cpu_seconds()
    with Path(os.devnull).open("w") as devnull, redirect_stdout(devnull):
        job()
    seconds = get_cpu_seconds() - start
    # The server of the Python API is still running, so its memory is not among that of the exited children.
    has_server = job.func in (clbench.run, clbench.tune)
    return seconds, None if has_server else get_peak_gigabytes()


def time_python_process(*arguments):
    """Returns the CPU seconds of a new Python process with these arguments."""
    start_times = os.times()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    end_times = os.times()
    return end_times.children_user + end_times.children_system - start_times.children_user - start_times.children_system


def measure_startup(directory):
    """Returns the result rows of the commands that import no torch, and of a run's imports."""
    matrix = directory / "matrix.csv"
    matrix.write_text("90,\n70,80\n")
    rows = []
    for command in (["--help"], ["list"], ["metrics", matrix]):
        rows.append((command[0], "with its imports", time_python_process("-m", "clbench", *command), None))
    rows.append(("imports of run", "", time_python_process("-c", f"import {', '.join(RUN_MODULES)}"), None))
    return rows


def main(output_path, *groups):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with TemporaryDirectory() as name, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        directory = Path(name)
        os.environ["CLBENCH_CACHE"] = str(directory / "cache")
        rows = [] if groups else measure_startup(directory)
        for group in groups or CASES:
            for command_name, description, job in CASES[group](directory):
                rows.append((command_name, description, *pool.submit(measure_job, job).result()))
                print(json.dumps(rows[-1]), flush=True)
    pd.DataFrame(rows, columns=COLUMNS).round(2).to_csv(output_path, index=False)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(f"Usage: python scripts/scaling.py OUT.csv [{' '.join(CASES)}]")
    main(*sys.argv[1:])
