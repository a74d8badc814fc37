"""Running several sequences' forwards side by side, so that each matrix is read once for all of them.

Each forward has a thread, since Python has no other way to pause it. Only one runs at a time, and in a fixed order.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise.backends.interface import Matrix
from shardwise.backends.tensor_kernels import TensorKernels

T = TypeVar("T")
_LAST = 1 << 62


class _Wish(NamedTuple):
    order: int  # those with the lowest are served first, together
    operation: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]  # with as many rows as the result


class _Lane(threading.Thread):
    def __init__(self, pass_on: Callable[[], None]) -> None:
        super().__init__(name="shardwise", daemon=True)
        self.turn, self.pass_on = threading.Lock(), pass_on
        self.turn.acquire()
        self.task: Callable[[], Any] | None = None
        self.wish: _Wish | None = None
        self.result: Any = None  # of its wish, and in the end of its task
        self.error: BaseException | None = None

    def run(self) -> None:
        self.turn.acquire()
        torch.get_num_threads()  # torch settles a thread's count at its first use
        torch.set_num_threads(1)  # or each lane would start OpenMP threads of its own
        while self.task:
            try:
                with torch.inference_mode():
                    self.result = self.task()
            except BaseException as error:
                self.error = error
            self.pass_on()
            self.turn.acquire()


class Lockstep:
    def __init__(self) -> None:
        self._lanes: list[_Lane] = []
        self._ready: deque[_Lane] = deque()
        self._all_wait = threading.Lock()
        self._all_wait.acquire()
        self._orders: dict[int, int] = {}

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        if len(tasks) < 2:
            return [task() for task in tasks]
        threads, is_growing = torch.get_num_threads(), len(self._lanes) < len(tasks)
        while len(self._lanes) < len(tasks):
            self._lanes.append(lane := _Lane(self._pass_on))
            lane.start()
        lanes = self._lanes[: len(tasks)]
        for lane, task in zip(lanes, tasks, strict=True):
            lane.task, lane.error = task, None
        self._ready.extend(lanes)
        while self._ready:
            self._pass_on()
            self._all_wait.acquire()
            self._serve({lane: lane.wish for lane in lanes if lane.wish})
        if is_growing:
            torch.set_num_threads(threads)
        for error in filter(None, (lane.error for lane in lanes)):
            raise error
        return [lane.result for lane in lanes]

    def close(self) -> None:
        while self._lanes:
            (lane := self._lanes.pop()).task = None
            lane.turn.release()

    def together(self, key: object | None, operation: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Lanes that come with the same key share one call. With None, a lane waits for all the others."""
        if not isinstance(lane := threading.current_thread(), _Lane):
            return operation(*tensors)
        order = _LAST if key is None else self._orders.setdefault(id(key), len(self._orders))
        lane.wish = _Wish(order, operation, tensors)
        self._pass_on()
        lane.turn.acquire()
        result: Tensor = lane.result
        return result

    def _pass_on(self) -> None:
        (self._ready.popleft().turn if self._ready else self._all_wait).release()

    def _serve(self, wishes: dict[_Lane, _Wish]) -> None:
        """The earliest matrix comes first, so that forwards which have parted, as over experts, meet again."""
        if not wishes:
            return
        first = min(wishes.values(), key=lambda wish: wish.order)
        served = {lane: wish.tensors for lane, wish in wishes.items() if wish.order == first.order}
        joined = first.operation(*map(torch.cat, zip(*served.values(), strict=True)))
        for lane, result in zip(served, joined.split([len(each[0]) for each in served.values()]), strict=True):
            lane.wish, lane.result = None, result
        self._ready.extend(served)


class LockstepKernels:
    """Kernels whose products and all-reduces are shared between lanes."""

    def __init__(self, kernels: TensorKernels, lockstep: Lockstep) -> None:
        self._kernels, self._together = kernels, lockstep.together

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def multiply(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if not isinstance(threading.current_thread(), _Lane):
            return self._kernels.multiply(x, matrix, bias)
        product = self._together(matrix, lambda rows: self._kernels.multiply(rows, matrix), x)
        return product if bias is None else product + bias

    def multiply_chosen(self, x: Tensor, stack: Sequence[Matrix], choices: Tensor) -> Tensor:
        return self._together(stack, lambda x, chosen: self._kernels.multiply_chosen(x, stack, chosen), x, choices)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """The ranks may differ in their products, but every lane's n-th sum is the same one on each."""
        return self._together(None, self._kernels.all_reduce, partial.reshape(-1)).view(partial.shape).to(partial.dtype)
