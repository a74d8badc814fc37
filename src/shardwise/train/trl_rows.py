"""Dividing SFTTrainer's padding-free batch, which is one row, among the replicas."""

import dataclasses
from itertools import pairwise
from typing import Any

import torch

from shardwise.nn.mesh_state import mesh_state_of
from shardwise.train.packing import agrees, evaluating

_SPLIT = ("input_ids", "labels")


def as_rows(batch: dict[str, Any], collator: Any, count: int) -> dict[str, Any]:
    """The same sequences packed in `count` rows of like lengths, if there are that many."""
    positions = batch["position_ids"][0]
    bounds = [*(positions == 0).nonzero().flatten().tolist(), len(positions)]
    if len(bounds) <= count:
        return batch
    rows: list[dict[str, list[int]]] = [{name: [] for name in (*_SPLIT, "seq_lengths")} for _ in range(count)]
    for start, stop in sorted(pairwise(bounds), key=lambda each: each[0] - each[1]):
        shortest = min(rows, key=lambda row: len(row["input_ids"]))
        shortest["seq_lengths"].append(stop - start)
        for name in _SPLIT:
            shortest[name] += batch[name][0, start:stop].tolist()
    return dict(dataclasses.replace(collator, padding_free=False)(rows))


def keeps_sequences_apart(model: Any, autocast: bool) -> bool:
    """Whether a packed sequence gives the same results wherever it lies. Every rank makes the call."""
    config, state = model.config.get_text_config(), mesh_state_of(model)
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return False
    ids = torch.randint(config.vocab_size // 2, (1, 12), generator=torch.Generator().manual_seed(0)).to(state.device)
    positions = torch.tensor([[*range(5), *range(7)]], device=state.device)

    def log_probs(shift: int) -> Any:
        moved = ids.roll(shift, 1)
        output = model(input_ids=moved, position_ids=positions.roll(shift, 1), labels=moved, fused_lm_head=True)
        return output.log_probs[0]

    with evaluating(model):
        return agrees(model, lambda: log_probs(0)[5:], log_probs(-5)[:6], 1e-4, autocast)
