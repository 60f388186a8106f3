import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from clbench.data.triplets import Triplet
from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.training.streams import make_train_stream
from lora_checks import FAST_SETTINGS, LORA_A_SUFFIX, LORA_B_SUFFIX, compute_delta_weights, copy_with_delta_weights
from support import Trainer, make_random_batch, make_small_blip


class OneLayerBackbone(Backbone):
    """Embeds token n as the nth vector of an orthonormal basis, and padding as 100 times the last one."""

    tokenizer = None

    def __init__(self, hidden_size):
        super().__init__()
        torch.manual_seed(0)
        self.directions = torch.linalg.qr(torch.randn(hidden_size, hidden_size)).Q
        self.layer, self.head = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, 2)

    def encode(self, images, reused=False):
        return None

    def embed(self, tokens):
        return torch.cat([self.directions, 100 * self.directions[-1:]])[tokens]

    def score(self, encoded, embedded, mask):
        return self.classify((self.layer(embedded.flatten(0, 1)).tanh() * mask.flatten(0, 1)[..., None]).mean(1))

    def lora_sites(self):
        return {"layer": 0.1}

    def side_sites(self):
        return []


def make_batch_with_token_counts(counts):
    """Returns a batch of two padded captions that together contain token n `counts[n]` times."""
    tokens = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    tokens = F.pad(tokens, (0, 2 + len(tokens) % 2), value=len(counts)).view(1, 2, -1)
    return Batch(None, tokens, tokens < len(counts))


def set_parameters(model, values):
    for name, value in values.items():
        model.get_parameter(name).data.copy_(torch.tensor(value))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("scale", "factor"), [("suite", 0.5), ("authors", 0.5 / 32)])
def test_o_lora_penalizes_overlap_with_every_earlier_a(precision, scale, factor):
    values = {"lora.rank": 2, "precision": precision, "o-lora.scale": scale}
    batch = make_batch_with_token_counts([1, 2, 3])
    trainer = Trainer("o-lora", OneLayerBackbone(3), values).start_stage(0)
    assert "o-lora" not in trainer.train([batch])[0]
    for stage, a in enumerate([[[1, 0, 0], [0, 2, 0]], [[0, 0, 3], [1, 1, 1]]]):
        set_parameters(trainer.backbone, {"layer" + LORA_A_SUFFIX: a})
        trainer.start_stage(stage + 1)
    set_parameters(trainer.backbone, {"layer" + LORA_A_SUFFIX: [[1.001, -2, 4], [-1, -1, 0.5]]})
    (step,) = trainer.train([batch])
    # The rows' products with the four earlier rows: 1.001, -4, 12, 3.001 and -1, -2, 1.5, -1.5.
    assert step["o-lora"] == pytest.approx(factor * (20.002 + 6))
    # B is zero, so all of A's gradient is the penalty's: the earlier rows, summed with those signs.
    torch.testing.assert_close(
        step["gradients"]["layer" + LORA_A_SUFFIX], factor * torch.tensor([[2, -1, 4.0], [-2, -3, 2]])
    )


def test_o_lora_initial_penalty_matches_the_authors():
    """Their T5 has 144 adapted layers of 1,024 inputs at rank 8, and their A has the initialization of nn.Linear."""
    torch.manual_seed(0)
    reference_overlaps = [
        (nn.Linear(1024, 8).weight @ nn.Linear(1024, 8).weight.T).abs().sum().item() for _ in range(144)
    ]
    assert 0.5 * sum(reference_overlaps) == pytest.approx(38, abs=1)

    model = OneLayerBackbone(2)
    model.layers = nn.ModuleList(nn.Linear(1024, 1) for _ in range(144))
    model.lora_sites = lambda: {f"layers.{index}": 0.1414 for index in range(144)}
    trainer = Trainer("o-lora", model, {"lora.rank": 8, "lora.init": "normal"}).start_stage(0).start_stage(1)
    assert trainer.learner.loss(trainer.strategy).item() == pytest.approx(38, abs=1)
    assert not model.get_parameter("layers.0" + LORA_B_SUFFIX).any()


def test_inflora_trains_the_top_directions_orthogonal_to_earlier_tasks(capsys):
    model = OneLayerBackbone(6)
    trainer = Trainer("inflora", model, FAST_SETTINGS | {"inflora.threshold": 0.85, "lora.init": "normal"})
    # A direction's energy is its count squared. With three tasks the threshold is 0.85, 0.9 and 0.95.
    tasks = [
        ([6, 5, 4, 3, 0, 0], [0, 1], [0, 1]),  # 0.42, 0.71, 0.90: three directions, of which task 1 keeps two
        ([11, 0, 3, 6, 4, 1], [3, 4], [0, 1, 3, 4]),  # 0.66 is already in memory, then 0.86, 0.945
        ([3, 3, 1, 3, 3, 0], [2], [0, 1, 3, 4]),  # 0.97 is already in memory, and only one direction is free
    ]
    for stage, experience in enumerate(make_train_stream([[Triplet("", "", "")]] * 3, trainer.batch_loader.collator)):
        counts, trained_indices, memory_indices = tasks[stage]
        trainer.batch_loader.batches[:] = [make_batch_with_token_counts(counts)]
        before = model.layer(model.directions)
        trainer.start_stage(stage).strategy.train(experience)

        expected = torch.zeros(2, 6)
        expected[range(len(trained_indices)), trained_indices] = 3**-0.5
        torch.testing.assert_close(
            (model.get_parameter("layer" + LORA_A_SUFFIX) / 2 @ model.directions.T).abs(), expected
        )
        memory = (trainer.learner.memory["layer"].float() @ model.directions.T).abs()
        torch.testing.assert_close(memory, torch.eye(6)[memory_indices])
        changes = (model.layer(model.directions) - before).norm(dim=1)
        assert (changes > 1e-5).nonzero().flatten().tolist() == trained_indices
        assert ("fewer than 2 unused" in capsys.readouterr().err) == (stage == 2)


