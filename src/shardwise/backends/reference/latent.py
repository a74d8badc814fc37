"""Latent attention and its indexer. The cuda backend shares the steps before and after its kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.backends.interface import Indexer, LatentAttention
from shardwise.backends.reference.attention import attend_by_scores, attend_fused
from shardwise.backends.reference.attention_merge import AllReduce
from shardwise.backends.reference.context import Context, View
from shardwise.backends.reference.step import Step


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
    """For one step. A selection has the slots of this rank's cache that each token attends to, sorted after any -1s."""

    step: Step
    dtype: torch.dtype
    all_reduce: AllReduce

    def attend(
        self, queries: Tensor, latent: Tensor, key: Tensor, attention: LatentAttention, selection: Tensor | None
    ) -> Tensor:
        step, spread, rank = self.step, self.step.capacity.spread, attention.rank
        (heads, own), (tokens, width), plain = attention.attending(spread), latent.shape, attention.plain_dim
        for cache, vectors in zip(
            attention.caches, (latent, step.rotated(key[:, None], attention.rotary)), strict=True
        ):
            step.store(cache, attention.table, rank, vectors.view(tokens, 1, 1, -1))
        out = latent.new_empty(tokens, len(own), attention.value_dim)
        if not heads:
            return out.flatten(1)
        queries, here = queries.view(tokens, len(own), plain + key.shape[1]), slice(own.start, own.stop)
        is_fused = spread == 1 and selection is None
        dtype = self.dtype if is_fused else torch.float32
        absorbed = latent.new_zeros(tokens, heads, width + key.shape[1], dtype=dtype)
        by_head(queries[..., :plain], attention.absorb.weight[:], absorbed[:, here, :width])
        absorbed[:, here, width:] = step.rotated(queries[..., plain:], attention.rotary)
        absorbed = self.all_reduce(absorbed) if spread > 1 else absorbed

        def attend(context: Context, queries: Tensor, chosen: Tensor | None = None) -> Sequence[Tensor]:
            keys = torch.cat([cache.gather(context.slots, 1, dtype)[0] for cache in attention.caches], -1)
            if is_fused:  # the kernels of some devices need values as wide as the keys
                return [attend_fused(context, queries, keys, keys, attention.scale)[..., :width]]
            return attend_by_scores(context, queries, keys, keys[..., :width], attention.scale, selection=chosen)

        by_query = [absorbed[:, None]] if selection is None else [absorbed[:, None], selection]
        results = step.contexts(View(attention.table, rank, heads)).map(attend, *by_query)
        mixed = results[0][:, 0]
        if spread > 1:
            log_masses = mixed.new_zeros(spread, tokens, heads)
            log_masses[rank] = results[1][:, 0]
            mixed = merged_latents(mixed, log_masses, rank, self.all_reduce)
        return by_head(mixed[:, here], attention.expand.weight[:], out).flatten(1)

    def select(self, queries: Tensor, key: Tensor, weights: Tensor, indexer: Indexer) -> Tensor:
        step, rank, count = self.step, indexer.rank, indexer.chosen
        step.store(indexer.cache, indexer.table, rank, step.rotated(key[:, None], indexer.rotary)[:, None])

        def best_of(context: Context, queries: Tensor, weights: Tensor) -> Sequence[Tensor]:
            keys = indexer.cache.gather(context.slots, 1, torch.float32)[0, :, 0]
            best = keys.new_full((*context.rows.shape, count), -torch.inf)
            slots = torch.full_like(best, -1, dtype=torch.int64)
            for rows, is_seen in context.runs():
                products = (queries[:, rows].flatten(1, 2) @ keys.mT).unflatten(1, (-1, queries.shape[2]))
                scores = (weights[:, rows, None] @ products.relu())[:, :, 0].masked_fill_(~is_seen, -torch.inf)
                scores, places = (each[..., :count] for each in scores.sort(descending=True, stable=True))
                best[:, rows, : places.shape[2]] = scores
                slots[:, rows, : places.shape[2]] = context.slots[:, None].expand_as(is_seen).gather(2, places)
            return best, slots

        queries = step.rotated(queries.view(*weights.shape, -1), indexer.rotary)
        best, slots = step.contexts(View(indexer.table, rank, weights.shape[1])).map(best_of, queries, weights.float())
        return slots.where(among_the_best(best, rank, step.capacity.spread, self.all_reduce), -1).sort().values
