"""Losses and updates that the user's own code makes from a split model's weights and outputs are one process's."""

import copy
import io
import itertools
import pickle
import subprocess
from functools import partial
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from torch import distributed, nn
from torch.distributed import all_reduce
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_for_object_detection import sigmoid_focal_loss

import shardwise as sw
from shardwise.global_tensor import checks, fallback, full_tensor
from support import zoo
from support.finetuning import SGD, assert_same, batch_for, build, exported, on_mesh, rows_of
from support.forking.client import PYTHON
from support.scenarios import Scenarios, refusal

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def token_losses(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
    return functional.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none")


def through_the_head(model, batch):
    hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    logits = functional.linear(hidden[:, :-1], model.lm_head.weight)
    return functional.cross_entropy(logits.reshape(-1, len(model.lm_head.weight)), batch["labels"][:, 1:].flatten())


class ChunkedLogProbs(torch.autograd.Function):
    """As fused losses are written: it takes the head's weight, and knows its own gradient."""

    @staticmethod
    def forward(context, hidden, weight, labels):
        logits = torch.cat([hidden @ weight[start : start + 64].T for start in range(0, weight.shape[0], 64)], 1)
        context.save_for_backward(hidden, weight, functional.one_hot(labels, len(weight)) - logits.softmax(1))
        return logits.log_softmax(1).gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(context, gradient):
        hidden, weight, slope = context.saved_tensors
        return gradient[:, None] * slope @ weight, (gradient[:, None] * slope).T @ hidden, None


def fused(model, batch):
    hidden, labels = model.model(batch["input_ids"]).last_hidden_state[:, :-1], batch["labels"][:, 1:]
    return -ChunkedLogProbs.apply(hidden[labels != -100], model.lm_head.weight, labels[labels != -100]).mean()


def masked_mean(model, batch):
    mask = batch["attention_mask"][:, 1:]
    return (token_losses(model, batch) * mask).sum() / mask.sum().clamp(min=1)


def by_length(model, batch):
    return token_losses(model, batch).sum() / len(batch["labels"])


def by_items(model, batch):
    return model(**batch, num_items_in_batch=20).loss


def two_means(model, batch):
    losses = token_losses(model, batch)
    loss = losses[batch["labels"][:, 1:] != -100].mean()
    loss += 0.3 * losses.sum(1).mean()
    return loss


ADDITIVE = {
    "from logits": lambda model, batch: functional.cross_entropy(
        model(batch["input_ids"]).logits.flatten(0, 1), batch["labels"].flatten()
    ),
    "scaled sum": lambda model, batch: token_losses(model, batch).sum() / 2 * 0.1,
    "masked sum": lambda model, batch: (token_losses(model, batch) * (batch["input_ids"][:, 1:] % 2)).sum() / 10,
    "handwritten sum": lambda model, batch: -model(batch["input_ids"]).logits.log_softmax(-1)[..., 3].sum() * 0.01,
    "masked mean": masked_mean,
    "by length": by_length,
    "by a number": lambda model, batch: token_losses(model, batch).sum() / batch["attention_mask"].sum().item(),
    "by a reciprocal": lambda model, batch: token_losses(model, batch).sum() * (1 / len(batch["labels"])),
    "by shape": lambda model, batch: (each := token_losses(model, batch)).sum() / each.shape[0] / each.shape[1],
    "half a sum": lambda model, batch: (each := token_losses(model, batch)).reshape(-1, each.shape[1]).sum() * 0.5 / 20,
    "two means": two_means,
    "stacked": lambda model, batch: torch.stack([masked_mean(model, batch), by_length(model, batch)]).mean() + 1,
}
WITH_WEIGHTS = {
    "through the head": through_the_head,
    "fused": fused,
    "penalty": lambda model, batch: (
        model(**batch).loss + 0.01 * sum(each.square().sum() for each in model.parameters())
    ),
}
MIXING = {
    "root": lambda model, batch: token_losses(model, batch).mean().sqrt(),
    "row by row": lambda model, batch: sum(row.sum() for row in token_losses(model, batch)) / 7,
    "scaled by spread": lambda model, batch: ((each := token_losses(model, batch)) / each.detach().std()).mean(),
    "along the rows": lambda model, batch: token_losses(model, batch).cumsum(0).mean(),
    "one less": lambda model, batch: token_losses(model, batch).sum() / (len(batch["labels"]) + 1),
    "weighted first": lambda model, batch: (token_losses(model, batch) / batch["attention_mask"].sum()).sum(),
    "contrastive": lambda model, batch: functional.cross_entropy(
        (pooled := model(batch["input_ids"]).logits.mean(1)) @ pooled.T.flip(0), torch.arange(len(pooled))
    ),
}


def check_step(theirs, ours, optimizer, losses, folder):
    """With torch's own clipping."""
    start, results = copy.deepcopy(theirs.state_dict()), []
    for model, own, run in zip((theirs, ours), (SGD(theirs.parameters()), optimizer), losses, strict=True):
        results.append((run().detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        own.step()
        own.zero_grad()
    assert_same(*results, 1e-4)
    updates = [
        torch.cat([(each.state_dict()[name] - start[name]).flatten().float() for name in start])
        for each in (exported(ours, folder), theirs)
    ]
    assert (updates[0] - updates[1]).norm() < 1e-4 * updates[1].norm()


def backward(loss_of, *args, **kwargs):
    (loss := loss_of(*args, **kwargs)).backward()
    return loss


def own_losses(folder, tp, dp, zero, losses):
    theirs = build("llama", num_hidden_layers=1)
    mesh, ours, optimizer = on_mesh(theirs, tp, dp, zero=zero)
    for index, loss_of in enumerate(losses.values()):
        batch = batch_for("llama", index, rows=3)
        runs = partial(backward, loss_of, theirs, batch), partial(backward, loss_of, ours, mesh.split_batch(batch))
        check_step(theirs, ours, optimizer, runs, folder)
        optimizer.state.clear()


scenarios.add(2, "own losses on slices", own_losses, 2, 1, 0, WITH_WEIGHTS)
scenarios.add(2, "own losses on rows", own_losses, 1, 2, 0, ADDITIVE | WITH_WEIGHTS | MIXING)
scenarios.add(4, "own losses on both", own_losses, 2, 2, 0, WITH_WEIGHTS | {"masked mean": masked_mean})
scenarios.add(4, "own losses under zero", own_losses, 2, 2, 3, {"masked mean": masked_mean})


def in_pieces(folder, dp, way, zero=0):
    """Micro-batches from split_batch; a replica's own micro-batches; and its own rows in one call."""
    theirs = build("llama", num_hidden_layers=1)
    mesh, ours, optimizer = on_mesh(theirs, 2 // dp, dp, zero=zero)

    def run(loss_of, batch):
        if way == "divided":
            pieces = [mesh.split_batch(rows_of(batch, *edges)) for edges in [(0, 2), (2, 4), (4, 7)]]
        else:
            pieces = [rows_of(batch, *edges) for edges in [[(0, 1), (1, 3)], [(3, 7)]][mesh.dp_rank]]
        return sw.train.forward_backward(ours, pieces, compute_loss=loss_of)

    for index, loss_of in enumerate((ADDITIVE | {"own": by_items if zero else WITH_WEIGHTS["penalty"]}).values()):
        batch = batch_for("llama", index, rows=7)
        check_step(
            theirs, ours, optimizer, (partial(backward, loss_of, theirs, batch), partial(run, loss_of, batch)), folder
        )
        optimizer.state.clear()
    for loss_of in MIXING.values():
        assert "weight=" in refusal(run, loss_of, batch)


scenarios.add(2, "micro-batches of one replica", in_pieces, 1, "divided")
scenarios.add(2, "divided micro-batches", in_pieces, 2, "divided")
scenarios.add(2, "the replicas' own micro-batches", in_pieces, 2, "own", 3)


@scenarios.on(2)
def rows_that_each_replica_loaded(_folder):
    theirs, batch = build("llama", num_hidden_layers=1), batch_for("llama")
    mesh, ours, _ = on_mesh(theirs, 1, 2)
    own = rows_of(batch, *[(0, 3), (3, 5)][mesh.dp_rank])
    own = {name: each[:, : int(own["attention_mask"].sum(1).max())] for name, each in own.items()}  # its own padding
    for loss_of in (
        lambda model, batch: model(**batch).loss + by_length(model, batch),
        masked_mean,
        by_length,
        lambda model, batch: (token_losses(model, batch) * (batch["input_ids"][:, 1:] % 2)).sum(),
    ):
        theirs.zero_grad(), ours.zero_grad()
        loss_of(theirs, batch).backward(), loss_of(ours, own).backward()
        assert_same(*([each.grad for each in model.parameters()] for model in (ours, theirs)), 1e-4)
    assert "split_batch" in refusal(MIXING["contrastive"](ours, own).backward)
    assert "scaled by" in refusal(ADDITIVE["masked sum"](ours, own).backward)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x))

    def checkpointed(self, x):
        return checkpoint(self.body, x, use_reentrant=True)

    def total(self, x):
        return self.head(self.body(x)).square().sum()

    def of_numbers(self, numbers):
        return self.head(torch.tensor(numbers)).square().mean()

    def weighted(self, numbers, weights):
        return (self(torch.tensor(numbers)) * weights).square().mean()


@scenarios.on(2)
def own_rows_through_submodules_and_methods(_folder):
    x, mesh = torch.randn(5, 4, generator=torch.Generator().manual_seed(0)), sw.Mesh(dp=2)
    theirs = zoo.rerandomised(Towers()).train()
    ours, _ = sw.train.prepare(sw.parallelize(theirs, mesh=mesh, example_inputs=(x,)).train(), SGD)
    own = x.split([4, 1])[mesh.dp_rank]
    for loss_of in (
        lambda model, x: model.head(model.body(x)).square().mean(),
        lambda model, x: model.head(x).square().sum() + model.body[0](x).mean(),
        lambda model, x: model.body[0][0].forward(x).sin().mean(),
        lambda model, x: model.total(x) / len(x),
        lambda model, x: model.head(model.body[0](torch.ones(1, 4)).mean() + model.body(x)).square().mean(),
        lambda model, x: model.body(x + model.body[0](torch.ones(1, 4)).mean()).square().mean(),
        lambda model, x: checkpoint(model.body, x, use_reentrant=False).square().mean(),
        lambda model, x: model.of_numbers(x.tolist()),
        lambda model, x: model.weighted(x.tolist(), torch.tensor([1.0, 2.0])),
    ):
        for rows in (own, x, mesh.split_batch(x)):
            theirs.zero_grad(), ours.zero_grad()
            loss_of(theirs, x).backward(), loss_of(ours, rows).backward()
            assert_same(*([p.grad for p in each.parameters() if p.grad is not None] for each in (ours, theirs)), 1e-4)

    def reentrant(model, x):
        checkpoint(model.body, x + torch.zeros(4, requires_grad=True), use_reentrant=True).square().mean().backward()

    theirs.zero_grad(), ours.zero_grad(), reentrant(theirs, x), reentrant(ours, x)
    assert_same(*([p.grad for p in each.body.parameters()] for each in (ours, theirs)), 1e-4)
    assert all("use_reentrant" in refusal(reentrant, ours, rows) for rows in (own, mesh.split_batch(x)))
    with torch.no_grad():  # inside the model, it is harmless
        assert_same(ours.checkpointed(own), theirs.body(own), 1e-4)
    time_first = x[mesh.dp_rank : mesh.dp_rank + 2].expand(3, 2, 4)
    assert "first axis" in refusal(ours.body(time_first).square().mean((1, 2)).sum().backward)
    assert "scaled by" in refusal(((ours.head(own) / len(own)).sum() + ours.body(own).mean()).backward)
    assert "Only some ranks" in refusal(ours.head if mesh.rank else ours, own)
    assert "weight=" in refusal(sw.train.forward_backward, ours, [["a"]], compute_loss=lambda m, _: m.total(own))


def masked(model, batch):
    return token_losses(model, batch) * (mask := batch["attention_mask"][:, 1:]), mask


def in_chunks(model, batch):
    ids = batch["input_ids"][:, 1:]
    pairs = zip(model(batch["input_ids"]).logits[:, :-1].split(5, 1), ids.split(5, 1), strict=True)
    return sum(functional.cross_entropy(a.mT, b, reduction="sum") for a, b in pairs) / ids.numel()


def gradient_penalty(model, batch):
    embeds = model.model.embed_tokens.weight.detach()[batch["input_ids"]].requires_grad_()
    [slope] = torch.autograd.grad(model(inputs_embeds=embeds).logits.sin().sum(), embeds, create_graph=True)
    return slope.square().mean() / 1000


MEANS = [
    masked_mean,
    in_chunks,
    by_length,
    lambda model, batch: (each := masked(model, batch))[0].sum(1).sum() / each[1].sum().item(),
    lambda model, batch: token_losses(model, batch).sum() / (batch["labels"][:, 1:] != -100).sum(),
    lambda model, batch: (token_losses(model, batch) / 2).mean() * 0.5,
]
MEANS_THAT_LOOK_LIKE_SUMS = [
    lambda model, batch: (token_losses(model, batch) / len(batch["labels"])).sum(),
    lambda model, batch: token_losses(model, batch).sum() * (1 / len(batch["labels"])),
    lambda model, batch: (token_losses(model, batch) * ((mask := batch["attention_mask"][:, 1:]) / mask.sum())).sum(),
    lambda model, batch: token_losses(model, batch).sum() / (batch["attention_mask"].sum() - 1),
]


@scenarios.on(2)
def counts_that_are_equal_on_the_replicas(_folder):
    """They cannot be told from constants by comparing them."""
    theirs = build("llama", num_hidden_layers=1)
    theirs.set_attn_implementation("eager")  # it has a second derivative
    mesh, ours, _ = on_mesh(theirs, 1, 2)
    parts = [batch_for("llama", step, rows=3) for step in range(2)]
    whole, own = {name: torch.cat([each[name] for each in parts]) for name in parts[0]}, parts[mesh.dp_rank]

    def directly(loss_of):
        loss_of(ours, own).backward()

    def from_lists(loss_of):  # as where compute_loss tokenizes texts
        sw.train.forward_backward(ours, [[0, 1, 2]], compute_loss=lambda model, _: loss_of(model, own))

    for run, loss_of in [*itertools.product((directly, from_lists), MEANS), (directly, gradient_penalty)]:
        theirs.zero_grad(), ours.zero_grad()
        loss_of(theirs, whole).backward(), run(loss_of)
        found, expected = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (ours, theirs))
        assert (found - expected).norm() < 1e-4 * expected.norm()
    for loss_of in MEANS_THAT_LOOK_LIKE_SUMS:
        assert "split_batch" in refusal(directly, loss_of) and "weight=" in refusal(from_lists, loss_of)
    assert "weight=" in refusal(sw.train.forward_backward, ours, [own], compute_loss=MEANS_THAT_LOOK_LIKE_SUMS[0])


@scenarios.on(2)
def a_stock_loss_with_equal_counts(_folder):
    theirs, batch = stock_cases()["detection"]()
    mesh, ours, _ = on_mesh(theirs.train(), 1, 2)
    pixels, labels = [batch["pixel_values"], -batch["pixel_values"]], batch["labels"]
    theirs(torch.cat(pixels), labels=labels * 2).loss.backward()
    ours(pixels[mesh.dp_rank], labels=labels).loss.backward()
    found, expected = (each.bbox_predictor.layers[-1].weight.grad for each in (ours, theirs))
    assert_same(found, expected, 1e-4)


class Detector(nn.Linear):
    def forward(self, x, boxes=5):
        logits = super().forward(x)
        return sigmoid_focal_loss(logits, torch.ones_like(logits), boxes)


@scenarios.on(2)
def a_count_of_boxes_that_no_tensor_shows(_folder):
    """As in the DETR family, whose class loss covers every query."""
    x, mesh = torch.randn(6, 4, 8, generator=torch.Generator().manual_seed(0)), sw.Mesh(dp=2)
    theirs = zoo.rerandomised(Detector(8, 2)).train()
    ours, _ = sw.train.prepare(sw.parallelize(theirs, mesh=mesh, example_inputs=(x,)).train(), SGD)
    theirs(x, 10).backward(), ours(x.split(3)[mesh.dp_rank], 5).backward()
    assert_same(ours.weight.grad, theirs.weight.grad, 1e-4)


def instance_norm(_folder, is_divided):
    x, mesh = torch.randn(5, 3, 6, generator=torch.Generator().manual_seed(0)), sw.Mesh(dp=2)
    norm = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
    theirs = zoo.rerandomised(nn.Sequential(nn.Conv1d(3, 4, 1), norm, nn.Linear(6, 2))).train()
    ours, _ = sw.train.prepare(sw.parallelize(theirs, mesh=mesh, example_inputs=(x,)).train(), SGD)
    for model, rows in [(ours, mesh.split_batch(x) if is_divided else x.split([4, 1])[mesh.dp_rank]), (theirs, x)]:
        model(rows).sin().mean().backward()
    assert_same(*([*model.buffers(), *(each.grad for each in model.parameters())] for model in (ours, theirs)), 1e-4)


scenarios.add(2, "instance norm on divided rows", instance_norm, True)
scenarios.add(2, "instance norm on a replica's own rows", instance_norm, False)


@scenarios.on(2)
def the_legacy_constructor(_folder):
    _, model, _ = on_mesh(build("llama", num_hidden_layers=1))
    rows = sw.Mesh(dp=2).split_batch(torch.ones(3, 2))
    for part in (rows, model.lm_head.weight, model.lm_head.weight.detach()):
        assert "torch.as_tensor" in refusal(torch.Tensor, part)
        assert "torch.as_tensor" in refusal(type("Subclass", (torch.Tensor,), {}), part)
        assert torch.equal(torch.FloatTensor(part), full_tensor(part))
    assert isinstance(ids := torch.ones(2).type(torch.LongTensor), torch.LongTensor) and ids.dtype is torch.int64
    torch.set_default_tensor_type(torch.FloatTensor)
    assert not isinstance(ids, torch.FloatTensor) and torch.FloatTensor(2, 3).shape == (2, 3)
    assert torch.Tensor(rows.sum(0)).tolist() == [3, 3]
    assert torch.Tensor(model.model.norm.weight).shape == model.model.norm.weight.shape


def a_cache_of_one_ranks_heads(_folder, dp):
    theirs, ids = build("llama", num_hidden_layers=3).eval(), batch_for("llama")["input_ids"]
    ours = sw.parallelize(theirs, mesh=(mesh := sw.Mesh(dp=dp)))
    expected, ids = theirs(ids).logits[:, 8:], mesh.split_batch(ids)
    for _ in range(3):  # layers take turns in being watched
        cache = ours(ids[:, :9]).past_key_values
        cache.crop(-1)
        with torch.no_grad():
            kept = copy.deepcopy(ours(ids[:, :8]).past_key_values)
        for each in (cache, kept):
            for layer in each.layers:
                assert "only this rank's heads" in refusal(layer.keys.norm)
                assert "only this rank's heads" in refusal(layer.values[..., :4, :].mean, 1)
                assert "only this rank's heads" in refusal(layer.values.__getitem__, (slice(None), slice(1)))
                layer.keys = layer.keys[:, :, :8].expand(-1, -1, -1, -1)
            assert_same(full_tensor(ours(ids[:, 8:], past_key_values=each).logits), expected, 1e-4)
    with torch.no_grad():  # as when a launched function returns its output
        assert pickle.loads(pickle.dumps(ours(ids))).past_key_values.get_seq_length() == ids.shape[1]
        torch.save(keys := ours(ids).past_key_values.layers[0].keys, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue())).shape == keys.shape


