import json
import multiprocessing
import shutil
import socket

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import clbench
from clbench import paper
from clbench.backbones import tiny
from clbench.data.loading import collation
from clbench.data.loading.collation import Collator
from clbench.settings import Settings
from clbench.training.plugins import load_weights
from clbench_benchmarks import scenes
from support import REAL_DATA_DIRECTORY, Trainer, needs_real_data

RUN_COLUMNS = "run benchmark backbone method protocol seed eval_split faa caa ffm steps train_seconds device precision"
CELL_COLUMNS = "run benchmark backbone method seed after_task task task_name accuracy pairwise_accuracy n"
#: One step on each of two tasks, the second of which has a teacher and wild data.
MINIMAL_SETTINGS = {"epochs": 1, "max_train": 8, "max_eval": 4, "tasks": "state,size"}


def get_run_file(tmp_path, runs, name="scores.csv", output_name="out", index=0):
    return tmp_path / output_name / runs.run.iloc[index] / name


@pytest.mark.parametrize("protocol", ["fair", "paper"])
def test_all_14_methods_run_with_no_network(quick_run, monkeypatch, tmp_path, capsys, protocol):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))
    runs = quick_run(paper.METHODS, protocol=protocol, set={"max_train": 16, "max_eval": 4})
    assert list(runs.method) == list(paper.METHODS)
    assert runs.method.nunique() == 14
    assert list(runs.method[runs.caa.isna()]) == list(runs.method[runs.ffm.isna()]) == ["joint"]
    assert len({get_run_file(tmp_path, runs, index=index).read_bytes() for index in range(14)}) == 14
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[:14]] == list(paper.METHODS)


def test_run_directory_files_are_consistent(quick_run, tmp_path):
    runs = quick_run(["zaf", "joint"], set={"antidote.weight": 2})
    assert {*RUN_COLUMNS.split(), "data_fingerprint", "version", "epochs"} <= set(runs)
    assert runs["antidote.weight"].tolist() == pytest.approx([2, np.nan], nan_ok=True)
    assert runs.data_fingerprint.nunique() == 1
    cells = pd.read_csv(tmp_path / "out/accuracy.csv")
    assert list(cells)[:11] == CELL_COLUMNS.split()
    assert cells.groupby("method").after_task.unique().map(list).to_dict() == {"joint": [0, 3], "zaf": [0, 1, 2, 3]}

    scores = pd.read_csv(get_run_file(tmp_path, runs))
    assert (scores.right == 0.5 * (scores.positive_score > 0) + 0.5 * (scores.negative_score < 0)).all()
    matrix = 100 * scores.pivot_table("right", "after_task", "task")
    assert cells.query("method == 'zaf'").accuracy.tolist() == pytest.approx(matrix.to_numpy().ravel())
    assert runs.faa[0] == pytest.approx(matrix.loc[3].mean())

    losses = pd.read_csv(get_run_file(tmp_path, runs, "losses.csv"))
    assert len(losses) == runs.steps[0] == 18
    assert (losses.antidote.isna() == (losses.stage == 1)).all()
    record = json.loads(get_run_file(tmp_path, runs, "run.json").read_text())
    assert (record["format_version"], record["head"], record["versions"]["torch"][:4]) == (
        3,
        "pre-trained",
        torch.__version__[:4],
    )
    assert (len(record["train_seconds"]), len(record["eval_seconds"])) == (3, 4)


@pytest.mark.parametrize(("method", "learner"), [("zaf", "lora"), ("zscl", "continual-ft"), ("moe-adapters",) * 2])
def test_saved_adapters_reproduce_the_saved_scores(quick_run, tmp_path, method, learner):
    runs = quick_run(method, set={"epochs": 1, "max_eval": 8})
    model = Trainer(learner, tiny.load(Settings()), tiny.DEFAULTS).start_stage(0).backbone.eval()
    tensors = load_file(get_run_file(tmp_path, runs, "adapters.safetensors"))
    load_weights(model, {name: value for name, value in tensors.items() if not name.startswith("attributes/")})
    triplets = pd.read_csv(get_run_file(tmp_path, runs, "triplets.csv"))[["image", "positive", "negative"]]
    logits = model(Collator(scenes.load().images, model.tokenizer, model.image_size)(triplets.to_numpy().tolist()))
    saved = pd.read_csv(get_run_file(tmp_path, runs)).query("after_task == 3")[["positive_score", "negative_score"]]
    np.testing.assert_allclose((logits[:, 1] - logits[:, 0]).detach().view(-1, 2), saved, atol=1e-4)


