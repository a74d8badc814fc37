"""Assembling a selection of a tensor from shards that are uneven, interleaved and overlapping."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.tensors.gather import GatheredTensor, patches
from shardwise.tensors.sources import indices_of, whole

TABLE = np.arange(35).reshape(7, 5)
ROWS = [(range(2), range(5, 6)), (range(0),), (range(1, 5), range(6, 7))]  # two ranks hold row 1


def selected(selection):
    return TABLE[np.ix_(*map(indices_of, selection))]


def gathered(by_rank):
    shards = [(rows, (range(5),)) for rows in by_rank]

    def fetch(wanted):
        return [patch for held in shards for patch in patches(held, wanted, selected(held).__getitem__)]

    return GatheredTensor("table", TABLE.shape, fetch)


@pytest.mark.parametrize("wanted", [whole(TABLE.shape), ((range(4, 7), range(2)), (range(3, 5), range(1)))])
def test_any_selection(wanted):
    values = gathered(ROWS).read(wanted)
    assert values.dtype == TABLE.dtype and np.array_equal(values, selected(wanted))


def test_a_row_that_no_rank_holds_is_an_error():
    with pytest.raises(sw.ShardwiseError, match="table does not make one whole tensor"):
        gathered(ROWS[1:]).read(whole(TABLE.shape))
