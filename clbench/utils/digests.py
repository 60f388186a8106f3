"""SHA-256 digests for fingerprints, seeds and integrity checks."""

import hashlib
import json
from pathlib import Path


def compute_json_digest(value: object) -> str:
    """Returns the hex digest of `value` serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
