import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from clbench.models.adapters.lora import get_lora_factors, get_lora_layers
from clbench.models.backbone import SideSite
from clbench.planning.method import parse_method
from clbench_methods.moe_adapters import Mixture
from lora_checks import FAST_SETTINGS, compute_delta_weights, copy_with_delta_weights
from support import SMALL_ARCHITECTURE, Trainer, make_random_batch, make_small_blip


@pytest.mark.parametrize("method", ["lora", "layered-lora", "ema-lora", "moe-adapters", "independent"])
def test_only_trainable_weights_are_updated(method):
    trainer = Trainer(method, make_small_blip(new_head=True), FAST_SETTINGS | {"weight_decay": 0, "epochs": 2})
    for stage in range(3):
        model = trainer.start_stage(stage).backbone
        before = {name: value.detach().clone() for name, value in model.named_parameters()}
        trainer.train([make_random_batch(model, seed) for seed in range(3)])
        updated = {name for name, value in model.named_parameters() if not torch.equal(value, before[name])}
        adapters = {name for name in before if "lora_" in name or name.startswith("mixtures.")}
        head = {name for name in before if name.startswith("head.")}
        trains_head = stage == 0 or method == "independent"
        assert updated == (adapters | head if trains_head else adapters)


@pytest.mark.parametrize(("method", "trains_head"), [("lora", False), ("moe-adapters", False), ("continual-ft", True)])
def test_only_full_fine_tuning_trains_a_pretrained_head(method, trains_head):
    trainer = Trainer(method, make_small_blip()).start_stage(0)
    trainer.train([make_random_batch(trainer.backbone, 0)])
    assert torch.equal(trainer.backbone.head[0].weight, make_small_blip().head[0].weight) != trains_head


@pytest.mark.parametrize(("init", "b_scale"), [("zero", 0), ("normal", 1)])
def test_lora_initialization_std(init, b_scale):
    layers = get_lora_layers(Trainer("lora", make_small_blip(), {"lora.init": init}).start_stage(0).backbone)
    for prefix, std in {"vision_model": 0.1414, "text_encoder": 0.02}.items():
        pairs = [get_lora_factors(layer) for name, layer in layers.items() if name.startswith(prefix)]
        a, b = (torch.cat([pair[index].flatten() for pair in pairs]).std().item() for index in (0, 1))
        assert (a, b) == pytest.approx((std, b_scale * std), rel=0.05)


def test_layered_model_is_the_sum_of_the_stored_loras():
    trainer = Trainer("layered-lora", make_small_blip(), FAST_SETTINGS)
    batch = make_random_batch(trainer.backbone, 0)
    for stage in range(3):
        trainer.start_stage(stage).train([batch, batch])
    expected, stored = make_small_blip(), trainer.learner.final_weights()
    for task in ("task1/", "task2/", "task3/"):
        task_weights = {name.removeprefix(task): value for name, value in stored.items() if name.startswith(task)}
        expected = copy_with_delta_weights(expected, compute_delta_weights(task_weights))
    torch.testing.assert_close(trainer.learner.snapshot()(batch), expected(batch))


def test_product_form_averages_delta_weights_and_continues_from_the_trained_lora():
    trainer = Trainer("ema-lora", make_small_blip(), FAST_SETTINGS | {"ema-lora.form": "product", "epochs": 2})
    batch = make_random_batch(trainer.backbone, 0)
    epochs = []
    for stage in range(3):
        trainer.start_stage(stage)
        if stage:
            assert all(torch.equal(trainer.backbone.get_parameter(name), value) for name, value in epochs[-1].items())
        epochs += [step["weights"] for step in trainer.train([batch])]

    # The last epoch of task 1, then four epochs of decay.
    coefficients = [0, 0.85**4, 0.15 * 0.85**3, 0.15 * 0.85**2, 0.15 * 0.85, 0.15]
    deltas = [compute_delta_weights(weights) for weights in epochs]
    weighted = list(zip(coefficients, deltas, strict=True))
    average = {name: sum(coefficient * delta[name] for coefficient, delta in weighted) for name in deltas[0]}
    torch.testing.assert_close(
        trainer.learner.snapshot()(batch), copy_with_delta_weights(make_small_blip(), average)(batch)
    )


def test_independent_evaluates_a_separate_model_per_task():
    trainer = Trainer("independent", make_small_blip(new_head=True), FAST_SETTINGS)
    batch = make_random_batch(trainer.backbone, 9)
    expected_logits = []
    for stage in range(3):
        layers = get_lora_layers(trainer.start_stage(stage).backbone).values()
        assert not any(get_lora_factors(layer)[1].any() for layer in layers)
        trainer.train([make_random_batch(trainer.backbone, stage)] * 2)
        expected_logits.append(trainer.backbone.eval()(batch))
    evaluated = list(trainer.learner.evaluated(3))
    assert [tasks for _, tasks in evaluated] == [[0], [1], [2]]
    torch.testing.assert_close([model(batch) for model, _ in evaluated], expected_logits)


def test_router_takes_a_softmax_over_the_top_experts():
    mixture = Mixture(SideSite("", "", 2, 2), experts=4, top=2, bottleneck_size=1).eval()
    mixture.gate.data = torch.tensor([[math.log(3), 0, -1, -2], [-5, 0, math.log(2), math.log(8)]])
    expected = torch.tensor([[0.75, 0.25, 0, 0], [0, 0, 0.2, 0.8]])
    torch.testing.assert_close(mixture.route(torch.eye(2)), expected)


