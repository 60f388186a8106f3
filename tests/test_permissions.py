"""A path that is inaccessible is never treated as missing."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import clbench
from clbench.data.sources.vl_checklist import read_split_file
from clbench.data.wild.files import read_wild_file
from clbench.results.discovery import collect_runs
from clbench.user_code.path_options import compute_path_digest

STORED = Path(__file__).parent / "stored"
NOBODY_UID = 65534


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)


@contextmanager
def restrict_access(path, mode=0o000):
    """Sets `mode` on the directory `path`, and switches to an unprivileged user, because root ignores it."""
    user_id = os.geteuid()
    Path(path).chmod(mode)
    os.seteuid(user_id or NOBODY_UID)
    try:
        yield
    finally:
        os.seteuid(user_id)
        Path(path).chmod(0o755)


@pytest.mark.parametrize("mode", [0o000, 0o111, 0o444])
def test_unreadable_results_directory_raises(mode):
    shutil.copytree(STORED / "format1", "all/mine")
    shutil.copytree(STORED / "format2", "all/theirs")
    assert len(collect_runs([Path("all")])) == 2
    with restrict_access("all/theirs", mode), pytest.raises(PermissionError, match="all/theirs"):
        collect_runs([Path("all")])


def test_unreadable_wild_directory_raises():
    for name in ("a.jpg", "inner/b.JPG", "inner/.c.jpg", ".hidden/d.jpg", "notes.txt"):
        Path("wild", name).parent.mkdir(exist_ok=True)
        Path("wild", name).touch()
    assert [row.image for row in read_wild_file(Path("wild")).rows] == ["a.jpg", "inner/b.JPG"]
    with restrict_access("wild/inner"), pytest.raises(PermissionError, match="wild/inner"):
        read_wild_file(Path("wild"))


def test_inaccessible_split_file_does_not_fall_back_to_hash_split():
    Path("private").mkdir()
    Path("split_file.pickle").symlink_to("private/split_file.pickle")
    with restrict_access("private"), pytest.raises(PermissionError):
        read_split_file(Path("split_file.pickle"))


def test_digest_of_inaccessible_directory_raises():
    Path("notes").mkdir()
    Path("notes/first.txt").touch()
    with restrict_access("notes", 0o444), pytest.raises(clbench.UserError, match="Check its permissions"):
        compute_path_digest(Path("notes"))


def test_source_avoids_pathlib_checks_that_suppress_errors():
    sources = Path(clbench.__file__).parent.rglob("*.py")
    offending_files = [path.name for path in sources if re.search(r"\.(exists|is_file|is_dir)\(\)", path.read_text())]
    assert offending_files == ["visual_genome.py"]  # it also inspects zip members, and reports every missing image
