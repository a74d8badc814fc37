"""A branch that probing never ran gives the module's own answer or an error, on a handle and on a mesh."""

import pytest
import torch
from torch import nn

import shardwise as sw
from support import branching
from support.branching import Stack, Training, build, inputs
from support.matching import assert_same_output
from support.models import PROMPT, assert_close, tiny

REFUSED = "branch that probing never ran"
X, IDS = inputs(), torch.tensor([PROMPT])


@pytest.fixture(scope="module")
def whole():
    return build(Stack).requires_grad_(False)


@pytest.fixture(scope="module")
def handle(whole):
    with sw.parallelize(whole, tp=2) as running:
        assert running.plan.sharded_fraction == 1
        yield running


@pytest.mark.parametrize("between", branching.APART)
def test_a_branch_that_keeps_channels_apart_is_answered(between, handle, whole):
    for x in (X, inputs(1, 3)):
        assert_close(handle(x, between=between), whole(x, between=between))


@pytest.mark.parametrize(
    "call",
    [
        *({"x": X, "between": name} for name in branching.MIXING),
        {"x": X, "dim": -1},
        {"x": X, "around": "weight"},
        {"x": X, "around": "column"},
        {"x": X * 1000},
        {"x": inputs(1, 201)},
    ],
)
def test_a_branch_that_needs_all_channels_is_refused_every_time(call, handle, whole):
    for _ in range(2):
        with pytest.raises(sw.ShardwiseError, match=REFUSED):
            handle(**call)
        assert_close(handle(X), whole(X))


def test_a_branch_on_one_layers_config_and_the_line_in_the_error(handle):
    handle.layers[1].config.normalize = True
    with pytest.raises(sw.ShardwiseError, match=r"normalize in Mlp\.forward, line \d+ \(`h = .*layers\.1\.down"):
        handle(X)
    handle.layers[1].config.normalize = False


def test_an_example_keeps_the_region_whole(whole):
    plan = sw.plan(whole, tp=2, example_inputs=[(X,), {"x": X, "between": "normalize"}])
    assert plan.sharded_fraction < 1


@pytest.mark.parametrize("tp", [1, 2])
def test_a_module_that_computes_something_else_in_training_mode_must_be_in_eval_mode(tp):
    with pytest.raises(sw.ShardwiseError, match=r"Call eval\(\)"):
        sw.parallelize(Training("normalize"), tp=tp)


def test_random_layers_are_just_turned_off():
    model = build(Training, "noise").train()
    with sw.parallelize(model, tp=1) as running:
        assert_close(running(X), model.eval()(X))


def _error_of(call):
    try:
        call()
    except sw.ShardwiseError as error:
        return str(error)
    return ""


def _on_mesh():
    mesh, found = sw.Mesh(), {}
    for way in ("normalize", "penalty"):
        whole = build(Training, way).train()
        model = sw.parallelize(whole, mesh=mesh).train()
        found[way] = [(each(X).detach(), getattr(each, "penalty", X).detach()) for each in (model, whole)]
    model = sw.parallelize(build(Training, "noise"), mesh=mesh).train()
    model(X).sum().backward()
    found["noise"] = model.plan.sharded_fraction
    found["errors"] = [_error_of(lambda: model(X, late=True)), _error_of(lambda: model(X, inner=True))]
    attention = sw.parallelize(build(branching.Attention), mesh=mesh, example_inputs=(x := torch.ones(2, 5, 48)))
    found["errors"].append(_error_of(lambda: attention(x, averaged=True)))

    llama = sw.parallelize(tiny(), mesh=mesh)
    with torch.no_grad():
        llama.set_attn_implementation("eager")
        found["eager"] = llama.generate(IDS, max_new_tokens=4, return_dict_in_generate=True, output_logits=True).logits
    llama(IDS)
    llama.model.layers[1].mlp.act_fn = nn.Softmax(-1)
    found["errors"] += [_error_of(lambda: llama(IDS)) for _ in range(2)]
    return found


@pytest.fixture(scope="module")
def on_mesh():
    return sw.launch(_on_mesh, ranks=2)[1]


@pytest.mark.parametrize("way", ["normalize", "penalty"])
def test_on_a_mesh_training_mode_is_probed(way, on_mesh):
    assert_close(*on_mesh[way])


def test_on_a_mesh_noise_leaves_the_region_split(on_mesh):
    assert on_mesh["noise"] == 1


def test_on_a_mesh_an_argument_a_returned_part_a_head_count_and_a_swapped_layer_are_refused(on_mesh):
    assert [REFUSED in each for each in on_mesh["errors"]] == [True] * 5


def test_another_attention_of_transformers_is_answered(on_mesh):
    expected = tiny().generate(IDS, max_new_tokens=4, return_dict_in_generate=True, output_logits=True).logits
    assert_same_output(on_mesh["eager"], expected)
