"""Executes runs without user code in the test process, which lets tests observe them and saves a fork."""

import os

from clbench.execution import run_process, validation
from clbench.tools import plugin_check
from clbench.user_code.import_tracking import StrictImporter
from clbench.utils.processes import call_in_child


class NeedsChildProcess(BaseException):
    """A child installs the user code before anything else, so the call can be retried in a real child."""


def execute_runs_inline(monkeypatch):
    test_pid = os.getpid()
    install = StrictImporter.install

    def install_only_in_child(importer):
        if os.getpid() == test_pid:
            raise NeedsChildProcess
        install(importer)

    def call_inline(function):
        try:
            return function()
        except NeedsChildProcess:
            pass
        return call_in_child(function)

    monkeypatch.setattr(StrictImporter, "install", install_only_in_child)
    for module in (run_process, validation, plugin_check):
        monkeypatch.setattr(module, "call_in_child", call_inline)
