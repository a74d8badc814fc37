"""Running the trials as the steps of a small model, on the device and on its twin, and comparing the results."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cache_spec import CacheGroups, blocks_for
from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.compiler import compile_kernels_of
from shardwise.backends.cuda.operations import as_tensor
from shardwise.backends.cuda.self_check.cases import Case
from shardwise.backends.cuda.self_check.recording_backend import RecordingBackend
from shardwise.backends.cuda.self_check.sides import IDS, OnDevice, Twin
from shardwise.backends.cuda.self_check.trials import ADAPTERS, Trial
from shardwise.backends.interface import BLOCK_TOKENS, NO_STATE, AdaptedMatrix, Capacity, Chunk, Segment
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.backends.sampling import Pick
from shardwise.distributed.collectives.communicator import Alone
from shardwise.distributed.collectives.subgroups import Single
from shardwise.tensors.dtypes import Array

# By step, each sequence's tokens: prompts, prompts that go on beside a decoding one, a batch, and one token.
# Their sums reach each size of tile that a quantized product has.
_STEPS = ((150, 19, 5, 2), (3, 1, 64), (47, 1), (1, 31), (1, 1, 1, 1), (1,))
_ROUNDS = (0, 1, 0)  # which tokens those steps have when they are first run, captured and replayed
_CONTEXT = 256
# Of the largest value in a row. A fault is usually off by about all of that, and rounding by a tenth of these.
_TOLERANCES = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 8e-2}


class _Results(NamedTuple):
    rows: Array  # of all the steps, with the trials side by side
    tokens: list[int]  # that were sampled


class Comparison:
    """Making it runs the twin. It needs no other rank, since each all-reduce is over this one alone."""

    def __init__(self, model: RecordingBackend, cases: Iterable[Case], vocab_ranges: Sequence[range], rank: int):
        self._model, self._cases, self._vocab_ranges, self._rank = model, list(cases), vocab_ranges, rank
        self._capacity = capacity = _small(model.model_capacity)
        random = np.random.default_rng(0)
        adapters = ADAPTERS * any(isinstance(each.arguments[0], AdaptedMatrix) for each in self._cases)
        self._rounds = [_steps(capacity, adapters, random) for _ in set(_ROUNDS)]
        self._vocab_range = vocab_ranges[rank] if vocab_ranges else range(0)
        self._best = random.integers(max(1, len(self._vocab_range)), size=IDS)  # by id, the place of its best logit
        self._tolerance = max(_TOLERANCES.get(each, 0) for each in model.formats)
        narrowest = torch.finfo(torch.float16 if "float16" in model.formats else torch.float32)
        self._sizes = 16 * narrowest.tiny, narrowest.max / 16  # between which rounding is relative, and sums are finite
        self._parts: list[tuple[str, float, int]] = []  # by trial: its name, slack and width
        self._expected = self._run_twin()

    @torch.no_grad()
    def first_fault(self, in_graphs: bool) -> str | None:
        """In words."""
        if self._model.model_gpu.is_real and not in_graphs:
            compile_kernels_of(partial(_results, self._runner(in_graphs), self._rounds[0]))
        runner = self._runner(in_graphs)
        for turn in _ROUNDS if in_graphs else _ROUNDS[:1]:
            if fault := self._difference(_results(runner, self._rounds[turn]), self._expected[turn]):
                return fault
        return None

    def _runner(self, in_graphs: bool) -> ModelRunner:
        model, communicator = self._model, Alone()
        communicator.capturable = in_graphs
        backend = CudaBackend(model.model_gpu, communicator, model.model_dtype, self._capacity)
        side = OnDevice(model, backend, model.model_gpu.device, model.model_dtype)
        trials = [case.build(side, *case.arguments) for case in self._cases]
        best = torch.from_numpy(self._best).to(side.device)

        def forward(ops: Any) -> Tensor:
            ids = ops.token_ids()
            ops.share(torch.cat([_result(trial, ops, ids) for trial in trials], 1))
            places = as_tensor(ops.keep_outputs(best[ids, None]))
            logits = places.new_zeros(len(places), len(self._vocab_range), dtype=getattr(torch, model.model_dtype))
            return logits.scatter_(1, places, 1) if self._vocab_range else logits

        return backend.prepare(forward, self._vocab_ranges if self._vocab_range else (), self._rank)

    def _run_twin(self) -> list[_Results]:
        backend = ReferenceBackend("cpu", "float32", self._capacity, Single(), torch.get_num_threads())
        side = Twin(self._model, backend, torch.device("cpu"), "float32")
        trials = [case.build(side, *case.arguments) for case in self._cases]
        by_id: dict[int, Tensor] = {}

        def forward(ops: Any) -> Tensor:
            ids, results = ops.token_ids(), []
            for place, trial in enumerate(trials):
                if not trial.reads_step and place not in by_id:
                    by_id[place] = _result(trial, ops, torch.arange(IDS))
                results.append(_result(trial, ops, ids) if trial.reads_step else by_id[place][ids])
            self._parts = [(each.name, each.slack, own.shape[1]) for each, own in zip(trials, results, strict=True)]
            ops.share(torch.cat(results, 1))
            return torch.zeros(0, 0)

        runner, expected = backend.prepare(forward), []
        for steps in self._rounds:
            rows = _results(runner, steps).rows
            last_ids = [chunk.tokens[-1] for chunks in steps for chunk in chunks if self._vocab_range]
            expected.append(_Results(rows, [self._vocab_range[self._best[each]] for each in last_ids]))
        return expected

    def _difference(self, ours: _Results, expected: _Results) -> str | None:
        step_tokens = [sum(step) for step in _STEPS for _ in range(sum(step))]  # by row
        for (name, slack, width), stop in zip(self._parts, accumulate(each[2] for each in self._parts), strict=True):
            errors = _errors(ours.rows[:, stop - width : stop], expected.rows[:, stop - width : stop], *self._sizes)
            if (worst := errors.max()) > self._tolerance + slack:
                size, tokens = f"off by {worst:.0%}" if worst < np.inf else "not finite", step_tokens[errors.argmax()]
                return f"The result of {name} was {size}, in a step of {tokens} token{'s' * (tokens > 1)}."
        return None if ours.tokens == expected.tokens else "Greedy sampling missed the best token."


def _results(runner: ModelRunner, steps: Sequence[Sequence[Chunk]]) -> _Results:
    rows, tokens = [], list[int]()
    for chunks in steps:
        result = runner.run(chunks, picks=[Pick()] * len(chunks))
        tokens += [] if isinstance(result, Logits) else result.tokens()
        rows.append(result.states[-1] if isinstance(result, Logits) else result.shared())
    return _Results(np.concatenate(rows), tokens)


def _result(trial: Trial, ops: Any, ids: Tensor) -> Tensor:
    result = as_tensor(trial.compute(ops, *(table[ids] for table in trial.tables)))
    return (result if trial.columns is None else result[:, trial.columns]).float()


def _errors(ours: Array, expected: Array, least: float, most: float) -> Array:
    """The worst of each row. Where the model's own weights overflow or are no numbers, any result will do."""
    with np.errstate(all="ignore"):
        is_compared = (np.abs(expected) < most).all(1, keepdims=True)
        sizes = np.where(is_compared, np.abs(expected), 0)
        typical = np.sqrt(np.square(sizes).mean(0))  # by column, for a row that is small by chance
        scales = np.maximum(sizes.max(1, keepdims=True, initial=least), typical)
        errors = np.where(is_compared, np.abs(ours - expected) / scales, 0)
    worst: Array = np.where(np.isnan(errors), np.inf, errors).max(1, initial=0)
    return worst


