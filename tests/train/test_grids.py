"""The 2D, 2.5D and 3D modes."""

from unittest import mock

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.distributed.collectives import cuda
from shardwise.distributed.collectives.nccl import Nccl
from shardwise.distributed.mesh import rank_mesh
from shardwise.distributed.rank_context import rank_context
from shardwise.nn.sharded import ShardedTensor
from shardwise.sharding.modes import GridShape, grid_shape
from shardwise.train.boxes import local
from support.fake_gpus import nccl_backend
from support.finetuning import assert_same, batch_for, build, follows_one_process, on_mesh, step
from support.scenarios import Scenarios, refusal

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def trains_without_gathering(folder, family, tp, mode):
    """Only ViT's logits, which it returns, are ever whole."""
    with mock.patch.object(ShardedTensor, "whole", autospec=True, side_effect=ShardedTensor.whole) as whole:
        follows_one_process(folder, family, tp, 1, {"mode": mode})
    assert whole.call_count == 3 * (family == "vit")


for family in ("vit", "gpt2", "bert", "llama"):
    for mode, tp in [("2d", 4), ("2.5d", 8), ("3d", 8)]:
        scenarios.add(tp, f"{family}-{mode}", trains_without_gathering, family, tp, mode)
scenarios.add(4, "experts", follows_one_process, "mixtral", 4, 1, {"mode": "2d", "activation_checkpointing": True})
scenarios.add(8, "replicas", follows_one_process, "t5", 4, 2, {"mode": "2d", "zero": 1})
FEWEST = {"mode": "2d", "zero": 3, "activation_checkpointing": True, "sequence_parallel": True}
scenarios.add(8, "zero-3", follows_one_process, "llama", 4, 2, FEWEST)


@scenarios.on(4)
def over_nccl_with_gloo_in_its_place(folder):
    place = mock.patch.multiple(rank_context(), communicator=mock.Mock(Nccl, device=torch.device("cpu")), groups={})
    with place, mock.patch.object(cuda, "nccl_backend", nccl_backend):
        mesh = sw.Mesh(mode="2d")
        rank_mesh(mesh).tp_group._nccl_for = lambda _: None  # it would be the mock
        follows_one_process(folder, "gpt2", 4, 1, {"mode": "2d"})
        assert type(rank_mesh(mesh).head_group._nccl) is type(rank_mesh(mesh).row_group._nccl) is Nccl


@scenarios.on(8)
def each_rank_keeps_a_block_and_gets_whole_outputs(_folder):
    whole, batch = build("vit").eval(), batch_for("vit", rows=4)
    matrices = {name: each.numel() for name, each in whole.named_parameters() if each.ndim > 1 and "weight" in name}
    for mode, share in [("2.5d", 1 / 4), ("3d", 1 / 8)]:
        model = sw.parallelize(whole, mesh=sw.Mesh(mode=mode))
        assert {local(model.get_parameter(name)).numel() / size for name, size in matrices.items()} == {share}
        with torch.inference_mode():
            ours, theirs = (each(**batch, output_hidden_states=True) for each in (model, whole))
        assert_same(dict(ours), dict(theirs), 1e-4)


