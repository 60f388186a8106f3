"""The batch sampler and the LR schedule."""

from collections import Counter
from dataclasses import replace

import pytest

from clbench.data.triplets import Triplet
from clbench.data.wild.selection import WildData
from clbench.planning.method import parse_method
from clbench.settings import PROTOCOLS, make_settings
from clbench.training.lr_schedule import LRSchedule
from clbench.training.sampler import TrainBatchSampler
from clbench.training.strategy import compute_batch_sizes


def make_samples(count):
    return [Triplet(index, index, index) for index in range(count)]


def make_sampler(protocol, wild_sample_count=100, seed=0, **values):
    wild = WildData([make_samples(wild_sample_count)] * 2, None)
    return TrainBatchSampler(make_settings(PROTOCOLS[protocol] | values), seed, wild)


def get_images(batches):
    return [sample.image for batch in batches for sample in batch]


@pytest.mark.parametrize(
    ("protocol", "method_name", "first_stage", "second_stage"),
    [
        ("fair", "zaf", [56] * 4 + [26], [56] * 4 + [26]),
        ("paper", "lora", [112] * 2, [56] * 4),
        ("paper", "zscl", [112] * 2, [56] * 4),
        ("paper", "zaf", [112] * 2, [56] * 2),
    ],
)
def test_batch_sizes_for_250_triplets_and_120_wild_samples(protocol, method_name, first_stage, second_stage):
    method = parse_method(method_name)
    _, regularizers = method.build_plugins(method.get_protocol_options(protocol))
    batch_sizes = [compute_batch_sizes(make_sampler(protocol, 120), regularizers, stage, 250)[0] for stage in (0, 1)]
    assert batch_sizes == [first_stage, second_stage]


def test_task_samples_are_reshuffled_by_seed_stage_and_epoch():
    orders = []
    for seed, stage, epoch in [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0), (0, 0, 0)]:
        batches = make_sampler("fair", seed=seed).sample_task_batches(make_samples(30), [20, 10], stage, epoch)
        orders.append(tuple(get_images(batches)))
    assert len(set(orders)) == 4
    assert all(sorted(order) == list(range(30)) for order in orders)


def test_paper_protocol_repeats_the_wild_order_and_shuffles_captions_in_groups_of_8():
    first, second = (list(make_sampler("paper").sample_wild_batches([24, 24], 1, epoch)) for epoch in (0, 1))
    assert get_images(first) == get_images(second) != sorted(get_images(first))
    for start in (0, 8, 16):
        images, positives, negatives = zip(*first[0][start : start + 8], strict=True)
        assert sorted(images) == sorted(positives) == sorted(negatives)
        assert len({images, positives, negatives}) == 3


def test_fair_protocol_reshuffles_and_cycles_wild_samples_and_shuffles_captions_across_the_batch():
    first, second = (list(make_sampler("fair", 30).sample_wild_batches([24, 24, 12], 1, epoch)) for epoch in (0, 1))
    assert get_images(first) != get_images(second)
    assert [len(batch) for batch in first] == [24, 24, 12]
    assert Counter(get_images(first)) == dict.fromkeys(range(30), 2)
    images, positives, _ = zip(*first[0], strict=True)
    assert set(images) == set(positives)
    assert set(images[:8]) != set(positives[:8])


def test_steps_setting_determines_the_epoch_count():
    sampler = make_sampler("fair", steps=7, batch_size=10)
    assert sampler.get_batch_sizes(0, 25, False) == [[10, 10, 5], [10, 10, 5], [10]]
    sampler = make_sampler("fair", steps=2, closing_step=True, batch_size=10)
    assert sampler.get_batch_sizes(0, 25, False) == [[10, 10, 5]]
    sampler = replace(make_sampler("fair", steps=2, batch_size=10), tasks_per_stage=3)
    assert sampler.get_batch_sizes(0, 100, False) == [[10] * 6]


def test_learning_rate_warms_up_and_decays_per_step_or_per_epoch():
    per_step = LRSchedule(make_settings({"steps": 6, "warmup_steps": 2}), stage_learning_rates=[1.0, 8.0])
    expected = [4, 8, 8, 4 + 8**0.5, 4, 4 - 8**0.5, 0]
    assert [per_step.get_learning_rate(1, 0, step) for step in range(7)] == pytest.approx(expected)
    per_epoch = LRSchedule(make_settings({"epochs": 2, "warmup_steps": 2, "lr": 8}))
    assert [per_epoch.get_learning_rate(0, step // 3, step) for step in range(6)] == pytest.approx([4, 8, 8, 4, 4, 4])
