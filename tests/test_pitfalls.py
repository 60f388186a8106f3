"""Regression tests for known bugs of similar tools and of our dependencies. These are tested elsewhere:

[CLS] is used instead of [ENC]                          conformance/, test_pretrained
frozen adapters are trained, or new ones are not        test_learners
a classification head has an unknown origin             test_runs, test_blip
a loss term is always zero                              test_regularizers
forgetting is silently zero                             test_metrics
one seed gives different results                        test_runs
a download link is dead                                 test_blip
settings differ from the paper without a note           test_paper_tables
Avalanche ignores `collate_fn`                          test_plugins
Avalanche's SI has no effect on a CPU                   test_plugins
Avalanche's A-GEM cannot be checkpointed                test_plugins
importances refer to replaced parameters                test_plugins
importing Avalanche takes ten seconds                   test_cli
the FLOP counter ignores fused attention                test_speed
BLIP does not support gradient checkpointing            test_speed
BLIP cannot reuse an image encoding across captions     test_regularizers
SigLIP rejects every caption                            test_pretrained
"""

import json

import pytest
from avalanche.core import SupervisedPlugin

import clbench
from clbench.data.triplets import assign_split_by_hash
from clbench.models.adapters.lora import get_lora_layers
from clbench.models.blip.model import Blip
from support import Trainer, make_random_batch, make_small_blip


def test_adapters_are_injected_at_lora_sites_without_wrapping_the_model():
    sites = set(make_small_blip().lora_sites())
    run = Trainer("lora", make_small_blip()).start_stage(0)
    assert type(run.strategy.backbone) is Blip
    assert set(get_lora_layers(run.backbone)) == sites
    assert len(sites) == 2 * 4 + 2 * 10


def test_skip_bad_images_is_opt_in_counted_and_changes_the_fingerprint(quick_run, data, tmp_path, capsys):
    options = {"benchmark": "vg-7", "data": data, "method": "zaf"}
    values = {"tasks": "state,size", "epochs": 1, "max_train": None, "skip_bad_images": True}
    complete = quick_run(set=values, **options).iloc[0]
    empty_path, missing_path = [
        path for path in sorted(data.glob("images/*/*")) if assign_split_by_hash(path.name) == "train"
    ][:2]
    empty_path.write_bytes(b"")
    missing_path.unlink()
    with pytest.raises(clbench.UserError, match=rf"missing: VG_100K/{missing_path.name}.*data fetch"):
        quick_run(set=values | {"skip_bad_images": False}, **options)
    reduced = quick_run(set=values, **options).iloc[0]
    assert (complete.skipped_images, reduced.skipped_images) == (0, 2)
    assert complete.data_fingerprint != reduced.data_fingerprint
    assert "Skipped: 2 images" in capsys.readouterr().out
    record = json.loads((tmp_path / "out" / reduced.run / "run.json").read_text())
    assert record["skipped_names"] == [f"VG_100K/{path.name}" for path in (empty_path, missing_path)]


def test_plugin_that_leaves_the_model_in_eval_mode_does_not_disable_dropout():
    class EvalModePlugin(SupervisedPlugin):
        def before_training_iteration(self, strategy, **kwargs):
            strategy.model.eval()

    run, modes = Trainer("lora", make_small_blip(), plugins=[EvalModePlugin()]), []
    run.backbone.head.register_forward_hook(lambda module, *_: modes.append(module.training))
    run.start_stage(0).train([make_random_batch(run.backbone, 0)] * 2)
    assert modes == [True, True]
