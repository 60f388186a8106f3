"""Submits a plan to a real one-node Slurm. `make slurm-check` runs this in a loopback-only network namespace."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import clbench
from clbench import cli
from clbench.results import run_state
from kill_check import build_arguments, read_result_files

SLURM_CONFIG_TEMPLATE = """
ClusterName=check
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=10
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
NodeName=localhost CPUs=2
PartitionName=only Nodes=localhost Default=YES
"""
PLUGIN_SOURCE = """
import time
from pathlib import Path
from avalanche.core import SupervisedPlugin

class Pause(SupervisedPlugin):
    def after_training_iteration(self, strategy, **kwargs):
        while (strategy.stage, strategy.epoch) == (1, 1) and Path("pause_requested").exists():
            Path("paused").touch()
            time.sleep(0.1)

    def before_training_epoch(self, strategy, **kwargs):
        with open("epochs", "a") as file:
            file.write(f"{strategy.stage}{strategy.epoch} ")
"""
METHODS = ["lora", "construct-vl+plugin.py:Pause", "zaf"]


def run_slurm_command(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True).stdout


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "\n".join(log.read_text()[-2000:] for log in Path().rglob("*.log"))
        time.sleep(0.5)


def start_cluster(directory, stack):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "Use make slurm-check."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm's lookups fail on a machine whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    socket.sethostname("localhost")
    (directory / "slurm.conf").write_text(SLURM_CONFIG_TEMPLATE.format(directory))
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    subprocess.run(["mungekey", "--keyfile", directory / "munge.key"], check=True)
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munged = [
        "munged",
        "--foreground",
        "--force",
        *(f"--{key}={directory}/munge.{name}" for key, name in files.items()),
    ]
    for daemon in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
        log = stack.enter_context((directory / f"{daemon[0]}.log").open("w"))
        process = stack.enter_context(subprocess.Popen(daemon, stdout=log, stderr=log))
        stack.callback(process.terminate)
        wait_until((directory / "munge.socket").exists, 10)
    stack.callback(run_slurm_command, "scancel", "--me", "--signal=KILL")
    wait_until(lambda: "idle" in run_slurm_command("sinfo"), 60)


def read_logged_epochs():
    return Path("epochs").read_text().split()


def check_cluster(directory):
    (directory / "plugin.py").write_text(PLUGIN_SOURCE)
    (directory / "pause_requested").touch()
    run_arguments = build_arguments(METHODS, "cluster", "epochs=2", "tasks=state,size,spatial", "workers=1")
    assert cli.main([*run_arguments, "--slurm", "partition=absent"]) == 2
    slurm_arguments = [*run_arguments, "--slurm", "partition=only", "time=0:30:00", "array_parallelism=1"]
    assert cli.main(slurm_arguments) == 0
    jobs = {
        state.read_initial_record().method: state.read_json(run_state.JOB_FILE)
        for state in run_state.list_run_states(Path("cluster"))
    }
    assert sorted(jobs, key=jobs.get) == ["construct-vl+Pause", "zaf", "lora"], "Expected the longest runs first."

    wait_until((directory / "paused").exists)
    assert sorted(clbench.status("cluster").state) == ["queued", "queued", "running"]
    assert cli.main(slurm_arguments) == 0
    assert run_state.list_slurm_jobs() == set(jobs.values()), "Expected no duplicate submission."

    # The warning before a time limit, and then the requeue with which Slurm preempts a job.
    for interruption in [("scancel", "--signal=USR2"), ("scontrol", "requeue")]:
        earlier_epochs = read_logged_epochs()
        job_number = run_slurm_command(
            "squeue", "--noheader", "--format=%A", "--jobs", jobs["construct-vl+Pause"]
        ).strip()
        run_slurm_command(*interruption, job_number)
        wait_until(lambda earlier_epochs=earlier_epochs: read_logged_epochs() != earlier_epochs)
        (directory / "paused").unlink()
        wait_until((directory / "paused").exists)
    (directory / "pause_requested").unlink()
    wait_until(lambda: not run_state.list_slurm_jobs())
    assert read_logged_epochs() == ["00", "01", "10", "11", "11", "11", "20", "21"], "Expected two resumptions."
    assert list(clbench.status("cluster").state) == ["done"] * 3

    assert cli.main(slurm_arguments) == 0
    assert cli.main(build_arguments(METHODS, "local", "epochs=2", "tasks=state,size,spatial")) == 0
    assert read_result_files(directory / "cluster") == read_result_files(directory / "local")
    assert (directory / "cluster/accuracy.csv").read_bytes() == (directory / "local/accuracy.csv").read_bytes()
    print("Slurm: a job array ran longest first, a requeued job resumed, and the results equal those of one process.")


if __name__ == "__main__":
    with TemporaryDirectory() as name, ExitStack() as stack:
        os.chdir(name)
        start_cluster(Path(name), stack)
        check_cluster(Path(name))
