from pathlib import Path

import pandas as pd
import pytest

from clbench.errors import UserError
from clbench.reports.analysis import forgotten
from clbench.results.store import read_samples
from clbench.tools.audit import audit_data
from clbench.tools.inspection import inspect_run
from dataset_files import write_parquet
from simulation import write_run

STORED = Path(__file__).parents[1] / "stored" / "format1"
BENCHMARK = """
from pathlib import Path
from types import SimpleNamespace
from PIL import Image

Path(__file__).with_name("was run").touch()

def load(data):
    return SimpleNamespace(images=SimpleNamespace(open=lambda name: Image.new("RGB", (8, 8))))
"""


def test_format1_run_can_be_inspected(tmp_path):
    (run_directory,) = STORED.glob("scenes_*")
    inspect_run(run_directory, tmp_path)
    assert {"task_name", "image", "positive", "negative"} <= set(pd.read_csv(tmp_path / "forgotten.csv"))


def test_examples_match_scores_even_without_images(tmp_path):
    run_directory = write_run(
        tmp_path / "runs", references={"benchmark": "gone.csv", "backbone": "tiny", "method": "lora"}
    )
    examples = inspect_run(run_directory, tmp_path)

    scores = pd.read_csv(run_directory / "scores.csv")
    correct = scores[(scores.positive_score > 0) & (scores.negative_score <= 0)]
    initial, final = correct[correct.after_task == correct.task], correct[correct.after_task == scores.after_task.max()]
    expected = set(zip(initial.task, initial.triplet, strict=True))
    expected -= set(zip(final.task, final.triplet, strict=True))
    assert expected
    assert set(zip(examples.task, examples.triplet, strict=True)) == expected
    page = (tmp_path / "inspect.html").read_text()
    assert page.count("no image") == len(expected)
    assert "gone.csv" in page


def test_user_benchmark_code_runs_only_with_trust_code(tmp_path):
    (tmp_path / "mine.py").write_text(BENCHMARK)
    references = {"benchmark": f"{tmp_path / 'mine.py'}:load", "backbone": "tiny", "method": "lora"}
    run_directory = write_run(tmp_path / "runs", references=references)

    inspect_run(run_directory, tmp_path / "out")
    assert not (tmp_path / "was run").exists()
    assert "--trust-code" in (tmp_path / "out/inspect.html").read_text()

    examples = inspect_run(run_directory, tmp_path / "out", trust_code=True)
    assert (tmp_path / "out/inspect.html").read_text().count("<img") == len(examples)


def test_directory_of_many_runs_is_rejected(tmp_path):
    with pytest.raises(UserError, match="not a run directory"):
        inspect_run(STORED, tmp_path)


@pytest.mark.parametrize("box", [{}, {"bbox_x": 1, "bbox_y": 0, "bbox_w": 2, "bbox_h": 3}], ids=["whole", "cropped"])
def test_a_parquet_dataset_is_audited_and_its_images_are_shown(tmp_path, monkeypatch, box):
    columns = {"image": [10, 200], "label": [0, 1]} | {name: [value] * 2 for name, value in box.items()}
    write_parquet(tmp_path / "pets/test.parquet", columns, {"label": ["cat", "dog"]})
    audit = audit_data(None, [str(tmp_path / "pets")])
    assert (audit["labelled_images"], audit["unreadable_images"], audit["missing_images"]) == (2, [], [])

    references = {"benchmark": str(tmp_path / "pets"), "backbone": "tiny", "method": "lora"}
    run_directory = write_run(tmp_path / "runs", references=references)
    image_name = "test.parquet#1" + ("#xywh=1,0,2,3" if box else "")
    monkeypatch.setattr(forgotten, "read_samples", lambda *arguments: read_samples(*arguments).assign(image=image_name))
    examples = inspect_run(run_directory, tmp_path / "out")
    assert (tmp_path / "out/inspect.html").read_text().count("<img") == len(examples) > 0
