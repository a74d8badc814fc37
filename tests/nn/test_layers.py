"""The parallel layers against torch's own, on three ranks that divide no size."""

import pytest
import torch

import shardwise as sw
from support.models import assert_close
from support.parallel_layers import Net, on_rank, step


@pytest.fixture(scope="module")
def whole():
    return Net(parallel=False)


@pytest.fixture(scope="module")
def by_rank(whole):
    return sw.launch(on_rank, whole.state_dict(), ranks=3)


def test_outputs_and_gradients(whole, by_rank):
    expected, gradients = step(whole)
    for results in by_rank:
        assert_close(results["output"], expected)
        assert results["gradients"].keys() == gradients.keys()
        for name, gradient in gradients.items():
            layer = name.partition(".")[0]
            own = torch.tensor(results["ranges"][layer], dtype=torch.long)
            if not layer.startswith("row"):
                gradient = gradient[own]
            elif name.endswith("weight"):
                gradient = gradient[:, own]
            assert_close(results["gradients"][name], gradient)


def test_ranks_hold_whole_heads(by_rank):
    assert [each["ranges"]["heads"] for each in by_rank] == [range(8), range(8, 16), range(16, 20)]
    assert [len(each["ranges"]["narrow"]) for each in by_rank] == [1, 1, 0]


def test_fresh_layers_agree_where_whole_and_differ_where_split(by_rank):
    first, second, _ = (each["fresh"] for each in by_rank)
    assert torch.equal(first["row.bias"], second["row.bias"])
    assert not torch.equal(first["heads.weight"], second["heads.weight"])


def test_refusals(by_rank):
    for results in by_rank:
        another_slice, wrong_size, not_parallel, heads, outside, mesh = results["errors"]
        assert "but this rank holds" in another_slice
        assert "should be 11" in wrong_size
        assert "input_is_parallel=True" in not_parallel
        assert "no multiple of the head_size 4" in heads
        assert "11 is outside" in outside
        assert "3 ranks were started" in mesh


@pytest.mark.parametrize("layer", ["ColumnParallelLinear", "RowParallelLinear", "ParallelEmbedding"])
def test_outside_a_launch(layer):
    with pytest.raises(sw.ShardwiseError, match=r"shardwise\.launch.*torchrun"):
        getattr(sw.nn, layer)(4, 4)
