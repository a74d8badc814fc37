"""Random numbers that agree between ranks where activations are whole, and differ where they are split."""

import contextlib
import itertools
import pickle
import random
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwise.distributed.collectives.process_group import share_other_generators
from shardwise.distributed.rank_mesh import RankMesh
from shardwise.global_tensor.randomness import generators, separate_rng
from shardwise.nn.input_check import Samples, check_alike

# While a model trains, a seed is this tag, one bit for "split", and a counter. CPUs use only its low 32 bits.
_TAG, _SPLIT = 0x5357 << 48, 1 << 47
_BETWEEN_REPLICAS = 0x9E3779B1


def other_states() -> bytes:
    """Of Python's and NumPy's generators."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def set_other_states(states: bytes) -> None:
    of_python, of_numpy = pickle.loads(states)
    random.setstate(of_python)
    np.random.set_state(of_numpy)


@dataclass(frozen=True)
class RngTracker:
    """All their state is in torch's generators, so activation checkpointing replays them without knowing."""

    mesh: RankMesh
    device: str

    @contextlib.contextmanager
    def entered(self, is_training: bool, inputs: Samples, is_divided: bool) -> Iterator[None]:
        """Starts from the state of the replica's first rank. Training takes one number from it.

        Replicas that divide one batch draw as one process does, and so take the first replica's state.
        """
        mesh = self.mesh
        by_rank = mesh.tp_group.gather_objects(([] if mesh.tp_rank else self.states(), inputs))
        check_alike([each for _, each in by_rank])
        if is_divided:
            shared = {name: each for name, each in inputs.items() if each.is_whole_batch}
            by_rank = mesh.dp_group.gather_objects(([] if mesh.dp_rank else by_rank[0][0], shared))
            check_alike([each for _, each in by_rank], "Replicas")
        self.set_states(by_rank[0][0])
        if not is_training:
            yield
            return
        for group in (mesh.tp_group, mesh.dp_group)[: 1 + is_divided]:
            share_other_generators(group.cpu_group)  # such as for the masks of speech models
        counter = int(torch.randint(1 << 32, (), device="cpu")) + (not is_divided) * mesh.dp_rank * _BETWEEN_REPLICAS
        states = self.states()
        self._seed(_TAG | counter)
        try:
            yield
        finally:
            self.set_states(states)

    def turn(self, is_split: bool) -> bool:
        """Returns whether the stream was split before."""
        seed = torch.initial_seed()
        was_split, own = bool(seed & _SPLIT), _SPLIT + 1 + self.mesh.head_group.index
        if seed >> 48 == _TAG >> 48 and was_split != is_split:
            self._seed(seed + own if is_split else seed - own + 1 + self.mesh.tp)
        return was_split

    @contextlib.contextmanager
    def drawing(self, is_split: bool) -> Iterator[None]:
        was_split = self.turn(is_split)
        yield
        self.turn(was_split)

    def separate(self, part: int) -> contextlib.AbstractContextManager[None]:
        return separate_rng(part, torch.device(self.device))

    @contextlib.contextmanager
    def continuing(self, trail: list[list[bytes]], modules: Iterable[nn.Module]) -> Iterator[None]:
        """Makes a stage draw what those before it drew, such as noise that is both an input and the target.

        `trail` has the states at the start and after each call of a module. It is followed, and then extended.
        """
        calls, known = itertools.count(), len(trail)

        def follow(*_: object) -> None:
            if (call := next(calls)) < known:
                self.set_states(trail[call][1:])
                set_other_states(trail[call][0])
            if call == known - 1 and torch.is_grad_enabled():  # or it would draw the first stage's next numbers
                random.seed(seed := zlib.crc32(trail[0][1]) ^ self.mesh.pp_rank)
                np.random.seed(seed)
                trail.pop()
            if call >= len(trail):
                states = [other_states(), *self.states()]
                trail.append(trail[-1] if trail[-1:] == [states] else states)  # a repeat is pickled only once

        with contextlib.ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(follow))
            follow()
            yield

    def states(self) -> list[bytes]:
        return [each.get_state().numpy().tobytes() for each in self._generators()]

    def set_states(self, states: list[bytes]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def all_states(self) -> tuple[list[bytes], Any, Any]:
        """torch's, Python's and NumPy's."""
        return self.states(), random.getstate(), np.random.get_state()

    def set_all_states(self, of_torch: list[bytes], of_python: Any, of_numpy: Any) -> None:
        self.set_states(of_torch)
        random.setstate(of_python)
        np.random.set_state(of_numpy)

    def _seed(self, seed: int) -> None:
        for generator in self._generators():
            generator.manual_seed(seed)

    def _generators(self) -> list[torch.Generator]:
        return generators(torch.device(self.device))