def _small(capacity: Capacity) -> Capacity:
    sequences = max(map(len, _STEPS))
    return replace(
        capacity,
        step_tokens=_CONTEXT,
        step_outputs=sequences,
        cache_blocks=sequences * blocks_for(_CONTEXT, BLOCK_TOKENS),
        context=max(capacity.context, _CONTEXT),
        groups=CacheGroups(),
        state_slots=sequences * bool(capacity.state_slots),
    )


def _steps(capacity: Capacity, adapters: int, random: np.random.Generator) -> list[list[Chunk]]:
    """A sequence's blocks lie all over the cache, and its recurrent state is in the slot of its number."""
    tables = random.permutation(capacity.cache_blocks).reshape(capacity.step_outputs, -1).tolist()
    starts, steps = [0] * len(tables), list[list[Chunk]]()
    for counts in _STEPS:
        steps.append([])
        for sequence, count in enumerate(counts):
            tokens, start = random.integers(IDS, size=count).tolist(), starts[sequence]
            first, rest = Segment(1, sequence if start else NO_STATE, sequence), Segment(count - 1, sequence, sequence)
            segments = (first, rest)[:count] if capacity.state_slots else ()  # several, as drafts and snapshots make
            chunk = Chunk(tokens, start, [tables[sequence]], 1, start + count, sequence, segments=segments)
            steps[-1].append(chunk._replace(adapter=(1 + sequence) % (1 + adapters)))
            starts[sequence] += count
    return steps
