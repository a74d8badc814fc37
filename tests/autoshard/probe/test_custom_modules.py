"""Modules that no one has written a policy for, some of which must not be split."""

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.autoshard.probe.calls import Call
from shardwise.autoshard.probe.inputs import variations
from support import custom
from support.models import assert_close


@pytest.fixture(scope="module")
def by_rank():
    return sw.launch(custom.split_all, ranks=4)


@pytest.mark.parametrize("name", custom.MODULES)
def test_outputs_and_gradients_are_those_of_one_process(name, by_rank):
    expected, expected_gradients = custom.output_and_gradients(*custom.build(name))
    _, least, most = custom.MODULES[name]
    for results in by_rank:
        plan, output, gradients = results[name]
        assert least <= plan.sharded_fraction <= most
        assert_close(output, expected)
        for key, whole in expected_gradients.items():
            assert_close(gradients[key], whole)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("softmax across channels", "needs all of its outputs"),
        ("top k across channels", "decides an index"),
        ("weights used directly", "not used as a plain product"),
        ("branch that the probe never ran", "never ran it"),
    ],
)
def test_the_plan_says_why_not(name, reason):
    assert reason in str(sw.plan(custom.build(name)[0], tp=2))


def test_under_half_gives_a_warning(caplog):
    sw.plan(custom.build("decoder")[0], tp=2)
    assert not caplog.records
    sw.plan(custom.UsesWeights(), tp=2)
    assert "Only 0%" in caplog.text


def test_zero_weights_give_the_same_plan():
    model, _ = custom.build("decoder")
    expected = sw.plan(model, tp=3)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert sw.plan(model, tp=3) == expected


def test_each_example_counts():
    x = torch.zeros(2, 5, 48)
    assert sw.plan(custom.Leaky(), tp=2, example_inputs=x).sharded_fraction == 1
    assert sw.plan(custom.Leaky(), tp=2, example_inputs=[(x,), {"x": x, "mean": True}]).sharded_fraction == 0
    assert sw.plan(custom.Unused(), tp=2, example_inputs=[(x,), (torch.zeros(2, 15, 48),)]).sharded_fraction == 1


class Holder:
    def __init__(self, *values):
        self.values, self.itself = values, self


def _with_force(self, x):
    with torch.enable_grad():
        return torch.autograd.grad((x.requires_grad_() + self.down(self.up(x).tanh())).square().sum(), x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: (self.down(inner := self.up(x)), inner.detach().numpy()),
        lambda self, x: (self.down(inner := self.up(x)), inner.tolist()),
        lambda self, x: Holder(self.down(inner := self.up(x)), inner),
        _with_force,
    ],
)
def test_inner_values_that_leave_by_other_ways(forward):
    assert sw.plan(type("Net", (custom.Mlp,), {"forward": forward})(), tp=2).sharded_fraction == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    model = custom.Decoder()
    with mode():
        inside = sw.plan(model, tp=2)
    assert inside == sw.plan(model, tp=2)


def test_a_method_as_an_example():
    x, model = torch.zeros(2, 5, 48), custom.Stateful()
    assert sw.plan(model, tp=2, example_inputs=lambda net: net.encode(x)).sharded_fraction == 1
    assert sw.plan(model, tp=2, example_inputs=[(x,), lambda net: net.soften(x)]).sharded_fraction == 0


def test_probing_leaves_the_module_and_the_random_state_alone():
    model = custom.Decoder().train()
    before, state = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    sw.plan(model, tp=2)
    assert_close(model.state_dict(), before, 0)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (nn.Conv2d(3, 4, 3), None, "Give example_inputs"),
        (custom.Mlp(), torch.zeros(2, 5), "raises RuntimeError.* on example_inputs"),
        (custom.Mlp(), "text", "example_inputs must be"),
        (nn.LazyLinear(3), None, "no shape yet"),
    ],
)
def test_inputs_that_cannot_be_probed_with(module, inputs, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.plan(module, tp=2, example_inputs=inputs)


def test_few_frames_of_a_large_image_are_probed():
    def most_along_the_second_axis(*shape):
        return max(each.args[0].shape[1] for each in variations(custom.Mlp(), Call(args=(torch.empty(shape),))))

    assert most_along_the_second_axis(2, 1, 3, 512, 512) == 3
    assert most_along_the_second_axis(2, 7, 4096) == 128
