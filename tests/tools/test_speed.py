"""Regression tests on the operation counts of a step, and tests of `clbench speed`. None asserts on a duration."""

from contextlib import nullcontext
from dataclasses import replace

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor_config

import clbench
from clbench import paper
from clbench.errors import RunError, UserError
from clbench.models.blip.plain import convert_to_plain_blip
from clbench.models.layers import compilation
from clbench.planning.method import parse_method
from clbench.tools.speed.counting import OperationCounter
from clbench.tools.speed.fake_tensors import FakeCpuTensorMode
from clbench.tools.speed.measure import measure_methods, profile_step
from clbench.tools.speed.options import SpeedOptions
from clbench.tools.speed.plain_clip import convert_to_plain_clip
from clbench.tools.speed.projection import compute_total_hours, project_hours
from clbench.tools.speed.random_models import build_paper_size_blip, build_small_clip
from clbench.tools.speed.workload import StepConfig, Workload
from clbench.training import activation_checkpointing
from clbench.utils.devices import autocast
from support import CPU, SMALL_ARCHITECTURE, Trainer, make_random_batch, make_small_blip

#: GFLOP per triplet.
GFLOP_BUDGETS = {"eval": 125, "continual-ft": 420, "lora": 280, "layered-lora": 280, "zaf": 685}
VIT_GFLOP = 111
COLUMNS = "method implementation task device precision gflop_per_triplet seconds_per_triplet"


def count_steps(**options):
    """Returns the rows of speed.csv without timings, by method."""
    speed_options = SpeedOptions(implementation=["clbench"], flops_only=True, set={"device": "cpu"}, **options)
    return {row["method"]: row for (row,) in measure_methods(speed_options)}


def train_two_tasks(method, model, values=None):
    trainer = Trainer(method, model, {"lora.rank": 2, "pseudo-replay.moves": 2, **(values or {})})
    steps = []
    for stage in range(2):
        batches = [make_random_batch(model, seed + stage) for seed in (0, 2)]
        wild = [make_random_batch(model, seed + stage) for seed in (4, 6)]
        # If the model equaled its teacher, the gradient of an L1 term would be the sign of a rounding error.
        for value in trainer.start_stage(stage).strategy.model.parameters():
            value.data += 0.02 * torch.randn_like(value)
        steps += trainer.train(batches, wild)
    return steps


def test_paper_size_steps_are_within_flop_budgets():
    rows = count_steps(method=list(GFLOP_BUDGETS))
    for method, budget in GFLOP_BUDGETS.items():
        assert VIT_GFLOP < rows[method]["gflop_per_triplet"] <= budget, method
    assert rows["layered-lora"]["stored_parameters"] == 223_941_122 + 4 * 6_193_152
    assert rows["zaf"]["trainable_parameters"] == 6_193_152


def test_paper_size_construct_vl_step_is_within_its_flop_budget():
    # A task's first step has no fewer FLOPs than its later ones, so this slow case skips the warm-up step.
    with FakeCpuTensorMode():
        config = StepConfig(build_paper_size_blip(), parse_method("construct-vl"), {"recompute": False}, CPU, task=4)
        workload = Workload(config)
        with OperationCounter(CPU) as counter:
            workload.run_round()
    assert VIT_GFLOP < counter.flops / workload.samples_per_round / 1e9 <= 830


def test_mtil_steps_are_within_flop_budgets():
    rows = count_steps(benchmark="mtil", method=["continual-ft", "zscl"], task=1)
    assert (rows["zscl"]["batch_size"], rows["zscl"]["tokens"]) == (64, 12)
    assert 6_000 < rows["continual-ft"]["gflop_per_step"] <= 6_900
    assert 14_000 < rows["zscl"]["gflop_per_step"] <= 15_800


def test_a_lora_step_in_bfloat16_moves_at_most_110_gb_in_the_vit():
    values = {"precision": "bfloat16", "recompute": False}
    with FakeCpuTensorMode():
        workload = Workload(StepConfig(build_paper_size_blip(), parse_method("lora"), values, CPU))
        with OperationCounter(CPU) as counter:
            with autocast(CPU, "bfloat16"):
                hidden_states = workload.model.encode(workload.batch.images).hidden_states
            hidden_states.backward(torch.empty_like(hidden_states))
    assert len(hidden_states) == 56
    assert 50e9 < counter.moved_bytes <= 110e9


