"""Packed rows and the chunked loss give the losses and gradients of transformers on each sequence alone."""

import copy
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise.nn import chunked_loss
from shardwise.train.packing import Example, SequenceLosses, labelled_tokens
from support import zoo
from support.finetuning import assert_same, batch_for, build, on_mesh, rows_of
from support.models import SIZES
from support.scenarios import Scenarios

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def examples():
    """The third has no label. The first is longer than the tiny models' windows."""
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(3, 100, (size,), generator=generator) for size in (23, 5, 4, 14, 2, 9)]
    return [
        Example(each, each.masked_fill(torch.arange(len(each)) < prompt, -100))
        for each, prompt in zip(ids, (6, 2, 4, 0, 1, 3), strict=True)
    ]


def matches_each_alone(_folder, family, packs, tp, dp=1, options=None, frozen=()):
    whole = build(family) if family not in ("bart", "roberta") else zoo.build(family, causal=True)
    whole.set_attn_implementation("sdpa" if whole._supports_sdpa and family != "gemma2" else "eager")
    for name, each in whole.named_parameters():
        each.requires_grad_(not any(part in name for part in frozen))
    mesh, model, _ = on_mesh(whole, tp, dp, **options or {})
    whole.eval(), model.eval()
    losses, all_examples = SequenceLosses(model), examples()
    packs = losses.packs if packs is None else packs
    assert (losses.packs, losses.chunks) == (packs, True)
    expected = torch.stack(
        [
            torch.nn.functional.cross_entropy(whole(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
            for ids, labels in all_examples
        ]
    )
    factors = torch.linspace(-1, 2, len(expected))  # as in preference tuning, each sequence has its own
    (expected @ factors).backward()
    groups = [[0, 1, 3], [2], [4, 5]]
    batches = [losses.batch([all_examples[at] for at in each]) | {"at": each} for each in groups]
    assert len(batches[0]["input_ids"]) == 1 if packs else len(batches[0]["input_ids"]) >= 3
    assert list(map(labelled_tokens, batches)) == [17 + 3 + 13, 0, 1 + 6]
    sizes = []
    head = model.get_output_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[1]))
    with head, small_chunks():
        with torch.no_grad():
            assert_same(losses.by_sequence(batches[0]), expected[groups[0]].detach(), 1e-4)
        sw.train.forward_backward(
            model,
            batches[mesh.dp_rank :: dp],
            compute_loss=lambda _, batch: losses.by_sequence(batch) @ factors[batch["at"]] * len(groups),
            weight=lambda _: 1,
        )
    assert max(sizes, default=7) == 7 and (sizes or mesh.pp > 1)
    assert_same_gradients(model, whole)


def small_chunks():
    return mock.patch.multiple(chunked_loss, _LEAST_TOKENS=7, _LOGITS=0, _LOGITS_IF_TRAINED=0)


def assert_same_gradients(model, whole):
    sw.train.clip_grad_norm(model, torch.inf)
    for name, each in model.named_parameters():
        if (wanted := whole.get_parameter(name).grad) is not None:
            torch.testing.assert_close(each.grad, wanted, rtol=0, atol=1e-4 * max(1e-1, wanted.abs().max()), msg=name)


SAVERS = {"sequence_parallel": True, "activation_checkpointing": True}
HEAD = ("lm_head", "embed_tokens")
for name, ranks, *case in [
    ("llama", 2, "llama", True, 2),
    ("frozen-head", 2, "llama", True, 2, 1, SAVERS, HEAD),
    ("window", 2, "gemma3_text", True, 2),
    ("sinks", 2, "gpt_oss", True, 2),
    ("learned-positions", 2, "gpt2", True, 1, 2, {"zero": 1}),
    ("experts", 2, "mixtral", True, 1, 2, {"zero": 3}),
    ("stages", 2, "llama", True, 1, 1, {"pp": 2}),
    ("recurrent", 2, "qwen3_5_text", False, 2),
    ("convolution", 2, "lfm2", False, 2),
    ("counts-its-positions", 2, "bart", False, 2),
    ("offset-positions", 2, "roberta", False, 2),
    ("scaled-logits", 2, "granite", True, 2, 1, None, HEAD),
    ("more-uneven", 3, "llama", True, 3, 1, SAVERS),
    ("more-grid", 4, "llama", False, 4, 1, {"mode": "2d"}),
    ("more-grid-frozen-head", 4, "llama", False, 4, 1, {"mode": "2d"}, HEAD),
    ("more-zero-3-frozen-head", 4, "llama", True, 2, 2, {"zero": 3}, HEAD),
]:
    scenarios.add(ranks, name, matches_each_alone, *case)
for family in SIZES:
    scenarios.add(2, f"more-{family}", matches_each_alone, family, None, 2)


def own_loss_is_chunked(_folder, family, tp, dp, options, is_chunked=True, changes=None):
    """In each way that a loop can take it: whole, divided among the replicas, and in unequal micro-batches."""
    whole = zoo.build(family, causal=True, **changes) if changes else build(family)
    mesh, model, _ = on_mesh(whole, tp, dp, **options)
    batch, logits = batch_for("llama"), []
    (expected := whole(**batch).loss).backward()

    def through_the_model(**extra):
        output = model(**mesh.split_batch(batch), **extra)
        output.loss.backward()
        logits.append(output.logits)
        return output.loss.detach()

    parts = [rows_of(batch, *each) for each in ([(0, 1), (1, 3)], [(3, 4), (4, 5)])[mesh.dp_rank]]
    ways = [
        through_the_model,
        lambda: through_the_model(num_items_in_batch=int(batch["labels"][:, 1:].ne(-100).sum())),
        lambda: sw.train.forward_backward(model, parts if dp > 1 else [rows_of(batch, 0, 2), rows_of(batch, 2, 5)]),
    ]
    for way in ways if is_chunked else ways[:1]:
        model.zero_grad()
        with small_chunks(), mock.patch.object(chunked_loss, "_token_losses", wraps=chunked_loss._token_losses) as spy:
            assert_same(way(), expected.detach())
        assert spy.called or not is_chunked
        assert_same_gradients(model, whole)
    assert all((each is None) == is_chunked for each in logits)


Z_LOSS = {"z_loss_coefficient": 0.1, "mamba_n_heads": 4, "mamba_chunk_size": 8, "attn_layer_indices": [1]}
for name, *case in [
    ("own-loss", "llama", 2, 1, SAVERS),
    ("own-loss-replicas", "gemma2", 1, 2, {"zero": 1}),
    ("more-own-loss-zero-3", "gpt2", 1, 2, {"zero": 3}),
    ("own-loss-reads-the-logits", "bamba", 1, 2, {}, False, Z_LOSS),
    ("more-own-loss-by-itself", "bart", 1, 2, {}, False, {"dropout": 0.0}),
]:
    scenarios.add(2, name, own_loss_is_chunked, *case)


@scenarios.on(1)
def more_a_copy_runs_its_own_weights(_folder):
    model, ids = sw.parallelize(build("llama"), mesh=sw.Mesh()), torch.arange(9)[None]
    other = copy.deepcopy(model)
    torch.nn.init.zeros_(other.lm_head.weight)
    assert not other(ids).logits.any() and model(ids).logits.any()


test_on_ranks = scenarios.as_test(
    sweep="^(llama|frozen-head|window|stages|recurrent|counts-its-positions|own-loss-r.*)$"
)
