"""Avalanche's loggers, for the setting `loggers`."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from avalanche.logging import TensorboardLogger, WandBLogger

from clbench.planning.preparation import PreparedRun
from clbench.utils.files import write_atomically
from clbench.utils.paths import exists

WANDB_ID_FILE = "wandb_run_id"


class _WandBLogger(WandBLogger):
    def log_single_metric(self, name: str, value: float, x_plot: int) -> None:
        # The base class accesses `wandb.viz`, which wandb has removed.
        self.wandb.log({name: value}, step=x_plot)


@contextmanager
def open_logger(name: str, run: PreparedRun, log_directory: Path) -> Iterator[Any]:
    log_directory.mkdir(parents=True, exist_ok=True)
    if name == "tensorboard":
        logger = TensorboardLogger(log_directory)
        with closing(logger.writer):
            yield logger
        return
    # The W&B run id is random, and is stored until the run finishes, so only an interrupted run is resumed.
    id_path = log_directory / WANDB_ID_FILE
    if not exists(id_path):
        write_atomically(id_path, uuid4().hex.encode())
    # The arguments of wandb.init take precedence over the environment variables.
    logger = _WandBLogger(
        project_name=os.environ.get("WANDB_PROJECT") or "clbench",
        run_name=os.environ.get("WANDB_NAME") or run.run_id,
        dir=os.environ.get("WANDB_DIR") or log_directory,
        save_code=None if "WANDB_SAVE_CODE" in os.environ else False,
        config=run.run_config.get_portable_settings() | {"run": run.run_id},
        params={"id": id_path.read_text(), "resume": "allow"},
    )
    try:
        yield logger
        id_path.unlink()
    finally:
        logger.wandb.finish()
