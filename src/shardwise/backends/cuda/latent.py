"""The launches of one layer's latent attention, and of its indexer."""

from typing import Any

import torch
from torch import Tensor

from shardwise.backends.cuda.attention import Rotation
from shardwise.backends.cuda.batch import Batch
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import latent as kernels
from shardwise.backends.cuda.matrices import as_dense
from shardwise.backends.cuda.splits import ENDLESS, Launch
from shardwise.backends.interface import BLOCK_TOKENS, MOST_TREE_TOKENS, Cache, Indexer, LatentAttention, Matrix
from shardwise.backends.reference.latent import among_the_best, merged_latents
from shardwise.distributed.collectives.communicator import Communicator

_MOST_SCORES = 1 << 23  # of the indexer, at once
_FEW_TOKENS = 4  # for which the start of a cuBLAS kernel costs more than its work
_WEIGHTS_AT_ONCE = 4096


class _Layer:
    def __init__(self, gpu: CudaDevice, layer: LatentAttention | Indexer, keys: Cache) -> None:
        self._gpu, self._table, self._rank = gpu, layer.table, layer.rank
        self._keys, self._key_dims = keys.pages, _dims(keys.head_dim)
        self._kind = "dense" if self._keys.scales is None else keys.dtype
        self._rotation = Rotation.of(gpu, layer.rotary)

    def _rotate_and_store(
        self, batch: Batch, queries: Tensor, out: Tensor, first_head: int, key: Tensor, latent: Any = None
    ) -> None:
        """`queries` and `out` are [tokens, heads, dim]. `latent` is those rows and their cache, if there are any."""
        rows, pages, dims = (latent[0], latent[1].pages, _dims(latent[1].head_dim)) if latent else (None, None, (0, 0))
        tokens, heads, dim = queries.shape
        kernels.rotate_and_store_latent[tokens, pieces_of(heads, 8) + 1](
            *(queries, out, key, rows, self._keys, pages, batch.tokens[self._table], *self._rotation),
            *(heads, dim, out.shape[2], out.shape[1], first_head, self._rank, batch.spread, self._kind),
            *(*dims, *self._key_dims, 8),
        )

    def _context(self, batch: Batch) -> tuple[Any, ...]:
        """The kernels' arguments from `tokens` to KIND."""
        tokens, forks = batch.tokens[self._table], batch.forks[self._table]
        span_count = batch.sparsity.span_count if batch.sparsity else 0
        return tokens, forks, batch.spans, span_count, self._rank, batch.spread, self._kind


