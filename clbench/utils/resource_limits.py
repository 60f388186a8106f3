"""The memory and cores available to this process, within the limits of its cgroups and its Slurm job."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
#: The environment variable through which `--jobs` passes each process its number of cores.
CORES_VARIABLE = "CLBENCH_CORES"
MEGABYTE = 2**20


@dataclass(frozen=True)
class _CgroupVersion:
    """The memory controller's file names in one version of cgroups."""

    subdirectory: str
    limit_files: tuple[str, ...]
    usage_file: str
    #: The keys of `memory.stat` that count page cache, which the kernel reclaims under memory pressure.
    page_cache_keys: tuple[str, ...]


_CGROUP_V1 = _CgroupVersion(
    "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_CGROUP_V2 = _CgroupVersion("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def get_available_host_memory() -> int:
    """Returns the bytes that this process can still allocate: the minimum over the host, its cgroups and Slurm."""
    remaining_bytes = [psutil.virtual_memory().available, *_get_cgroup_remaining_bytes()]
    slurm_limit = _get_slurm_memory_limit()
    if slurm_limit:
        remaining_bytes.append(slurm_limit - _get_process_memory_usage())
    return max(0, min(remaining_bytes))


def get_available_core_count() -> int:
    """Returns the minimum over the CPU affinity, `--jobs` and Slurm."""
    core_counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    core_counts += map(_get_environment_integer, (CORES_VARIABLE, "SLURM_CPUS_PER_TASK"))
    return min(count for count in core_counts if count)


def _get_cgroup_remaining_bytes() -> list[int]:
    """Returns the remaining bytes under each memory limit of this process's cgroups and their ancestors."""
    try:
        lines = PROCESS_CGROUP_FILE.read_text().splitlines()
    except OSError:
        return []
    remaining_bytes = []
    for line in lines:
        _, controllers, cgroup = line.split(":", 2)
        if controllers == "":
            version = _CGROUP_V2
        elif "memory" in controllers.split(","):
            version = _CGROUP_V1
        else:
            continue
        # In a container, the cgroup may be mounted as the root while the path is still the host's.
        path = PurePosixPath(cgroup.lstrip("/"))
        for ancestor in (path, *path.parents):
            remaining_bytes += _read_remaining_bytes(CGROUP_ROOT / version.subdirectory / ancestor, version)
    return remaining_bytes


def _read_remaining_bytes(cgroup: Path, version: _CgroupVersion) -> list[int]:
    texts = [_read_text_or_empty(cgroup / name) for name in version.limit_files]
    limits = [int(text) for text in texts if text.isdigit()]  # "max" means no limit
    if not limits:
        return []
    used_bytes = int(_read_text_or_empty(cgroup / version.usage_file) or 0)
    for line in _read_text_or_empty(cgroup / "memory.stat").splitlines():
        name, _, value = line.partition(" ")
        if name in version.page_cache_keys:
            used_bytes -= int(value)
    return [limit - max(0, used_bytes) for limit in limits]


def _get_slurm_memory_limit() -> int:
    """Returns the job's memory in bytes, or 0 if it has no limit. Not every cluster enforces it with a cgroup."""
    megabytes = (
        _get_environment_integer("SLURM_MEM_PER_NODE")
        or _get_environment_integer("SLURM_MEM_PER_CPU") * max(1, _get_environment_integer("SLURM_CPUS_ON_NODE"))
        or _get_environment_integer("SLURM_MEM_PER_GPU") * max(1, _get_environment_integer("SLURM_GPUS_ON_NODE"))
    )
    return megabytes * MEGABYTE


def _get_process_memory_usage() -> int:
    """Returns the RSS of this process plus the USS of its descendants, such as data loader workers."""
    process = psutil.Process()
    used_bytes = process.memory_info().rss
    for child in process.children(recursive=True):
        with suppress(psutil.Error):  # the child may have exited
            used_bytes += child.memory_full_info().uss
    return used_bytes


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _get_environment_integer(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else 0
