"""Runs that are killed, fail, or share an output directory or a machine."""

import errno
import json
import os
import signal
import time

import pandas as pd
import psutil
import pytest
import submitit
import torch
from safetensors.torch import load_file

import clbench
from clbench import cli
from clbench.execution import local, runner, slurm
from clbench.results import run_state
from clbench.training.checkpointing import files
from hf_models import write_model
from kill_check import build_arguments, check_resume_after_kills, read_result_files, start_command, wait_until

pytestmark = pytest.mark.forks
SCHEDULE = ("epochs=2", "tasks=state,size,spatial")
#: Two steps per epoch.
SMALL_SETTINGS = (*SCHEDULE, "max_train=4", "batch_size=2", "max_eval=2")
PLUGINS = """
import os, time
from pathlib import Path
from avalanche.core import SupervisedPlugin

class Pause(SupervisedPlugin):
    def before_training_epoch(self, strategy, **kwargs):
        while (strategy.stage, strategy.epoch) == (1, 1) and Path("hold").exists():
            Path("paused").touch()
            time.sleep(0.05)
        with open("epochs", "a") as file:
            file.write(f"{strategy.stage}{strategy.epoch} ")

class Stop(Pause):
    def after_training_iteration(self, strategy, **kwargs):
        if (strategy.stage, strategy.epoch) == (1, 1) and Path("stop").exists():
            Path("stop").unlink()
            raise KeyboardInterrupt

class Unsavable(Stop):
    def before_training_exp(self, strategy, **kwargs):
        self.numbers = (n for n in range(3))

class Hooking(Stop):
    def before_training_exp(self, strategy, **kwargs):
        if strategy.stage == 0:
            strategy.backbone.head.register_forward_hook(lambda module, inputs, output: 2 * output)

class Raises(SupervisedPlugin):
    def after_forward(self, strategy, **kwargs):
        raise KeyError("plugin bug")

class RunsOutOfMemory(SupervisedPlugin):
    def after_forward(self, strategy, **kwargs):
        import torch
        raise torch.OutOfMemoryError

class Dies(SupervisedPlugin):
    def after_forward(self, strategy, **kwargs):
        os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PLUGINS)
    return tmp_path


def run_command(methods, output_name="out", *extra_arguments):
    return cli.main([*build_arguments(methods, output_name, *SMALL_SETTINGS), *extra_arguments])


def read_logged_epochs(directory):
    return (directory / "epochs").read_text().split()


def wait_for_exit(process):
    """Returns whether `process` exits within ten seconds. In a container, an orphan may remain a zombie."""
    for _ in range(200):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_kills_at_random_times_do_not_change_results(directory):
    assert check_resume_after_kills(["zaf", "construct-vl", "zscl"], directory, 5, *SCHEDULE, "max_eval=4") >= 3


def test_interrupted_run_repeats_only_its_last_epoch_and_excludes_the_lost_time(directory, monkeypatch):
    (directory / "stop").touch()
    original = time.perf_counter
    # The clock jumps by 1000 s in the step that is interrupted.
    monkeypatch.setattr(time, "perf_counter", lambda: original() + 1000 * (not (directory / "stop").exists()))
    assert run_command(["zaf+mine.py:Stop"]) == 130
    assert list(clbench.status("out").state) == ["stopped"]
    saved = sorted(directory.glob("out/unfinished/*/checkpoints/*"))
    assert [path.name for path in saved] == ["stage1-end.safetensors", "stage2-epoch.safetensors"]
    assert json.loads(load_file(saved[1])["json"].numpy().tobytes())["strategy"]

    assert run_command(["zaf+mine.py:Stop"]) == 0
    assert read_logged_epochs(directory) == ["00", "01", "10", "11", "11", "20", "21"]
    (record,) = (json.loads(path.read_text()) for path in directory.glob("out/*/run.json"))
    assert len(record["train_seconds"]) == 3
    assert 0 < min(record["train_seconds"]) < max(record["train_seconds"]) < 1000
    assert not (directory / "out/unfinished").exists()


@pytest.mark.parametrize(("plugin", "reason"), [("Unsavable", "holds a generator"), ("Hooking", "added module hooks")])
def test_non_resumable_plugin_restarts_with_a_message(directory, capfd, plugin, reason):
    (directory / "stop").touch()
    assert [
        run_command([f"lora+mine.py:{plugin}"], output_name) for output_name in ("out", "out", "uninterrupted")
    ] == [130, 0, 0]
    assert any("restarts" in line and reason in line for line in capfd.readouterr().err.splitlines())
    assert read_result_files(directory / "out") == read_result_files(directory / "uninterrupted")


def test_corrupt_checkpoint_or_edited_code_is_never_resumed(directory, capfd):
    (directory / "stop").touch()
    run_command(["lora+mine.py:Stop"])
    (directory / "mine.py").write_text(PLUGINS + "EDITED = True")
    assert run_command(["lora+mine.py:Stop"]) == 0
    assert sorted(clbench.status("out").state) == ["done", "stopped"]
    (directory / "mine.py").write_text(PLUGINS + "# only a comment")
    next(directory.glob("out/unfinished/*/checkpoints/stage2*")).write_bytes(b"truncated")
    assert run_command(["lora+mine.py:Stop"]) == 0
    assert "stage2-epoch.safetensors is empty, truncated" in capfd.readouterr().err
    assert read_logged_epochs(directory).count("00") == 3
    assert list(clbench.status("out").state) == ["done", "done"]


def test_two_processes_never_share_a_run_and_sigterm_stops_cleanly(directory):
    (directory / "hold").touch()
    first = start_command(build_arguments(["lora+mine.py:Pause"], "out", *SMALL_SETTINGS))
    wait_until((directory / "paused").exists, first)
    second = start_command(build_arguments(["lora+mine.py:Pause", "lora"], "out", *SMALL_SETTINGS))
    wait_until(lambda: any(directory.glob("out/*/run.json")), second)
    assert sorted(clbench.status("out").state) == ["done", "running"]
    assert read_logged_epochs(directory) == ["00", "01", "10"]

    os.kill(first.pid, signal.SIGTERM)
    first.join()
    (directory / "hold").unlink()
    second.join()
    assert (first.exitcode, second.exitcode) == (130, 0)
    assert read_logged_epochs(directory) == ["00", "01", "10", "11", "20", "21"]


@pytest.mark.parametrize(
    ("signal_number", "repeated_epochs"), [(signal.SIGHUP, []), (signal.SIGUSR2, []), (signal.SIGKILL, ["10"])]
)
def test_signals_except_sigkill_flush_the_last_epoch_checkpoint(directory, signal_number, repeated_epochs):
    (directory / "hold").touch()
    process = start_command(build_arguments(["lora+mine.py:Pause"], "out", *SMALL_SETTINGS, "workers=1"))
    wait_until((directory / "paused").exists, process)
    assert [path.name for path in directory.glob("out/unfinished/*/checkpoints/*")] == ["stage1-end.safetensors"]
    run_process, worker = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, signal_number)
    process.join()
    assert process.exitcode == -signal_number
    assert wait_for_exit(run_process)
    assert wait_for_exit(worker)

    (directory / "hold").unlink()
    assert run_command(["lora+mine.py:Pause"]) == 0
    assert read_logged_epochs(directory) == ["00", "01", "10", *repeated_epochs, "11", "20", "21"]


def test_epoch_checkpoint_is_written_only_after_the_write_interval(monkeypatch, call_log):
    save_file = files.save_file

    def record_and_save(tensors, path, header):
        call_log.append(header["name"].removesuffix(".safetensors"))
        save_file(tensors, path, header)

    monkeypatch.setattr(files, "save_file", record_and_save)
    assert run_command(["lora"], "quick") == 0
    assert list(call_log) == ["stage1-end", "stage2-end", "stage3-end"]
    call_log.clear()
    monkeypatch.setattr(files, "WRITE_INTERVAL_SECONDS", 0)
    assert run_command(["lora"], "slow") == 0
    assert list(call_log)[:3] == ["stage1-epoch", "stage1-epoch", "stage1-end"]


def test_failures_are_recorded_reported_as_missing_and_retried(directory, capfd):
    assert run_command(["lora+mine.py:Raises", "lora+mine.py:RunsOutOfMemory", "lora"]) == 1
    assert capfd.readouterr().out.count("missing") == 8
    error_messages = pd.read_csv("out/failures.csv").set_index("method").cause
    assert "plugin bug" in error_messages["lora+Raises"]
    assert "out of memory" in error_messages["lora+RunsOutOfMemory"]
    assert sorted(clbench.status("out").state) == ["done", "failed", "failed"]
    summary = clbench.report("out", out="report")
    assert summary.set_index("method").seeds.to_dict() == {"lora": 1, "lora+RunsOutOfMemory": 0, "lora+Raises": 0}

    (directory / "mine.py").write_text(PLUGINS.replace("raise ", "_ = "))
    assert run_command(["lora+mine.py:Raises", "lora+mine.py:RunsOutOfMemory"]) == 0
    assert list(clbench.status("out").state) == ["done"] * 3
    assert not (directory / "out/failures.csv").exists()


def test_failed_run_on_other_data_stays_failed(directory, data):
    arguments = [*build_arguments(["lora+mine.py:Raises"], "out", "tasks=state", "epochs=1"), "--data", str(data)]
    arguments[arguments.index("scenes")] = "vg-7"
    assert cli.main(arguments) == 1
    (state := data / "data/Attribute/vg/state.json").write_text(state.read_text().replace("dry", "damp"))
    assert cli.main(arguments) == 1
    assert list(clbench.status("out").state) == ["failed"] * 2


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("raise torch.AcceleratorError", "AcceleratorError"),
        ("os.kill(os.getpid(), 9)", "died of SIGKILL"),
        ("os.kill(os.getpid(), 15); time.sleep(9)", "died of signal 15"),
        ("os._exit(0)", "exit status 0"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_crash_does_not_affect_other_runs(directory, statement, message):
    (directory / "mine.py").write_text(PLUGINS.replace("raise torch.OutOfMemoryError", statement))
    assert run_command(["lora+mine.py:RunsOutOfMemory", "lora"], "out", "tasks=state", "epochs=1") == 1
    assert sorted(clbench.status("out").state) == ["done", "failed"]
    assert message in pd.read_csv("out/failures.csv").cause.item()


def test_a_full_disk_loses_nothing_that_was_saved(directory, monkeypatch, capfd):
    assert run_command(["lora"]) == 0
    before, original = read_result_files(directory / "out"), files.save_file

    def save_file(tensors, path, *metadata):
        if "stage2" in path.name:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(tensors, path, *metadata)

    with monkeypatch.context() as patch:
        patch.setattr(files, "save_file", save_file)
        assert run_command(["lora", "zaf+mine.py:Pause"]) == 1
    assert "The disk is full" in capfd.readouterr().err
    assert read_result_files(directory / "out") == before
    assert run_command(["zaf+mine.py:Pause"]) == 0
    assert read_logged_epochs(directory).count("00") == 1


def test_parallel_jobs_give_identical_results_and_survive_a_killed_process(directory, capfd):
    methods = ["zaf+mine.py:Pause", "lora", "moe-adapters"]
    assert run_command([*methods, "lora+mine.py:Dies"], "parallel", "--jobs", "2") == 1
    assert "leaked" not in capfd.readouterr().err
    assert "process died" in pd.read_csv("parallel/failures.csv").cause.item()
    assert run_command(methods, "sequential") == 0
    assert read_result_files(directory / "parallel") == read_result_files(directory / "sequential")
    assert (directory / "parallel/accuracy.csv").read_bytes() == (directory / "sequential/accuracy.csv").read_bytes()


def test_ctrl_c_lets_jobs_finish_writing_their_checkpoints(directory):
    slow_disk = """
