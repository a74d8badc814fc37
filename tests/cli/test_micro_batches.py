import random

import pytest

from shardwise.cli.finetune.micro_batches import even_bins


@pytest.mark.parametrize("seed", range(40))
def test_bins_hold_each_item_once_and_only_a_lone_one_overflows(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([draw.randint(1, 60), draw.randint(1, 300)]) for _ in range(draw.randint(0, 40))]
    replicas = draw.randint(1, 3)
    bins = even_bins(lengths, 200, replicas, replicas)
    assert sorted(at for each in bins for at in each) == list(range(len(lengths)))
    assert all(len(each) == 1 or sum(lengths[at] for at in each) <= 200 for each in bins)
    assert len(bins) % replicas == 0 or len(bins) == len(lengths)


def test_replicas_get_equal_work_from_a_batch_that_would_fit_one():
    lengths = [50, 10, 30, 20, 10]
    assert [sum(lengths[at] for at in each) for each in even_bins(lengths, 1024, 2, 2)] == [60, 60]
