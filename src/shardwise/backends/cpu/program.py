"""Lowers the decoder's graph to a native program over a few reused buffers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise import native, system
from shardwise.backends.cpu.latent import LatentLowering
from shardwise.backends.cpu.value import Value
from shardwise.backends.cpu.weight_layout import PANEL, padded
from shardwise.backends.graph import Graph, Node
from shardwise.backends.head_shares import Move, contributed, share_of, wanted, whole_width
from shardwise.backends.interface import (
    Activation,
    AdaptedMatrix,
    Attention,
    Capacity,
    Convolution,
    GroupNorm,
    Matrix,
    Norm,
    Projection,
    Recurrence,
    Rotary,
    Routing,
    State,
    base_of,
    inner_width,
)
from shardwise.tensors.dtypes import Array


class Lowering:
    def __init__(self, graph: Graph, capacity: Capacity) -> None:
        self._native, self._capacity = native.module(), capacity
        self._calls: list[tuple[str, tuple[Any, ...]]] = []
        self._angles: dict[Rotary, Value] = {}
        self._latent = LatentLowering(capacity.spread, self._call, self._angles_of)
        self.capture_widths: list[int] = []
        self.given: Value | None = None
        self.shared: Value | None = None
        values: list[Value] = []
        for node in _with_linears_fused(graph):
            values.append(self._lower(node, *(values[index] for index in node.inputs)))
        self.logits = values[graph.logits]
        self._buffers = self._assign_buffers()  # the program holds bare pointers into these

    def _lower(self, node: Node, *inputs: Value) -> Value:
        arguments, out = node.arguments, Value(node.width, node.outputs_only)
        match node.op:
            case "fused":
                return out
            case "linears":
                arguments = ([self._projection(each) for each in arguments],)
            case "embed" if isinstance(table := arguments[0], AdaptedMatrix):
                return self._call("embed_adapted", table.base, self._changes(table), *arguments[1:], out=out)
            case "given":
                self.given = self.given or out
                return self.given
            case "share":
                [self.shared] = inputs
                return self.shared
            case "capture":
                self.capture_widths.append(node.width)
                return self._call("capture", out=inputs[0])
            case "reduce":
                return self._reduce(*inputs)
            case "attend":
                return self._attend(inputs[0], *arguments)
            case "attend_latent":
                return self._latent.attend(arguments[0], *inputs)
            case "select":
                return self._latent.select(arguments[0], *inputs)
            case "columns":
                return self._call("place", *inputs, [self._native.Move(arguments[0].start, 0, node.width)], out=out)
            case "group_norm":
                return self._group_norm(inputs[0], arguments[0], out)
            case "multiply":
                arguments = (self._activation(arguments[0] or Activation("linear")),)
            case "recur":
                arguments = (self._recurrence(*arguments), Value(2 * arguments[0].heads))
            case "linear":
                arguments = (self._projection(*arguments),)
            case "convolve":
                arguments = (self._filters(*arguments), self._state(arguments[0].state))
            case "norm":
                arguments = (_norm(*arguments),)
            case "experts":
                experts, routing = arguments
                assert not any(isinstance(each.matrix, AdaptedMatrix) for e in experts for each in (e.up, e.down))
                packed = [self._native.Expert(self._projection(e.up), self._projection(e.down)) for e in experts]
                inner = Value(routing.chosen * padded(inner_width(experts)), node.outputs_only)
                arguments = (packed, self._routing(routing), inner)
        return self._call(node.op, *inputs, *arguments, out=out)

    def _attend(self, qkv: Value, attention: Attention) -> Value:
        packed = native_attention(attention)
        heads, angles = attention.group_starts[-1], self._angles_of(attention.rotary)
        out, share = Value(heads * attention.head_dim, qkv.outputs_only), share_of(attention, self._capacity.spread)
        if share is None:
            return self._call("attend", qkv, angles, packed, out=out)
        whole = self._reduce(self._place(qkv, contributed(attention, share), whole_width(attention)))
        log_masses, own = Value(self._capacity.spread * heads, qkv.outputs_only), wanted(attention, share)
        self._call("attend_kept", whole, angles, packed, share.rank, log_masses, out=out)
        self._call("weigh_kept", self._reduce(log_masses), share.rank, attention.sinks, out=out)
        return self._place(self._reduce(out), [own], own.width)

    def _group_norm(self, x: Value, norm: GroupNorm, out: Value) -> Value:
        groups = [(own.start, own.stop, counted.start, counted.stop, size) for own, counted, size in norm.groups]
        packed, sums = self._native.GroupNorm(groups, norm.weight, norm.epsilon), Value(len(groups), x.outputs_only)
        if not norm.is_split:
            return self._call("group_norm", x, packed, out=out)
        self._call("group_squares", x, packed, out=sums)
        return self._call("split_group_norm", x, self._reduce(sums), packed, out=out)

    def _reduce(self, partial: Value) -> Value:
        return self._call("reduce", out=partial)

    def emit(self, program: Any) -> None:
        """Adds the calls to `program`, which works for as long as this object lives."""
        rows = {
            value: self._native.Rows(data, value.width, value.outputs_only) for value, data in self._buffers.items()
        }
        for name, arguments in self._calls:
            getattr(program, name)(*(rows[each] if isinstance(each, Value) else each for each in arguments))

    def rows_of(self, value: Value) -> Array:
        """[rows, width]: where a step's arrays enter or leave the program."""
        return self._buffers[value].reshape(value.rows(self._capacity), padded(value.width))[:, : value.width]

    def _assign_buffers(self) -> dict[Value, Array]:
        """A buffer is free again after the last call that uses its value, unless it is a port."""

        def floats(value: Value) -> int:
            return padded(value.width) * value.rows(self._capacity)

        uses = [[each for each in arguments if isinstance(each, Value)] for _, arguments in self._calls]
        last_use = {value: index for index, values in enumerate(uses) for value in values}
        last_use |= dict.fromkeys(filter(None, (self.logits, self.given, self.shared)), len(uses))
        slots: dict[Value, int] = {self.given: 0} if self.given else {}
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

    def _call(self, name: str, *arguments: Any, out: Value) -> Value:
        self._calls.append((name, (*arguments, out)))
        return out

    def _place(self, x: Value, moves: Sequence[Move], width: int) -> Value:
        return self._call("place", x, [self._native.Move(*move) for move in moves], out=Value(width, x.outputs_only))

    def _angles_of(self, rotary: Rotary) -> Value:
        """Computed once in a step, for all the layers that share them."""
        if rotary not in self._angles:
            packed = self._native.Rotary(
                rotary.frequencies, rotary.scale, rotary.long_frequencies, rotary.short_length, rotary.axes
            )
            self._angles[rotary] = self._call("angles", packed, out=Value(2 * len(rotary.frequencies)))
        return self._angles[rotary]

    def _projection(self, projection: Projection) -> Any:
        matrices, activation = (projection.matrix, projection.gate), self._activation(projection.activation)
        return self._native.Projection(*map(base_of, matrices), activation, *map(self._changes, matrices))

    def _changes(self, matrix: Matrix | None) -> list[Any]:
        return [
            self._native.MatrixChange([self._native.LowRank(*term) for term in terms], factors, bias)
            for terms, factors, bias in (matrix.changes if isinstance(matrix, AdaptedMatrix) else ())
        ]

    def _routing(self, routing: Routing) -> Any:
        return self._native.Routing(
            routing.chosen,
            routing.scores == "sigmoid",
            routing.renormalize,
            routing.epsilon,
            routing.scale,
            routing.groups,
            routing.chosen_groups,
            routing.weighs_inputs,
            *([] if each is None else each.tolist() for each in (routing.correction_bias, routing.expert_scales)),
        )

    def _activation(self, activation: Activation | None) -> Any:
        return activation and self._native.Activation(self._native.Function[activation.function], activation.parameters)

    def _filters(self, convolution: Convolution) -> Any:
        activation = self._activation(convolution.activation or Activation("linear"))
        return self._native.Filters(convolution.weight, convolution.bias, activation)

    def _state(self, state: State) -> Any:
        return self._native.State(state.memory)

    def _recurrence(self, layer: Recurrence) -> Any:
        vectors = layer.rates.tolist(), layer.step_biases.tolist(), () if layer.skips is None else layer.skips.tolist()
        sizes = layer.group_starts, layer.key_dim, layer.value_dim
        return self._native.Recurrence(self._state(layer.state), *sizes, layer.delta_rule, *vectors, *layer.step_limits)


