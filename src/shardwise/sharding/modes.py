"""How the ranks that split a layer are arranged. The four modes are four shapes of one grid."""

from collections.abc import Callable
from itertools import count, takewhile
from typing import NamedTuple

from shardwise.errors import InvalidArgument, check_choice, check_integer


class GridShape(NamedTuple):
    """In the order of the ranks' numbers, so neighbours differ in their heads. All but `heads` divide the batch."""

    heads: int  # the plan's ranks
    inputs: int = 1  # each multiplies a part of a matrix's other axis
    weights: int = 1  # each keeps a part of that part, and they gather it for a product
    depth: int = 1  # copies of the weights

    @property
    def rows(self) -> int:
        """A batch must be a multiple of this."""
        return self.inputs * self.weights * self.depth

    @property
    def ranks(self) -> int:
        return self.heads * self.rows


_MODES: dict[str, Callable[[int, int], GridShape]] = {
    "1d": lambda side, _: GridShape(side),
    "2d": lambda side, _: GridShape(side, weights=side),
    "2.5d": lambda side, depth: GridShape(side, weights=side, depth=depth),
    "3d": lambda side, _: GridShape(side, side, side),
}


def grid_shape(tp: int, mode: str, depth: int | None) -> GridShape:
    check_choice("mode", mode, _MODES)
    if depth is not None and mode != "2.5d":
        raise InvalidArgument(f'depth is {depth!r}, but only mode="2.5d" has one. Leave it out.')
    depth = check_integer("depth", 2 if depth is None else depth, 1)
    if mode == "1d":
        return GridShape(tp)
    for sides in takewhile(lambda each: each.ranks <= tp, (_MODES[mode](side, depth) for side in count(2))):
        if sides.ranks == tp:
            return sides
    fitting = ", ".join(str(_MODES[mode](side, depth).ranks) for side in range(2, 6))
    with_depth = f" with depth={depth}" * (mode == "2.5d")
    raise InvalidArgument(f'tp is {tp}, but mode="{mode}"{with_depth} takes {fitting}, ... ranks. "1d" takes any.')


def check_rows(name: str, rows: int, multiple: int, mode: str, replicas: int = 1) -> None:
    if rows % multiple or rows < multiple * replicas:
        fitting = ", ".join(str(multiple * times) for times in range(replicas, replicas + 4))
        raise InvalidArgument(
            f'{name} has {rows} rows, but mode="{mode}" divides them among {multiple} groups of ranks'
            f"{f' in each of {replicas} replicas' * (replicas > 1)}. Give {fitting}, ... rows: drop a short last "
            "batch, or fill it with rows whose labels are -100."
        )