class PagedLatentAttention(_Layer):
    def __init__(self, gpu: CudaDevice, attention: LatentAttention) -> None:
        super().__init__(gpu, attention, attention.caches[1])
        self._attention = attention

    def __call__(
        self,
        queries: Tensor,
        latent: Tensor,
        key: Tensor,
        selection: Tensor | None,
        batch: Batch,
        communicator: Communicator,
    ) -> Tensor:
        attention, (tokens, width), is_split = self._attention, latent.shape, batch.spread > 1
        (heads, own), plain = attention.attending(batch.spread), attention.plain_dim
        queries, here = queries.view(tokens, len(own), plain + key.shape[1]), slice(own.start, own.stop)
        absorbed = (latent.new_zeros if is_split else latent.new_empty)(tokens, heads, width + key.shape[1])
        self._rotate_and_store(batch, queries, absorbed, own.start, key, (latent, attention.caches[0]))
        if not heads:
            return queries.flatten(1)
        self._by_head(queries[..., :plain], attention.absorb, absorbed[:, here, :width])
        mixed = self._gpu.empty(tokens, heads, width, dtype=torch.float32 if is_split else latent.dtype)
        if is_split:
            log_masses = self._gpu.empty(batch.spread, tokens, heads).zero_()
            self._attend(communicator.all_reduce(absorbed), selection, batch, mixed, log_masses[self._rank])
            mixed = merged_latents(mixed, log_masses, self._rank, communicator.all_reduce)
        else:
            self._attend(absorbed, selection, batch, mixed, None)
        out = latent.new_empty(tokens, len(own), attention.value_dim)
        self._by_head(mixed[:, here].to(out.dtype), attention.expand, out)
        return out.flatten(1)

    def _by_head(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """`x` and `out` are [tokens, heads, ...]. The matrix has the outputs of each head in turn."""
        if not out.numel():
            return
        (tokens, heads, inputs), outputs, weight = x.shape, out.shape[2], as_dense(matrix, out)
        if tokens > _FEW_TOKENS or matrix.kind != "dense":  # our kernel reads the weights without waiting for them
            torch.bmm(x.transpose(0, 1), weight.view(heads, outputs, inputs).transpose(1, 2), out=out.transpose(0, 1))
        else:
            rows = max(1, _WEIGHTS_AT_ONCE // power_of_two(inputs))
            kernels.multiply_heads[pieces_of(outputs, rows), heads](
                *(x, weight, out, tokens, *x.stride()[:2], *out.stride()[:2]),
                *(outputs, inputs, power_of_two(inputs), rows),
            )

    def _tiling(self, dtype: torch.dtype, heads: int) -> tuple[int, int, int, int]:
        """Heads and keys at a time, warps and stages, within the shared memory."""
        if not self._gpu.has_tensor_cores_for(dtype):
            return 8, 16, 8, 1
        if self._keys.items.dtype != dtype:  # the keys are then in the shared memory twice
            return 16, 16, 8, 2
        return (32, 64, 8, 2) if heads > 16 and self._gpu.capability in (80, 90) else (16, 32, 4, 2)

    def _attend(
        self, queries: Tensor, selection: Tensor | None, batch: Batch, out: Tensor, log_masses: Tensor | None
    ) -> None:
        gpu, attention, (tokens, heads, width) = self._gpu, self._attention, out.shape
        rows, keys, warps, stages = self._tiling(queries.dtype, heads)
        groups = pieces_of(heads, rows)
        chosen, positions = 0 if selection is None else selection.shape[1], batch.tokens[self._table].positions
        # Without tiles, the singles are all the tokens. With no spare programs, no kernel reads them.
        spare = 0 if len(batch.tiles) else min(2, tokens) * gpu.processors // groups
        singles = batch.singles if spare else positions
        launch = Launch.of(gpu, singles, positions, spare, (1, heads, width), keys * batch.spread, chosen or ENDLESS)
        kernels.attend_latent[groups, tokens + launch.spare](
            *(queries, out, log_masses, launch.splits, tokens, launch.spare, attention.caches[0].pages, self._keys),
            *(selection, chosen, heads, float(attention.scale), *self._context(batch)),
            *(*_dims(width), *self._key_dims, rows, keys),
            num_warps=warps,
            num_stages=stages,
        )
        launch.merge(gpu, out, log_masses, None, heads)


class PagedIndexer(_Layer):
    """A selection has the slots of this rank's cache that each token attends to, best first, among -1s."""

    def __init__(self, gpu: CudaDevice, indexer: Indexer) -> None:
        super().__init__(gpu, indexer, indexer.cache)
        self._chosen, self._longest = indexer.chosen, indexer.context

    def __call__(
        self, queries: Tensor, key: Tensor, weights: Tensor, batch: Batch, communicator: Communicator
    ) -> Tensor:
        gpu, (tokens, heads) = self._gpu, weights.shape
        queries = queries.view(tokens, heads, -1)
        rotated = torch.empty_like(queries)
        self._rotate_and_store(batch, queries, rotated, 0, key)
        longest = batch.longest or self._longest  # a step with tiles is never a graph here
        width = max(self._chosen, longest // batch.spread + BLOCK_TOKENS + MOST_TREE_TOKENS)
        step = max(1, _MOST_SCORES // width)
        rows_at_once, keys = (min(64, _dims(heads)[1]), 64) if gpu.has_tensor_cores_for(key.dtype) else (8, 16)
        best, selection = gpu.empty(tokens, self._chosen), gpu.empty(tokens, self._chosen, dtype=torch.int32)
        for first in range(0, tokens, step):
            scores = gpu.empty(min(step, tokens - first), width)
            slots, rows = torch.empty_like(scores, dtype=torch.int32), slice(first, first + step)
            kernels.score_keys[pieces_of(width, keys), len(scores)](
                *(rotated, weights, scores, slots, self._keys, first, width, heads, *self._context(batch)),
                *(*self._key_dims, rows_at_once, keys),
                num_stages=1,
            )
            best[rows], places = scores.topk(self._chosen)
            selection[rows] = slots.gather(1, places)
        return selection.where(among_the_best(best, self._rank, batch.spread, communicator.all_reduce), -1)


def _dims(width: int) -> tuple[int, int]:
    """With the size that tl.dot takes for it."""
    return width, max(16, power_of_two(width))
