"""Recording each tensor's shape, and which of its rows or columns each rank holds."""

from collections import defaultdict
from collections.abc import Sequence

from shardwise.models.weight_specs import LinearSpec, NormSpec
from shardwise.quantization.codes import BLOCK
from shardwise.sharding.ranges import Dealer, Ranges, scaled
from shardwise.sharding.tensor_plan import TensorPlan


def indices_of(runs: Sequence[range], size: int = 1) -> tuple[Ranges, ...]:
    """By rank, those that its run of units covers, where a unit has `size` of them."""
    return tuple((scaled(run, size),) for run in runs)


class Splitter:
    """Shapes are [outputs, inputs], however a weight is stored."""

    def __init__(self, hidden: int, shares: Sequence[float], aligned_from: float, whole_experts: bool) -> None:
        self.hidden, self.ranks, self.whole_experts = hidden, len(shares), whole_experts
        self.tensors: dict[str, TensorPlan] = {}
        self._aligned_from = aligned_from
        self._dealers: dict[str, Dealer] = defaultdict(lambda: Dealer(shares))

    def deal(self, unit: str, count: int) -> list[range]:
        """A run for each rank, which may be empty. From layer to layer, ranks take turns at a unit's leftovers."""
        return self._dealers[unit].deal(count)

    def deal_inner(self, width: int, unit: str = "inner") -> list[range]:
        """The inner units of a feed-forward, in whole quantization blocks where the plan asks for those."""
        units, step = range(width), BLOCK if width >= self._aligned_from else 1
        return [units[run.start * step : run.stop * step] for run in self.deal(unit, len(units[::step]))]

    def split_outputs(self, linear: LinearSpec, shape: tuple[int, int], ranges: tuple[Ranges, ...]) -> None:
        """Column-parallel."""
        self._split_weight(linear, shape, 0, ranges)
        if linear.bias:
            self.tensors[linear.bias] = TensorPlan(shape[:1], {0: ranges})

    def split_inputs(self, linear: LinearSpec, shape: tuple[int, int], ranges: tuple[Ranges, ...]) -> None:
        """Row-parallel. The ranks' results are summed, so only one holds the bias."""
        self._split_weight(linear, shape, 1, ranges)
        if linear.bias:
            adder = next(rank for rank, runs in enumerate(ranges) if any(runs))
            held = tuple((range(shape[0]),) * (rank == adder) for rank in range(self.ranks))
            self.tensors[linear.bias] = TensorPlan(shape[:1], {0: held})

    def split_vector(self, name: str | None, size: int | tuple[int, ...], ranges: tuple[Ranges, ...]) -> None:
        """Or a convolution's weight, by the first of its three axes."""
        if name:
            self.tensors[name] = TensorPlan((size,) if isinstance(size, int) else size, {0: ranges})

    def replicate(self, name: str | None, *shape: int) -> None:
        if name:
            self.tensors[name] = TensorPlan(shape)

    def replicate_norms(self, width: int, *norms: NormSpec | None) -> None:
        for norm in filter(None, norms):
            self.replicate(norm.weight, width)
            self.replicate(norm.bias, width)

    def _split_weight(self, linear: LinearSpec, shape: tuple[int, int], axis: int, ranges: tuple[Ranges, ...]) -> None:
        if linear.transposed:
            shape, axis = shape[::-1], 1 - axis
        self.tensors[linear.weight] = TensorPlan(shape, {axis: ranges})
