"""A stored run is loaded from the snapshot of its user code, and only with `trust_code`."""

import shutil
from pathlib import Path

import pytest

from clbench import UserError, load_run
from clbench.planning.stored_plugins import load_stored_backbone, load_stored_learner
from clbench.results.store import read_record
from clbench.settings import Settings

EVAL_ONLY_SETTINGS = {"epochs": 0, "max_eval": 4, "tasks": "state"}
FORMAT_1 = Path(__file__).parents[1] / "stored" / "format1"
LEARNER_SOURCE = """
from dataclasses import dataclass
from pathlib import Path
from clbench.backbones import tiny
from clbench_methods.lora import Lora

Path("ran").touch()

class Marker:
    pass

@dataclass
class Mine(Lora):
    share: float = 0.5
    file: Path | None = None

    def scale(self):
        from helper import SCALE
        return SCALE, Marker

def load(settings):
    model = tiny.load(settings)
    model.marker = Marker()
    return model
"""


@pytest.fixture(autouse=True)
def write_user_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lab").mkdir()
    Path("lab/mine.py").write_text(LEARNER_SOURCE)
    Path("lab/helper.py").write_text("SCALE = 1")


@pytest.fixture
def store_run(quick_run):
    def store(method="lab/mine.py:Mine", set=None, **arguments):
        run_directory = Path("out", quick_run(method, set=EVAL_ONLY_SETTINGS | (set or {}), **arguments).run.item())
        Path("ran").unlink()
        return read_record(run_directory), run_directory

    return store


def test_snapshot_loads_after_the_source_is_deleted_and_the_run_directory_is_moved(store_run):
    record, run_directory = store_run(backbone="lab/mine.py", set={"Mine.share": 0.25})
    shutil.rmtree("lab")
    moved = run_directory.rename("moved")
    model = load_stored_backbone(record, moved, trust_code=True).load(Settings())
    learner = load_stored_learner(record, moved, trust_code=True)
    assert learner.share == 0.25
    assert learner.scale() == (1, type(model.marker))


@pytest.mark.parametrize("arguments", [{}, {"method": "lora", "backbone": "lab/mine.py"}])
def test_no_code_runs_without_trust(store_run, arguments):
    record, run_directory = store_run(**arguments)
    for stored_record in (record, record.model_copy(update={"code": {}, "format_version": 1})):
        for load in (load_stored_learner, load_stored_backbone):
            with pytest.raises(UserError, match="--trust-code"):
                load(stored_record, run_directory, trust_code=False)
    assert not Path("ran").exists()


def test_modified_or_missing_snapshot_files_and_modified_inputs_raise(store_run):
    Path("input.txt").write_text("1")
    record, run_directory = store_run(set={"Mine.file": "input.txt"})
    Path("input.txt").write_text("2")
    with pytest.raises(UserError, match=r"input\.txt, which the learner"):
        load_stored_learner(record, run_directory, trust_code=True)
    (helper,) = run_directory.glob("code/*/helper.py")
    helper.write_text("SCALE = 2")
    with pytest.raises(UserError, match=r"helper\.py.* has changed"):
        load_stored_learner(record, run_directory, trust_code=True)
    helper.unlink()
    with pytest.raises(UserError, match=r"helper\.py is missing"):
        load_stored_learner(record, run_directory, trust_code=True)


def test_an_installed_plugin_needs_trust_only_once_it_has_changed(store_run, monkeypatch):
    Path("lab/lab-1.dist-info").mkdir()
    Path("lab/lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    Path("lab/lab-1.dist-info/entry_points.txt").write_text("[clbench.plugins]\nours = mine:Mine\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path("lab").absolute())
        record, run_directory = store_run("ours", set={"ours.share": 0.25})
        assert load_stored_learner(record, run_directory, trust_code=False).share == 0.25
        Path("lab/helper.py").write_text("SCALE = 2")
        with pytest.raises(UserError, match="has changed since the run"):
            load_stored_learner(record, run_directory, trust_code=False)
    learner = load_stored_learner(record, run_directory, trust_code=True)
    assert (learner.share, learner.scale()[0]) == (0.25, 1)


# The release that wrote format 1 gave the first fingerprint to the method. The second is made from the digests that
# that release gives the same files under Python 3.12.1.
@pytest.mark.parametrize(
    ("helper", "released"),
    [
        ("SCALE = 1  # a comment is no edit", "e799cbf51736ac36677a6ece3a32d9b5cc1256148361746d62b15a8399e383fd"),
        ("""SCALE = int(f"{len('a')}")""", "ec01747b3855425a6608cf9b2c94527ea860d028c9ea5e7455984a7314ea60f6"),
    ],
)
def test_format_1_run_loads_unless_its_code_was_edited(helper, released):
    record = read_record(next(FORMAT_1.glob("*/run.json")).parent)
    references = record.references.model_copy(update={"method": f"{Path('lab/mine.py').resolve()}:Mine+antidote"})
    fingerprints = record.fingerprints.model_copy(update={"method": released})
    record = record.model_copy(update={"references": references, "fingerprints": fingerprints})
    Path("lab/helper.py").write_text(helper)
    assert load_stored_learner(record, FORMAT_1, trust_code=True).scale()[0] == 1
    Path("lab/helper.py").write_text("SCALE = 2")
    with pytest.raises(UserError, match="was edited after the run"):
        load_stored_learner(record, FORMAT_1, trust_code=True)


def test_dynamic_import_in_a_restored_learner_uses_the_snapshot(quick_run):
    build = "\n    def build(self, stage):\n        super().build(stage)\n"
    build += "        Path('built').write_text(str(__import__('importlib').import_module('helper').SCALE))\n"
    Path("lab/mine.py").write_text(LEARNER_SOURCE.replace("\n    def scale(", f"{build}\n    def scale("))
    (run,) = quick_run("lab/mine.py:Mine", set={"epochs": 1, "max_train": 8, "tasks": "state"}).run
    Path("lab/helper.py").write_text("SCALE = 22")
    Path("built").unlink()
    load_run(Path("out", run), trust_code=True)
    assert Path("built").read_text() == "1"