scenarios.add(2, "a cache of one rank's heads", a_cache_of_one_ranks_heads, 1)
scenarios.add(4, "a cache of one rank's heads and rows", a_cache_of_one_ranks_heads, 2)


def stock(kind, **changes):
    config = zoo.build(kind, causal=False, **changes).config
    return lambda name: zoo.rerandomised(getattr(transformers, name)(config))


def stock_cases():
    text, generator = batch_for("bert", rows=3), torch.Generator().manual_seed(0)
    pixels, quiet = torch.randn(3, 3, 32, 32, generator=generator), {"hidden_dropout_prob": 0, "num_hidden_layers": 1}
    boxes = [
        {"class_labels": torch.arange(count) % 2, "boxes": torch.rand(count, 4, generator=generator) / 2 + 0.1}
        for count in (1, 4, 2)
    ]
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    balanced = {"output_router_logits": True, "router_aux_loss_coef": 0.02, "num_hidden_layers": 1}
    return {
        "clip": lambda: (
            zoo.build("clip", causal=False),
            {"input_ids": text["input_ids"], "pixel_values": pixels, "return_loss": True},
        ),
        "masked images": lambda: (
            stock("vit", encoder_stride=8, **quiet)("ViTForMaskedImageModeling"),
            {"pixel_values": pixels, "bool_masked_pos": torch.arange(16) < torch.tensor([[2], [5], [13]])},
        ),
        "pretraining": lambda: (
            stock("bert", attention_probs_dropout_prob=0, **quiet)("BertForPreTraining"),
            text | {"next_sentence_label": torch.tensor([0, 1, 1])},
        ),
        "detection": lambda: (zoo.build("yolos", causal=False, **quiet), {"pixel_values": pixels, "labels": boxes}),
        "batch norm": lambda: (
            zoo.rerandomised(transformers.ResNetForImageClassification(resnet)),
            {"pixel_values": pixels, "labels": torch.arange(3)},
        ),
        "balancing": lambda: (build("mixtral", **balanced), text),
    }


