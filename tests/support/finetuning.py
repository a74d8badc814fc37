"""Tiny models with labelled batches, and training them on a mesh beside one process."""

import copy
from functools import partial

import torch
import transformers

import shardwise as sw
from shardwise.distributed.mesh import rank_mesh
from support import zoo
from support.models import tiny

FAMILIES = ["llama", "gpt2", "qwen3", "mixtral", "bert", "vit", "t5"]
SGD = partial(torch.optim.SGD, lr=0.5, momentum=0.9)
_CHANGES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen3": {"head_dim": 16},
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "t5": {"dropout_rate": 0},
}


def build(family, **changes):
    changes = _CHANGES.get(family, {}) | changes
    return (zoo.build(family, causal=False, **changes) if family in zoo.OTHERS else tiny(family, **changes)).train()


def batch_for(family, step=0, rows=5):
    """The rows don't divide evenly, and have different numbers of labels."""
    generator = torch.Generator().manual_seed(step)
    if family == "vit":
        pixels = torch.randn(rows, 3, 32, 32, generator=generator)
        return {"pixel_values": pixels, "labels": torch.randint(2, (rows,), generator=generator)}
    ids = torch.randint(101, (rows, 13), generator=generator)
    mask = torch.arange(13) < 13 - 2 * torch.arange(rows).unsqueeze(1) % 11
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def rows_of(batch, start, stop):
    return {name: each[start:stop] for name, each in batch.items()}


def on_mesh(whole, tp=None, dp=1, make_optimizer=SGD, mode="1d", pp=1, **options):
    mesh = sw.Mesh(tp=tp, dp=dp, pp=pp, mode=mode)
    return mesh, *sw.train.prepare(sw.parallelize(whole, mesh=mesh).train(), make_optimizer, **options)


def step(model, optimizer, batch, mesh=None):
    """Without a mesh, as one process takes it. Returns the loss and the norm."""
    if mesh and mesh.pp > 1:
        own, size = mesh.split_batch(batch), rank_mesh(mesh).grid.rows
        loss = sw.train.forward_backward(
            model, [rows_of(own, at, at + size) for at in range(0, len(own["labels"]), size)]
        )
    else:
        loss = model(**mesh.split_batch(batch) if mesh else batch).loss
        loss.backward()
    norm = sw.train.clip_grad_norm(model, 0.1) if mesh else torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach().cpu(), norm.cpu()


def exported(model, folder):
    sw.train.save_pretrained(model, folder)
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    loaded, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def assert_same(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance / 10, rtol=tolerance)


def follows_one_process(folder, family, tp, dp, options):
    whole = build(family)
    start = copy.deepcopy(whole.state_dict())
    mesh, model, optimizer = on_mesh(whole, tp, dp, **options)
    assert tp == 1 or model.plan.sharded_fraction > 0.6
    reference = SGD(whole.parameters())
    for index in range(3):
        batch = batch_for(family, index, 5 if mesh.mode == "1d" else rank_mesh(mesh).grid.rows * (2 * dp - 1 + index))
        expected = step(whole, reference, batch)
        assert expected[1] > 0.1
        assert_same(step(model, optimizer, batch, mesh), expected)
    assert max((whole.state_dict()[name] - start[name]).abs().max() for name in start) > 1e-3
    assert_same(exported(model, folder).state_dict(), whole.state_dict())