def test_sd_lora_rescales_the_normalized_earlier_loras():
    model = OneLayerBackbone(2)
    trainer = Trainer("sd-lora", model, {"lora.rank": 2})
    base_weight = model.layer.weight.clone()
    # Each factor's norm is 5, then 2 and 10.
    factors = [
        ([[3, 0], [0, 4]], [[0, 4], [3, 0]]),
        ([[1, 1], [1, -1]], [[6, 8], [0, 0]]),
        ([[1, 0], [0, 1]], [[0, 0], [0, 6]]),
    ]
    for stage, (a, b) in enumerate(factors):
        assert trainer.start_stage(stage).backbone.layer.magnitudes.values.tolist() == pytest.approx(
            [0.8] * (stage + 1)
        )
        set_parameters(
            model,
            {
                "layer" + LORA_A_SUFFIX: a,
                "layer" + LORA_B_SUFFIX: b,
                "layer.magnitudes.values": [5, -10, 2][: stage + 1],
            },
        )
    first, second, third = torch.tensor([[[0, 16], [9, 0]], [[14, -2], [0, 0]], [[0, 0], [0, 6]]])
    expected = base_weight + 5 * first / 25 - 10 * second / 20 + 2 * third / 2
    torch.testing.assert_close(trainer.learner.snapshot().layer.weight, expected)
    torch.testing.assert_close(model.layer(torch.eye(2)), expected.T + model.layer.bias)
    (step,) = trainer.train([make_batch_with_token_counts([3, 1])])
    assert step["gradients"]["layer.magnitudes.values"].all()


def test_magmax_merges_the_largest_deltas_and_continues_from_the_unmerged_weights():
    model = OneLayerBackbone(4)
    set_parameters(model, {"layer.bias": [1, 1, 1, 1], "head.bias": [0, 0]})
    trainer, tuned = Trainer("magmax", model), [1, 1, 1, 1]
    # The changes are (4, -2, 0, 1), (1, 3, -1, -1) and (-2, -6, 0.5, 0). A tie goes to the later one.
    for stage, (bias, merged) in enumerate(
        [([5, -1, 1, 2], [3, 0, 1, 1.5]), ([2, 4, 0, 0], [3, 2.5, 0.5, 0.5]), ([-1, -5, 1.5, 1], [3, -2, 0.5, 0.5])]
    ):
        assert trainer.start_stage(stage).backbone.layer.bias.tolist() == tuned
        set_parameters(model, {"layer.bias": bias, "head.bias": [2, 4]})
        tuned = bias
        assert trainer.learner.snapshot().layer.bias.tolist() == merged
    assert trainer.learner.snapshot().head.bias.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("method", "trainable_pattern"),
    [("o-lora", "lora_"), ("inflora", "lora_B"), ("sd-lora", "lora_|magnitudes"), ("magmax", "vision|text")],
)
def test_with_antidote_only_trainable_weights_change_and_final_weights_reproduce_the_model(method, trainable_pattern):
    trainer = Trainer(
        f"{method}+antidote", make_small_blip(new_head=True), FAST_SETTINGS | {"weight_decay": 0, "recompute": True}
    )
    model, initial_state = trainer.backbone, {}
    batch, wild = make_random_batch(model, 0), make_random_batch(model, 1)
    # Record the state in this hook, because InfLoRA sets its A from the task's data.
    trainer.recorder.before_training_epoch = lambda *_, **__: initial_state.update(copy.deepcopy(model.state_dict()))
    for stage in range(2):
        steps = trainer.start_stage(stage).train([batch, batch], [wild, wild])
        updated = {name for name, value in model.named_parameters() if not torch.equal(value, initial_state[name])}
        updated |= {
            name for name in initial_state if re.fullmatch(f"({trainable_pattern}).*key.bias", name)
        }  # cancels in the softmax
        expected_pattern = f"{trainable_pattern}|^head" if stage == 0 else trainable_pattern
        assert updated == {name for name in initial_state if re.search(expected_pattern, name)}
        if stage == 0:
            first = trainer.learner.snapshot()(wild)
    assert steps[-1]["antidote"] > 0
    assert torch.equal(trainer.regularizers[0].teacher(wild), first)

    expected, stored = make_small_blip(), trainer.learner.final_weights()
    expected.head = model.head
    if method == "magmax":
        assert not expected.load_state_dict(stored, strict=False).unexpected_keys
    else:
        for task in ("task1/", "task2/"):
            task_weights = {name.removeprefix(task): value for name, value in stored.items() if name.startswith(task)}
            expected = copy_with_delta_weights(expected, compute_delta_weights(task_weights))
        torch.testing.assert_close(model.eval()(batch), expected(batch))
    torch.testing.assert_close(trainer.learner.snapshot()(batch), expected(batch))
