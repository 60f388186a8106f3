"""Executes runs in a submitit process. Heavy libraries are imported only after its environment variables are set."""

import _thread
import os
import pickle
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from submitit.helpers import Checkpointable

from clbench.errors import UserError
from clbench.execution.preloading import preload_libraries
from clbench.utils.paths import exists


@dataclass
class Job(Checkpointable):
    """The runs of one process. A requeued job is called again, and its runs resume from their checkpoints."""

    #: A pickled list of (run id, RunConfig) pairs.
    pickled_runs: bytes
    data_directory: Path | None
    output_directory: Path
    environment: dict[str, str]
    #: The command that started this local job, which stops when the command exits. None for a Slurm job.
    parent_pid: int | None = None
    #: The parent creates this file to stop the job.
    stop_file: Path | None = None

    def __call__(self) -> None:
        os.environ.update(self.environment)
        if self.parent_pid is not None:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # submitit would ignore it
            threading.Thread(target=self._stop_with_parent, daemon=True).start()
        # A run's process would inherit the handler that requeues the job.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))

        preload_libraries()
        from clbench.execution.run_process import execute_run
        from clbench.execution.validation import print_devices
        from clbench.planning.preparation import RunPreparer
        from clbench.results import run_state
        from clbench.results.output_directory import refresh_tables

        is_slurm_job = self.parent_pid is None
        preparer = RunPreparer(self.data_directory)
        for run_id, run_config in pickle.loads(self.pickled_runs):
            state = run_state.RunState(self.output_directory, run_id)
            if is_slurm_job:  # preemption kills the DataLoader workers first, which is recorded as a failure
                (state.directory / run_state.FAILURE_FILE).unlink(missing_ok=True)
                with suppress(UserError):  # the run reports an unusable device as its failure
                    print_devices([run_config.settings])
            execute_run(state, run_config, preparer, wait=is_slurm_job)
        if is_slurm_job:
            refresh_tables(self.output_directory)

    def _stop_with_parent(self) -> None:
        assert self.stop_file is not None
        while psutil.pid_exists(self.parent_pid) and not exists(self.stop_file):
            time.sleep(0.5)
        _thread.interrupt_main(signal.SIGTERM)
