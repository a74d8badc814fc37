"""Random programs over a split model's parameters and outputs give one process's values and gradients."""

import copy
import random

import pytest
import torch
from torch.nn import functional

import shardwise as sw
from shardwise.global_tensor import GlobalTensor, full_tensor
from support.finetuning import build
from support.random_programs import at, changed_through_a_view, noise, view_or_copy
from support.scenarios import Scenarios

pytestmark = pytest.mark.slow


def changed_under_a_view(x, a, _b):
    view = (x := x * 1)[at(a, slice(-1, None))]
    x += 1
    return view * 1


def assigned(x, a, b):
    x = x * 1
    x[at(a, 0)] = 2
    x[x > 0.5] = 0.25
    x[at(b, slice(None))] = 2 * x + x.sum(b, keepdim=True)
    return x


def written_to_a_whole_tensor(x, _a, _b):
    into = torch.zeros(x.shape, dtype=x.dtype)
    into += x
    return into.index_add_(0, torch.zeros(1, dtype=torch.long), x[-1:])


def classified(x, a, _b):
    scores = x.movedim(a, -1).reshape(-1, x.shape[a])
    labels = torch.arange(len(scores)) % (x.shape[a] + 1) - 1
    labels[0] = 0
    weight = noise(x.shape[a]).abs() if a % 2 else None
    return functional.cross_entropy(scores, labels, weight, ignore_index=-1, label_smoothing=0.1) * x


class Cubing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.pow(3).sum(0, keepdim=True)

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0].square() * gradient.clamp(-0.1, 0.1)


