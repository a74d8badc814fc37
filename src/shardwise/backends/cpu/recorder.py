"""Records the decoder's operations, and turns them into a native program over a few reused buffers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardwise import native, system
from shardwise.backends.cpu.weight_layout import padded
from shardwise.backends.head_shares import Move, contributed, share_of, wanted, whole_width
from shardwise.backends.interface import Attention, Capacity, Matrix, Mlp, Norm, Projection, Rotary, inner_width
from shardwise.tensors.dtypes import Array


@dataclass(frozen=True, eq=False)
class Value:
    """Activations that the program will compute."""

    width: int
    outputs_only: bool = False

    def rows(self, capacity: Capacity) -> int:
        return capacity.step_outputs if self.outputs_only else capacity.step_tokens


class Ports(NamedTuple):
    """Where a step's arrays enter and leave the program, each [rows, width]."""

    logits: Array
    given: Array | None
    shared: Array | None
    capture_widths: list[int]


class Recorder:
    def __init__(self, spread: int = 1) -> None:
        self._native, self._spread = native.module(), spread
        self._calls: list[tuple[str, tuple[Any, ...]]] = []
        self._angles: dict[Rotary, Value] = {}
        self._capture_widths: list[int] = []
        self._given: Value | None = None
        self._shared: Value | None = None
        self._buffers: dict[Value, Array] = {}  # the program holds bare pointers into these

    def embed(self, table: Matrix, first: int, by_position: bool = False, scale: float = 1.0) -> Value:
        return self._record("embed", table, first, by_position, scale, out=Value(table.inputs))

    def given(self, width: int) -> Value:
        self._given = self._given or Value(width)
        return self._given

    def linear(self, x: Value, projection: Projection) -> Value:
        out = Value(projection.matrix.outputs, x.outputs_only)
        return self._record("linear", x, self._projection(projection), out=out)

    def experts(self, x: Value, router_logits: Value, experts: Sequence[Mlp], chosen: int, renormalize: bool) -> Value:
        packed = [self._native.Expert(self._projection(e.up), self._projection(e.down)) for e in experts]
        inner, partial, out = (Value(n, x.outputs_only) for n in (inner_width(experts), x.width, x.width))
        return self._record("experts", x, router_logits, packed, chosen, renormalize, inner, partial, out=out)

    def attend(self, qkv: Value, attention: Attention) -> Value:
        packed = self._native.Attention(
            attention.cache.memory,
            self._native.DType[attention.cache.dtype],
            attention.head_dim,
            attention.group_starts,
            attention.slopes,
            attention.scale,
            attention.soft_cap or 0,
            attention.window or 0,
            attention.rotary.interleaved,
            self._norm(attention.query_norm),
            self._norm(attention.key_norm),
        )
        heads, angles = attention.group_starts[-1], self._angles_of(attention.rotary)
        out, share = Value(heads * attention.head_dim), share_of(attention, self._spread)
        if share is None:
            return self._record("attend", qkv, angles, packed, out=out)
        whole = self.reduce(self._place(qkv, contributed(attention, share), whole_width(attention)))
        log_masses, own = Value(self._spread * heads), wanted(attention, share)
        self._record("attend_kept", whole, angles, packed, share.rank, log_masses, out=out)
        self._record("weigh_kept", self.reduce(log_masses), share.rank, out=out)
        return self._place(self.reduce(out), [own], own.width)

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._record("norm", x, self._norm(norm), out=Value(x.width, x.outputs_only))

    def add(self, a: Value, b: Value) -> Value:
        return self._record("add", a, b, out=Value(a.width, a.outputs_only))

    def join(self, a: Value, b: Value) -> Value:
        return self._record("join", a, b, out=Value(a.width + b.width, a.outputs_only))

    def reduce(self, partial: Value) -> Value:
        return self._record("reduce", out=partial)

    def keep_outputs(self, x: Value) -> Value:
        return self._record("keep_outputs", x, out=Value(x.width, outputs_only=True))

    def capture(self, x: Value) -> None:
        self._capture_widths.append(self._record("capture", out=x).width)

    def share(self, x: Value) -> None:
        self._shared = x

    def emit(self, program: Any, capacity: Capacity, logits: Value) -> Ports:
        """Adds the calls to `program`, which works for as long as this recorder lives."""
        buffers = self._buffers = self._assign_buffers(capacity, logits)
        rows = {value: self._native.Rows(data, value.width, value.outputs_only) for value, data in buffers.items()}
        for name, arguments in self._calls:
            getattr(program, name)(*(rows[each] if isinstance(each, Value) else each for each in arguments))

        def port(value: Value) -> Array:
            return buffers[value].reshape(value.rows(capacity), padded(value.width))[:, : value.width]

        given, shared = (port(value) if value else None for value in (self._given, self._shared))
        return Ports(port(logits), given, shared, self._capture_widths)

    def _assign_buffers(self, capacity: Capacity, logits: Value) -> dict[Value, Array]:
        """A buffer is free again after the last call that uses its value, unless it is a port."""

        def floats(value: Value) -> int:
            return padded(value.width) * value.rows(capacity)

        uses = [[each for each in arguments if isinstance(each, Value)] for _, arguments in self._calls]
        last_use = {value: index for index, values in enumerate(uses) for value in values}
        last_use |= dict.fromkeys(filter(None, (logits, self._given, self._shared)), len(uses))
        slots: dict[Value, int] = {self._given: 0} if self._given else {}
        sizes = [floats(value) for value in slots]
        free: set[int] = set()
        for index, values in enumerate(uses):
            for value in values:
                if value not in slots:
                    if not free:
                        free.add(len(sizes))
                        sizes.append(1)
                    slot = slots[value] = min(free, key=lambda each: abs(sizes[each] - floats(value)))
                    sizes[slot] = max(sizes[slot], floats(value))
                    free.remove(slot)
            free.update(slots[value] for value in values if last_use[value] == index)
        memory = [np.frombuffer(system.private_memory(4 * size, huge_pages=False), np.float32) for size in sizes]
        return {value: memory[slot][: floats(value)] for value, slot in slots.items()}

    def _record(self, name: str, *arguments: Any, out: Value) -> Value:
        self._calls.append((name, (*arguments, out)))
        return out

    def _place(self, x: Value, moves: Sequence[Move], width: int) -> Value:
        return self._record("place", x, [self._native.Move(*move) for move in moves], out=Value(width))

    def _angles_of(self, rotary: Rotary) -> Value:
        """Computed once in a step, for all the layers that share them."""
        if rotary not in self._angles:
            packed = self._native.Rotary(rotary.frequencies, rotary.scale, rotary.long_frequencies, rotary.short_length)
            self._angles[rotary] = self._record("angles", packed, out=Value(2 * len(rotary.frequencies)))
        return self._angles[rotary]

    def _projection(self, projection: Projection) -> Any:
        activation = projection.activation and self._native.Activation(
            self._native.Function[projection.activation.function], projection.activation.parameters
        )
        return self._native.Projection(projection.matrix, projection.gate, activation)

    def _norm(self, norm: Norm | None) -> Any:
        return norm and self._native.Norm(norm.weight, norm.bias, norm.epsilon, norm.centered)