def test_results_depend_on_the_seed_but_not_on_workers_paths_or_earlier_runs(quick_run, tmp_path, data):
    arguments = {"benchmark": "vg-7", "seeds": [0, 1]}
    settings = MINIMAL_SETTINGS | {"epochs": 2, "max_train": 16}
    first = quick_run("moe-adapters+antidote", set=settings, data=data, **arguments)
    moved = shutil.copytree(data, tmp_path / "elsewhere")
    second = quick_run(["zscl", "moe-adapters+antidote"], "again", settings | {"workers": 2}, data=moved, **arguments)
    assert list(first.run) == list(second.run[1::2])
    assert not multiprocessing.active_children()
    for name in ("scores.csv", "losses.csv"):
        same_seed = get_run_file(tmp_path, first, name), get_run_file(tmp_path, first, name, output_name="again")
        assert same_seed[0].read_bytes() == same_seed[1].read_bytes()
        assert same_seed[0].read_bytes() != get_run_file(tmp_path, first, name, index=1).read_bytes()


def test_second_command_adds_runs_and_skips_finished_ones(quick_run, tmp_path):
    first = quick_run("lora", set=MINIMAL_SETTINGS)
    second = quick_run(["lora", "ema-lora+antidote", "zaf"], set=MINIMAL_SETTINGS | {"antidote.weight": 2})
    assert list(second.method) == ["lora", "zaf"]
    assert second.train_seconds[0] == first.train_seconds[0]
    quick_run("lora", set=MINIMAL_SETTINGS | {"lr": 0.001})
    assert sorted(pd.read_csv(tmp_path / "out/runs.csv").lr) == [0.001, 0.01, 0.01]


def test_changed_image_or_caption_changes_the_run_id(quick_run, data):
    def get_identity():
        run = quick_run(benchmark="vg-7", data=data, set={"epochs": 0}).iloc[0]
        return run.run, run.data_fingerprint

    seen = [*get_identity()]
    for path in (data / "images/VG_100K").iterdir():
        Image.open(path).rotate(180).save(path)
    seen += get_identity()
    (state := data / "data/Attribute/vg/state.json").write_text(state.read_text().replace("dry", "damp"))
    assert len({*seen, *get_identity()}) == 6


def test_zero_epochs_only_evaluate(quick_run):
    untrained, trained = quick_run("zaf", protocol="paper", grid={"epochs": [0, 1]}).itertuples()
    assert (untrained.steps, untrained.faa) == (0, trained.zero_shot_accuracy)


def test_task_and_wild_images_are_augmented_and_test_images_are_not(quick_run, data, monkeypatch):
    calls = []
    monkeypatch.setattr(
        collation,
        "apply_crop_and_flip",
        lambda image, size, allow_flip: calls.append(size) or image.resize((size, size)),
    )
    quick_run("zaf", benchmark="vg-7", data=data, set={"recompute": False})
    assert len(calls) == 2 * 24 * (3 + 2)  # epochs, rows, and three tasks of which two have wild data


def test_unset_value_is_shown_and_a_finished_run_is_relabeled(quick_run, tmp_path, capsys):
    runs = quick_run("zaf", set=MINIMAL_SETTINGS, grid={"wild.size": [None, 16]})
    assert runs["wild.size"].tolist() == ["none", 16]
    assert "wild.size 16" not in capsys.readouterr().out
    quick_run([{"name": "zaf", "label": "scarce", "set": {"wild.size": 16}}], set=MINIMAL_SETTINGS)
    assert set(pd.read_csv(tmp_path / "out/runs.csv").label) == {"zaf", "scarce"}


