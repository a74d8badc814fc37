"""A branch that probing never ran gives the module's own answer or an error, on a handle and on a mesh."""

import pytest
import torch
from torch import nn

import shardwise as sw
from support import branching, zoo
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


def _uses_of_channels(llama):
    kept, mlp = [], llama.model.layers[0].mlp
    with torch.no_grad():
        llama(IDS)
        with mlp.down_proj.register_forward_pre_hook(lambda _, args: kept.extend(args)):
            for _ in range(3):
                llama(IDS)
    with mlp.act_fn.register_forward_hook(lambda *call: kept.append(call[2].detach().cpu())):
        llama(IDS).logits.sum().backward()
    return [_error_of(each.square().mean) for each in (*kept, mlp.up_proj(torch.ones(64)))]


def _mlp_by_hand(llama):
    mlp, x = llama.model.layers[0].mlp, torch.linspace(-1, 1, 64)[None]
    return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x))


def _on_mesh(given):
    mesh, found = sw.Mesh(), {}
    given = sw.parallelize(given, mesh=mesh)
    found["given"] = given.plan.sharded_fraction, [each.requires_grad for each in given.parameters()]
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

    gated = sw.parallelize(build(branching.Gated), mesh=mesh, example_inputs=X)
    gated(X)
    found["kept"] = [_error_of(gated.hidden.mean)]
    gated.gate.data.fill_(2000)
    found["errors"].append(_error_of(lambda: gated(X)))

    llama = sw.parallelize(tiny(), mesh=mesh)
    found["kept"] += _uses_of_channels(llama)
    found["by hand"] = torch.no_grad()(_mlp_by_hand)(llama), _error_of(lambda: _mlp_by_hand(llama))
    with torch.no_grad():
        llama.set_attn_implementation("eager")
        found["eager"] = llama.generate(IDS, max_new_tokens=4, return_dict_in_generate=True, output_logits=True).logits
    llama(IDS)
    with torch.no_grad():
        llama(IDS)
        for mlp in (layer.mlp for layer in llama.model.layers for _ in range(2)):  # in its turn, and out of it
            former, mlp.act_fn = mlp.act_fn, nn.Softmax(-1)
            found["errors"] += [_error_of(lambda: llama(IDS)) for _ in range(2)]
            mlp.act_fn = former
            llama(IDS), llama(IDS)
    return found


@pytest.fixture(scope="module")
def on_mesh():
    (given := build(Training, "none")).up.bias.requires_grad_(False)
    return sw.launch(_on_mesh, given, ranks=2)[1]


def test_a_module_that_launch_was_given_is_split_and_trainable(on_mesh):
    assert on_mesh["given"] == (1, [True, False, True, True])


@pytest.mark.parametrize("way", ["normalize", "penalty"])
def test_on_a_mesh_training_mode_is_probed(way, on_mesh):
    assert_close(*on_mesh[way])


def test_on_a_mesh_noise_leaves_the_region_split(on_mesh):
    assert on_mesh["noise"] == 1


def test_on_a_mesh_an_argument_a_returned_part_a_head_count_and_a_swapped_layer_are_refused(on_mesh):
    assert [REFUSED in each for each in on_mesh["errors"]] == [True] * 12


def test_on_a_mesh_channels_that_were_kept_do_not_pass_for_all(on_mesh):
    assert ["only this rank's channels" in each for each in on_mesh["kept"]] == [True] * 6


def test_on_a_mesh_a_regions_layers_can_be_called_in_turn_without_gradients(on_mesh):
    output, error = on_mesh["by hand"]
    assert_close(output, _mlp_by_hand(tiny()).detach())
    assert "Call the module that has the whole region" in error


def test_another_attention_of_transformers_is_answered(on_mesh):
    expected = tiny().generate(IDS, max_new_tokens=4, return_dict_in_generate=True, output_logits=True).logits
    assert_same_output(on_mesh["eager"], expected)


REMOTE_CODE = """
from transformers import Olmo2ForCausalLM
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP


class Mlp(Olmo2MLP):
    def forward(self, x):
        h = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(h.softmax(-1) if x.shape[1] == 37 else h)


class Model(Olmo2ForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[-1].mlp = Mlp(config)
"""


def test_on_an_llm_a_refused_branch_ends_only_its_request(tmp_path):
    whole = zoo.build("olmo2")
    whole.config.auto_map = {"AutoModelForCausalLM": "branched.Model"}
    whole.save_pretrained(tmp_path)
    (tmp_path / "branched.py").write_text(REMOTE_CODE)
    with sw.LLM(tmp_path, tp=2, trust_remote_code=True) as llm:
        for _ in range(2):
            with pytest.raises(sw.ShardwiseError, match=REFUSED):
                llm.generate([5] * 37, max_tokens=2)
            assert_close(llm.logits(PROMPT), whole(IDS).logits[0].detach())