def stock_loss(folder, name):
    theirs, batch = stock_cases()[name]()
    mesh, ours, optimizer = on_mesh(theirs.train(), 1, 2)
    part = mesh.split_batch(batch)
    runs = [
        partial(backward, lambda model, given: model(**given).loss, *each) for each in [(theirs, batch), (ours, part)]
    ]
    check_step(theirs, ours, optimizer, runs, folder)
    with torch.no_grad():
        assert_same(ours.eval()(**part).loss, theirs.eval()(**batch).loss, 1e-4)


for name in stock_cases():
    scenarios.add(2, name, stock_loss, name)


@scenarios.on(2)
def ordinary_training_gathers_no_activation(_folder):
    for family in ("llama", "mixtral", "vit", "bert", "t5"):
        mesh, model, _ = on_mesh(build(family), 1, 2)
        with mock.patch.object(fallback, "_gather", side_effect=fallback._gather) as gather:
            model(**mesh.split_batch(batch_for(family))).loss.backward()
        assert not [call.args[1] for call in gather.call_args_list if call.args[0].is_floating_point()]


def any_optimizer(folder, make):
    """With no `prepare`, it is given the parameters as they look to all other code."""
    theirs, batch = build("llama", num_hidden_layers=1), batch_for("llama")
    ours = sw.parallelize(theirs, mesh=sw.Mesh()).train()
    for model in (theirs, ours):
        optimizer = make([each for each in model.parameters() if each.ndim == 2 or "Adafactor" not in str(make)])
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(2):
            scaler.scale(model(**batch).loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            scaler.step(optimizer), scaler.update()
            optimizer.zero_grad(set_to_none=False)
        torch.manual_seed(0)
        nn.init.normal_(model.model.layers[0].mlp.gate_proj.weight)
        with torch.no_grad():
            model.lm_head.weight[-2:] = model.lm_head.weight.mean(0)
            model.model.layers[0].mlp.up_proj.weight.data[:, 3].zero_()
    assert_same(exported(ours, folder).state_dict(), theirs.state_dict(), 1e-3)


for name, options in [("foreach", {"foreach": True}), ("fused", {"fused": True})]:
    scenarios.add(2, name, any_optimizer, partial(torch.optim.AdamW, eps=1e-3, **options))
scenarios.add(2, "Adafactor", any_optimizer, torch.optim.Adafactor)


@scenarios.on(4)
def gradients_that_the_user_asks_for(_folder):
    theirs, batch, results = build("llama", num_hidden_layers=1), batch_for("llama"), []
    mesh = sw.Mesh(dp=2)
    for model, split in [(theirs, lambda each: each), (sw.parallelize(theirs, mesh=mesh), mesh.split_batch)]:
        temperature, seen = torch.tensor(2.0, requires_grad=True), []
        embeds = model.model.embed_tokens(split(batch["input_ids"])).detach().requires_grad_()
        output = model(inputs_embeds=embeds, output_hidden_states=True)
        logits, hidden = output.logits, output.hidden_states[-1]
        model.model.norm.weight.register_hook(lambda gradient: gradient / gradient.norm())
        logits.register_hook(lambda gradient, seen=seen: seen.append(gradient) or gradient / gradient.norm())
        loss = (logits / temperature).sin().sum()
        asked = torch.autograd.grad(loss, [embeds, hidden, *model.model.layers.parameters()], retain_graph=True)
        loss.backward()
        norm, down = model.model.norm.weight, model.model.layers[0].mlp.down_proj.weight
        [slope] = torch.autograd.grad(model(inputs_embeds=embeds).logits.sin().mean(), embeds, create_graph=True)
        second = torch.autograd.grad(slope.norm(), down)
        results.append(
            [full_tensor(each) for each in (*asked, *second, embeds.grad, temperature.grad, norm.grad, seen[0])]
        )
    assert_same(*results, 1e-3)


@scenarios.on(4)
def metrics_that_a_script_sums_over_the_ranks(_folder):
    theirs, mesh = build("llama", num_hidden_layers=1).eval(), sw.Mesh(dp=2)
    ours, batches = sw.parallelize(theirs, mesh=mesh), [batch_for("llama", step, 4 + step) for step in range(2)]

    @torch.no_grad()
    def measured(model, split):
        even, counted, rows, losses, weighted = torch.tensor(0), 0, 0, [], 0
        for part in map(split, batches):
            output = model(**part)
            even += (output.logits.argmax(-1) % 2 == 0).sum()
            counted += (part["labels"] != -100).sum().item()
            rows += (size := len(part["labels"]))
            losses.append(output.loss.item())
            weighted += losses[-1] * size
        return even, torch.tensor([counted, rows, weighted]), torch.tensor(sum(losses) / len(losses))

    expected, actual = measured(theirs, lambda each: each), measured(ours, mesh.split_batch)
    for each in actual:
        all_reduce(each)
    assert_same([actual[0] // 2, actual[1] / 2, actual[2] / 4], list(expected))
    predictions = ours(**mesh.split_batch(batches[0])).logits.argmax(-1)
    assert "counted twice" in refusal(distributed.all_gather, [predictions] * 4, predictions)
    into_one = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
    assert "counted twice" in refusal(into_one, torch.cat([predictions] * 4), predictions)
    assert "counted twice" in refusal(distributed.all_gather_object, [None] * 4, predictions.tolist())
    assert "counted twice" in refusal(distributed.gather_object, {"rank": mesh.rank, "ids": predictions.tolist()})
    assert "counted twice" in refusal(distributed.all_reduce, torch.tensor(sum(map(sum, predictions.tolist()))))


@scenarios.on(2)
def clipping_and_a_penalty_on_parallel_layers(_folder):
    theirs, x = zoo.rerandomised(nn.Sequential(nn.Linear(8, 21), nn.Tanh(), nn.Linear(21, 3))), torch.ones(2, 8)
    column = sw.nn.ColumnParallelLinear(8, 21, gather_output=False)
    ours = copy.deepcopy(nn.Sequential(column, nn.Tanh(), sw.nn.RowParallelLinear(21, 3, input_is_parallel=True)))
    ours.load_state_dict(theirs.state_dict())
    results = []
    for model in (theirs, ours):
        loss = backward(lambda model=model: model(x).sum() + sum(p.norm() + p.abs().mean() for p in model.parameters()))
        results.append((loss, nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
    assert_same(*results)
    assert_same(ours[0].weight.grad.tolist(), theirs[0].weight.grad[column.local_range].tolist())


@scenarios.on(2)
def generating_from_divided_rows(_folder):
    theirs, mesh, ids = build("llama").eval(), sw.Mesh(dp=2), batch_for("llama")["input_ids"]
    ours = sw.parallelize(theirs, mesh=mesh)
    for options in ({"do_sample": True}, {"num_beams": 2}):
        runs = [
            (torch.manual_seed(0), model.generate(given, max_new_tokens=3, **options).tolist())[1]
            for model, given in [(ours, mesh.split_batch(ids)), (theirs, ids)]
        ]
        assert runs[0] == runs[1]


@scenarios.on(2)
def what_cannot_be_whole_is_refused(folder):
    mesh, model, _ = on_mesh(build("llama"))
    weight = model.lm_head.weight
    assert f"Shard of a {[model.config.vocab_size, model.config.hidden_size]} tensor" in repr(weight)
    assert "Only some ranks" in refusal(weight.norm if mesh.rank else weight.sum)
    assert "shardwise.train.Trainer" in refusal(nn.parallel.DistributedDataParallel, model)
    assert "different values" in refusal(model.model, batch_for("llama", mesh.rank)["input_ids"])
    assert "save_pretrained" in refusal(safetensors.torch.save, {"head": weight.detach()})
    with mock.patch.multiple(checks, _ALWAYS_AFFORDABLE=0, _free_bytes=lambda _: 10**9 * mesh.rank):
        assert "svd cannot work on the shard" in refusal(torch.svd, weight)
    loss = model(**batch_for("llama")).loss
    assert "split_loss=False" in refusal(torch.autograd.grad, loss, [weight], create_graph=True)
    _, model, _ = on_mesh(build("llama"), 1, 2, zero=3)
    assert "never run" in refusal(model.lm_head.weight.register_hook, print)
    assert "zero=1" in refusal(model.lm_head.weight.square)


test_on_ranks = scenarios.as_test(
    sweep="^(?!masked images|pretraining|detection|own losses under|divided micro|foreach)"
)


def test_parts_are_returned_whole():
    theirs, batch = build("llama", num_hidden_layers=1), batch_for("llama")

    def run(model, split=lambda each: each):
        output = model.requires_grad_()(**split(batch))
        output.loss.backward()
        return output.logits, model.lm_head.weight, model.lm_head.weight.grad

    by_rank = sw.launch(lambda: run(sw.parallelize(theirs, mesh=(mesh := sw.Mesh(dp=2))), mesh.split_batch), ranks=4)
    assert_same(by_rank, [run(theirs)] * 4, 1e-4)


def test_a_rank_that_reads_a_part_alone():
    def run():
        mesh, model, _ = on_mesh(build("llama", num_hidden_layers=1))
        if mesh.rank == 0:
            print(model.lm_head.weight.norm())
        model(**batch_for("llama"))

    with pytest.raises(sw.ShardwiseError, match="Only some ranks have come to norm"):
        sw.launch(run, ranks=2)


EARLY_NAMES = """
import torch, shardwise as sw
from torch import FloatTensor, as_tensor

class Kept(torch.nn.Module):
    copy = torch.tensor

    def __init__(self):
        super().__init__()
        self.make = torch.FloatTensor

def by_default(x, make=FloatTensor):
    return make(x)

def closing_over(make):
    return lambda x: make(x)

makers = [lambda x: FloatTensor(x), lambda x: as_tensor(x, dtype=torch.float64), by_default, closing_over(FloatTensor)]
kept = Kept()

def run():
    rows = sw.Mesh(dp=2).split_batch(torch.arange(3.0))
    return [make(rows).tolist() for make in (*makers, kept.make, kept.copy)]

print(sw.launch(run, ranks=2))
"""


def test_constructors_that_were_imported_before_the_mesh():
    assert subprocess.check_output([*PYTHON, "-c", EARLY_NAMES], text=True).strip() == str([[[0.0, 1.0, 2.0]] * 6] * 2)
