"""A rank's check, and showing the caller how far it has come, since it may hang or end the process."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import triton

from shardwise.backends.cuda.driver_query import card_of
from shardwise.backends.cuda.runner import CudaRunner
from shardwise.backends.cuda.self_check.cases import Case, distinct
from shardwise.backends.cuda.self_check.comparison import Comparison
from shardwise.backends.cuda.self_check.recording_backend import RecordingBackend
from shardwise.backends.cuda.self_check.replay import replay_fault
from shardwise.backends.cuda.self_check.verdicts import Verdict, Verdicts
from shardwise.backends.interface import Capacity
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.shared_state import Checking
from shardwise.distributed.worker.process import RankProcess
from shardwise.errors import KernelsFailed


class Checker:
    """On any failure, the caller starts new ranks that do without graphs, or without the kernels."""

    def __init__(self, process: RankProcess, setup: RankSetup, uses_graphs: bool) -> None:
        self._state, self._setup, self._uses_graphs = process.shared_state, setup, uses_graphs
        self._is_on_gpu = setup.device.startswith("cuda")  # and not in Triton's interpreter
        triton.knobs.compilation.listener = self._count_compiled

    def check(self, model: RecordingBackend, cases: Iterable[Case], vocab_ranges: Sequence[range] = ()) -> None:
        """Unless the same has passed before."""
        if self._is_on_gpu:
            with self._showing(Checking.KERNELS):  # also while the twin runs: what cannot be checked is not trusted
                self._check(model, distinct(cases, model), vocab_ranges)

    def check_replay(self, runner: CudaRunner, capacity: Capacity) -> None:
        """At every start, since it takes only a few steps."""
        if self._is_on_gpu and runner.graphs:
            with self._showing(Checking.GRAPHS):
                if fault := replay_fault(runner, capacity):
                    raise KernelsFailed(fault, in_graph=True)

    def first_steps(self) -> contextlib.AbstractContextManager[None]:
        """Around the model's own, whose kernels and graphs may fail where those of the trials did not."""
        if not self._is_on_gpu:
            return contextlib.nullcontext()
        return self._showing(Checking.GRAPHS if self._uses_graphs else Checking.KERNELS)

    def _check(self, model: RecordingBackend, cases: dict[object, Case], vocab_ranges: Sequence[range]) -> None:
        if not cases:
            return
        setup, capacity = self._setup, model.model_capacity
        verdicts = Verdicts([card_of(int(setup.device.partition(":")[2]))])
        settings = model.model_dtype, capacity.spread, capacity.sparsity, self._uses_graphs
        if verdicts.read(key := (list(cases), settings, list(vocab_ranges), setup.index)):
            return
        torch.set_num_threads(setup.placement.threads)
        comparison = Comparison(model, cases.values(), vocab_ranges, setup.index)
        for in_graphs in (False, True) if self._uses_graphs else (False,):
            with self._showing(Checking.GRAPHS if in_graphs else Checking.KERNELS):
                if fault := comparison.first_fault(in_graphs):
                    raise KernelsFailed(fault, in_graphs, is_certain=True)
        verdicts.write(key, Verdict(", ".join(sorted(model.formats))))
        gc.collect(1)  # the trials' runners, and so their graphs
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _showing(self, checking: Checking) -> Iterator[None]:
        """After an exception it stays, for the caller to see."""
        former, self._state.checking[self._setup.rank] = self._state.checking[self._setup.rank], checking
        yield
        self._state.checking[self._setup.rank] = former

    def _count_compiled(self, **_: Any) -> None:
        """Compiling is slow, but it is progress."""
        self._state.compiled[self._setup.rank] += 1