def test_validation_leaves_the_test_split_untouched(quick_run, tmp_path):
    runs = quick_run(set={"eval_split": "validation", "epochs": 1, "max_train": 8})
    validation = {row.image for task in scenes.load().tasks.values() for row in task["validation"]}
    assert set(pd.read_csv(get_run_file(tmp_path, runs, "triplets.csv")).image) <= validation


def test_captions_backbone_needs_no_images_and_fair_generates_missing_wild_data(quick_run, data):
    shutil.rmtree(data / "images")
    (data / "zero_shot.json").unlink()
    arguments = {"benchmark": "vg-vaw-7", "backbone": "captions", "data": data}
    run = quick_run("zaf", set=MINIMAL_SETTINGS, **arguments).iloc[0]
    assert (run["wild.source"], run["head"]) == ("generated", "new")
    with pytest.raises(clbench.UserError, match=r"zero_shot\.json"):
        quick_run("zaf", protocol="paper", **arguments)


def test_wild_table_is_identified_by_its_content(quick_run, tmp_path, data):
    (data / "wild.csv").write_text("image,caption\nimages/VG_100K/1.jpg,red cross\nimages/VG_100K/2.jpg,a square\n")
    tables = [data / "wild.csv", shutil.copytree(data, tmp_path / "copy") / "wild.csv"]
    assert len(quick_run("zaf", set=MINIMAL_SETTINGS, grid={"wild.source": [*tables, "clean"]})) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "joint+antidote"}, "does not learn tasks sequentially"),
        ({"method": "independent+distill"}, "does not learn tasks sequentially"),
        ({"method": "zaf+weight-ensemble"}, "its own weight average"),
        ({"method": ["lora", "zscl"], "backbone": "captions"}, "no pre-trained matching head"),
        ({"protocol": "paper", "set": {"max_train": 15}}, "'state' has 15 training rows, fewer than a batch of 16"),
        ({"method": "zaf", "protocol": "paper", "set": {"wild.size": 7}}, "'size' has 7 wild rows"),
        ({"set": {"tasks": "colour"}}, "Did you mean 'color'"),
        ({"set": {"device": "cuda:99"}}, "this machine has only"),
        ({"method": ["lora", {"name": "lora", "label": "mine"}]}, "the same settings and run id"),
        ({"benchmark": "vg-7"}, "needs --data"),
    ],
)
def test_invalid_run_raises_before_any_training(quick_run, tmp_path, arguments, message):
    with pytest.raises(clbench.UserError, match=message):
        quick_run(**arguments)
    assert not (tmp_path / "out").exists()


def test_failed_run_leaves_no_run_directory_and_other_runs_continue(quick_run, tmp_path):
    with pytest.raises(clbench.RunError, match="1 of 2 runs failed"):
        quick_run(set={"tasks": "state", "max_eval": 4}, grid={"lr": [1e30, 1e-3]})
    assert pd.read_csv(tmp_path / "out/runs.csv").lr.tolist() == [1e-3]
    assert "not finite" in pd.read_csv(tmp_path / "out/failures.csv").cause.item()
    assert len(list(tmp_path.glob("out/scenes_*"))) == 1


def test_bfloat16_is_recorded_and_stays_near_float32(quick_run, tmp_path):
    settings = MINIMAL_SETTINGS | {"max_train": 24}
    runs = quick_run(
        ["construct-vl+antidote", "moe-adapters"], set=settings, grid={"precision": ["float32", "bfloat16"]}
    )
    assert list(runs.precision) == ["float32", "bfloat16"] * 2
    losses = [pd.read_csv(get_run_file(tmp_path, runs, "losses.csv", index=index)).loss for index in range(4)]
    for float32_losses, bfloat16_losses in (losses[:2], losses[2:]):
        assert float32_losses[0] != bfloat16_losses[0]
        assert bfloat16_losses[:3].tolist() == pytest.approx(float32_losses[:3].tolist(), rel=0.05)


@needs_real_data
def test_zaf_trains_on_real_images(quick_run):
    run = quick_run("zaf", benchmark="vg-7", data=REAL_DATA_DIRECTORY / "vg-sample").iloc[0]
    assert (run.steps, run.split) == (18, "hash")
