"""Which trials a model needs: one for each of its operations that differs from the others in more than its values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardwise.backends.cuda.matrices import CudaMatrix
from shardwise.backends.cuda.self_check import trials
from shardwise.backends.cuda.self_check.recording_backend import RecordingBackend
from shardwise.backends.graph import Graph, Node
from shardwise.backends.interface import AdaptedMatrix, Attention, Forward, Mlp, Projection, base_of
from shardwise.backends.kv_cache import KVCache
from shardwise.backends.state_cache import StateCache
from shardwise.backends.worker import MatrixUse


class Case(NamedTuple):
    build: Callable[..., trials.Trial]  # from a side and the arguments
    arguments: tuple[Any, ...]


class _Graph(Graph):
    """It also notes the products that may share a launch, which is a kernel of its own."""

    def __init__(self, forward: Forward) -> None:
        self.side_by_side: list[tuple[Projection, ...]] = []
        super().__init__(forward)

    def linears(self, x: int, projections: Sequence[Projection]) -> int:
        if len(projections) > 1 and any(each.matrix.outputs for each in projections):
            self.side_by_side.append(tuple(map(_unadapted, projections)))
        return super().linears(x, projections)


def cases_of_decoder(forward: Forward) -> Iterator[Case]:
    graph = _Graph(forward)
    nodes = graph.nodes
    for node in (each for each in nodes if each.width):
        if case := _case_of(node, nodes):
            yield case
        yield from _adapted_cases(node)
    yield from (Case(trials.linears, (each,)) for each in graph.side_by_side)


def cases_of_matrices(uses: Iterable[MatrixUse]) -> Iterator[Case]:
    for kind, matrices, has_bias in (use for use in uses if use.matrices):
        if not matrices[0].outputs * matrices[0].inputs:
            continue
        if kind == "stack":
            yield Case(trials.module_experts, (matrices,))
        elif kind == "table":
            yield Case(trials.module_embedding, (matrices[0],))
        else:
            yield Case(trials.module_product, (matrices[0], has_bias))


def cases_of_attention(layers: Iterable[Attention]) -> Iterator[Case]:
    for layer in layers:
        width = (layer.group_starts[-1] + 2 * layer.new_kv_heads) * layer.head_dim
        yield Case(trials.attention, (replace(layer, table=0), width))


def distinct(cases: Iterable[Case], backend: RecordingBackend) -> dict[object, Case]:
    """By signatures that are the same in any process."""
    found: dict[object, Case] = {}
    for case in cases:
        found.setdefault((case.build.__name__, _signature(case.arguments, backend)), case)
    return found


def _case_of(node: Node, nodes: Sequence[Node]) -> Case | None:
    """None for an operation with no kernel of its own."""
    inputs = [nodes[each] for each in node.inputs]
    widths, in_float32 = tuple(each.width for each in inputs), tuple(_is_float32(each, nodes) for each in inputs)
    match node.op, node.arguments:
        case "embed", (table, *_):
            return Case(trials.embedding, (base_of(table),))
        case "linear", (projection,):
            return Case(trials.linear, (_unadapted(projection), in_float32[0]))
        case "experts", (mlps, routing):
            return Case(trials.experts, (mlps, routing, in_float32[1]))
        case "attend", (layer,) if layer.stores:  # otherwise it is like the layer whose cache it reads
            return Case(trials.attention, (replace(layer, table=0), *widths))
        case "attend_latent", (layer,):
            indexer = replace(inputs[3].arguments[0], table=0) if inputs[3:] and inputs[3].op == "select" else None
            indexed = tuple(nodes[each].width for each in inputs[3].inputs) if indexer else ()
            return Case(trials.latent_attention, (replace(layer, table=0), widths[:3], indexer, indexed))
        case "convolve", (layer,):
            return Case(trials.convolution, (layer, *widths))
        case "recur", (layer,):
            return Case(trials.recurrence, (layer, widths, in_float32[1]))
        case "norm", (layer,):
            of_sum = inputs[0].op == "add"
            first = nodes[inputs[0].inputs[0]] if of_sum else inputs[0]
            return Case(trials.norm, (layer, node.width, _is_float32(first, nodes), of_sum))
        case "group_norm", (layer,):
            return Case(trials.group_norm, (layer, node.width, *in_float32))
        case "multiply", (activation,):
            return Case(trials.gating, (activation, widths, in_float32))
    return None


def _adapted_cases(node: Node) -> list[Case]:
    if node.op == "embed" and isinstance(table := node.arguments[0], AdaptedMatrix) and table.outputs:
        return [Case(trials.adapted_embedding, (table,))]
    matrices = (node.arguments[0].matrix, node.arguments[0].gate) if node.op == "linear" else ()
    return [Case(trials.adapted_linear, (each,)) for each in matrices if isinstance(each, AdaptedMatrix)]


def _is_float32(node: Node, nodes: Sequence[Node]) -> bool:
    """Whatever the model's dtype. Triton compiles a kernel for each dtype of its inputs."""
    if node.op in ("columns", "keep_outputs", "multiply", "group_norm"):
        return _is_float32(nodes[node.inputs[0]], nodes)
    return node.op in ("add", "scale", "given") or (node.op == "linear" and node.arguments[0].gives_float32)


def _unadapted(projection: Projection) -> Projection:
    return replace(projection, matrix=base_of(projection.matrix), gate=base_of(projection.gate))


def _signature(part: Any, backend: RecordingBackend) -> object:
    """It keeps sizes and switches. Of a number that is no integer, it keeps only whether that is zero."""
    if isinstance(part, CudaMatrix):
        return backend.kind_of(part)
    if isinstance(part, Mlp):  # a model has thousands
        return tuple(each and backend.kind_of(each) for each in (part.up.matrix, part.up.gate, part.down.matrix))
    if isinstance(part, KVCache):
        return part.kv_heads, part.head_dim, part.dtype, part.vector_count
    if isinstance(part, StateCache | np.ndarray):
        return part.shape
    if is_dataclass(part):
        return tuple(_signature(getattr(part, each.name), backend) for each in fields(part))
    if isinstance(part, tuple | list):
        signatures = tuple(_signature(each, backend) for each in part)
        if part and isinstance(part[0], Mlp):
            return len(part), _signature(part[0].up.activation, backend), *dict.fromkeys(signatures)
        return signatures
    return bool(part) if isinstance(part, float | np.floating) else part