from clbench.training.checkpointing import files as checkpoint_files
def save_slowly(*args, save_file=checkpoint_files.save_file):
    time.sleep(2 if "epoch" in args[1].name else 0)
    save_file(*args)
checkpoint_files.save_file = save_slowly
"""
    (directory / "mine.py").write_text(PLUGINS + slow_disk)
    (directory / "hold").touch()
    process = start_command([*build_arguments(["lora+mine.py:Pause"], "out", *SMALL_SETTINGS), "--jobs", "2"])
    wait_until((directory / "paused").exists, process)
    parent = psutil.Process(process.pid)
    for member in [parent, *parent.children(recursive=True)]:  # as a terminal does
        member.send_signal(signal.SIGINT)
    process.join(timeout=60)
    (directory / "hold").unlink()
    assert process.exitcode == 130
    assert any(directory.glob("out/unfinished/*/checkpoints/stage2-epoch.safetensors"))
    assert list(clbench.status("out").state) == ["stopped"]


def test_jobs_are_assigned_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(local, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in local.build_job_environments([None], 2)] == ["5", "2"]
    with pytest.raises(clbench.UserError, match="3 are visible"):
        local.build_job_environments([None], 4)


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("10:30", 11), ("2:00:00", 120), ("1-12", 2160), ("1-0:30", 1470)]
)
def test_slurm_time_formats(text, minutes):
    assert slurm._parse_minutes(text) == minutes


@pytest.mark.parametrize(("options", "expected"), [({}, []), ({"wckey": "lab"}, ["#SBATCH --wckey=lab"])])
def test_slurm_script_has_a_wckey_only_if_requested(directory, monkeypatch, options, expected):
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda cls: 2))
    script = slurm.make_executor(options, directory)._make_submission_file_text("true", "id")
    assert [line for line in script.splitlines() if line.startswith("#SBATCH --wckey")] == expected


@pytest.mark.parametrize(
    ("options", "expected_bytes"),
    [({"mem": "48G"}, 48 * 2**30), ({"mem": 500}, 500 * 2**20), ({"mem_gb": 2}, 2**31), ({"mem": 0}, None), ({}, None)],
)
def test_slurm_memory_formats(options, expected_bytes):
    assert slurm.get_requested_memory(options) == expected_bytes


def test_insufficient_host_memory_raises_before_any_training(directory, monkeypatch):
    arguments = {"benchmark": "shapes", "backbone": write_model("clip", directory / "clip"), "out": "out"}
    settings = {"tasks": "state,size", "max_eval": 2, "epochs": 1}
    # The kernel of 2 * 192 images takes 3 * 8 * 384 ** 2 bytes.
    monkeypatch.setattr(runner, "get_available_host_memory", lambda: 3_538_944 - 1)
    with pytest.raises(clbench.UserError, match=r"'rail' needs .* shots=16"):
        clbench.run(**arguments, method=["lora", "rail"], set=settings)
    assert not (directory / "out").exists()
    assert len(clbench.run(**arguments, method="rail", set=settings | {"shots": 2})) == 1


def test_stale_state_of_a_finished_run_is_removed(directory):
    run_command(["lora"])
    state = run_state.RunState(directory / "out", clbench.status("out").run.item())
    state.directory.mkdir(parents=True)
    state.write_json(run_state.INITIAL_RECORD_FILE, {})
    assert run_command(["lora"]) == 0
    assert not (directory / "out/unfinished").exists()
