"""What the rank's program is doing now, as far as operations on GlobalTensors depend on it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup

_RELAYS = (
    "shardwise.global_tensor",
    "torch.overrides",
    "torch._tensor",
    "torch._compile",
    "torch._dynamo.eval_frame",
    "torch.autograd",
)
_INTERNALS = (
    "torch.distributed",
    "torch.nn.parallel",
    "torch.utils.checkpoint",
    "torch.utils.hooks",
    "torch._dynamo",
    "torch._subclasses",
)


@dataclass
class LocalBatch:
    """A micro-batch, or the rows that a replica loaded for itself. Its loss is combined with the others' later."""

    rows: int = 0
    replicas: "AxisGroup | None" = None  # those that run a local batch each at this time
    is_micro_batch: bool = False
    is_marked: bool = False  # whether the user's code has only marked tensors of it, such as its masks and labels
    open_calls: int = 0  # of the model
    was_counted: bool = False  # whether the user's code has read a size or a sum of its rows
    counts: set[float] = field(default_factory=set)  # the sums that were read
    shape_was_read: bool = False  # which may have been for another axis
    constants: set[float] = field(default_factory=set)  # numbers that are known to count the whole batch
    is_mixed: bool = False  # whether a row's values depend on a sum over the rows
    is_scaled: bool = False  # whether the rows or a total were scaled by what may be made from a count
    is_guessed: bool = False  # whether the marked axis may not be the rows, which a mean survives and a sum does not
    is_differentiated: bool = False


class RowCount(int):
    """The rows' entry in a local batch's shape. Arithmetic on it shows that the user's code counts with it."""

    def __reduce__(self) -> Any:
        return int, (int.__int__(self),)


def _counting(name: str) -> Callable[..., Any]:
    def method(count: RowCount, *others: Any) -> Any:
        scope.batch.was_counted = True
        return getattr(int, name)(count, *others)

    return method


for _name in ("add", "radd", "sub", "mul", "rmul", "truediv", "rtruediv", "floordiv", "pow", "int", "float"):
    setattr(RowCount, f"__{_name}__", _counting(f"__{_name}__"))


@dataclass
class Scope:
    running: list[nn.Module] = field(default_factory=list)  # the split model's modules that are in a call
    batch: LocalBatch = field(default_factory=LocalBatch)

    @contextlib.contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        self.running.append(module)
        try:
            yield
        finally:
            self.running.pop()

    @property
    def runs_models_code(self) -> bool:
        return bool(self.running or self.batch.open_calls)

    @property
    def has_unseen_counts(self) -> bool:
        """The user's code runs, and can count the batch's rows or tokens in tensors that nobody watches."""
        return not self.batch.is_marked and not self.runs_models_code

    @property
    def is_in_model(self) -> bool:
        """In a call or a backward pass, which all ranks make together."""
        return bool(self.running) or torch._C._current_graph_task_id() != -1


scope = Scope()


def caller(depth: int = 0) -> str:
    """The Python module that called the current torch function."""
    frame = sys._getframe(1 + depth)
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(_RELAYS) or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))


def is_called_by_script(depth: int = 0) -> bool:
    """`depth` frames of other modules lie between."""
    return caller(1 + depth).partition(".")[0] not in ("torch", "shardwise", "transformers", "accelerate")


def is_called_by_internals() -> bool:
    """DDP, FSDP, checkpointing and the compiler manage the memory that a rank holds, so they must see that."""
    return caller().startswith(_INTERNALS)