# Each takes a tensor and two of its axes.
STEPS = [
    lambda x, a, b: x.transpose(a, b),
    lambda x, a, b: x.permute(*reversed(range(x.ndim))).contiguous(),
    lambda x, a, b: x.flatten(min(a, b), max(a, b)),
    lambda x, a, b: x.unflatten(a, (2, -1)) if x.shape[a] % 2 == 0 else x.unsqueeze(a),
    lambda x, a, b: x.reshape(-1, x.size(b)),
    lambda x, a, b: x.unsqueeze(a).squeeze(),
    lambda x, a, b: x[at(a, None)].expand(*x.shape[:a], 2, *x.shape[a:]),
    lambda x, a, b: x.repeat(*[1 + (each == a) for each in range(x.ndim)]).repeat_interleave(2, b),
    lambda x, a, b: x[at(a, -1)],
    lambda x, a, b: x[at(a, [0, -1, 0])],
    lambda x, a, b: x[at(a, slice(x.shape[a] // 2, 999))][..., None],
    lambda x, a, b: torch.cat([x[x > x.mean() - 1e-6], x.flatten()[:1]]),
    lambda x, a, b: x[x > x.min() - 1].square().mean() + x,
    lambda x, a, b: x.chunk(2, a)[-1],
    lambda x, a, b: x.unbind(a)[0],
    lambda x, a, b: torch.cat([noise(*x.shape), x, x.tanh()], a),
    lambda x, a, b: torch.stack([x, -2 * x], dim=b),
    lambda x, a, b: functional.pad(x, [0, 0] * a + [1, 2]).roll(1, b).flip(a),
    lambda x, a, b: x.softmax(a) - x.mean(b, keepdim=True),
    lambda x, a, b: x.sum(a) / len(x) + x.numel(),
    lambda x, a, b: x.cumsum(a).sin() * x.var() if x.numel() > 1 else x,
    lambda x, a, b: x / (1 + x.norm()) + torch.linalg.vector_norm(x, 1) / 99 + x.detach().abs().max(),
    lambda x, a, b: x.amax(a) + x.logsumexp(a) + x.norm(dim=a),
    lambda x, a, b: x.gather(a, (x + noise(*x.shape)).argsort(a)),
    lambda x, a, b: (x + noise(*x.shape)).topk(1, a).values,
    lambda x, a, b: x * noise(*x.shape[a:]) + x.transpose(a, b).sum(b).mean(),
    lambda x, a, b: noise(2, *x.shape).where(noise(*x.shape[b:]) > 0, x),
    lambda x, a, b: x * (x > 0.01).sum().item() / x.numel() + bool((x > 0.3).any()) + bool((x > -0.3).all()),
    lambda x, a, b: x + torch.tensor(x.tolist(), dtype=x.dtype) + torch.from_numpy(x.detach().numpy()),
    lambda x, a, b: x + torch.randn_like(x) + copy.deepcopy(x.detach()),
    lambda x, a, b: functional.layer_norm(x + noise(*x.shape), x.shape[a:]),
    lambda x, a, b: functional.linear(x, noise(4, x.shape[-1])),
    lambda x, a, b: x[..., None] @ x[..., None, :] if x.numel() < 2000 else x,
    lambda x, a, b: (y := x.reshape(len(x), -1)[:50]) @ y.T,
    lambda x, a, b: torch.einsum("i...,...->i...", x, x[0]),
    lambda x, a, b: functional.mse_loss(x, x.sin(), reduction=["sum", "mean", "none"][a % 3]) + x,
    lambda x, a, b: x + torch.tensor(x.detach()) + torch.as_tensor(x, dtype=torch.float32) + noise(1).new_tensor(x),
    lambda x, a, b: torch.vmap(lambda row: row - row.mean(), a)(x) if x.ndim > 1 else x,
    lambda x, a, b: (x + noise(*x.shape)).sort(axis=a).values + torch.equal(x, x.clamp(max=x.max() - 1e-3)),
    lambda x, a, b: Cubing.apply(x.tanh()),
    lambda x, a, b: torch.utils.checkpoint.checkpoint(lambda y: y.sin() - y.mean(a, True), x, use_reentrant=False),
    changed_through_a_view,
    changed_under_a_view,
    assigned,
    written_to_a_whole_tensor,
    classified,
]
JOINS = [lambda x, y: x.sum() * y, lambda x, y: x + y.mean(), lambda x, y: x.flatten()[:3, None] * y.flatten()[:4]]


def run(seed, model, batch):
    """The result, and how many of its steps gave a part."""
    generator, parts = random.Random(seed), 0
    output = model(**batch, output_hidden_states=True)
    hidden, weights = output.hidden_states[-1], list(model.parameters())
    pool = [output.logits, hidden, batch["attention_mask"].double(), functional.linear(hidden, model.lm_head.weight)]
    torch.manual_seed(seed)
    chains = []
    for x in (generator.choice(pool), generator.choice(weights)):
        for _ in range(3):
            x = (x if x.ndim else x[None])[:40] if not x.ndim or x.numel() > 20_000 else x
            x = generator.choice(STEPS)(x, generator.randrange(x.ndim), generator.randrange(x.ndim))
            parts += isinstance(x, GlobalTensor)
        chains.append(x)
    return generator.choice(JOINS)(*chains), parts


def any_program(_folder, seeds, **shape):
    # The small sizes leave uneven parts, and two ranks share a KV head.
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_attention_heads": 3, "num_key_value_heads": 1}
    theirs = build("llama", **sizes, head_dim=4, num_hidden_layers=1).double().eval()
    mesh, parts = sw.Mesh(**shape), 0
    ours = sw.parallelize(theirs, mesh=mesh)
    assert mesh.tp == 1 or ours.plan.sharded_fraction > 0.5
    ids = torch.randint(100, (6 if mesh.mode != "1d" else 5, 4), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "attention_mask": (torch.arange(4) <= torch.arange(len(ids))[:, None]).long()}
    for seed in seeds:
        expected, (actual, count) = run(seed, theirs, batch)[0], run(seed, ours, mesh.split_batch(batch))
        parts += count
        # transformers' norms round to float32.
        close = {"rtol": 1e-4, "atol": 1e-9 + 1e-5 * float(expected.detach().abs().max())}
        torch.testing.assert_close(full_tensor(actual), expected, **close, msg=f"Seed {seed} gives other values")
        if not expected.requires_grad:
            continue
        for model, result in [(theirs, expected), (ours, actual)]:
            model.zero_grad()
            (result * noise(*result.shape)).sum().backward()
        largest = max(float(each.grad.abs().max()) for each in theirs.parameters() if each.grad is not None)
        for (name, own), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
            if other.grad is not None:
                message = f"Seed {seed} gives another gradient of {name}"
                torch.testing.assert_close(
                    full_tensor(own.grad), other.grad, rtol=1e-4, atol=1e-9 + 1e-5 * largest, msg=message
                )
    assert parts > len(seeds) / 3


scenarios = Scenarios()


@scenarios.on(2)
def views_and_copies_are_those_of_one_process(_folder):
    """With one row on each replica, on only one of them, or on neither."""
    mesh, wrong = sw.Mesh(dp=2), []
    for seed in [*range(300), 1192, 1410]:  # the last two copy a row that has a gap after it
        whole = noise(2 + seed % 3, 4, 3)
        (*theirs, expected), (*ours, contiguity) = (
            view_or_copy(seed, whole),
            view_or_copy(seed, mesh.split_batch(whole)),
        )
        if not all(map(torch.allclose, [full_tensor(each) for each in ours], theirs)) or contiguity != expected:
            wrong.append(seed)
    assert not wrong, wrong


scenarios.add(2, "slices", lambda folder: any_program(folder, range(100), tp=2))
scenarios.add(2, "rows", lambda folder: any_program(folder, range(100, 300), dp=2))
scenarios.add(4, "both", lambda folder: any_program(folder, range(300, 360), tp=2, dp=2))
scenarios.add(4, "grid", lambda folder: any_program(folder, range(400, 430), mode="2d"))

test_on_ranks = scenarios.as_test(sweep="^(?!both|grid)")
