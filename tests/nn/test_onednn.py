import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise.host import Host
from shardwise.nn.onednn import is_faster_here, reroute_linears

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


def through_onednn(output):
    node = output.grad_fn
    return "_Product" in f"{node.name()} {node.next_functions[0][0].name()}"


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(300, 257), lambda: nn.Linear(300, 257, False), lambda: Conv1D(257, 300)]
)
@pytest.mark.parametrize("shape", [(17, 300), (3, 11, 300)])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[..., :1].expand_as(x), lambda x: x.repeat_interleave(2, -1)[..., ::2]]
)
def test_values_and_two_orders_of_gradients(make, shape, view):
    torch.manual_seed(0)
    plain, x = make(), torch.randn(shape, requires_grad=True)
    for each in plain.parameters():
        nn.init.normal_(each, std=0.1)
    reroute_linears(rerouted := copy.deepcopy(plain))

    def results(layer):
        inputs, output = [x, *layer.parameters()], layer(view(x))
        assert through_onednn(output) == (layer is rerouted)
        loss = output.mul_(2).sin().mean() + layer(view(x)).mean()
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return output, first, torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    for ours, theirs in zip(
        *(torch.utils._pytree.tree_leaves(results(each)) for each in (rerouted, plain)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


def test_other_calls_keep_their_usual_way():
    reroute_linears(layer := nn.Linear(256, 256))
    x = torch.randn(2, 16, 256)
    assert through_onednn(layer(x)) and not through_onednn(layer(x[0, :2])) and not through_onednn(layer(input=x))
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x))
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(x[..., 1:])
    assert copy.deepcopy(layer).double()(x.double()).dtype == torch.float64


@pytest.mark.parametrize(
    ("is_amd", "capability", "is_chosen"), [(True, "AVX512", True), (True, "AVX2", False), (False, "AVX512", False)]
)
def test_only_amd_with_avx512_takes_it(monkeypatch, is_amd, capability, is_chosen):
    monkeypatch.setattr(Host, "is_amd", lambda _: is_amd)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert is_faster_here.__wrapped__() == is_chosen
