"""How a transformers language model can be run a token at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.autoshard.modules.outputs import cache_fields, tensors_in
from shardwise.autoshard.probe.calls import Call, headline
from shardwise.autoshard.probe.inputs import token_ids
from shardwise.errors import ShardwiseError
from shardwise.tensors.module_tree import copy_structure

_TOKENS, _PROMPT = 8, 5
_TOLERANCE = 2e-3  # rounding grows over a whole model; a wrong position or mask gives far more


@dataclass(frozen=True)
class Stepping:
    vocabulary: int
    cache_field: str | None  # None if cached steps fail, or differ from running the whole sequence
    cache_items_per_token: int


def find_stepping(stand_in: Any) -> Stepping:
    model, name = copy_structure(stand_in), type(stand_in).__name__
    ids = token_ids(model.config, _TOKENS)[:1]
    try:
        whole, start = (
            Call({"input_ids": each, "use_cache": False}).run(model).logits for each in (ids, ids[:, :_PROMPT])
        )
    except Exception as error:
        raise ShardwiseError(
            f"{name} cannot run on token ids alone ({headline(error)}). Use shardwise.load."
        ) from error
    if not _close(start, whole[:, :_PROMPT]):
        raise ShardwiseError(
            f"With this config, {name} is not causal: a token's logits depend on later tokens. Use shardwise.load, "
            "or config_overrides={'is_decoder': True} if it was trained as a decoder."
        )
    try:
        return Stepping(whole.shape[-1], *_cached_steps(model, ids, whole))
    except Exception:
        return Stepping(whole.shape[-1], None, 0)


def _cached_steps(model: Any, ids: Tensor, whole: Tensor) -> tuple[str | None, int]:
    output = Call({"input_ids": ids[:, :_PROMPT], "use_cache": True}).run(model)
    field = cache_fields(output)[0]
    before = _items(output[field])
    for index in range(_PROMPT, _TOKENS):
        output = Call({"input_ids": ids[:, index : index + 1], field: output[field], "use_cache": True}).run(model)
        if not _close(output.logits, whole[:, index : index + 1]):
            return None, 0
    return field, (_items(output[field]) - before) // (_TOKENS - _PROMPT)


def _items(cache: Any) -> int:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    return sum(tensor.numel() for tensor in tensors_in([vars(layer) for layer in layers]))


def _close(values: Tensor, expected: Tensor) -> bool:
    values, expected = (torch.nan_to_num(each, 0, 0, 0) for each in (values, expected))
    return values.shape == expected.shape and bool((values - expected).norm() <= _TOLERANCE * expected.norm())
