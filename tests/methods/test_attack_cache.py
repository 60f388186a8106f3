"""`pseudo-replay` caches its attacks for a task if they are deterministic, and otherwise recomputes them per step."""

import pandas as pd
import pytest

from clbench_methods import pseudo_replay
from hf_models import write_model

#: Three steps per epoch, and two epochs. The second task has one earlier model, and the third has two.
ATTACKS_PER_EPOCH = 3 * (1 + 2)
SETTINGS = {"pseudo-replay.moves": 2, "lr": 1e-3, "lora.init": "normal", "max_eval": 2}
INVERTING_PLUGIN_SOURCE = """
from dataclasses import replace
from avalanche.core import SupervisedPlugin

class Inverting(SupervisedPlugin):
    def before_forward(self, strategy, **kwargs):
        strategy.mbatch[0] = replace(strategy.mb_x, images=255 - strategy.mb_x.images)
"""


@pytest.fixture
def attack_calls(monkeypatch, call_log):
    attack = pseudo_replay.PseudoReplay.attack
    monkeypatch.setattr(pseudo_replay.PseudoReplay, "attack", lambda *args: call_log.append(1) or attack(*args))
    return call_log


@pytest.mark.parametrize("backbone", ["tiny", "clip"])
def test_cached_attacks_give_the_same_losses_as_uncached_ones(quick_run, tmp_path, monkeypatch, attack_calls, backbone):
    if backbone == "clip":
        backbone = write_model("clip", tmp_path / "clip")

    def train_and_read_losses(directory_name):
        run = quick_run("construct-vl", directory_name, SETTINGS, backbone=backbone).run[0]
        return pd.read_csv(tmp_path / directory_name / run / "losses.csv")

    cached = train_and_read_losses("cached")
    assert len(attack_calls) == ATTACKS_PER_EPOCH
    attack_calls.clear()
    monkeypatch.setattr(pseudo_replay, "MAX_CACHE_BYTES", 100)
    uncached = train_and_read_losses("uncached")
    assert len(attack_calls) > 2 * ATTACKS_PER_EPOCH
    assert uncached["pseudo-replay"].max() > 1e-4
    pd.testing.assert_frame_equal(cached, uncached, rtol=0, atol=1e-5)


@pytest.mark.parametrize("values", [{"augment": "crop"}, {"teacher_dropout": True}])
def test_stochastic_attacks_are_recomputed_in_every_epoch(quick_run, attack_calls, values):
    quick_run("construct-vl", set=SETTINGS | values)
    assert len(attack_calls) == 2 * ATTACKS_PER_EPOCH


@pytest.mark.parametrize("plugin", ["replay", "mine.py:Inverting"])
def test_a_batch_modified_by_another_plugin_misses_the_cache(quick_run, tmp_path, monkeypatch, attack_calls, plugin):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(INVERTING_PLUGIN_SOURCE)
    quick_run(f"construct-vl+{plugin}", set=SETTINGS)
    assert len(attack_calls) == 3 * ATTACKS_PER_EPOCH
