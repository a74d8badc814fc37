"""What a layer keeps in the KV cache, and how the layers share one pool of blocks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.backends.sparsity import Sparsity

_MOST_GROUPS = 8  # each is one more table for every sequence in every step
_MOST_PADDING = 1.25  # of a stage's cache, where its layers do not fill the groups evenly


def blocks_for(tokens: int, block_tokens: int) -> int:
    return -(-tokens // block_tokens)


class Reach(NamedTuple):
    """No token attends to any but the `first` tokens of its sequence, and the `last` up to itself."""

    first: int
    last: int

    def least_blocks(self, block_tokens: int) -> int:
        """With these, a sequence of any length can go on."""
        return blocks_for(self.first, block_tokens) + blocks_for(self.last, block_tokens) + 1

    def behind(self, position: int, block_tokens: int) -> range:
        """The blocks that no token from this position on needs."""
        return range(blocks_for(self.first, block_tokens), (position + 1 - self.last) // block_tokens)


@dataclass(frozen=True)
class CacheSpec:
    """Pages of keys and values. Layers with equal specs share block tables."""

    window: int | None = None  # None for every token, or how many a token sees, counting itself

    def reach(self, sparsity: Sparsity | None, context: int) -> Reach | None:
        """None if no block is ever left behind."""
        reaches = [Reach(0, self.window)] if self.window else []
        if sparsity and not sparsity.random_blocks:
            size = sparsity.block_size
            reaches.append(Reach(sparsity.global_blocks * size, sparsity.local_blocks * size))
        return min((each for each in reaches if sum(each) < context), key=sum, default=None)


@dataclass(frozen=True)
class CacheGroups:
    """The layers of a group share a block table, and all the tables draw on one pool of blocks.

    So that any block can serve any group, the groups are about equally large, and the n-th layers of all of them lie
    in one buffer. Five window layers to each full one make six groups. Short sequences then fill the pool as they would
    with one table, and long ones leave what is behind their windows to the others.
    """

    reaches: tuple[Reach | None, ...] = (None,)  # by group
    by_layer: Mapping[int, int] = field(default_factory=dict, hash=False)  # with one group it may be empty

    def __len__(self) -> int:
        return len(self.reaches)

    def group_of(self, layer: int) -> int:
        return self.by_layer.get(layer, 0)

    def buffers(self, layers: Iterable[int]) -> list[list[int]]:
        """Which of a stage's layers share each of its buffers."""
        buffers, placed = dict[int, list[int]](), Counter[int]()
        for layer in layers:
            buffers.setdefault(placed[self.group_of(layer)], []).append(layer)
            placed[self.group_of(layer)] += 1
        return list(buffers.values())

    def blocks_held(self, tokens: int, block_tokens: int) -> int:
        """By a sequence of that length, at the least."""
        whole = blocks_for(tokens, block_tokens)
        return sum(min(whole, reach.least_blocks(block_tokens)) if reach else whole for reach in self.reaches)


def group_layers(reaches: Mapping[int, Reach | None], stages: Sequence[range]) -> CacheGroups:
    """With the least padding, then the fewest groups. One table serves all the layers if more would not pay."""
    layers_by_reach = {reach: [layer for layer in reaches if reaches[layer] == reach] for reach in reaches.values()}
    by_stage = [own for stage in stages if (own := [layer for layer in stage if layer in reaches])]

    def of_size(size: int) -> CacheGroups:
        by_group, by_layer = list[Reach | None](), dict[int, int]()
        for reach, layers in layers_by_reach.items():
            count = -(-len(layers) // size)
            # In turns, so that a stage has about as many layers of each group.
            by_layer |= {layer: len(by_group) + index % count for index, layer in enumerate(layers)}
            by_group += [reach] * count
        return CacheGroups(tuple(by_group), by_layer)

    def padding(groups: CacheGroups) -> float:
        return max(len(groups.buffers(own)) * len(groups) / len(own) for own in by_stage)

    def pays(groups: CacheGroups) -> bool:
        long_sequence_share = padding(groups) * groups.reaches.count(None) / len(groups)
        return len(groups) <= _MOST_GROUPS and padding(groups) <= _MOST_PADDING and long_sequence_share < 1

    limited = [reach for reach in layers_by_reach if reach]
    widest = Reach(*map(max, zip(*limited, strict=True))) if limited and None not in layers_by_reach else None
    sizes = range(len(reaches), 0, -1) if len(layers_by_reach) > 1 else ()
    return min(filter(pays, map(of_size, sizes)), key=padding, default=CacheGroups((widest,)))
