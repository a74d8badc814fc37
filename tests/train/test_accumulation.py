"""Micro-batches, losses of other kinds, mixed precision, and what the options save."""

import copy
import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.nn import functional

import shardwise as sw
from shardwise.train.boxes import local
from support import custom
from support.finetuning import SGD, assert_same, batch_for, build, exported, on_mesh, rows_of, step
from support.scenarios import Scenarios, refusal
from support.zoo import rerandomised

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def norm_of(whole, order=2):
    return torch.nn.utils.get_total_norm([each.grad for each in whole.parameters() if each.grad is not None], order)


def accumulates(folder, tp, zero):
    whole, batch = build("llama"), batch_for("llama", rows=7)
    batch["labels"][1] = -100
    mesh, model, optimizer = on_mesh(whole, tp, 2, zero=zero)
    expected = whole(**batch).loss
    expected.backward()
    # The replicas have three and two micro-batches, one of them with no labels. Then one has none at all.
    for calls, edges in enumerate([[(0, 1, 2, 4), (4, 6, 7)], [(0,), (0, 3, 7)]], 1):
        own = edges[mesh.dp_rank]
        loss = sw.train.forward_backward(model, map(rows_of, [batch] * 3, own, own[1:]))
        assert_same(loss, expected.detach())
        for order in (1, 2, math.inf):
            assert_same(sw.train.clip_grad_norm(model, math.inf, order), calls * norm_of(whole, order))
    optimizer.step()
    SGD(whole.parameters(), lr=1).step()
    assert_same(exported(model, folder).state_dict(), whole.state_dict())


for tp, zero in [(1, 0), (1, 2), (2, 1), (2, 3)]:
    scenarios.add(2 * tp, f"accumulates-tp{tp}-zero{zero}", accumulates, tp, zero)


@dataclass
class Result:
    loss: torch.Tensor


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([custom.Block(), custom.Block()])
        self.scale, self.unused = torch.nn.Parameter(torch.ones(())), torch.nn.Linear(2, 2)
        self.offsets = torch.nn.Parameter(torch.zeros(1, 0))

    def forward(self, x, wrap=None):
        for layer in self.layers:
            x = layer(x) + self.offsets.sum()
        return wrap((self.scale * x).square().mean()) if wrap else self.scale * x


@scenarios.on(4)
def any_kind_of_output(folder):
    whole, x = rerandomised(Regressor()), torch.randn(5, 9, 48, generator=torch.Generator().manual_seed(0))
    mesh = sw.Mesh(tp=2, dp=2)
    model = sw.parallelize(whole, mesh=mesh, example_inputs=(x,))
    model, optimizer = sw.train.prepare(model, SGD, zero=3, sequence_parallel=True)
    whole(x).square().mean().backward()
    own = mesh.split_batch(x)
    for wrap in [lambda loss: loss, lambda loss: (loss, None), lambda loss: {"loss": loss}, Result]:
        sw.train.forward_backward(model, [{"x": part, "wrap": wrap} for part in own.split(2)])
        assert_same(sw.train.clip_grad_norm(model, math.inf), norm_of(whole))
        optimizer.zero_grad()
    sw.train.forward_backward(model, own.split(2), compute_loss=lambda model, x: model(x).square().mean())
    assert_same(sw.train.clip_grad_norm(model, math.inf), norm_of(whole))
    assert model.unused.weight.grad is None
    assert "returned no loss" in refusal(sw.train.forward_backward, model, [own])


@scenarios.on(2)
def the_loss_needs_no_whole_logits(folder):
    for family in ("gemma2", "bert", "t5"):  # with a soft cap; with a bias; with its own loss function
        whole, batch = build(family), batch_for(family)
        _, model, _ = on_mesh(whole)
        output = model(**batch)
        assert output.logits is None
        assert_same(output.loss, whole(**batch).loss)
        with torch.no_grad():
            assert_same(model(**batch).logits, whole(**batch).logits, 1e-4)
    assert "label 211" in refusal(
        model, **batch | {"labels": batch["labels"] * 0 + 211, "decoder_input_ids": batch["input_ids"]}
    )
    _, model, _ = on_mesh(whole, split_loss=False)
    assert_same(model(**batch).logits, whole(**batch).logits, 1e-4)


def saved_bytes(model, batch):
    weights, saved = {each.data_ptr() for each in model.parameters()}, {}

    def keep(tensor):
        with torch._C.DisableTorchFunctionSubclass():
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        _output = model(**batch)
    return sum(size for address, size in saved.items() if address not in weights)


