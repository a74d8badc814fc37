"""Pipeline stages in training."""

import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import shardwise as sw
from shardwise.autoshard.planner import Planner
from shardwise.config import Options
from shardwise.distributed.rank_context import rank_context
from support.finetuning import SGD, assert_same, batch_for, build, follows_one_process, on_mesh
from support.scenarios import Scenarios, refusal

pytestmark = pytest.mark.slow

scenarios = Scenarios()
for family in ("vit", "gpt2", "bert", "llama"):
    scenarios.add(2, family, follows_one_process, family, 1, 1, {"pp": 2})
SAVERS = {"sequence_parallel": True, "activation_checkpointing": True}
scenarios.add(4, "encoder-and-decoder", follows_one_process, "t5", 1, 1, {"pp": 4})
scenarios.add(4, "split-layers", follows_one_process, "llama", 2, 1, {"pp": 2, **SAVERS})
scenarios.add(4, "zero-1", follows_one_process, "gpt2", 1, 2, {"pp": 2, "zero": 1})
scenarios.add(4, "zero-3", follows_one_process, "llama", 1, 2, {"pp": 2, "zero": 3})
scenarios.add(8, "grids", follows_one_process, "llama", 4, 1, {"pp": 2, "mode": "2d"})


def ragged(count):
    """Each has its own length."""
    return [{name: each[:, : 13 - at] for name, each in batch_for("llama", at, 2).items()} for at in range(count)]


@scenarios.on(2)
def one_forward_then_one_backward(_folder):
    whole = build("llama", tie_word_embeddings=False)
    mesh, model, _ = on_mesh(whole, pp=2)
    held = rank_context().world.gather_objects({name for name, _ in model.named_parameters()})
    assert not held[0] & held[1] and held[0] | held[1] == set(whole.state_dict())
    layer, order = model.model.layers[mesh.pp_rank], []
    layer.register_forward_pre_hook(lambda *_: order.append("F"))
    layer.input_layernorm.weight.register_hook(lambda _: order.append("B"))
    for count in (1, 4):
        order.clear(), model.zero_grad(), whole.zero_grad()
        loss = sw.train.forward_backward(model, ragged(count), weight=lambda _: 1)
        (expected := sum(whole(**each).loss for each in ragged(count)) / count).backward()
        assert_same(loss, expected.detach())
        for name, each in model.named_parameters():
            assert_same(each.grad, whole.get_parameter(name).grad, 1e-4)
    assert "".join(order) == ["FFBFBFBB", "FBFBFBFB"][mesh.pp_rank]


@scenarios.on(2)
def evaluating_and_a_loss_of_ones_own(_folder):
    whole, batch = build("llama").eval(), batch_for("llama")
    model = sw.parallelize(whole, mesh=sw.Mesh(pp=2))
    with torch.no_grad():
        assert_same(dict(model(**batch)), dict(whole(**batch, use_cache=False)), 1e-4)

    def own_loss(model, batch):
        return model(batch["input_ids"]).logits.sin().mean()

    assert_same(sw.train.forward_backward(model, [batch], compute_loss=own_loss), own_loss(whole, batch).detach())


@scenarios.on(2)
def a_fault_on_one_stage_is_raised_on_all_and_loses_nothing(_folder):
    mesh, model, _ = on_mesh(build("llama"), pp=2)
    train, batch = sw.train.forward_backward, batch_for("llama")
    train(model, ragged(2))
    before = [each.grad.clone() for each in model.parameters()]
    assert "no loss" in refusal(train, model, [batch, {"input_ids": batch["input_ids"]}, batch])
    assert "only once" in refusal(train, model, [batch], compute_loss=lambda m, b: m(**b).loss + m(**b).loss)
    assert "the model itself" in refusal(train, model, [batch], compute_loss=lambda m, b: m.model(b["input_ids"]))
    assert "output_hidden_states" in refusal(train, model, [batch | {"output_hidden_states": True}])
    assert "Stages 0 and 1" in refusal(train, model, [batch_for("llama", mesh.rank)])
    assert "[1, 2] micro-batches" in refusal(train, model, ragged(1 + mesh.rank))
    assert "weight_decay" in refusal(
        train, model, [batch], compute_loss=lambda m, b: m(**b).loss + len([*m.parameters()])
    )
    assert "train.clip_grad_norm" in refusal(nn.utils.clip_grad_norm_, model.parameters(), 1)
    assert_same([each.grad for each in model.parameters()], before, 0)
    assert "forward_backward" in refusal(model, **batch)
    assert "shardwise.LLM" in refusal(model.generate, batch["input_ids"])
    assert "save_pretrained(model" in refusal(model.save_pretrained, "unused")
    assert "forward_backward" in refusal(sw.train.Trainer, model)
    assert "LBFGS" in refusal(on_mesh, build("llama"), pp=2, make_optimizer=torch.optim.LBFGS)
    assert "tp * pp * dp" in refusal(sw.Mesh, pp=3)


