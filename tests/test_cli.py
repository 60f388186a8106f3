import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from clbench import paper
from clbench.backbones import tiny
from clbench.cli import main
from clbench.utils import resource_limits
from support import read_doc_example

RUN_ARGUMENTS = [
    "run",
    "--benchmark",
    "scenes",
    "--backbone",
    "tiny",
    "--set",
    "epochs=1",
    "max_train=16",
    "max_eval=8",
]
METHOD_SOURCE = read_doc_example("extending.md", "python")


def test_run_takes_settings_seeds_and_a_grid(tmp_path, capsys):
    options = ["--method", "lora", "--seeds", "1", "2", "--grid", "lora.rank=1,2", "--set", "tasks=size,state"]
    assert main([*RUN_ARGUMENTS, *options, "--out", str(tmp_path)]) == 0
    runs = pd.read_csv(tmp_path / "runs.csv")
    assert sorted(zip(runs.seed, runs["lora.rank"], strict=True)) == [(1, 1), (1, 2), (2, 1), (2, 2)]
    assert list(pd.read_csv(tmp_path / "accuracy.csv").task_name[:2]) == ["size", "state"]
    assert "lora.rank" in capsys.readouterr().out


@pytest.mark.parametrize(("options", "status"), [(["lroa"], 2), (["lora", "--set", "lr=1e30"], 1)])
def test_exit_status_distinguishes_invalid_input_from_a_failure(tmp_path, capsys, options, status):
    assert main([*RUN_ARGUMENTS, "--method", *options, "--out", str(tmp_path)]) == status
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.forks
def test_demo_runs_the_papers_methods_and_reports(monkeypatch, tmp_path):
    monkeypatch.setattr(paper, "METHODS", ("continual-ft",))
    monkeypatch.setattr(tiny, "DEFAULTS", tiny.DEFAULTS | {"epochs": 1, "max_train": 16, "max_eval": 8})
    monkeypatch.setattr(resource_limits, "get_available_core_count", lambda: 1)  # test_scheduling.py covers --jobs
    assert main(["demo", "--out", str(tmp_path)]) == 0
    (run,) = pd.read_csv(tmp_path / "runs.csv", keep_default_na=False).itertuples()
    assert (run.benchmark, run.backbone, run.method, run.changed) == ("scenes", "tiny", "continual-ft", "")
    assert (tmp_path / "report.html").is_file()


def test_list_and_metrics_import_neither_torch_nor_a_method(tmp_path):
    (matrix := tmp_path / "matrix.csv").write_text("90,\n70,80\n")
    program = (
        "import sys, clbench.results.output_directory; from clbench.cli import main;"
        "main(['list']); main(sys.argv[1:]);"
        "sys.exit(any(name.startswith(('torch', 'avalanche', 'clbench_methods.')) for name in sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, "metrics", matrix], text=True)
    assert {"zaf", "blip-capfilt-l", "vg-vaw-7", "75.0,82.5,20.0"} <= set(output.split())


def test_third_party_method_is_discovered_and_editing_it_changes_the_run_id(tmp_path, monkeypatch):
    (package := tmp_path / "lab_methods").mkdir()
    (package / "__init__.py").touch()
    (installed := tmp_path / "lab-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[clbench.plugins]\nmethods = lab_methods\n")
    options = ["tasks=state,size", "shrink.weight=2", "--method", "zaf+shrink", "--out", str(tmp_path / "out")]

    (package / "shrink.py").write_text(METHOD_SOURCE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [Path(sys.executable).with_name("clbench"), *RUN_ARGUMENTS, *options]
    output = subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
    assert output.endswith("runs.csv\n"), "nothing may be printed as the process exits"
    assert list(pd.read_csv(tmp_path / "out/runs.csv").method) == ["zaf+shrink"]

    monkeypatch.syspath_prepend(tmp_path)
    assert main([*RUN_ARGUMENTS, *options]) == 0
    assert len(pd.read_csv(tmp_path / "out/runs.csv")) == 1
    (package / "shrink.py").write_text(METHOD_SOURCE.replace("square", "abs"))
    assert main([*RUN_ARGUMENTS, *options]) == 0
    assert len(pd.read_csv(tmp_path / "out/runs.csv")) == 2
    assert pd.read_csv(next(tmp_path.glob("out/*/losses.csv"))).shrink.min() > 0