@scenarios.on(2)
def the_options_keep_fewer_activations(folder):
    whole, batch = build("llama", num_hidden_layers=4), batch_for("llama")
    plain, in_sequence, checkpointed = (
        saved_bytes(on_mesh(whole, **dict.fromkeys(options, True))[1], batch)
        for options in [(), ["sequence_parallel"], ["activation_checkpointing"]]
    )
    assert in_sequence < 0.85 * plain
    assert checkpointed < 0.25 * plain


class Meddling(custom.Block):
    """It mixes positions, and writes to the residual stream in place and through a view."""

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        x.view(-1, 48)[3] *= 2
        x = x * 0.5 + x.cumsum(1) / x.shape[1] + x.mean(1, keepdim=True)
        x += self.mlp(self.norm(x * 1))
        x = x + torch.arange(x.size(1)).unsqueeze(1) / 10 + self.mlp(x)
        x[0, 0] = 1
        return x


@scenarios.on(4)
def a_divided_sequence_that_is_written_to_under_zero(folder):
    whole = rerandomised(torch.nn.Sequential(Meddling(), Meddling()))
    x = torch.randn(2, 11, 48, generator=torch.Generator().manual_seed(0))
    _, model, _ = on_mesh(whole, 2, 2, zero=3, sequence_parallel=True)
    model(x).sin().mean().backward()
    whole(x).sin().mean().backward()
    assert_same(sw.train.clip_grad_norm(model, 1), norm_of(whole))


@scenarios.on(3)
def a_divided_sequence_acts_like_a_whole_one(folder):
    whole = rerandomised(torch.nn.Sequential(Meddling(), Meddling()))
    _, model, _ = on_mesh(whole, sequence_parallel=True)
    for length in (2, 11):
        x = torch.randn(2, length, 48, generator=torch.Generator().manual_seed(0), requires_grad=True)
        ours, theirs = model(x), whole(x)
        assert type(ours) is torch.Tensor
        assert_same(ours, theirs, 1e-4)
        assert_same(*(torch.autograd.grad(each.sin().sum(), x) for each in (ours, theirs)), 1e-3)


def mixed_precision(folder, tp, dp, zero):
    whole, batch = build("llama").bfloat16(), batch_for("llama")
    mesh, model, optimizer = on_mesh(whole, tp, dp, zero=zero, mixed_precision="bf16", activation_checkpointing=True)
    start, kinds = copy.deepcopy(whole.float().state_dict()), set()
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _args, output: kinds.add(output.dtype))
    assert_same(step(model, optimizer, batch, mesh), step(whole, SGD(whole.parameters()), batch), 0.02)
    assert kinds == {torch.bfloat16}
    updates = [
        torch.cat([(each.state_dict()[name] - start[name]).flatten() for name in start])
        for each in (exported(model, folder), whole)
    ]
    assert functional.cosine_similarity(*updates, dim=0) > 0.999  # bfloat16 weights would lose most of an update


scenarios.add(2, "mixed_precision-tp2", mixed_precision, 2, 1, 0)
scenarios.add(2, "mixed_precision-zero3", mixed_precision, 1, 2, 3)


@scenarios.on(4)
def parallel_layers(folder):
    mesh, x = sw.Mesh(tp=2, dp=2), torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    whole = rerandomised(torch.nn.Sequential(torch.nn.Linear(8, 21), torch.nn.Tanh(), torch.nn.Linear(21, 3)))
    model = torch.nn.Sequential(
        sw.nn.ColumnParallelLinear(8, 21, gather_output=False, mesh=mesh),
        torch.nn.Tanh(),
        sw.nn.RowParallelLinear(21, 3, input_is_parallel=True, mesh=mesh),
    )
    model.load_state_dict(whole.state_dict())
    model, _ = sw.train.prepare(model, SGD, zero=2)
    model(mesh.split_batch(x)).square().mean().backward()
    whole(x).square().mean().backward()
    assert_same(sw.train.clip_grad_norm(model, 1), norm_of(whole))


@scenarios.on(2)
def what_would_go_wrong_is_refused(folder):
    whole, batch = build("llama"), batch_for("llama")
    assert "not on a mesh" in refusal(sw.train.prepare, whole, SGD)
    for kind in (torch.optim.Adafactor, torch.optim.LBFGS):
        assert "Use an optimizer" in refusal(on_mesh, whole, 1, 2, kind, zero=3)
    mesh = sw.Mesh(dp=2)
    assert "prepare first" in refusal(sw.train.clip_grad_norm, sw.parallelize(whole, mesh=mesh), 1)
    _, model, optimizer = on_mesh(whole, 1, 2, torch.optim.Adafactor)
    assert "before" in refusal(sw.train.prepare, model, SGD)
    optimizer.param_groups[0]["lr"] /= 1 + mesh.rank
    assert "0.005] on rank 1" in refusal(optimizer.step)
    optimizer.add_param_group({"params": torch.nn.Linear(2, 2).parameters()})
    assert "not the model's" in refusal(optimizer.step)
    model = sw.parallelize(whole, mesh=mesh)
    assert "must return" in refusal(sw.train.prepare, model, list)
    assert "failed part-way" in refusal(sw.train.prepare, model, SGD)
    assert "too few" in refusal(mesh.split_batch, rows_of(batch, 0, 1))
    assert "has 3 rows" in refusal(mesh.split_batch, batch | {"pixel_values": torch.ones(3)})
    assert "tp * dp" in refusal(sw.Mesh, tp=2, dp=2)