def test_construct_vl_takes_at_most_42_000_operations_on_task_7():
    # The count depends on the depth but hardly on the hidden size, so a narrow model with real tensors is enough.
    architecture = replace(
        SMALL_ARCHITECTURE, num_vision_layers=12, num_text_layers=12, text_dropout=0.1, drop_path=0.1, image_size=48
    )
    values = {"precision": "bfloat16", "recompute": False, "batch_size": 2}
    workload = Workload(StepConfig(make_small_blip(architecture), parse_method("construct-vl"), values, CPU, task=7))
    workload.run_round()
    with OperationCounter(CPU) as counter:
        workload.run_round()
    assert 30_000 < counter.operation_count <= 42_000


@pytest.mark.parametrize("mode", [nullcontext, FakeCpuTensorMode])
def test_counter_matches_analytic_counts(mode):
    with mode(), OperationCounter(CPU) as counter:
        query = torch.ones(2, 3, 5, 8)
        F.scaled_dot_product_attention(query, query, query)
        assert counter.flops == 2 * (2 * 2 * 3 * 5 * 5 * 8)
        counter.reset()
        (torch.ones(10, 20) @ torch.ones(20, 30)).view(-1)
    assert (counter.flops, counter.live_bytes) == (2 * 10 * 20 * 30, query.nbytes)
    assert counter.peak_bytes == query.nbytes + 4 * (200 + 600 + 300)
    # Two matrices are written and then read, and their product is written. The view is not counted.
    assert (counter.operation_count, counter.moved_bytes) == (3, 4 * (2 * 200 + 2 * 600 + 300))


def test_fake_tensors_give_the_counts_of_a_real_step():
    values = {"precision": "bfloat16", "recompute": False, "batch_size": 2}
    config = StepConfig(make_small_blip(), parse_method("zaf"), values, CPU, task=2)
    workload = Workload(config)
    workload.run_round()
    with OperationCounter(CPU) as counter:
        workload.run_round()
    fake_counts = profile_step(config)
    assert fake_counts["operations"] == counter.operation_count
    assert fake_counts["gflop_per_step"] == counter.flops / 1e9
    assert fake_counts["gb_moved"] == counter.moved_bytes / 1e9


def test_plain_clip_gives_the_same_logits_from_padded_captions():
    model = build_small_clip()
    batch = replace(make_random_batch(model, 0, image_count=1, captions_per_image=4), shares_captions=True)
    plain = convert_to_plain_clip(model)
    assert plain.embed(batch.tokens).shape[-1] == 77
    torch.testing.assert_close(plain(batch), model(batch))


@pytest.mark.parametrize("method", [name for name in paper.TABLE2 if name != "moe-adapters"])
def test_plain_gives_the_same_losses(method):
    expected = [step["loss"] for step in train_two_tasks(method, make_small_blip())]
    plain_steps = train_two_tasks(method, convert_to_plain_blip(make_small_blip()))
    assert [step["loss"] for step in plain_steps] == pytest.approx(expected, rel=1e-4)


def test_plain_gives_the_same_logits_with_moe_adapters_in_eval_mode():
    trainer = Trainer("moe-adapters", make_small_blip())
    batch = make_random_batch(trainer.backbone, 0)
    trainer.start_stage(0).train([batch] * 3)
    torch.testing.assert_close(convert_to_plain_blip(trainer.backbone.eval())(batch), trainer.backbone(batch))


@pytest.mark.parametrize("method", ["zscl", "construct-vl+antidote", "moe-adapters+antidote", "sd-lora"])
def test_gradient_checkpointing_gives_the_same_gradients_under_dropout(method):
    architecture = replace(SMALL_ARCHITECTURE, text_dropout=0.1, drop_path=0.3)
    gradients = []
    for recompute in (False, True):
        steps = train_two_tasks(method, make_small_blip(architecture), {"recompute": recompute})
        gradients.append([step["gradients"] for step in steps])
    torch.testing.assert_close(gradients[1], gradients[0], rtol=0, atol=0)


def test_gradient_checkpointing_is_enabled_only_when_memory_is_low(monkeypatch):
    def measure_peak(free_bytes):
        monkeypatch.setattr(activation_checkpointing, "get_free_bytes", lambda _: free_bytes)
        model = make_small_blip(replace(SMALL_ARCHITECTURE, num_vision_layers=8, num_text_layers=8))
        workload = Workload(StepConfig(model, parse_method("zaf"), {"batch_size": 32, "lora.rank": 2}, CPU, task=2))
        with OperationCounter(CPU) as counter:
            workload.run_round()
        return workload.model.gradient_checkpointing, counter.peak_bytes

    is_enabled, full_peak = measure_peak(10**10)
    assert (is_enabled, measure_peak(3 * full_peak)[0]) == (False, False)
    is_enabled, reduced_peak = measure_peak(full_peak)
    assert is_enabled
    assert reduced_peak < full_peak / 3


