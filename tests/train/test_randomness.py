"""Dropout, and ranks whose own seeds differ."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

import shardwise as sw
from shardwise.distributed.lockstep import on_first_rank
from shardwise.distributed.mesh import rank_mesh
from shardwise.distributed.rank_context import rank_context
from shardwise.distributed.seeds import share_unchosen_seed
from shardwise.train.boxes import local
from support import zoo
from support.finetuning import SGD, assert_same, batch_for, build, exported, on_mesh, step
from support.models import saved
from support.scenarios import Scenarios, refusal

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def dropout(folder, dp, options):
    whole, batch = build("gpt2", resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5), batch_for("gpt2", rows=1)
    runs = []
    for checkpointing in (None, "ours", "transformers'"):
        mesh, model, optimizer = on_mesh(whole, 2, dp, activation_checkpointing=checkpointing == "ours", **options)
        if checkpointing == "transformers'":
            model.gradient_checkpointing_enable()
        masks, streams = [], []
        for layer in model.transformer.h:
            layer.attn.register_forward_hook(lambda _module, _args, output, masks=masks: masks.append(output[1] == 0))
        model.transformer.ln_f.register_forward_pre_hook(lambda _module, args, to=streams: to.append(args[0].tolist()))
        torch.manual_seed(mesh.rank if dp == 1 else 0)
        twice = {name: each.expand(dp, -1) for name, each in batch.items()}
        runs.append([step(model, optimizer, twice, mesh) for _ in range(5)])
        if not checkpointing:
            patterns = [
                each
                for own in rank_context().world.gather_objects([str(local(mask).tolist()) for mask in masks])
                for each in own
            ]
            assert len(set(patterns)) == 5 * 2 * 2 * dp  # for each step, layer and rank
        first, second = rank_mesh(mesh).tp_group.gather_objects(
            (streams, local(model.transformer.h[0].ln_2.weight).tolist())
        )
        assert first == second
        assert len({str(row) for row in streams[0]}) == dp
    assert_same(runs[1:], runs[:1] * 2)


scenarios.add(2, "dropout", dropout, 1, {})
scenarios.add(4, "dropout-in-replicas-and-sequence-parts", dropout, 2, {"sequence_parallel": True, "zero": 3})


@scenarios.on(2)
def modules_built_from_other_seeds_take_the_first_ranks_values(folder):
    mesh = sw.Mesh()
    model = sw.parallelize(build("llama", seed=mesh.rank), mesh=mesh)
    assert_same(exported(model, folder).state_dict(), build("llama", seed=0).state_dict(), 0)


@scenarios.on(2)
def a_head_that_the_user_puts_on(folder):
    mesh, whole, batch = sw.Mesh(), build("vit"), batch_for("vit")
    model = sw.parallelize(whole, mesh=mesh)
    for each, seed in [(model, mesh.rank), (whole, 0)]:
        torch.manual_seed(seed)
        each.vit.layernorm = torch.nn.Sequential(torch.nn.Linear(96, 96))
    model, optimizer = sw.train.prepare(model, SGD)
    reference = SGD(whole.parameters())
    for _ in range(2):
        assert_same(step(model, optimizer, batch, mesh), step(whole, reference, batch))


@scenarios.on(2)
def a_new_head_is_the_same_on_any_mesh(folder):
    base = on_first_rank(lambda: saved(zoo.build("vit", causal=False), folder / "base"))
    results = []
    for dp in (1, 2):
        torch.manual_seed(dp + sw.Mesh().rank)
        model = sw.load(base, mesh=sw.Mesh(dp=dp), config_overrides={"num_labels": 10})
        results.append(exported(model, folder / "new"))
    assert results[0].classifier.weight.shape == (10, 96) and results[0].classifier.weight.std() > 0.01
    assert results[0].config.num_labels == 10
    assert_same(results[0].state_dict(), results[1].state_dict(), 0)
    assert_same(results[0].vit.state_dict(), zoo.build("vit", causal=False).vit.state_dict(), 0)


def draw():
    return torch.rand(()).item(), random.random(), np.random.rand()


@scenarios.on(2)
def seeds_as_under_torchrun(folder):
    mesh = sw.Mesh(dp=2)
    for is_chosen in (False, True):
        torch.manual_seed(mesh.rank) if is_chosen else torch.seed()
        random.seed(), np.random.seed()
        share_unchosen_seed(rank_context().cpu_group)
        with mock.patch.object(rank_context(), "is_seeded", False):
            sw.train.prepare(sw.nn.RowParallelLinear(2, 2, mesh=mesh), SGD)
        assert [a != b for a, b in zip(*rank_context().world.gather_objects(draw()), strict=True)] == [is_chosen] * 3


@scenarios.on(2)
def a_replicas_ranks_need_the_same_inputs(folder):
    batch = batch_for("vit")
    mesh, model, _ = on_mesh(build("vit"))
    pixels, labels = batch.values()
    model(pixels * (1 + 1e-3 * mesh.rank), labels=labels)
    assert "seed all ranks alike" in refusal(model, pixels.roll(mesh.rank, 0))
    assert "argument 0" in refusal(model, pixels[mesh.rank :])
    assert "labels" in refusal(model, pixel_values=pixels, labels=labels * 0 + mesh.rank)


test_on_ranks = scenarios.as_test()


def test_launch_starts_the_ranks_from_one_seed():
    first, second = sw.launch(lambda: (torch.rand(()).item(), random.random(), np.random.rand()), ranks=2)
    assert first == second
