"""Leaving the padding of a batch out of the products, where a check shows that no result depends on it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.held_weight import HeldWeight
from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.modules.padded_rows import PaddedRows
from shardwise.autoshard.protocol.messages import READS_ONLY_TOKENS
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.nn.watch import users_modules
from shardwise.tensors.module_tree import is_transformers

_LEAST_PADDING = 0.1  # of the batch
_ARGUMENTS = {"input_ids", "attention_mask", "token_type_ids", "return_dict"}


class PaddingSkipper:
    """The first batch of each length, to a power of two, runs twice: with noise in those products, and without."""

    def __init__(self, model: nn.Module, group: ProcessGroup) -> None:
        self._model, self._group = model, group
        self._held = [each.held for each in model.parameters() if isinstance(each, HeldWeight)]
        holds_any = any(group.all_gather(b"!" * bool(self._held)))  # all ranks must make the same calls
        self._is_possible = holds_any and is_transformers(model) and not users_modules(model)
        # A decoder would find the token to classify by its id, and not by the mask.
        is_causal = any(getattr(each, "is_causal", False) for each in model.modules())
        self._classifies = type(model).__name__.endswith("ForSequenceClassification") and not is_causal
        self._checked: dict[tuple[int, bool], set[int]] = {}  # by kind of call: the weights with a row for each token

    def forget_checks(self) -> None:
        self._checked.clear()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reads_only_tokens = kwargs.get(READS_ONLY_TOKENS, False)
        kwargs = {name: value for name, value in kwargs.items() if name != READS_ONLY_TOKENS}
        is_wanted = self._is_possible and not args and (reads_only_tokens or self._classifies)
        if not is_wanted or (mask := _right_padded_mask(kwargs)) is None:
            return self._model(*args, **kwargs)
        if (weights := self._checked.get(kind := (mask.shape[1].bit_length(), reads_only_tokens))) is not None:
            return self._run(PaddedRows(mask, weights), kwargs)
        if mask.shape[0] == mask.shape[1]:  # the check could not tell the axes apart
            return self._model(**kwargs)
        noisy, quiet = PaddedRows(mask, None, adds_noise=True), PaddedRows(mask, None)
        results = self._run(noisy, kwargs), self._run(quiet, kwargs)
        seen = ([each[0][mask]] if reads_only_tokens else tensors_in(each) for each in results)
        if all(self._group.all_gather(b"!" * all(map(torch.equal, *seen)))):
            self._checked[kind] = quiet.met - quiet.others
            return results[1]
        self._is_possible = False
        return self._model(**kwargs)

    def _run(self, rows: PaddedRows, kwargs: dict[str, Any]) -> Any:
        for each in self._held:
            each.padded_rows = rows
        try:
            return self._model(**kwargs)
        finally:
            for each in self._held:
                each.padded_rows = None


def _right_padded_mask(kwargs: Mapping[str, Any]) -> Tensor | None:
    """As booleans, if enough of the batch is padding."""
    mask = kwargs.get("attention_mask")
    if not kwargs.keys() <= _ARGUMENTS or type(mask) is not Tensor or mask.ndim != 2 or not mask.is_cpu:
        return None
    is_token = mask == 1
    is_usual = mask.numel() and (is_token | (mask == 0)).all() and (is_token[:, 1:] <= is_token[:, :-1]).all()
    return is_token if is_usual and is_token[:, 0].all() and is_token.float().mean() <= 1 - _LEAST_PADDING else None
