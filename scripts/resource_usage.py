"""Measures this process together with its descendants, since runs and the Python API's server are child processes."""

import resource

import psutil


def get_cpu_seconds():
    """Returns the CPU time of this process and of all its descendants, running or exited. Call it between commands."""
    process = psutil.Process()
    times = [member.cpu_times() for member in [process, *process.children(recursive=True)]]
    return sum(cpu.user + cpu.system + cpu.children_user + cpu.children_system for cpu in times)


def get_peak_gigabytes():
    """Returns the largest peak resident set among this process and its exited descendants."""
    return max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) / 1e6