def test_router_noise_std():
    mixture = Mixture(SideSite("", "", 1, 1), experts=2, top=2, bottleneck_size=1).double()
    mixture.noise.data = torch.tensor([[-4.0, -3.0]], dtype=torch.double)
    torch.manual_seed(0)
    routing_weights = mixture.route(torch.ones(100_000, 1, dtype=torch.double))
    expected = math.hypot(math.log(1 + math.exp(-4)) + 0.01, math.log(1 + math.exp(-3)) + 0.01)
    assert (routing_weights[:, 0] / routing_weights[:, 1]).log().std().item() == pytest.approx(expected, rel=0.01)


def test_imbalance_is_the_squared_coefficient_of_variation_over_all_calls():
    mixture = Mixture(SideSite("", "", 2, 2), experts=4, top=2, bottleneck_size=1).eval()
    mixture.gate.data = torch.tensor([[math.log(3), 0, -1, -2], [-5, 0, math.log(2), math.log(8)]])
    mixture.usage = torch.zeros(4)
    for sequence in torch.eye(2):
        mixture(sequence[None, None])
    # The sums are 0.75, 0.25, 0.2 and 0.8, and their mean is 0.5.
    variance = (0.25**2 + 0.25**2 + 0.3**2 + 0.3**2) / 4
    assert mixture.pop_imbalance().item() == pytest.approx(variance / 0.5**2)


def test_balancing_reaches_every_router_and_is_off_under_protocol_paper():
    values = {"moe-adapters.balance": 0.5, "moe-adapters.experts": 5, "moe-adapters.top": 2}
    trainer = Trainer("moe-adapters", make_small_blip(), values).start_stage(0)
    for mixture in trainer.backbone.mixtures:
        mixture.route = lambda tokens, gate=mixture.gate: (gate[0] + torch.eye(5)[0]).expand(len(tokens), -1)
    (step,) = trainer.train([make_random_batch(trainer.backbone, 0)])
    # One of five experts gets all the weight: (0.8^2 + 4 * 0.2^2) / 5 / 0.2^2 = 4.
    assert step["moe-adapters"] == pytest.approx(0.5 * 4)
    # The experts still output zero, so the routers' gradients come from the balancing term alone.
    assert all(step["gradients"][f"mixtures.{site}.gate"].any() for site in range(6))

    paper_options = parse_method("moe-adapters").get_protocol_options("paper")
    trainer = Trainer("moe-adapters", make_small_blip(), paper_options).start_stage(0)
    assert "moe-adapters" not in trainer.train([make_random_batch(trainer.backbone, 0)])[0]


def test_batched_experts_equal_a_loop_over_the_top_experts():
    torch.manual_seed(0)
    mixture = Mixture(SideSite("", "", 6, 5), experts=7, top=3, bottleneck_size=2).eval()
    for value in mixture.parameters():
        torch.nn.init.normal_(value)
    hidden_states, expected = torch.randn(4, 3, 6), torch.zeros(4, 3, 5)
    for sequence, total in zip(hidden_states, expected, strict=True):
        logits = (sequence[0] @ mixture.gate).tolist()
        top_experts = sorted(range(7), key=logits.__getitem__)[-3:]
        for expert in top_experts:
            expert_slice = slice(2 * expert, 2 * expert + 2)
            hidden = F.relu(sequence @ mixture.down.weight[expert_slice].T + mixture.down.bias[expert_slice])
            routing_weight = math.exp(logits[expert]) / sum(math.exp(logits[other]) for other in top_experts)
            total += routing_weight * 0.1 * (hidden @ mixture.up[expert_slice] + mixture.up_bias[expert]).detach()
    torch.testing.assert_close(mixture(hidden_states), expected)


def test_mixtures_start_at_zero_and_attach_in_parallel_with_the_mlps():
    architecture = replace(SMALL_ARCHITECTURE, num_vision_layers=1, num_text_layers=1)
    trainer = Trainer("moe-adapters", make_small_blip(architecture)).start_stage(0)
    model, plain = trainer.backbone.eval(), make_small_blip(trainer.backbone.architecture)
    batch = make_random_batch(model, 0)
    torch.testing.assert_close(model(batch), plain(batch))

    for value in model.mixtures.parameters():
        torch.nn.init.normal_(value)
    mlp_adapter, intermediate_adapter, output_adapter = model.mixtures
    hidden_states = torch.randn(2, 5, 16)
    adapted, original = (backbone.vision_model.encoder.layers[0] for backbone in (model, plain))
    expected = original.mlp(original.layer_norm2(hidden_states)) + mlp_adapter(hidden_states)
    torch.testing.assert_close(adapted.mlp(adapted.layer_norm2(hidden_states)), expected)
    adapted, original = (backbone.text_encoder.encoder.layer[0] for backbone in (model, plain))
    intermediate = F.gelu(original.intermediate.dense(hidden_states) + intermediate_adapter(hidden_states))
    torch.testing.assert_close(adapted.intermediate(hidden_states), intermediate)
    torch.testing.assert_close(
        adapted.output.dense(intermediate), original.output.dense(intermediate) + output_adapter(intermediate)
    )


@pytest.mark.parametrize("method", ["continual-ft", "lora", "layered-lora", "ema-lora", "moe-adapters"])
def test_a_snapshot_is_unaffected_by_later_training(method):
    trainer = Trainer(method, make_small_blip(new_head=True), FAST_SETTINGS).start_stage(0)
    batch = make_random_batch(trainer.backbone, 0)
    trainer.train([batch])
    snapshot = trainer.learner.snapshot()
    before = snapshot(batch)
    trainer.start_stage(1).train([batch, batch])
    assert torch.equal(snapshot(batch), before)
    assert not torch.allclose(trainer.learner.snapshot()(batch), before)
    assert not before.requires_grad
