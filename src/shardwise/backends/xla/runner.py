"""Queueing a step's programs, and reading their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from shardwise.backends.interface import Capacity, Chunk
from shardwise.backends.model_runner import ModelRunner
from shardwise.backends.sampling import Likeliest, Pick
from shardwise.backends.xla.batch import Batch, Run, Shape, runs_of, table_size
from shardwise.backends.xla.cache import Pages
from shardwise.backends.xla.compiler import BY_COLUMN, SPLIT, WHOLE, Compiler, Recipe
from shardwise.backends.xla.devices import Devices
from shardwise.backends.xla.program import Program, Results
from shardwise.backends.xla.sampler import Sampler
from shardwise.backends.xla.settings import Buckets
from shardwise.tensors.dtypes import Array


@dataclass
class XlaSamples:
    """Only its tokens leave the devices, unless more is asked for. Its logits are those of the whole vocabulary."""

    _runs: list[tuple[Run, Results]]
    _sampled: jax.Array
    _outputs: int
    _sampler: Sampler

    def tokens(self) -> list[int]:
        tokens: list[int] = np.asarray(self._sampled)[: self._outputs].tolist()
        return tokens

    def arrays(self, rows: slice, shares: bool) -> list[Array]:
        captures = zip(*(results.captures for _, results in self._runs), strict=True)
        return [each[rows] for each in (*map(self._by_output, captures), self._logits)]

    def shared(self) -> Array:
        return np.concatenate([np.asarray(results.shared[0])[: run.tokens] for run, results in self._runs])

    def likeliest(self, rows: Sequence[int], count: int) -> Likeliest:
        logits = self._logits[list(rows)]
        columns = np.argpartition(-logits, max(count - 1, 0))[:, :count]
        columns = np.take_along_axis(columns, np.argsort(-np.take_along_axis(logits, columns, 1)), 1)
        peaks = logits.max(1)
        masses = peaks + np.log(np.exp(logits - peaks[:, None]).sum(1, np.float64))
        return Likeliest(masses.tolist(), columns, np.take_along_axis(logits, columns, 1))

    def logits_at(self, rows: Sequence[int], columns: Sequence[int]) -> list[float]:
        found: list[float] = self._logits[list(rows), list(columns)].tolist()
        return found

    @cached_property
    def _logits(self) -> Array:
        ids = self._sampler.ids.ravel()
        logits = np.full((self._outputs, self._sampler.history_shape[1]), -np.inf, np.float32)
        logits[:, ids[ids >= 0]] = self._by_output([results.logits for _, results in self._runs])[:, ids >= 0]
        return logits

    def _by_output(self, by_run: Sequence[jax.Array]) -> Array:
        wanted = [np.flatnonzero(np.array(run.outputs) >= 0) for run, _ in self._runs]
        return np.concatenate([np.asarray(each)[rows] for each, rows in zip(by_run, wanted, strict=True)])


class XlaRunner(ModelRunner):
    sampler: Sampler

    def __init__(
        self,
        devices: Devices,
        program: Program,
        token_ids: Sequence[Array],
        vocabulary: int,
        capacity: Capacity,
        buckets: Buckets,
        prefix: str,
    ) -> None:
        """`token_ids` has the token of each of a rank's logits. `prefix` starts the names of the programs."""
        self._devices, self.program, self._capacity, self._buckets = devices, program, capacity, buckets
        self._compiler = Compiler(devices, prefix)
        ids = np.array(
            [np.pad(own, (0, program.logits_width - len(own)), constant_values=-1) for own in token_ids], np.int32
        )
        self.sampler = Sampler(devices, self._compiler, ids, vocabulary, capacity.step_outputs)
        self._no_vectors: dict[int, jax.Array] = {}  # by the count of tokens

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> XlaSamples:
        for pair in (pair for chunk in chunks for pair in chunk.copies):
            self._pages = self._compiler.compiled(self._copying())(self._pages, np.array(pair, np.int32))
        earlier, queued = self.sampler.sampled, []
        for run in runs_of(chunks, self._buckets, self._capacity):
            forward = self._compiler.compiled(self._forward(run.shape, capturing))
            vectors = self._zeros(run.shape) if run.vectors is None else run.vectors
            results: Results = forward(self._pages, self.program.arrays, run.table, vectors, earlier)
            self._pages = results.pages
            if max(run.outputs) >= 0:
                self.sampler.sample(
                    results.logits, [picks[row] if row >= 0 else Pick() for row in run.outputs], run.outputs
                )
            queued.append((run, results))
        self.sampler.sampled.copy_to_host_async()
        if not picks:  # reading no tokens would not wait for it, and the queue would grow without bound
            results.logits.block_until_ready()
        return XlaSamples(queued, self.sampler.sampled, len(picks), self.sampler)

    def compile_some(self) -> int:
        """Returns how many programs are still to do."""
        return self._compiler.compile_some(self.recipes)

    @cached_property
    def recipes(self) -> list[Recipe]:
        buckets = self._buckets
        shapes = [Shape(count, 1, context) for context in buckets.contexts for count in buckets.batches(context)]
        shapes += [Shape(1, count, context) for context in buckets.contexts for count in buckets.prompts(context)]
        forwards = [self._forward(shape, captures=False) for shape in dict.fromkeys(shapes)]
        return [*forwards, *self.sampler.recipes(sorted({shape.sequences for shape in shapes})), self._copying()]

    @property
    def _pages(self) -> list[Pages]:
        return [cache.pages for cache in self.program.caches]

    @_pages.setter
    def _pages(self, by_cache: list[Pages]) -> None:
        for cache, pages in zip(self.program.caches, by_cache, strict=True):
            cache.pages = pages

    def _zeros(self, shape: Shape) -> jax.Array:
        if (tokens := shape.sequences * shape.tokens) not in self._no_vectors:
            zeros = np.zeros((tokens, self.program.given_width), np.float32)
            self._no_vectors[tokens] = jax.device_put(zeros, self._devices.whole)
        return self._no_vectors[tokens]

    def _forward(self, shape: Shape, captures: bool) -> Recipe:
        def forward(
            pages: list[Pages], arrays: list[jax.Array], table: jax.Array, given: jax.Array, earlier: jax.Array
        ) -> Results:
            batch = Batch.within(table, shape, self._capacity)
            ids = jnp.where(batch.ids < 0, jnp.take(earlier, -1 - batch.ids, mode="clip"), batch.ids)
            return self.program.trace(arrays, pages, batch._replace(ids=ids), given, captures)

        def arguments() -> tuple[Any, ...]:
            table = np.zeros(table_size(shape, self._capacity), np.int32)
            return self._pages, self.program.arrays, table, self._zeros(shape), self.sampler.sampled

        kind = f"decode-{shape.sequences}" if shape.tokens == 1 else f"prompt-{shape.tokens}"
        name = f"{kind}-context-{shape.context}{'-captured' * captures}"
        specs: Any = BY_COLUMN, WHOLE, WHOLE, SPLIT
        return Recipe(name, forward, arguments, (SPLIT, SPLIT, WHOLE, WHOLE, WHOLE), Results(*specs))

    def _copying(self) -> Recipe:
        def copy_block(pages: list[Pages], pair: jax.Array) -> list[Pages]:
            layers = zip(pages, self.program.caches, strict=True)
            return [own.copied(pair[0], pair[1], cache.kv_heads) for own, cache in layers]

        return Recipe("copy-block", copy_block, lambda: (self._pages, np.zeros(2, np.int32)), (SPLIT, WHOLE), SPLIT)
