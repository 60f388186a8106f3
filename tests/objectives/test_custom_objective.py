"""An objective with text answers, a custom loss and a corpus-level metric needs only an entry in `OBJECTIVES`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import clbench
from clbench.cli import main
from clbench.data.loading.collation import Collator
from clbench.data.validation import DataChecker
from clbench.objectives.objective import Objective
from clbench.objectives.predictor import Predictor
from clbench.objectives.registry import OBJECTIVES
from clbench.results.imported.result_files import read_result_file
from clbench_benchmarks import shapes

BENCHMARK_SOURCE = """
from dataclasses import replace
from typing import NamedTuple

from clbench_benchmarks import shapes

class Question(NamedTuple):
    image: str
    question: str
    answer: str

def load(data):
    benchmark = shapes.load()
    tasks = {
        task: {
            split: [Question(row.image, "square", row.label) for row in rows[:8]]
            for split, rows in benchmark.tasks[task].items()
        }
        for task in ("state", "color")
    }
    return replace(benchmark, tasks=tasks, objective="answering", classes={}, wild={})
"""
ANSWERS = [name for task in ("state", "color") for name in shapes.load().classes[task].names]


class AnswerCollator(Collator):
    def collate_labeled(self, samples):
        batch = self.collate_with_shared_captions(samples, ANSWERS)
        return [batch, torch.tensor([ANSWERS.index(sample.answer) for sample in samples])]


class AnswerChecker(DataChecker):
    sample_count_key = "questions"

    def check_samples(self):
        return {"empty_answers": sum(not row.answer for row in self.rows)}


class AnswerPredictor(Predictor):
    def generate_answer(self, image):
        return ANSWERS[self.model(self.build_batch(image, ANSWERS, shares_captions=True)).argmax()]


class Answering(Objective):
    name = "answering"
    sample_columns = ("image", "question", "answer")
    checker_class = AnswerChecker
    predictor_class = AnswerPredictor

    def make_collator(self, **fields):
        return AnswerCollator(**fields)

    def loss(self, logits, labels):
        return torch.nn.functional.multi_margin_loss(logits, labels)

    def own_logits(self, logits, batch):
        return list(logits)

    def distance(self, logits, teacher_logits):
        return (logits.softmax(-1) - teacher_logits.softmax(-1)).abs().sum(-1).mean() / 2

    def score(self, evaluation):
        collator = replace(self.collator, augment="none")
        batches = [collator.collate_labeled(self.tasks[index].evaluation)[0] for index in evaluation.task_indices]
        return [np.array(ANSWERS)[evaluation.model(batch).argmax(-1).numpy()] for batch in batches]

    def build_score_table(self, scores, task):
        is_correct = scores == [sample.answer for sample in task.evaluation]
        return pd.DataFrame({"predicted": scores, "right": is_correct.astype(int)})

    def compute_metrics(self, scores, task):
        references = {sample.answer for sample in task.evaluation}
        return super().compute_metrics(scores, task) | {"coverage": len(references & set(scores)) / len(references)}


def test_a_custom_objective_runs_reports_and_checks_its_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(OBJECTIVES, Answering.name, Answering)
    benchmark, output_directory = tmp_path / "questions.py", tmp_path / "runs"
    benchmark.write_text(BENCHMARK_SOURCE)
    settings = {"device": "cpu", "epochs": 2, "batch_size": 4, "wild.source": "current"}
    runs = clbench.run(benchmark=benchmark, backbone="tiny", method="zaf", out=output_directory, set=settings)
    run_directory = output_directory / runs.run[0]
    assert "restarts" not in capsys.readouterr().err
    assert (pd.read_csv(run_directory / "losses.csv").answering >= 0).all()

    scores = pd.read_csv(run_directory / "scores.csv").merge(pd.read_csv(run_directory / "samples.csv"))
    cells = scores.groupby(["after_task", "task"])
    expected_coverage = [len(set(cell.answer) & set(cell.predicted)) / cell.answer.nunique() for _, cell in cells]
    for directory in (run_directory, output_directory):
        table = pd.read_csv(directory / "accuracy.csv")
        assert table["metric.coverage"].tolist() == pytest.approx(expected_coverage)
        assert table.accuracy.tolist() == pytest.approx(list(100 * cells.right.mean()))
    (imported_run,) = read_result_file(output_directory / "accuracy.csv")
    assert [cell.model_extra["metric.coverage"] for cell in imported_run.cells] == pytest.approx(expected_coverage)

    clbench.report(output_directory, out=tmp_path / "report")
    assert pd.read_csv(tmp_path / "report/summary.csv").method.tolist() == ["zaf"]
    assert "predicted" in clbench.inspect(run_directory, out=tmp_path / "inspection")
    last_row = scores.iloc[-1]
    predictor = clbench.load_run(run_directory, trust_code=True)
    assert predictor.generate_answer(shapes.load().images.open(last_row.image)) == last_row.predicted

    assert clbench.check_data(benchmark=benchmark)["empty_answers"] == 0
    assert main(["data", "check", "--benchmark", str(benchmark)]) == 0
    assert "48 questions" in capsys.readouterr().out
