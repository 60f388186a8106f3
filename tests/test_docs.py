"""The manual's examples run, and the defaults that it states are the code's."""

import re
import shlex
import sys

import pandas as pd
import pytest

import clbench
from clbench import cli
from clbench.planning.method import import_plugin_class
from clbench.planning.plan import make_plan
from clbench.planning.plugin_options import get_option_defaults
from clbench.planning.request import make_request
from clbench.testing import check_plugin
from clbench.tools import plugin_check
from clbench.utils import registry
from generate_docs import SECTION_PATTERN, generate_page
from hf_models import write_model
from support import DOCS_DIRECTORY, read_doc_example

EXTENDING = (DOCS_DIRECTORY / "extending.md").read_text()
CUSTOM_BENCHMARK = """
import numpy as np
from clbench.data.benchmark import Benchmark
from clbench.data.classes import Classes, LabelledImage
from clbench.data.images import ImageArrays, ImageFolder
from clbench.data.triplets import Triplet

class CustomStore:
    arrays = ImageArrays(dict(zip("abcd", np.random.default_rng(0).integers(256, size=(4, 48, 48, 3), dtype="uint8"))))

    def open(self, name):
        return self.arrays.open(name)

    def digests(self, names):
        return self.arrays.digests(names)

def load(data):
    classes = Classes(("circle", "square"), ("{}",))
    samples = list(map(LabelledImage, "abcd", classes.names * 2))
    tasks = {"shape": {"train": samples[:2], "test": samples[2:]}}
    return Benchmark(tasks, CustomStore(), "custom", objective="classification", classes={"shape": classes})
"""


@pytest.fixture(autouse=True)
def small_plugin_checks(monkeypatch):
    """Shortens `check_plugin` to two tasks of two steps an epoch."""
    monkeypatch.setattr(plugin_check, "TASK_COUNT", 2)
    monkeypatch.setattr(
        plugin_check, "DEFAULT_SETTINGS", plugin_check.DEFAULT_SETTINGS | {"max_train": 16, "max_eval": 4}
    )


def test_every_option_is_listed_with_its_default():
    pages = (DOCS_DIRECTORY / "methods.md").read_text() + (DOCS_DIRECTORY / "baselines.md").read_text()
    stated = dict(re.findall(r"`([\w-]+\.\w+)=([\w.-]+)`", pages))
    parts = [
        import_plugin_class(name)
        for name, entry in registry.find_installed_plugins("method").items()
        if not entry.combined_methods
    ]
    assert stated == {key: str(value).lower() for part in parts for key, value in get_option_defaults(part).items()}


@pytest.mark.parametrize("name", ["settings.md", "reference.md"])
def test_generated_sections_are_up_to_date(name):
    text = (DOCS_DIRECTORY / name).read_text()
    assert SECTION_PATTERN.search(text)
    assert text == generate_page(text), "Run python scripts/generate_docs.py."


def test_the_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = clbench.run
    small_settings = {"max_train": 16, "max_eval": 8}
    monkeypatch.setattr(clbench, "run", lambda set, **arguments: run(set=set | small_settings, **arguments))
    exec(read_doc_example("settings.md", "python"), names := {})
    assert list(names["runs"].method) == ["lora", "zaf"]


def test_the_config_example(tmp_path):
    (config := tmp_path / "plan.toml").write_text(read_doc_example("settings.md", "toml"))
    plan = make_plan(make_request({"config": config, "out": tmp_path}))
    assert [run.label for run in plan] == ["lora", "zaf", "strong zaf"] * 2


@pytest.fixture
def saved_examples(tmp_path, monkeypatch):
    """Saves each file of extending.md in the working folder, and returns their code by name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = dict(re.findall(r"Save this as `(\S+?)`.*?```python\n(.*?)```", EXTENDING, re.DOTALL))
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    return files


def test_the_examples_of_extending(saved_examples):
    for code in set(re.findall(r"```python\n(.*?)```", EXTENDING, re.DOTALL)).difference(saved_examples.values()):
        exec(code, {})
    for line in "".join(re.findall(r"```sh\n(.*?)```", EXTENDING, re.DOTALL)).splitlines():
        arguments = shlex.split(line)[1:]
        if arguments[0] == "run":
            arguments += ["--set", "epochs=1", "max_train=16", "max_eval=8", "tasks=state,size"]
        assert cli.main(arguments) == 0
    runs = pd.read_csv("runs/runs.csv").sort_values("method")
    assert runs[["benchmark", "backbone", "method"]].to_numpy().tolist() == [
        ["scenes", "tiny", "lora"],
        ["scenes", "tiny", "lora+Shrink"],
        ["big-scenes", "shallow", "zaf"],
    ]
    plain, shrunk = (pd.read_csv(f"runs/{run}/losses.csv") for run in runs.run[:2])
    assert (shrunk.Shrink > 0).all()
    assert plain.matching[0] == shrunk.matching[0]
    assert plain.matching[1] != shrunk.matching[1]


@pytest.mark.parametrize("plugin", ["hint.py:Hint", "rehearse.py:Rehearse", "shared_prompt.py:SharedPrompt"])
def test_a_distillation_a_memory_and_a_prompt_work_on_both_kinds_of_model(saved_examples, tmp_path, plugin):
    check_plugin(plugin, backbone="tiny", benchmark="scenes")
    check_plugin(plugin, backbone=str(write_model("clip", tmp_path / "clip")), benchmark="shapes")


def test_the_tutorial_goes_from_its_plugin_to_the_files_of_its_paper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plugin = read_doc_example("tutorial.md", "python")
    assert len(plugin.splitlines()) <= 20
    (tmp_path / "steady.py").write_text(plugin)
    commands = re.findall(r"```sh\n(.*?)```", (DOCS_DIRECTORY / "tutorial.md").read_text(), re.DOTALL)
    for command in commands:
        arguments = shlex.split(command.replace("\\\n", ""))[1:]
        if arguments[0] == "tune":
            arguments += ["--jobs", "1", "--set", "epochs=1", "max_train=8", "max_eval=8", "tasks=state,size"]
        assert cli.main(arguments) == 0

    trials = pd.read_csv("tuned/tuning.csv")
    assert trials.method.value_counts().to_dict() == {"lora": 4, "zaf": 4, "lora+Steady": 4}
    assert trials["Steady.weight"].nunique() == 3
    assert list(pd.read_csv("report/summary.csv").seeds) == [3, 3, 3]
    included = re.findall(r"{(report/.*?)}", read_doc_example("tutorial.md", "latex"))
    assert len(included) == 2
    assert all((tmp_path / name).is_file() for name in included)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [
        DOCS_DIRECTORY.parent / "README.md",
        *DOCS_DIRECTORY.parent.glob("results/**/*.md"),
        *DOCS_DIRECTORY.glob("*.md"),
    ]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                    anchor
                )


def test_a_benchmark_built_from_the_documented_names_runs(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_BENCHMARK)
    settings = {"epochs": 1, "device": "cpu"}
    runs = clbench.run(benchmark=tmp_path / "custom.py", backbone="tiny", method="lora", out=tmp_path, set=settings)
    assert pd.read_csv(tmp_path / runs.run[0] / "samples.csv").label.tolist() == ["circle", "square"]
