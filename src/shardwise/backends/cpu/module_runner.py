"""Running steps of a model's own code on the native kernels. Those that only decode are recorded and replayed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cpu.recording import Recording
from shardwise.backends.cpu.replay import Replay
from shardwise.backends.cpu.runner import TeamRunner, native_step
from shardwise.backends.cpu.tensor_kernels import CpuKernels
from shardwise.backends.interface import Attention, Chunk
from shardwise.backends.model_runner import Logits
from shardwise.backends.sampling import Pick
from shardwise.backends.tensor_kernels import ModuleForward
from shardwise.distributed.collectives.process_group import ProcessGroup

_MOST_REPLAYED_TOKENS = 32  # with more, Python takes little of a step's time


class CpuModuleRunner(TeamRunner):
    """It is also the forward's `StepOperations`. A step's inputs lie in buffers that last, where replays find them."""

    def __init__(self, kernels: CpuKernels, forward: ModuleForward, group: ProcessGroup, may_replay: bool) -> None:
        super().__init__(kernels.team)
        self._kernels, self._forward, self._group, self._may_replay = kernels, forward, group, may_replay
        self._inputs = torch.zeros(2, kernels.capacity.step_tokens, dtype=torch.long)  # ids and positions
        self._given: Tensor | None = None
        self._chunks: Sequence[Chunk] = ()
        self._tokens, self._wanted = 0, list[int]()
        self._states: list[Tensor] = []
        self._shared: list[Tensor] = []
        self._replays: dict[int, Replay] = {}  # by the number of tokens
        self._memory = torch.empty(0, dtype=torch.uint8)  # of all the replays

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits:
        self._begin(chunks)
        is_replayed = self._may_replay and not capturing and self._tokens == len(self._wanted) <= _MOST_REPLAYED_TOKENS
        results = self._record() if is_replayed and self._tokens not in self._replays else None
        with torch.inference_mode():
            # Also after recording, so that a step's bits don't depend on whether it was the first of its size.
            results = self._replays[self._tokens]() if is_replayed and self._may_replay else results or self._compute()
        logits, *states = (each.numpy() for each in results)
        return Logits(logits, [each.copy() for each in states])

    def token_ids(self) -> Tensor:
        return self._inputs[0, : self._tokens].clone()

    def positions(self) -> Tensor:
        return self._inputs[1, : self._tokens].clone()

    def given(self, width: int) -> Tensor:
        if self._given is None:
            with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
                self._given = torch.zeros(self._kernels.capacity.step_tokens, width, dtype=torch.float32)
                self._fill_given()
        return self._given[: self._tokens].clone()

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._kernels.attend(qkv, attention)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x if len(self._wanted) == self._tokens else x[self._wanted]

    def capture(self, x: Tensor) -> None:
        self._states.append(self.keep_outputs(x))

    def share(self, x: Tensor) -> None:
        self._shared.append(x)

    def _begin(self, chunks: Sequence[Chunk]) -> None:
        self._kernels.program.begin_step(*native_step(chunks, self._kernels.capacity.sparsity))
        ids, positions, self._wanted = list[int](), list[int](), []
        for chunk in chunks:
            ids += chunk.tokens
            positions += chunk.positions()
            self._wanted += range(len(ids) - chunk.outputs, len(ids))
        self._chunks, self._tokens = chunks, len(ids)
        self._inputs.numpy()[:, : len(ids)] = ids, positions
        self._fill_given()

    def _fill_given(self) -> None:
        if self._given is not None and (rows := [each.vectors for each in self._chunks if each.vectors is not None]):
            with torch._C.DisableTorchFunction():
                np.concatenate(rows, out=self._given.numpy()[: self._tokens])

    def _compute(self) -> list[Tensor]:
        self._states, self._shared = [], []
        logits = self._forward(self)
        return [each.float().contiguous() for each in (logits, *self._states, *self._shared)]

    def _record(self) -> list[Tensor]:
        recording = Recording()
        self._kernels.on_call = recording.add_kernel
        try:
            with recording.watching():
                results = self._compute()
        finally:
            self._kernels.on_call = None
        views = recording.view_of(results)
        # Replays round differently, and ranks must agree on what they all compute, such as the choice of experts.
        self._may_replay = not any(self._group.all_gather(b"!" * recording.found))
        if self._may_replay:
            if (size := recording.place_buffers()) > len(self._memory):
                self._memory = torch.empty(2 * size, dtype=torch.uint8)  # pages take memory only once they are used
            self._replays[self._tokens] = Replay(self._kernels.program, recording.entries, views, self._memory)
        return results
