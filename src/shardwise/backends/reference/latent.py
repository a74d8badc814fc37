"""Latent attention and its indexer. The cuda backend shares the steps before and after its kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.backends.interface import Cache, Indexer, LatentAttention, Rotary
from shardwise.backends.reference.attention_merge import AllReduce
from shardwise.backends.reference.context import Context

_MAX_SCORES = 1 << 20  # computed at once


def by_head(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """`x` and `out` are [tokens, heads, ...]. `weight` has the outputs of each head in turn."""
    if out.numel():
        weights = weight.view(out.shape[1], out.shape[2], -1).transpose(1, 2)
        out.copy_(torch.bmm(x.to(weight.dtype).transpose(0, 1), weights).transpose(0, 1))
    return out


def merged_latents(mixed: Tensor, log_masses: Tensor, rank: int, all_reduce: AllReduce) -> Tensor:
    """Over all the positions, from float32 [tokens, heads, latent] over this rank's. `log_masses` is as in `merged`."""
    return all_reduce(mixed.mul_(all_reduce(log_masses).softmax(0)[rank, ..., None]))


def among_the_best(scores: Tensor, rank: int, spread: int, all_reduce: AllReduce) -> Tensor:
    """Which of this rank's k best scores are among the k best of all the ranks. Of equal ones, the earlier wins.

    `scores` is float32 [tokens, k], with minus infinity where a rank has fewer.
    """
    is_found, count = scores > -torch.inf, scores.shape[1]
    if spread == 1:
        return is_found
    everyones, own = scores.new_zeros(len(scores), spread * count), slice(rank * count, (rank + 1) * count)
    everyones[:, own] = scores
    everyones = all_reduce(everyones)
    lowest = everyones.topk(count, sorted=False).values.amin(1, keepdim=True)
    is_above, is_level = everyones > lowest, everyones == lowest
    is_best = is_above | is_level & (is_level.cumsum(1) <= count - is_above.sum(1, keepdim=True))
    return is_found & is_best[:, own]


@dataclass(frozen=True)
class LatentOperations:
    """For one step. A selection has the slots of this rank's cache that each token attends to, among -1s."""

    contexts: Sequence[Sequence[Context]]  # by chunk and table
    lengths: Sequence[int]  # by chunk
    spread: int
    rotate: Callable[[Tensor, Rotary], Tensor]  # [tokens, heads, dim]
    all_reduce: AllReduce

    def attend(
        self, queries: Tensor, latent: Tensor, key: Tensor, attention: LatentAttention, selection: Tensor | None
    ) -> Tensor:
        (heads, own), (tokens, width), plain = attention.attending(self.spread), latent.shape, attention.plain_dim
        self._store(attention, attention.caches[0], latent[:, None])
        self._store(attention, attention.caches[1], self.rotate(key[:, None], attention.rotary))
        queries, here = queries.view(tokens, len(own), plain + key.shape[1]), slice(own.start, own.stop)
        absorbed = latent.new_zeros(tokens, heads, width + key.shape[1])
        by_head(queries[..., :plain], attention.absorb.weight[:], absorbed[:, here, :width])
        absorbed[:, here, width:] = self.rotate(queries[..., plain:], attention.rotary)
        absorbed = self.all_reduce(absorbed) if self.spread > 1 else absorbed
        mixed, log_masses = latent.new_zeros(tokens, heads, width), latent.new_zeros(self.spread, tokens, heads)
        for rows, slots, keys, is_seen in self._runs(attention, attention.caches, heads):
            if selection is not None:
                is_seen = is_seen & torch.stack([torch.isin(slots, each) for each in selection[rows]])
            scores = (absorbed[rows] @ keys.T * attention.scale).masked_fill_(~is_seen[:, None], -torch.inf)
            mixed[rows] = scores.softmax(-1).masked_fill_(~is_seen[:, None], 0) @ keys[:, :width]
            log_masses[attention.rank, rows] = scores.logsumexp(-1)
        if self.spread > 1:
            mixed = merged_latents(mixed, log_masses, attention.rank, self.all_reduce)
        out = latent.new_empty(tokens, len(own), attention.value_dim)
        return by_head(mixed[:, here], attention.expand.weight[:], out).flatten(1)

    def select(self, queries: Tensor, key: Tensor, weights: Tensor, indexer: Indexer) -> Tensor:
        queries = self.rotate(queries.view(*weights.shape, -1), indexer.rotary)
        self._store(indexer, indexer.cache, self.rotate(key[:, None], indexer.rotary))
        best = key.new_full((len(key), indexer.chosen), -torch.inf)
        selection = torch.full_like(best, -1, dtype=torch.int64)
        for rows, slots, keys, is_seen in self._runs(indexer, [indexer.cache], weights.shape[1]):
            scores = (weights[rows, None] @ (queries[rows] @ keys.T).relu())[:, 0].masked_fill_(~is_seen, -torch.inf)
            scores, places = (each[:, : indexer.chosen] for each in scores.sort(descending=True, stable=True))
            best[rows, : places.shape[1]], selection[rows, : places.shape[1]] = scores, slots[places]
        return selection.where(among_the_best(best, indexer.rank, self.spread, self.all_reduce), -1)

    def _store(self, layer: LatentAttention | Indexer, cache: Cache, vectors: Tensor) -> None:
        for by_table, own in zip(self.contexts, vectors.split(list(self.lengths)), strict=True):
            context = by_table[layer.table]
            is_kept = context.keepers[-len(own) :] == layer.rank
            cache.store(context.slots[-len(own) :][is_kept], own[is_kept, None])

    def _runs(
        self, layer: LatentAttention | Indexer, caches: Sequence[Cache], heads: int
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Of the step's tokens. Each has the slots that this rank keeps for them, those keys, and who sees which."""
        first = 0
        for by_table, length in zip(self.contexts, self.lengths, strict=True):
            context = by_table[layer.table]
            is_kept = context.keepers == layer.rank
            slots, step = context.slots[is_kept], max(1, _MAX_SCORES // max(1, heads * len(context.slots)))
            keys = torch.cat([cache.vectors(slots, 0)[:, 0] for cache in caches], 1)
            for start in range(0, length, step):
                stop = min(start + step, length)
                _, is_seen = context.seen_by(slice(start, stop))
                yield slice(first + start, first + stop), slots, keys, is_seen[:, is_kept]
            first += length