@scenarios.on(2)
def lists_and_shared_rows_of_a_batch(folder):
    mesh = sw.Mesh(dp=2)
    part = mesh.split_batch({"x": torch.arange(3), "texts": ["a", "b", "c"], "positions": torch.ones(1, 4), "flag": 7})
    assert (part["x"].tolist(), part["texts"]) == ([0, 1, 2], ["a", "b", "c"])
    assert local(part["x"]).tolist() == [[0, 1], [2]][mesh.dp_rank]
    assert (part["positions"].shape, part["flag"]) == ((1, 4), 7)
    texts, own = ("a", "b", "c"), [("a", "b"), ("c",)][mesh.dp_rank]
    assert mesh.split_batch([torch.arange(3), texts])[1] == texts
    assert mesh.split_batch({"y": texts})["y"] == own
    assert mesh.split_batch(list(texts)) == list(own)
    examples = [{"ids": torch.arange(4)}] * 2
    assert "Collate" in refusal(mesh.split_batch, examples)
    assert len(local(mesh.split_batch(tuple(examples))[1]["ids"])) == 2


class Trusting(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})

    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each.data -= each.grad / each.grad.norm() if group["trust"] else each.grad


@scenarios.on(2)
def every_group_of_an_optimizer_is_tried(folder):
    def make(*settings):
        return on_mesh(build("llama"), 1, 2, lambda given: Trusting(map(group, given, settings)), zero=2)

    def group(parameter, settings):
        return {"params": [parameter], **settings}

    assert "Use an optimizer" in refusal(make, {"trust": False}, {"trust": True})
    assert "KeyError('trust')" in refusal(make, {})
    _, model, optimizer = make({"trust": False})
    optimizer.add_param_group(group(model.model.norm.weight, {"trust": True}))
    assert "Use an optimizer" in refusal(optimizer.step)


