"""Caches the pre-trained model's scores, so that the runs of a sweep share one zero-shot evaluation."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clbench.planning.hyperparameter_search import STEP_SETTINGS
from clbench.planning.preparation import PreparedRun
from clbench.settings import flatten
from clbench.training.numerics import NUMERICS
from clbench.utils.digests import compute_json_digest
from clbench.utils.files import write_atomically

#: The settings and setting groups that do not affect evaluation. All others are part of the cache key.
TRAINING_SETTINGS = (STEP_SETTINGS - {"batch_size"}) | {"wild", "keep_weights"}


class ZeroShotCache:
    """The cache entry of `run`. `environment` describes the device and the library versions."""

    def __init__(self, directory: Path, run: PreparedRun, environment: Mapping[str, str]) -> None:
        settings = flatten(run.sampler.settings)
        cache_key = {
            "sources": [run.run_config.benchmark.reference, run.run_config.backbone.reference],
            "user_code": [code.fingerprint for code in run.run_config.get_code_by_reference().values() if code.files],
            "data": [run.fingerprints["data"], [task.name for task in run.tasks]],
            "weights": run.fingerprints["weights"],
            "head_seed": run.sampler.seed if run.pretrained.head_is_new else None,
            "settings": {key: str(settings[key]) for key in settings if key.split(".")[0] not in TRAINING_SETTINGS},
            "numerics": [NUMERICS, dict(environment)],
        }
        self.path = directory / f"{compute_json_digest(cache_key)}.scores"

    def read(self) -> list[np.ndarray] | None:
        """Returns the scores of every task, or None if the entry is missing or corrupt."""
        try:
            checksum, _, archive = self.path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != self._compute_checksum(archive):  # A zip file's CRCs do not cover its central directory.
            return None
        with np.load(io.BytesIO(archive)) as arrays:
            return list(arrays.values())

    def write(self, scores: list[np.ndarray]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        buffer = io.BytesIO()
        np.savez(buffer, *scores)
        archive = buffer.getvalue()
        write_atomically(self.path, self._compute_checksum(archive) + b"\n" + archive)

    def _compute_checksum(self, archive: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + archive).hexdigest().encode()
