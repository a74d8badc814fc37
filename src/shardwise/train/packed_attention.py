"""Attention over a row of packed sequences, one sequence at a time."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class Packing:
    """Given to a model as `packing=`, which transformers passes on to its attention function."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self._blocks: dict[Tensor, list[Tensor | None]] = {}  # layers of one kind share their mask
        _wrap_attention()

    def blocks_of(self, mask: Tensor | None) -> Sequence[Tensor | None]:
        """Each sequence's part of the row's mask, or None where that is plainly causal, which is twice as fast."""
        if mask is None:
            return [None] * len(self.lengths)
        if mask not in self._blocks:
            spans = [slice(end - size, end) for size, end in zip(self.lengths, accumulate(self.lengths), strict=True)]
            blocks = [mask[..., span, span] for span in spans]
            self._blocks[mask] = [None if _is_causal(each) else each for each in blocks]
        return self._blocks[mask]


def _is_causal(mask: Tensor) -> bool:
    return mask.dtype == torch.bool and torch.equal(mask, torch.ones_like(mask).tril_())


@functools.cache
def _wrap_attention() -> None:
    """An implementation of our own would not do: models choose their masks by its name, and some have only "eager"."""
    look_up = ALL_ATTENTION_FUNCTIONS.get_interface

    def get_interface(name: str, default: Callable[..., Any]) -> Any:
        found = look_up(name, default)
        return functools.partial(_attend, found) if name in ("sdpa", "eager") else found

    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = get_interface


def _attend(
    attention: Callable[..., Any],
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size], as are the next two
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    packing: Packing | None = None,
    **kwargs: Any,
) -> Any:
    if packing is None:
        return attention(module, query, key, value, attention_mask, *args, **kwargs)
    parts = [each.split(packing.lengths, 2) for each in (query, key, value)]
    sequences = zip(*parts, packing.blocks_of(attention_mask), strict=True)
    return torch.cat([attention(module, *each, *args, **kwargs)[0] for each in sequences], 1), None