def _with_linears_fused(graph: Graph) -> list[Node]:
    """Linears of one input that are only joined, such as a q, k and v of unlike formats, write into the joined rows."""
    nodes, uses = list(graph.nodes), Counter([graph.logits, *(each for node in graph.nodes for each in node.inputs)])
    for index, node in enumerate(graph.nodes):
        # With nothing between the three, the input cannot have been changed in place.
        if node.op != "join" or node.inputs != (index - 2, index - 1) or any(uses[each] > 1 for each in node.inputs):
            continue
        a, b = (nodes[each] for each in node.inputs)
        if {a.op, b.op} - {"linear", "linears"} or a.inputs != b.inputs or a.width % PANEL:
            continue
        if all(each.gate is None for each in a.arguments + b.arguments):
            nodes[index] = node._replace(op="linears", inputs=a.inputs, arguments=a.arguments + b.arguments)
            for each in node.inputs:
                nodes[each] = nodes[each]._replace(op="fused", inputs=())
    return nodes


def native_attention(attention: Attention) -> Any:
    module = native.module()
    return module.Attention(
        attention.cache.memory,
        module.DType[attention.cache.dtype],
        attention.cache.block_bytes,
        attention.table,
        attention.head_dim,
        attention.group_starts,
        attention.slopes,
        attention.scale,
        attention.soft_cap or 0,
        module.Window(attention.window or 0, attention.is_window_aligned, attention.two_way),
        attention.rotary.interleaved,
        _norm(attention.query_norm),
        _norm(attention.key_norm),
        _norm(attention.value_norm),
        attention.query_scaling and module.QueryScaling(*attention.query_scaling),
        attention.sinks,
        attention.stores,
    )


def _norm(norm: Norm | None) -> Any:
    return norm and native.module().Norm(norm.weight, norm.bias, norm.epsilon, norm.centered)
