"""Kills runs at random times, and checks that repeating the command gives the results of uninterrupted runs.

Usage: python scripts/kill_check.py DIRECTORY [KILL_COUNT]
"""

import multiprocessing
import random
import signal
import sys
import threading
import time
from pathlib import Path

import pandas as pd

from clbench import cli, paper
from clbench.results import run_state

METHODS = [*paper.METHODS, "independent", "o-lora", "inflora", "sd-lora", "magmax"]
METHODS += [f"lora+{part}" for part in ("ewc", "si", "agem", "replay")]
COMPARED_FILES = ("accuracy.csv", "scores.csv", "losses.csv", "adapters.safetensors")


def build_arguments(methods, output_directory, *settings):
    """Returns the command-line arguments of a small run. Later `settings` override earlier ones."""
    arguments = [
        "run",
        "--benchmark",
        "scenes",
        "--backbone",
        "tiny",
        "--method",
        *methods,
        "--out",
        str(output_directory),
    ]
    return [*arguments, "--set", "device=cpu", "max_train=24", "max_eval=16", "batch_size=8", *settings]


def start_command(arguments):
    """Starts the command in a forked process, which inherits the imported libraries and the generated scenes."""
    process = multiprocessing.get_context("fork").Process(target=_run_command, args=[arguments])
    thread = threading.Thread(target=process.start)  # forking from a thread that has used OpenMP could deadlock
    thread.start()
    thread.join()
    return process


def _run_command(arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with SIGINT ignored
    sys.exit(cli.main(arguments))


def wait_until(condition, process):
    while process.is_alive() and not condition():
        time.sleep(0.01)


def wait_until_running(output_directory, process):
    wait_until(
        lambda: any(
            state.read_progress() and state.is_running for state in run_state.list_run_states(output_directory)
        ),
        process,
    )


def read_result_files(output_directory):
    """Returns the bytes of each file that must not depend on interruptions, by its path."""
    return {
        path.relative_to(output_directory): path.read_bytes()
        for name in COMPARED_FILES
        for path in output_directory.glob(f"*/{name}")
    }


def check_resume_after_kills(methods, directory, kill_count, *settings):
    """Asserts that killed and resumed runs equal uninterrupted ones. Returns how many kills interrupted a run."""
    assert cli.main(build_arguments(methods, directory / "uninterrupted", *settings)) == 0
    train_seconds = pd.read_csv(directory / "uninterrupted/runs.csv").set_index("method").train_seconds
    output_directory = directory / "killed"
    rng = random.Random(0)
    interrupted_count = 0
    for kill_index in range(kill_count):
        method = methods[kill_index * len(methods) // kill_count]
        process = start_command(build_arguments([method], output_directory, *settings))
        wait_until_running(output_directory, process)
        time.sleep(rng.uniform(0, train_seconds[method]))
        # SIGKILL leaves only the checkpoints already on disk, and SIGTERM flushes the last epoch's checkpoint.
        if kill_index % 2 == 0:
            process.kill()
        else:
            process.terminate()
        process.join()
        if any(f"_{method}_" in state.run_id for state in run_state.list_run_states(output_directory)):
            interrupted_count += 1
    assert cli.main(build_arguments(methods, directory / "killed", *settings)) == 0
    assert len(read_result_files(directory / "uninterrupted")) == len(COMPARED_FILES) * len(methods)
    assert read_result_files(directory / "killed") == read_result_files(directory / "uninterrupted")
    assert (directory / "killed/accuracy.csv").read_bytes() == (directory / "uninterrupted/accuracy.csv").read_bytes()
    assert not (directory / "killed" / run_state.UNFINISHED_DIRECTORY).exists()
    return interrupted_count


if __name__ == "__main__":
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 30
    interrupted = check_resume_after_kills(METHODS, Path(sys.argv[1]), count, "epochs=3")
    print(f"{interrupted} of {count} kills interrupted a run. All {len(METHODS)} runs equal the uninterrupted ones.")