@scenarios.on(4)
def generating_and_bfloat16(_folder):
    whole, batch = build("llama").eval(), batch_for("llama", rows=2)
    mesh, model, optimizer = on_mesh(whole, mode="2d", mixed_precision="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        expected = whole(**batch).loss
    assert_same(step(model, optimizer, batch, mesh)[0], expected.detach(), 2e-2)
    model, ids = sw.parallelize(whole, mesh=mesh), batch["input_ids"]
    assert torch.equal(*(each.generate(ids, max_new_tokens=4, do_sample=False) for each in (model, whole)))


@scenarios.on(8)
def dropout_differs_between_rows_and_agrees_between_copies(_folder):
    whole = build("gpt2", resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5)
    batch = {name: each.expand(4, -1) for name, each in batch_for("gpt2", rows=1).items()}
    runs = []
    for checkpointing in (False, True):
        mesh, model, optimizer = on_mesh(whole, mode="3d", activation_checkpointing=checkpointing)
        torch.manual_seed(0)
        runs.append([step(model, optimizer, batch, mesh) for _ in range(2)])
    assert_same(*runs)
    first = model(**batch, output_hidden_states=True).hidden_states[0] == 0
    assert len({str(each.tolist()) for row in first for each in row.chunk(2, -1)}) == 8
    assert len(set(rank_context().world.gather_objects(str(model.transformer.ln_f.weight.tolist())))) == 1


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        x = x[..., :1] + self.down(self.up(self.first(x)).relu())
        x[:, 1:].data.clamp_(-0.1, 0.1)
        return x.square().mean() + sum(each.square().sum() for each in self.first.parameters())

    def matrices(self):
        return [each for each in self.parameters() if each.ndim > 1]

    def unfreeze(self):
        self.first.weight.requires_grad_()


@scenarios.on(4)
def reaching_past_the_divided_tensors(_folder):
    torch.manual_seed(0)
    whole, x = Unusual(), torch.randn(2, 3, 4)
    model = sw.parallelize(whole, mesh=sw.Mesh(mode="2d"), example_inputs=x)
    (ours := model(x)).backward(), (theirs := whole(x)).backward()
    assert_same(ours, theirs)
    assert_same(sw.train.clip_grad_norm(model, 1), nn.utils.clip_grad_norm_(whole.parameters(), 1))
    assert all(each.is_leaf for each in model.matrices()) and "changes a weight" in refusal(model.unfreeze)


class Doubling(torch.autograd.Function):
    forward = backward = staticmethod(lambda _context, x: 2 * x)


@scenarios.on(4)
def what_does_not_fit_is_refused(_folder):
    mesh, whole = sw.Mesh(mode="2d"), build("llama")
    model = sw.parallelize(whole, mesh=mesh)
    assert "input_ids has 3 rows" in (message := refusal(model, **batch_for("llama", rows=3)))
    assert "Give 2, 4, 6, 8, ..." in message and "2, 4, 6" in refusal(mesh.split_batch, torch.zeros(5, 1))
    assert "8, 27, 64" in refusal(sw.Mesh, mode="3d")
    assert "Give one for 2" in refusal(sw.parallelize, whole, mesh=mesh, plan=sw.plan(whole, tp=4))
    assert "shares" in refusal(sw.parallelize, whole, mesh=mesh, shares=[1, 1, 1, 2])
    assert 'mode="1d"' in refusal(sw.nn.ColumnParallelLinear, 4, 4, mesh=mesh)
    assert "in one mode" in refusal(sw.parallelize(whole, mesh=sw.Mesh()).load_state_dict, model.state_dict())
    head, batch = model.lm_head, batch_for("llama", rows=2)
    with head.register_forward_pre_hook(lambda _head, args: Doubling.apply(*args)):
        assert "autograd function" in refusal(model, **batch)
    layer = model.model.layers[0].mlp.up_proj
    with layer.register_forward_pre_hook(lambda *_: layer.weight.detach().mul_(2) is None or None):
        assert "changes a weight" in refusal(model, **batch)


test_on_ranks = scenarios.as_test(
    sweep=r"^(?!(vit|gpt2|bert)-(2\.5d|3d)|(vit|bert)-2d|replicas|zero-3|llama-(2\.5d|3d))"
)


def test_the_shapes_of_grids():
    assert grid_shape(9, "2d", None) == GridShape(3, weights=3)
    assert grid_shape(12, "2.5d", 3) == GridShape(2, weights=2, depth=3)
    assert grid_shape(27, "3d", None) == GridShape(3, 3, 3)


@pytest.mark.parametrize(
    ("tp", "mode", "depth", "message"),
    [
        (6, "2d", None, "4, 9, 16"),
        (4, "2.5d", None, "depth=2 takes 8, 18"),
        (4, "2d", 1, "only"),
        (4, "4d", None, "3d"),
    ],
)
def test_rank_counts_that_do_not_fit(tp, mode, depth, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        grid_shape(tp, mode, depth)