class Tied(torch.optim.Optimizer):
    """It knows its parameters, so it cannot be tried on another, and it does not treat each weight alone."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.known = set(parameters)

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            assert each in self.known
            momentum = self.state[each].setdefault("momentum", torch.zeros_like(each)).add_(each.grad)
            each -= 0.1 * momentum / (momentum.norm() + 1e-3)


@scenarios.on(2)
def an_optimizer_that_cannot_be_tried_sees_whole_tensors(folder):
    whole, batch = build("llama"), batch_for("llama")
    mesh, model, optimizer = on_mesh(whole, make_optimizer=Tied)
    reference = Tied(list(whole.parameters()))
    for _ in range(2):
        assert_same(step(model, optimizer, batch, mesh), step(whole, reference, batch), 1e-4)
        sw.train.save_checkpoint(model, optimizer, folder / "checkpoint")
        sw.train.load_checkpoint(model, optimizer, folder / "checkpoint")
    assert_same(exported(model, folder / "model").state_dict(), whole.state_dict(), 1e-3)


@scenarios.on(4)
def zero_1_refuses_an_optimizer_that_needs_whole_tensors(_folder):
    assert "Use zero=0" in refusal(on_mesh, build("llama"), 2, 2, Tied, zero=1)


@scenarios.on(2)
def a_change_to_zero_2s_copies_is_not_lost_silently(_folder):
    mesh, model, optimizer = on_mesh(build("llama"), 1, 2, zero=2)
    model(**mesh.split_batch(batch_for("llama")))
    model.model.norm.weight.detach().mul_(2)
    assert "was lost" in refusal(optimizer.step)


class Classifier(torch.nn.Linear):
    def forward(self, x, labels, kind, num_items_in_batch=None):
        logits = super().forward(x)

        def entropy(reduction):
            return functional.cross_entropy(logits.transpose(1, 2), labels, reduction=reduction)

        lengths = (labels != -100).sum(1)
        return {
            "sum": lambda: entropy("sum") + functional.mse_loss(logits, x, reduction="none").sum(),
            "ctc": lambda: functional.ctc_loss(
                logits.log_softmax(2).transpose(0, 1), labels[:, :1], lengths * 0 + 6, lengths.sign(), reduction="sum"
            ),
            "by tokens": lambda: entropy("sum").div_(lengths.sum()),
            "by rows": lambda: entropy("none").sum(1).mean(),
            "by items": lambda: entropy("sum") / num_items_in_batch,
            "ignores items": lambda: entropy("mean"),
            "preference": lambda: functional.softplus(entropy("none").sum(1)).sqrt().mean(),
        }[kind]()


@scenarios.on(2)
def sums_and_means_of_other_things(folder):
    whole, generator = rerandomised(Classifier(4, 4)), torch.Generator().manual_seed(0)
    labels = torch.randint(1, 4, (5, 6), generator=generator).tril() - 100 * torch.ones(5, 6).triu(1).long()
    batch = {"x": torch.randn(5, 6, 4, generator=generator), "labels": labels}
    mesh = sw.Mesh(dp=2)
    model = sw.parallelize(whole, mesh=mesh, example_inputs=(*batch.values(), "sum"))
    model, optimizer = sw.train.prepare(model, SGD)
    own = mesh.split_batch(batch)

    def check(loss):
        assert_same((loss.detach(), model.weight.grad), (expected.detach(), whole.weight.grad), 1e-4)
        optimizer.zero_grad()

    for kind in ("sum", "ctc", "by tokens", "by rows", "by items", "ignores items", "preference"):
        more = {"kind": kind, "num_items_in_batch": 15 if "items" in kind else None}
        whole.zero_grad()
        (expected := whole(**batch, **more)).backward()
        parts = [rows_of(own, start, start + 2) | more for start in range(0, len(own["x"]), 2)]
        check(sw.train.forward_backward(model, parts))
        (loss := model(**own, **more)).backward()
        check(loss)
    check(sw.train.forward_backward(model, parts, weight=lambda part: len(part["x"])))


def unusual_loops(folder, zero):
    """The same calls, in one process and on the mesh."""
    whole = build("llama")
    whole.model.norm.requires_grad_(False)
    mesh = sw.Mesh(dp=2)
    ours = sw.parallelize(whole, mesh=mesh).train()
    ours, of_ours = sw.train.prepare(ours, lambda _: SGD(ours.parameters(), lr=0.05), zero=zero)
    for model, optimizer in [(whole, SGD(whole.parameters(), lr=0.05)), (ours, of_ours)]:
        a, b = (mesh.split_batch(each) if model is ours else each for each in map(batch_for, ["llama"] * 2, [0, 1]))
        with torch.inference_mode():
            model(**a)

        def backward_twice(model=model, a=a, b=b):
            first, second = model(**a).loss, model(**b).loss
            first.backward(retain_graph=True), second.backward(), first.backward()

        optimizer.step(backward_twice)
        model(**a)
        model.zero_grad()
        for evaluate in (torch.no_grad()(model), partial(model.generate, max_new_tokens=2), model):
            model.train(evaluate is not model)
            evaluate(a["input_ids"])
            model.model.norm.requires_grad_().weight.detach().mul_(0.9)
        model.train()(**b).loss.backward()
        optimizer.step()
    assert_same(exported(ours, folder).state_dict(), whole.state_dict(), 1e-4)


for zero in (1, 2):
    scenarios.add(2, f"unusual_loops-zero{zero}", unusual_loops, zero)


@scenarios.on(2)
def a_gradient_that_only_one_replica_has(folder):
    whole, batch = build("llama"), batch_for("llama")
    mesh, model, _ = on_mesh(whole, 1, 2)
    if mesh.rank:
        model.model.norm.weight.sum().backward()
    sw.train.forward_backward(model, [mesh.split_batch(batch)])
    (whole.model.norm.weight.sum() / 2 + whole(**batch).loss).backward()
    assert_same([each.grad for each in model.parameters()], [each.grad for each in whole.parameters()])


@scenarios.on(2)
def replicas_that_divide_weights_make_the_same_calls(folder):
    whole, ids = build("t5").eval(), batch_for("t5")["input_ids"]
    mesh, model, _ = on_mesh(whole, 1, 2, zero=3)
    assert_same(model.generate(ids, max_new_tokens=2), whole.generate(ids, max_new_tokens=2))
    with torch.set_grad_enabled(mesh.rank == 1):
        assert "same calls" in refusal(model, ids, labels=ids)


test_on_ranks = scenarios.as_test()


def test_a_rank_that_leaves_its_replica_waiting():
    def run():
        mesh = sw.Mesh(tp=2, dp=2)
        layer = sw.nn.RowParallelLinear(4, 4, mesh=mesh)
        return mesh.rank == 3 or layer(torch.ones(4))

    with pytest.raises(sw.RankFailed, match="Rank 3 returned while another"):
        sw.launch(run, ranks=4)
