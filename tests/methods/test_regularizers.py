import math
from dataclasses import replace

import pytest
import torch

from clbench.training.plugins import trainable_weights
from support import SMALL_ARCHITECTURE, Trainer, make_random_batch, make_small_blip

SETTINGS = {"lr": 0.02, "lora.rank": 2, "pseudo-replay.moves": 2}
SEQUENTIAL_LEARNERS = ["continual-ft", "lora", "layered-lora", "ema-lora", "moe-adapters"]


def compute_reference_kd_loss(student, teacher):
    """A scalar reference: with two classes at temperature 2, p is the sigmoid of half the logit difference."""
    total = 0
    for (s0, s1), (t0, t1) in zip(student.tolist(), teacher.tolist(), strict=True):
        p, target = (1 / (1 + math.exp(-margin / 2)) for margin in (s1 - s0, t1 - t0))
        total -= target * math.log(p) + (1 - target) * math.log(1 - p)
    return total / len(student)


def test_distill_follows_the_previous_tasks_model_from_task_2():
    trainer = Trainer("lwf", make_small_blip(), SETTINGS)
    batch = make_random_batch(trainer.backbone, 0)
    assert "distill" not in trainer.start_stage(0).train([batch])[0]
    for stage in (1, 2):
        previous = trainer.backbone.eval()(batch)
        step = trainer.start_stage(stage).train([batch] * 3)[-1]
        assert not torch.allclose(step["logits"], previous, atol=1e-2)
        assert step["distill"] == pytest.approx(compute_reference_kd_loss(step["logits"], previous), abs=1e-6)
        assert step["loss"] == pytest.approx(step["matching"] + step["distill"])


@pytest.mark.parametrize("has_classifier", [True, False])
def test_reference_distill_follows_the_pretrained_model_on_every_task(has_classifier):
    model, pretrained = make_small_blip(new_head=not has_classifier), make_small_blip()
    if not has_classifier:
        pretrained.head = torch.nn.Linear(16, 2)
        model.itm_head = [pretrained.head]
    trainer = Trainer("continual-ft+reference-distill", model, SETTINGS)
    batch, wild = make_random_batch(model, 0), make_random_batch(model, 1)
    for stage in range(3):
        expected = 4 * compute_reference_kd_loss(model.eval()(wild), pretrained(wild))
        (step,) = trainer.start_stage(stage).train([batch], [wild])
        assert step["reference-distill"] == pytest.approx(expected, abs=1e-5)


def test_weight_ensemble_averages_the_initial_weights_and_every_fifth_step():
    trainer = Trainer("continual-ft+weight-ensemble", make_small_blip(), SETTINGS | {"epochs": 4})
    batches = [make_random_batch(trainer.backbone, seed) for seed in range(3)]
    for stage in range(2):
        initial = trainable_weights(trainer.start_stage(stage).backbone)
        steps = trainer.train(batches)
        assert len(steps) == 12
        mean = {name: (initial[name] + steps[4]["weights"][name] + steps[9]["weights"][name]) / 3 for name in initial}
        torch.testing.assert_close(dict(trainer.learner.snapshot().named_parameters()), mean)
        torch.testing.assert_close(trainable_weights(trainer.backbone), mean)


def test_weight_ensemble_penalty_is_the_squared_distance_from_the_initial_weights():
    trainer = Trainer("lora+weight-ensemble", make_small_blip(), SETTINGS | {"weight-ensemble.pull": 3}).start_stage(0)
    initial = trainable_weights(trainer.backbone)
    first, second = trainer.train([make_random_batch(trainer.backbone, 0)] * 2)
    vectors = [torch.nn.utils.parameters_to_vector(weights.values()) for weights in (initial, first["weights"])]
    distance = math.dist(*(vector.tolist() for vector in vectors))
    assert (first["weight-ensemble"], second["weight-ensemble"]) == pytest.approx((0, 3 * distance**2), rel=1e-5)


def train_second_task(method, values=None, architecture=SMALL_ARCHITECTURE):
    trainer = Trainer(method, make_small_blip(architecture), SETTINGS | (values or {}))
    batches, wild = ([make_random_batch(trainer.backbone, seed)] * 3 for seed in (0, 1))
    trainer.start_stage(0).train(batches, wild)
    return trainer, trainer.start_stage(1).train(batches, wild)


@pytest.mark.parametrize("learner", SEQUENTIAL_LEARNERS)
@pytest.mark.parametrize("regularizer", ["antidote", "distill", "pseudo-replay", "reference-distill"])
def test_every_regularizer_changes_the_gradient_of_every_learner(learner, regularizer):
    method = f"{learner}+{regularizer}"
    with_term, without_term = (train_second_task(method, {f"{regularizer}.weight": weight})[1][-1] for weight in (1, 0))
    assert with_term[regularizer] > 0
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(with_term["gradients"], without_term["gradients"], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dropout", [False, True])
def test_teacher_dropout_follows_the_setting(dropout):
    method = "zaf+distill+reference-distill"
    trainer, _ = train_second_task(method, {"teacher_dropout": dropout}, replace(SMALL_ARCHITECTURE, text_dropout=0.1))
    antidote, _, reference = trainer.regularizers
    batch = make_random_batch(trainer.backbone, 0)
    for teacher in (antidote.teacher, reference.reference, *trainer.strategy.earlier):
        assert torch.equal(teacher(batch), teacher(batch)) != dropout


@pytest.mark.parametrize(("method", "expected_count"), [("lora", 0), ("lwf", 1), ("construct-vl+antidote", 3)])
def test_only_required_earlier_models_are_retained(method, expected_count):
    trainer = Trainer(method, make_small_blip())
    for stage in range(4):
        trainer.start_stage(stage)
    assert len(trainer.strategy.earlier) == expected_count


@pytest.mark.parametrize("method", ["construct-vl+antidote", "zscl+antidote"])
def test_the_student_encodes_an_image_once_per_step(method):
    trainer, _ = train_second_task(method)
    batch_sizes = []
    trainer.backbone.vision_model.embeddings.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0]))
    )
    trainer.train(
        [make_random_batch(trainer.backbone, 0, image_count=3)], [make_random_batch(trainer.backbone, 1, image_count=5)]
    )
    assert batch_sizes == [3, 5]
