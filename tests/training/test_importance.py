"""Compares the parameter importances of `ewc` and `si` with independently computed values."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from avalanche.training.plugins import SynapticIntelligencePlugin
from torch import nn

from clbench.planning.method import parse_method

LABELS = torch.tensor([0, 1, 2, 0, 1, 2])


def make_plugin(name, **options):
    _, (plugin,) = parse_method(f"lora+{name}").build_plugins(
        {f"{name}.{key}": value for key, value in options.items()}
    )
    return plugin


def make_finished_strategy(model, inputs, batch_size, repeat_count=1):
    """Mocks what `ewc` reads from the strategy at the end of the first task."""
    mocks = [Mock(**{"to.return_value.augment.return_value": chunk}) for chunk in inputs.split(batch_size)]
    batches = list(zip(mocks, LABELS.split(batch_size), strict=True)) * repeat_count
    return SimpleNamespace(
        model=model,
        stage=0,
        train_epochs=1,
        train_mb_size=batch_size,
        device="cpu",
        experience=SimpleNamespace(dataset=list(zip(inputs, LABELS, strict=True))),
        batch_loader=SimpleNamespace(load_task_batches=lambda *_: batches),
        clock=SimpleNamespace(train_exp_counter=0),
        optimizer=torch.optim.SGD(model.parameters()),
        _criterion=F.cross_entropy,
    )


@pytest.mark.parametrize("batch_size", [2, 6])
def test_ewc_estimates_the_fisher_information_at_any_batch_size(batch_size):
    torch.manual_seed(0)
    model, inputs, ewc = nn.Linear(2, 3), torch.randn(6, 2), make_plugin("ewc")
    ewc.after_training_exp(make_finished_strategy(model, inputs, batch_size, repeat_count=2000))
    # For a softmax regression, the entry of class c and input i is the mean of p_c (1 - p_c) x_i^2.
    p = model(inputs).softmax(dim=1).detach()
    expected = (p * (1 - p)).T @ inputs.square() / 6
    # The mean of 2000 squared normal values has a relative standard error of 0.032.
    torch.testing.assert_close(ewc.importances[0]["weight"].data, expected, rtol=4 * 0.032, atol=0)


def test_avalanche_form_of_ewc_squares_the_gradient_of_a_whole_batch():
    model, inputs, ewc = nn.Linear(2, 3), torch.randn(6, 2), make_plugin("ewc", form="avalanche")
    ewc.after_training_exp(make_finished_strategy(model, inputs, 6))
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs), LABELS), model.weight)
    torch.testing.assert_close(ewc.importances[0]["weight"].data, gradient.square())


def take_step(si, strategy, gradient, change):
    """Takes a step on a linear loss with `gradient`, adds `change` to the weights, and returns SI's penalty."""
    weight = strategy.model.weight
    weight.grad = None
    linear = (weight * torch.tensor(gradient)).sum()
    strategy.loss = linear.clone()
    si.before_backward(strategy)
    strategy.loss.backward()
    weight.data += torch.tensor(change)
    si.after_update(strategy)
    return (strategy.loss - linear).item()


def test_si_follows_its_paper_on_a_worked_example():
    si, strategy = make_plugin("si", weight=4, damping=1), SimpleNamespace(model=nn.Linear(2, 1, bias=False))
    si.before_training_exp(strategy)
    take_step(si, strategy, gradient=[-3.0, 1.0], change=[1.0, 1.0])
    take_step(si, strategy, gradient=[-2.0, 1.0], change=[1.0, 1.0])
    si.after_training_exp(strategy)
    # The path integrals are 5 and -2, over 2^2 + 1. A weight that raised the loss has no importance.
    assert si.total_importance["weight"].tolist() == pytest.approx([1, 0])

    si.before_training_exp(strategy)
    assert take_step(si, strategy, gradient=[-1.0, -4.0], change=[0.5, 1.0]) == 0
    assert take_step(si, strategy, gradient=[-1.0, 0.0], change=[0.5, 0.0]) == pytest.approx(4 / 2 * 1 * 0.5**2)
    si.after_training_exp(strategy)
    # The path integrals are 1 and 4, over 1^2 + 1. They exclude the penalty's gradient.
    assert si.total_importance["weight"].tolist() == pytest.approx([1.5, 2])


def test_avalanche_form_of_si_trains_as_avalanche_does_where_it_copies_the_weights():
    class CopyingPlugin(SynapticIntelligencePlugin):
        def before_training_exp(self, strategy):
            super().before_training_exp(strategy)
            self.ewc_data[0]["weight"].data = self.ewc_data[0]["weight"].data.clone()

        def before_training_iteration(self, strategy):
            super().before_training_iteration(strategy)
            self.syn_data["old_theta"]["weight"].data = self.syn_data["old_theta"]["weight"].data.clone()

    def train(si):
        torch.manual_seed(0)
        model = nn.Linear(2, 3, bias=False)
        strategy = SimpleNamespace(model=model, device="cpu", clock=SimpleNamespace(train_exp_counter=0))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(3):
            si.before_training_exp(strategy)
            for inputs in torch.randn(4, 6, 2):
                si.before_training_iteration(strategy)
                optimizer.zero_grad()
                strategy.loss = F.cross_entropy(model(inputs), LABELS)
                si.before_backward(strategy)
                strategy.loss.backward()
                optimizer.step()
                si.after_update(strategy)
                si.after_training_iteration(strategy)
            si.after_training_exp(strategy)
        return model.weight

    si = make_plugin("si", form="avalanche", weight=1, clip=0.001, damping=1e-7)
    torch.testing.assert_close(train(si), train(CopyingPlugin(1.0)))
