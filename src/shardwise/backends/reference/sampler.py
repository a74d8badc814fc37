"""Sampling on a GPU that has all the logits, since copying them to the host would take longer than the step."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.reference.workspace import joined, upload
from shardwise.backends.sampling import HistoryTable, Passes, Pick, tables_of_picks
from shardwise.tensors.dtypes import Array

_MOST_ROWS = 64  # at once, since sorting takes several copies of them


class TorchSampler:
    def __init__(self, rows: int, vocabulary: int, device: torch.device) -> None:
        self.history_shape, self._device = (rows, vocabulary), device
        self.sampled = torch.empty(0, dtype=torch.int64, device=device)  # by the last step
        self._bars: Tensor | None = None  # minus infinity for a token that is never sampled

    @cached_property
    def _history(self) -> dict[HistoryTable, Tensor]:
        biases = torch.zeros(self.history_shape, dtype=torch.float32, device=self._device)
        return {"biases": biases, "marks": torch.zeros_like(biases, dtype=torch.int32)}

    @torch.inference_mode()
    def write_history(self, table: HistoryTable, slot: int, values: Array) -> None:
        self._history[table][slot] = upload(values, self._device, values.dtype.type)

    def rule_out(self, places: Array) -> None:
        bars = np.zeros(self.history_shape[1], np.float32)
        bars[places] = -math.inf
        self._bars = upload(bars, self._device, np.float32) if len(places) else None

    def replace_sampled(self, read_as: Mapping[int, int]) -> None:
        for token, other in read_as.items():
            self.sampled = self.sampled.masked_fill(self.sampled == token, other)

    def __call__(self, logits: Tensor, picks: Sequence[Pick]) -> None:
        """Fills `sampled`."""
        runs = (slice(first, first + _MOST_ROWS) for first in range(0, len(picks), _MOST_ROWS))
        self.sampled = joined([self._sample(logits[run], picks[run]) for run in runs] or [self.sampled[:0]], 0)

    def _sample(self, scores: Tensor, picks: Sequence[Pick]) -> Tensor:
        passes, has_noise = Passes.of(picks), any(pick.temperature for pick in picks)
        if self._bars is not None:
            scores = scores + self._bars
        if passes.history or has_noise:
            tables = upload(tables_of_picks(picks), self._device, np.int32)[..., None]
            columns: Any = Pick._make([*tables[:3], *tables[3:].view(torch.float32)])  # each [rows, 1]
            scores = self._adjusted(scores, columns) if passes.history else scores
        if passes.top_k or passes.top_p or passes.min_p:
            scores = scores.masked_fill(scores < _floors(scores, picks, columns), -math.inf)
        if has_noise:
            scores = torch.addcmul(scores, columns.temperature, _gumbel(scores.shape[1], columns))
        best, tokens = scores.max(1)
        tokens = tokens.where(best.abs() < math.inf, -1)
        if passes.history:
            slots = columns.slot[:, 0].long()
            places = slots.clamp(min=0) * scores.shape[1] + tokens.clamp(min=0)
            self._history["marks"].view(-1).index_add_(0, places, ((slots >= 0) & (tokens >= 0)).int(), alpha=2)
        return tokens

    def _adjusted(self, logits: Tensor, columns: Any) -> Tensor:
        slots = columns.slot[:, 0].clamp(min=0)
        biases, marks = (each.index_select(0, slots) for each in self._history.values())
        scores, counts, repetition = logits + biases, marks >> 1, columns.repetition_penalty
        scores = scores.where(marks == 0, torch.where(scores > 0, scores / repetition, scores * repetition))
        scores -= (columns.presence_penalty + columns.frequency_penalty * counts).where(counts > 0, 0)
        return scores.where(columns.slot >= 0, logits)


def _floors(scores: Tensor, picks: Sequence[Pick], columns: Any) -> Tensor:
    """The lowest score that top_k, then top_p, then min_p let through."""
    count = max(pick.top_k if min(pick.top_k, pick.top_p) < math.inf else 1 for pick in picks)
    best = (scores.topk(int(count)) if count < scores.shape[1] else scores.sort(descending=True)).values.float()
    is_within = torch.arange(best.shape[1], device=best.device) < columns.top_k
    masses = ((best - best[:, :1]) / columns.temperature).exp().where(is_within, 0).cumsum(1)
    needed = (masses[:, :-1] < columns.top_p * masses[:, -1:]) & is_within[:, 1:]  # whether the next one is
    floors = best.gather(1, needed.sum(1, keepdim=True))
    floors = floors.where(columns.top_k.minimum(columns.top_p) < math.inf, -math.inf)
    return floors.maximum(best[:, :1] - columns.reach)


def _gumbel(vocabulary: int, columns: Any) -> Tensor:
    """The engine's noise, with int32 for its unsigned words."""
    bits = torch.arange(vocabulary, dtype=torch.int32, device=columns.slot.device)
    for key in (columns.low_key, columns.high_key):
        bits = bits ^ key
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, None)):
            bits ^= (bits >> shift).bitwise_and_((1 << 32 - shift) - 1)
            if factor:
                bits *= factor - (1 << 32)
    # The winners' uniform values lie near 1, where float32 is coarse. Their distance from 1 is not.
    below_one = (~bits).view(torch.uint32).float().add_(0.5).mul_(-(2.0**-32)).clamp_(min=2.0**-24 - 1)
    return below_one.log1p_().neg_().log_().neg_()