class Denoising(nn.Module):
    """Its layers change nothing, so the loss is 0 if the stages agree on the noise."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4, bias=False)) for _ in range(2))
        for each in self.parameters():
            nn.init.eye_(each)

    def forward(self, x):
        x = x + (noise := torch.randn_like(x))
        return (self.layers[1](self.layers[0](x)) - noise).square().mean(), noise


@scenarios.on(2)
def the_stages_draw_the_same_noise(_folder):
    mesh, x, train = sw.Mesh(pp=2), torch.zeros(3, 4), sw.train.forward_backward
    model = sw.parallelize(whole := Denoising(), mesh=mesh, example_inputs=torch.ones(3, 4))
    torch.manual_seed(mesh.rank)
    assert train(model.train(), [x, x]) == train(model.eval(), [x, x]) == 0
    assert "Stages 0 and 1" in refusal(train, model, [x], compute_loss=lambda m, b: m(torch.randn_like(b)))
    with torch.no_grad():
        runs = [(torch.manual_seed(0), each(x), torch.rand(2))[1:] for each in (model, whole)]
    assert_same(*runs)
    groups = [{"params": model.parameters(), "weight_decay": mesh.rank}]
    assert "parameter groups" in refusal(sw.train.prepare, model, lambda _: SGD(groups))


class Drawing(Denoising):
    drawn = ()

    def forward(self, x):
        x = self.layers[1](self.layers[0](x + (noise := random.random() + np.random.rand())))
        self.drawn += noise, random.random(), np.random.rand()
        return (x - noise).square().mean()


@scenarios.on(2)
def the_stages_share_pythons_and_numpys_generators(_folder):
    mesh, x = sw.Mesh(pp=2), torch.zeros(3, 4)
    model = sw.parallelize(whole := Drawing(), mesh=mesh, example_inputs=x + 1)

    def loss_of(model, x):
        return model(x + (shift := random.random())) - shift**2

    transformers.set_seed(mesh.rank)
    assert abs(sw.train.forward_backward(model.train(), [x] * 3, compute_loss=loss_of, weight=len)) < 1e-6
    assert len(set(model.drawn)) == 9 * mesh.pp_rank
    assert len(set(rank_context().world.gather_objects((random.random(), np.random.rand())))) == 1
    with torch.no_grad():
        runs = [(transformers.set_seed(0), each.eval()(x), random.random())[2] for each in (model, whole)]
    assert runs[0] == runs[1]


@scenarios.on(4)
def a_fault_leaves_no_gradient_behind_zero_2(_folder):
    _, model, _ = on_mesh(build("llama"), dp=2, pp=2, zero=2)
    assert "no loss" in refusal(sw.train.forward_backward, model, [*ragged(2), ragged(1)[0] | {"labels": None}])
    assert sw.train.clip_grad_norm(model, 1) == 0


@scenarios.on(2)
def no_stage_computes_once_it_knows_of_a_fault(_folder):
    """It would wait for ever for the other ranks of its stage, if only one rank of the next had failed."""
    mesh, calls = sw.Mesh(pp=2), []
    model = sw.parallelize(Denoising(), mesh=mesh, example_inputs=torch.ones(3, 4))
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    assert refusal(sw.train.forward_backward, model, [torch.ones(3, 4)] * 4, compute_loss=lambda m, b: m(b)[1])
    assert len(calls) == [2, 1][mesh.pp_rank]


test_on_ranks = scenarios.as_test(sweep="^(?!vit|bert|grids|encoder-and|zero-1)")


class Stack(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.first, self.scale, self.last = way, nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout()) for _ in range(4))
        self.unused, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(8, affine=False)

    def forward(self, given):
        x, scale, total = self.first(given), self.norm(self.scale(given)), 0
        for layer in self.layers:
            x = x + layer(x) if self.way == "adds outside" else layer(x)
            total = total + x.mean() * (self.way == "sums in training" and self.training)
        return self.last(x * scale) + total


def stages_of(module, count):
    return Planner(module, {}, Options(), torch.randn(3, 8), trains=True).stages(count)


def test_a_stage_holds_what_it_needs():
    holders = stages_of(Stack("plain"), 3).holders
    found = [holders[f"{name}.weight"] for name in ("first", "layers.1.0", "layers.2.0", "scale", "last", "unused")]
    assert found == [(0,), (0,), (1,), (2,), (2,), (0, 1, 2)]
    assert holders["norm.running_mean"][0] == 2  # on the others, it has seen only NaNs


@pytest.mark.parametrize(
    ("way", "count", "message"),
    [("adds outside", 2, "another result"), ("sums in training", 2, "another result"), ("plain", 5, "has 4 listed")],
)
def test_what_cannot_be_cut_is_refused(way, count, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        stages_of(Stack(way), count)


class Remembering(Stack):
    """What it writes after its last layer is read by the next call."""

    def __init__(self, way):
        super().__init__(way)
        self.steps = 0
        self.register_buffer("queue", torch.zeros(1 << 17))

    def forward(self, given):
        shift = {"queue": self.queue[0], "steps": self.steps > 1000}.get(self.way, 0)
        output = super().forward(given + shift) + self.queue[1] + self.steps
        if self.training:
            self.steps += 1
            self.queue += 1
        return output


def test_state_that_a_later_stage_writes():
    assert stages_of(Remembering("read last"), 2).holders["queue"][0] == 1
    for name in ("queue", "steps"):
        with pytest.raises(sw.ShardwiseError, match=f"Stage 0 of Remembering would read {name}"):
            stages_of(Remembering(name), 2)
