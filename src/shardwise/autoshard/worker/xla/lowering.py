"""A traced graph as a JAX function for one device of the mesh."""

import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import lax
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from shardwise.autoshard.worker.xla import operations
from shardwise.autoshard.worker.xla.arrays import for_jax
from shardwise.autoshard.worker.xla.graphs import ALL_REDUCE, refusal
from shardwise.backends.xla.devices import RANKS
from shardwise.errors import InvalidArgument


class Bound(NamedTuple):
    """What torch demands of some indices. XLA would clamp them and go on."""

    least: int
    size: int

    def check(self, lowest: int, highest: int) -> None:
        if lowest < self.least or highest >= self.size:
            index = lowest if lowest < self.least else highest
            raise InvalidArgument(f"The id or index {index} is outside a table or an axis of {self.size} entries.")


class _NoZeros(Bound):
    """For whether each integer divisor is 0. XLA would give -1 as the quotient."""

    def check(self, lowest: int, highest: int) -> None:
        if highest:
            raise InvalidArgument("The module divides an integer by zero.")


class Lowering:
    def __init__(self, call: str, graph: GraphModule) -> None:
        self._call, self._graph = call, graph
        nodes = list(graph.graph.nodes)
        self._operands = [node for node in nodes if node.op == "placeholder"]
        self._results: list[Node] = list(nodes[-1].args[0])
        writes = [node for node in nodes if operations.name_of(node) == "copy_" and node.args[0] in self._operands]
        self.written = {self._operands.index(node.args[0]) for node in writes}  # tracing leaves these for last
        self._steps = [node for node in nodes if node.op in ("call_function", "get_attr") and node not in writes]
        self.bounds: list[Bound] = []
        if lacking := sorted({str(node.target) for node in self._steps if not self._can_run(node)}):
            raise refusal(call, f"it uses {', '.join(lacking)}, which programs do not support")

    def returns_parts(self, split: Collection[int]) -> bool:
        """Whether a result depends on one of these operands other than through a sum over the devices."""
        varying = {self._operands[index] for index in split}
        for node in self._steps:
            if node.target != ALL_REDUCE and varying.intersection(node.all_input_nodes):
                varying.add(node)
        return not varying.isdisjoint(self._results)

    def __call__(self, *operands: Any) -> tuple[list[Any], Any]:
        """The results, and the lowest and highest index for each of `bounds`: [1, bounds, 2]."""
        values: dict[Node, Any] = dict(zip(self._operands, operands, strict=True))
        self.bounds, extremes = [], []
        for node in self._steps:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            for indices, bound in _demands(node, args):
                if indices.size:
                    self.bounds.append(bound)
                    extremes.append(jnp.stack([indices.min(), indices.max()]))
            try:
                values[node] = self._step(node, args, kwargs)
            except Exception as error:
                raise refusal(self._call, f"JAX cannot do {node.target} as it is used here ({error})") from error
        return [values[node] for node in self._results], jnp.array(extremes, jnp.int64).reshape(1, len(extremes), 2)

    def _can_run(self, node: Node) -> bool:
        if node.op == "get_attr":
            return type(constant := self._constant(node)) is not FakeTensor and isinstance(constant, torch.Tensor)
        return node.target in (operator.getitem, ALL_REDUCE) or operations.is_supported(node)

    def _constant(self, node: Node) -> Any:
        return operator.attrgetter(str(node.target))(self._graph)

    def _step(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.op == "get_attr":
            return jnp.asarray(for_jax(self._constant(node)))
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target == ALL_REDUCE:
            return lax.psum(args[0].astype(jnp.promote_types(args[0].dtype, jnp.float32)), RANKS).astype(args[0].dtype)
        return operations.apply(node, args, kwargs)


def _demands(node: Node, args: Sequence[Any]) -> Iterator[tuple[Any, Bound]]:
    name = operations.name_of(node)
    if name in ("div", "fmod", "remainder") and node.meta["val"].numel() and not node.meta["val"].is_floating_point():
        if not isinstance(args[1], int) or not args[1]:
            yield jnp.equal(args[1], 0).astype(jnp.int32), _NoZeros(0, 1)
    elif name == "embedding":
        yield args[1], Bound(0, len(args[0]))
    elif name in ("gather", "index_select", "scatter", "scatter_add"):
        yield args[2], Bound(0, (args[0].shape or (1,))[args[1]])
    elif name in ("index", "index_put"):
        for indices, size in zip(args[1], args[0].shape, strict=False):
            if indices is not None and not operations.is_mask(indices):
                yield indices, Bound(-size, size)
