"""torch's own attention, and pairs of convolutions, against the same modules in one process."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.distributed.rank_context import rank_context
from shardwise.sharding.plan import read_plan
from support import zoo
from support.finetuning import SGD, assert_same
from support.scenarios import Scenarios
from support.torch_layers import MODULES, Attending, build

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def trains_as_one_process(folder, name, mesh_options=None, options=None):
    whole, inputs = build(name)
    mesh = sw.Mesh(**mesh_options or {})
    model = sw.parallelize(whole, mesh=mesh, example_inputs=inputs)
    assert MODULES[name][2] in (None, model.plan.sharded_fraction), model.plan
    with torch.no_grad():
        assert_same(model(*inputs), whole(*inputs), 1e-4)
    model, optimizer = sw.train.prepare(model.train(), SGD, **options or {})
    for each, its_optimizer in [(model, optimizer), (whole.train(), SGD(whole.parameters()))]:
        for _ in range(2):
            each(*mesh.split_batch(inputs) if each is model else inputs).sin().mean().backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    assert_same(model.eval()(*inputs), whole.eval()(*inputs), 1e-4)
    if not options:
        assert_same(dict(model.named_parameters()), dict(whole.named_parameters()), 1e-4)
    assert_same(dict(model.named_buffers()), dict(whole.named_buffers()), 1e-4)
    sw.train.save_checkpoint(model, optimizer, folder)
    fresh = sw.parallelize(build(name)[0], mesh=sw.Mesh(), example_inputs=inputs)
    sw.train.load_checkpoint(fresh, None, folder)
    assert_same(fresh(*inputs), whole(*inputs), 1e-4)


for name in MODULES:
    scenarios.add(3, name, trains_as_one_process, name)
for name in ("mixed", "denoiser", "transformer", "attention weights"):
    scenarios.add(4, f"{name}, replicas", trains_as_one_process, name, {"dp": 2})
    scenarios.add(4, f"{name}, zero 3", trains_as_one_process, name, {"dp": 2}, {"zero": 3})
    scenarios.add(4, f"{name}, grid", trains_as_one_process, name, {"mode": "2d"})
for name in ("denoiser", "transformer"):
    SAVING = {"sequence_parallel": True, "activation_checkpointing": True}
    scenarios.add(4, f"{name}, sequence parallel", trains_as_one_process, name, {}, SAVING)


def attention_takes_torchs_arguments(_folder, batch_first, options):
    whole = zoo.rerandomised(nn.MultiheadAttention(24, 4, batch_first=batch_first, **options))
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    q, k, v = random(2, 5, 24), random(2, 7, whole.kdim), random(2, 7, whole.vdim)
    batched = tuple(each if batch_first else each.transpose(0, 1) for each in (q, k, v))
    model = sw.parallelize(whole, mesh=sw.Mesh(), example_inputs=batched)
    assert model.plan.sharded_fraction == 1
    padding, later = torch.arange(7) >= torch.tensor([[7], [4]]), torch.ones(5, 7).triu(1).bool()
    calls = [
        (batched, {}),
        (batched, {"attn_mask": later, "is_causal": True}),
        (batched, {"attn_mask": later, "is_causal": True, "key_padding_mask": padding}),
        (batched, {"attn_mask": random(8, 5, 7), "key_padding_mask": random(2, 7)}),
        ((q[1], k[1], v[1]), {"attn_mask": random(4, 5, 7), "key_padding_mask": random(7)}),
    ]
    results = [{}, {"need_weights": False}, {"average_attn_weights": False}]
    for (inputs, masks), wanted in itertools.product(calls, results):
        assert_same(model(*inputs, **masks, **wanted), whole(*inputs, **masks, **wanted))
    with pytest.raises(RuntimeError, match="shape of attn_mask"):
        model(*batched, attn_mask=later[:1])


scenarios.add(3, "arguments", attention_takes_torchs_arguments, False, {})
for option in [{"bias": False}, {"kdim": 9, "vdim": 11}, {"add_bias_kv": True, "add_zero_attn": True}]:
    scenarios.add(3, f"arguments with {' and '.join(option)}", attention_takes_torchs_arguments, True, option)


@scenarios.on(3)
def attention_drops_out_on_each_ranks_own_heads(_folder):
    x, whole = torch.ones(4, 9, 24), nn.MultiheadAttention(24, 3, dropout=0.5)
    model = nn.Sequential(Attending(3, dropout=0.5), nn.Dropout(0.5))
    attention = sw.parallelize(whole, mesh=(mesh := sw.Mesh()), example_inputs=(x, x, x)).train()
    dropped = attention(x, x, x, average_attn_weights=False)[1] == 0
    assert len({str(each.tolist()) for each in dropped.unbind(1)}) == 3
    output = sw.parallelize(model, mesh=mesh, example_inputs=x).train()(x)
    assert len(set(rank_context().world.gather_objects(str(output.tolist())))) == 1


def padded_encoder(width=24):
    layer = nn.TransformerEncoderLayer(width, 4, width, dropout=0, batch_first=True)
    return zoo.rerandomised(nn.TransformerEncoder(layer, 2, nn.LayerNorm(width))), torch.randn(4, 7, width)


def check_padded_positions(model, whole, x):
    """torch gives them zeros, but only without gradients, another mask or padding on the left."""
    right, later = torch.arange(7) >= torch.tensor([[7], [4], [1], [5]]), torch.ones(7, 7).triu(1).bool()
    for has_gradients, masks in itertools.product(
        (False, True), [(None, right), (None, right.flip(1)), (later, right, True)]
    ):
        with torch.set_grad_enabled(has_gradients):
            assert_same(model(x, *masks), whole(x, *masks), 1e-3)
    with torch.no_grad():
        assert_same(*(each.layers[1](x, src_key_padding_mask=right) for each in (model, whole)), 1e-3)


@scenarios.on(4)
def padded_positions(_folder):
    torch.manual_seed(0)
    whole, x = padded_encoder()
    for options in ({}, {"dp": 2}, {"mode": "2d"}):
        check_padded_positions(sw.parallelize(whole, mesh=sw.Mesh(**options), example_inputs=x), whole, x)


test_on_ranks = scenarios.as_test(sweep="^(mixed|denoiser|arguments)$")


def test_a_handle_saves_and_captures(tmp_path):
    whole, (x,) = build("mixed")
    plan = json.loads(sw.plan(whole, tp=2).to_json())
    with sw.parallelize(whole, plan=plan) as model, torch.no_grad():
        assert model.plan.sharded_fraction == 1
        assert_same(model(x), whole(x), 1e-4)
        assert_same(model.layer.self_attn(x, x, x), whole.layer.self_attn(x, x, x))
        inner = whole.convolutions[:2](whole.layer(x).transpose(1, 2))
        assert_same(sw.debug.capture(model, x, names="convolutions.1")["convolutions.1"], inner, 1e-4)
        model.save(tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), dict(whole.state_dict()), 0)


@pytest.mark.parametrize("devices", ["cpu", pytest.param("xla", marks=pytest.mark.exhaustive)])
def test_an_encoder_s_padded_positions_are_torch_s(devices):
    whole, x = padded_encoder(256)
    with sw.parallelize(whole, tp=2, devices=devices) as model:
        assert model.plan.sharded_fraction > 0.3
        check_padded_positions(model, whole, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mixed", "denoiser"])
def test_on_xla_convolutions_are_padded_and_attention_stays_whole(name):
    whole, inputs = build(name)
    with sw.parallelize(whole, tp=3, devices="xla", example_inputs=inputs) as model:
        assert set(read_plan(model.plan).regions) in (
            {"layer.linear2", "convolutions.3"},
            {"blocks.0.conv2", "blocks.1.conv2"},
        )
        assert_same(model(*inputs), whole(*inputs).detach(), 1e-4)


@pytest.mark.exhaustive
def test_attention_in_int8_and_bfloat16():
    whole, (x,) = build("mixed")
    for options in ({"quantize": "int8"}, {"dtype": "bfloat16"}):
        with sw.parallelize(whole, tp=2, **options) as model:
            ours = model(x.bfloat16() if "dtype" in options else x)
        assert (ours - whole(x)).norm() < 0.03 * whole(x).norm()


class Overridden(nn.MultiheadAttention):
    def forward(self, query, key, value):
        return super().forward(query * 2, key, value)


class ReadsWeights(Attending):
    def forward(self, x):
        return super().forward(x) / self.attention.out_proj.weight.norm()


def test_an_attention_that_is_not_plain_stays_whole():
    overridden, tied = Attending(), nn.Sequential(Attending(), nn.Linear(31, 24), Attending())
    overridden.attention = Overridden(24, 4, batch_first=True)
    tied[2].attention.in_proj_weight = tied[0].attention.in_proj_weight
    for model in (overridden, tied, ReadsWeights()):
        assert not read_plan(sw.plan(model, tp=2, example_inputs=torch.ones(2, 7, 24))).regions


def test_a_synchronized_batch_norm_keeps_its_pair_whole():
    """It is not among MODULES, since torch cannot train one on CPUs that have a process group."""
    for norm, regions in ((nn.BatchNorm2d, 1), (nn.SyncBatchNorm, 0)):
        model = nn.Sequential(nn.Conv2d(6, 10, 3), norm(10), nn.Conv2d(10, 5, 2))
        assert len(read_plan(sw.plan(model, tp=2, example_inputs=torch.ones(4, 6, 10, 10))).regions) == regions


def test_a_plan_that_mixes_up_the_heads_is_refused():
    plan = json.loads(sw.plan(Attending(), tp=2).to_json())
    plan["regions"]["attention.out_proj"]["weights"]["attention.out_proj.weight"]["ranges"].reverse()
    with pytest.raises(sw.ShardwiseError, match="The plan is wrong"):
        sw.parallelize(Attending(), plan=plan)
