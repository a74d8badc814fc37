"""The native kernels, called one at a time with torch tensors."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise import native
from shardwise.backends.cpu.program import native_attention
from shardwise.backends.cpu.weight_layout import PANEL, padded
from shardwise.backends.head_shares import whole_width
from shardwise.backends.interface import Attention, Backend, Capacity, Matrix

Emit = Callable[..., None]  # adds one operation to the program, given its tensors


class CpuKernels:
    """The program knows tensors by their addresses, so each is made float32 and dense here."""

    activation_dtype = torch.float32

    def __init__(self, backend: Backend, program: Any, team: Any, capacity: Capacity) -> None:
        self.backend, self.program, self.team, self.capacity = backend, program, team, capacity
        self._native = native.module()
        self._attentions: dict[int, tuple[Attention, Any]] = {}  # holds each, so that its id is not reused
        self._stacks: dict[int, tuple[Sequence[Matrix], Any]] = {}  # likewise
        self._lock = threading.Lock()  # a model may run its layers on several threads, and there is one program
        self._scratch = threading.local()  # for dequantizing, since new pages would cost more than that does
        self.on_call: Callable[[Emit, tuple[Tensor, ...]], None] | None = None  # while a step is recorded

    def multiply(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        inputs, outputs, most = matrix.inputs, matrix.outputs, self.capacity.step_tokens

        def emit(x: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
            projection = self._native.Projection(
                matrix if bias is None else matrix.with_bias(bias.data_ptr()), None, None
            )
            self.program.linear(self.rows(x, inputs), projection, self.rows(out, outputs))

        dense, out = as_rows(x, inputs), empty_rows(x.shape[0], outputs)
        biases = () if bias is None else (as_panels(bias),)
        if x.shape[0] > most:  # the program's scratch memory holds no more
            for piece in zip(dense.split(most), out.split(most), strict=True):
                self.call(emit, *piece, *biases)
        elif out.numel():
            self.call(emit, dense, out, *biases)
        return unpadded(out, outputs, x.dtype)

    def multiply_chosen(self, x: Tensor, stack: Sequence[Matrix], choices: Tensor) -> Tensor:
        if id(stack) not in self._stacks:
            self._stacks[id(stack)] = stack, self._native.MatrixStack(stack)
        (_, packed), inputs, outputs = self._stacks[id(stack)], stack[0].inputs, stack[0].outputs
        if choices.shape != x.shape[:1]:
            raise ValueError(f"{x.shape[0]} rows need as many choices, not a tensor of the shape {list(choices.shape)}")

        def emit(x: Tensor, choices: Tensor, out: Tensor) -> None:
            self.program.linear_chosen(self.rows(x, inputs), packed, choices.data_ptr(), self.rows(out, outputs))

        if (out := empty_rows(x.shape[0], outputs)).numel():
            self.call(emit, as_rows(x, inputs), choices.long().contiguous(), out)
        return unpadded(out, outputs, x.dtype)

    def look_up(self, ids: Tensor, table: Matrix) -> Tensor:
        def emit(ids: Tensor, out: Tensor) -> None:
            self.program.look_up(table, ids.data_ptr(), self.rows(out, table.inputs))

        self.call(emit, ids.long().contiguous(), out := empty_rows(ids.numel(), table.inputs))
        return unpadded(out, table.inputs, torch.float32)

    def dequantize(self, matrix: Matrix, rows: range) -> Tensor:
        first_panel, skipped = divmod(rows.start, PANEL)

        def emit(out: Tensor) -> None:
            self.program.dequantize(matrix, first_panel, self.rows(out, skipped + len(rows)))

        width = padded(skipped + len(rows))
        if len(getattr(self._scratch, "values", ())) < matrix.inputs * width:
            with torch.inference_mode(False):
                self._scratch.values = torch.empty(matrix.inputs * width, dtype=torch.float32, device="cpu")
        self.call(emit, out := self._scratch.values[: matrix.inputs * width].view(matrix.inputs, width))
        return torch.t(out[:, skipped : skipped + len(rows)])

    def all_reduce(self, partial: Tensor) -> Tensor:
        def emit(values: Tensor) -> None:
            self.program.all_reduce(values.data_ptr(), values.numel())

        self.call(emit, values := partial.float().contiguous())
        return values.to(partial.dtype)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        """For the tokens of the step that has begun. It has no rotary frequencies."""
        if id(attention) not in self._attentions:
            self._attentions[id(attention)] = attention, native_attention(attention)
        _, packed = self._attentions[id(attention)]
        given, width = whole_width(attention), attention.group_starts[-1] * attention.head_dim

        def emit(qkv: Tensor, out: Tensor) -> None:
            self.program.attend(self.rows(qkv, given), self.rows(out, 0), packed, self.rows(out, width))

        self.call(emit, as_rows(qkv, given), out := empty_rows(qkv.shape[0], width))
        return unpadded(out, width, qkv.dtype)

    def rows(self, tensor: Tensor, width: int) -> Any:
        return self._native.Rows.at(tensor.data_ptr(), tensor.shape[0], width)

    def call(self, emit: Emit, *tensors: Tensor) -> None:
        """`emit` may later be given other tensors of the same layout."""
        if self.on_call:
            self.on_call(emit, tensors)
        with self._lock:
            emit(*tensors)
            self.program.flush()


def share_threads_with_torch(team: Any) -> None:
    """Its jobs then run on torch's OpenMP threads, if torch has those."""
    with contextlib.suppress(AttributeError, OSError):
        torch_library = ctypes.CDLL(torch._C.__file__)  # a symbol is also looked for in what it depends on
        entries = (torch_library[name] for name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"))
        addresses = [ctypes.cast(each, ctypes.c_void_p).value for each in entries]
        team.use_threads_of(*addresses)


def as_rows(x: Tensor, width: int) -> Tensor:
    if x.ndim != 2 or x.shape[1] != width or not x.is_cpu:
        raise ValueError(f"rows of {width} values are needed, not a tensor of the shape {list(x.shape)} on {x.device}")
    return as_panels(x)


def as_panels(x: Tensor) -> Tensor:
    """float32, with the last axis padded to whole panels."""
    x, width = x.resolve_neg() if x.dtype is torch.float32 else x.float(), x.shape[-1]
    return functional.pad(x, (0, -width % PANEL)).contiguous() if width % PANEL else x.contiguous()


def empty_rows(count: int, width: int) -> Tensor:
    return torch.empty(count, padded(width), dtype=torch.float32, device="cpu")


def unpadded(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    rows = rows[:, :width].contiguous() if width % PANEL else rows
    return rows if dtype is torch.float32 else rows.to(dtype)