# Probing the CPU's instruction sets and precompiling headers would double the compile time.
@inductor_config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_inductor_gives_the_same_hidden_states_and_gradients():
    """Compiles a single layer, which takes seconds. The GPU tests cover whole methods."""
    torch.compiler.reset()
    encoder = make_small_blip(replace(SMALL_ARCHITECTURE, num_vision_layers=1))
    images = make_random_batch(encoder, 0).images
    results = []
    for compile_layers in (False, True):
        encoder.compile_layers = compile_layers
        hidden_states = encoder.encode(images).hidden_states
        weight = encoder.vision_model.encoder.layers[0].mlp.fc1.weight
        results.append((hidden_states, *torch.autograd.grad(hidden_states.sin().sum(), weight)))
    assert torch._dynamo.utils.counters["inductor"]
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


def test_compiled_graphs_are_reused_across_layers_and_teachers():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    _, (replay,) = parse_method("construct-vl").build_plugins({"pseudo-replay.moves": 1})
    torch.compiler.reset()
    for text_layers in (3, 6):
        teacher = make_small_blip(replace(SMALL_ARCHITECTURE, num_text_layers=text_layers)).requires_grad_(False)
        batch = make_random_batch(teacher, 0, captions_per_image=1)
        expected = replay.attack(teacher, batch)
        graphs_before = len(graphs)
        teacher.compile_layers = True
        with torch.compiler.set_stance(force_backend=record_graph):
            torch.testing.assert_close(replay.attack(teacher, batch), expected)
    assert len(graphs) == graphs_before > 0


def test_exceeding_the_recompile_limit_raises(monkeypatch):
    monkeypatch.setattr(compilation, "RECOMPILE_LIMIT", 1)
    layer = compilation.compile_layer(lambda hidden_states: hidden_states + 1)
    with torch.compiler.set_stance(force_backend="eager"):
        layer(torch.ones(1))
        with pytest.raises(RunError, match="compile=false"):
            layer(torch.ones(1, dtype=torch.int64))


def test_speed_writes_both_implementations_and_overwrites_an_older_csv(tmp_path):
    (tmp_path / "speed.csv").write_text("method,implementation,task,device,precision,gflop_per_triplet,peak_gb\n")
    settings = {"device": "cpu", "batch_size": 2}
    clbench.speed(backbone="tiny", method=["eval", "zaf", "lora+replay"], task=2, rounds=2, set=settings, out=tmp_path)
    speeds = pd.read_csv(tmp_path / "speed.csv")
    assert list(speeds)[:7] == COLUMNS.split()
    assert list(speeds.implementation) == ["clbench", "plain"] * 3
    assert (speeds.gflop_per_triplet[1::2].to_numpy() > speeds.gflop_per_triplet[::2]).all()
    assert ((speeds.fastest <= speeds.seconds_per_triplet) & (speeds.fastest > 0)).all()
    assert list(speeds.gflop_per_step) == pytest.approx(list(speeds.gflop_per_triplet * speeds.batch_size))
    assert (speeds[["gb_moved", "operations"]] > 0).all(axis=None)
    assert not (tmp_path / "projection.csv").exists()


def test_a_learner_without_steps_is_rejected(tmp_path):
    options = {"benchmark": "mtil", "backbone": "clbench.tools.speed.random_models:build_small_clip", "task": 1}
    with pytest.raises(UserError, match="no training steps"):
        clbench.speed(method="rail", set={"device": "cpu"}, out=tmp_path, **options)


def test_projection_matches_the_closed_form_hours():
    seconds = dict.fromkeys(["eval", *paper.METHODS], 1.0) | {"zaf": 3.0, "construct-vl": 4.0}
    speeds = pd.DataFrame({"method": name, "seconds_per_triplet": value} for name, value in seconds.items())
    projection = project_hours(speeds.assign(implementation="clbench", task=4))
    hours = projection.query("benchmark == 'vg-7'").set_index("method").projected_hours * 3600 / 12
    rows = [0.8 * count for count in (941, 1892, 2695, 30650, 2470, 12733, 11569)]
    assert hours["lora"] == pytest.approx(0.8 * 62950)
    assert hours["zaf"] == pytest.approx(rows[0] + 3 * (sum(rows[1:]) - rows[3] + 21006))
    assert hours["construct-vl"] == pytest.approx(sum(task * count for task, count in enumerate(rows, 1)))
    assert compute_total_hours(projection.assign(projected_hours=1, projected_eval_hours=0)) == 102
    assert compute_total_hours(projection.query("method != 'zaf'")) is None
