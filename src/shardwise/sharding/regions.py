"""The parts of a module's plan. docs/reference/plans.md describes them for users."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from shardwise.sharding.ranges import Ranges, total_length

Style = Literal["column", "row", "sliced", "once", "embedding", "gathered"]
_BLOCK = 32  # inputs that share a scale


@dataclass(frozen=True)
class Quantization:
    """Of a matrix, or of a stack of them."""

    kind: str
    block_bytes: int  # with its scale
    is_transposed: bool = False  # its last axes are [inputs, outputs]


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer of the whole module."""

    shape: tuple[int, ...]
    item_bytes: int
    counted: bool  # whether sharded_fraction concerns it
    tied_to: str | None = None
    quantization: Quantization | None = None

    @property
    def bytes(self) -> int:
        return self.bytes_of([(range(size),) for size in self.shape])

    def bytes_of(self, selection: Sequence[Ranges]) -> int:
        if self.quantization is None:
            return math.prod(map(total_length, selection)) * self.item_bytes
        others = list(selection)
        inputs = others.pop(-2 if self.quantization.is_transposed else -1)
        blocks = set().union(*(range(run.start // _BLOCK, run[-1] // _BLOCK + 1) for run in inputs if run))
        return math.prod(map(total_length, others)) * len(blocks) * self.quantization.block_bytes


@dataclass(frozen=True)
class Split:
    style: Style
    axis: int = 0
    ranges: tuple[Ranges, ...] = ()  # by rank; none for "once"


@dataclass(frozen=True)
class Region:
    """Weights that are split together, and work only together."""

    weights: dict[str, Split]
    attributes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # dotted path -> value by rank
    norms: dict[str, tuple[Ranges, ...]] = field(default_factory=dict)  # module -> its channels by rank
    full_width: bool = False  # activations keep their whole width, with zeros for other ranks' channels

    def styled(self, *styles: Style) -> dict[str, Split]:
        return {name: split for name, split in self.weights.items() if split.style in styles}

    @property
    def split_outputs(self) -> set[str]:
        """The modules that return a rank's own channels. Experts and torch's attention also hold the row, and don't."""
        around_rows = {path for name in self.styled("row") for path in ("", *paths_above(name))}
        return set(map(owner_of, self.styled("column"))) - around_rows

    @property
    def split_inputs(self) -> set[str]:
        """The modules that take a rank's own channels."""
        return set(map(owner_of, self.styled("row"))) - set(map(owner_of, self.styled("column")))

    def on_one_rank(self, weights: Mapping[str, Weight]) -> "Region":
        whole = {
            name: replace(split, ranges=((range(weights[name].shape[split.axis]),),)) if split.ranges else split
            for name, split in self.weights.items()
        }
        return Region(whole, norms={name: ((range(extent(ranges)),),) for name, ranges in self.norms.items()})


def extent(by_rank: tuple[Ranges, ...]) -> int:
    return max((run.stop for ranges in by_rank for run in ranges), default=0)


def owner_of(name: str) -> str:
    """The module that a dotted name belongs to."""
    return name.rpartition(".")[0]


def paths_above(name: str) -> Iterator[str]:
    """The modules that hold a dotted name, from its owner outward, but for the root."""
    while name := owner_of(name):
        yield name


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def pattern_of(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
