"""Making a module whose weights are sharded compute the whole result: its attributes and its collectives."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn import functional

from shardwise.global_tensor.slicing import count_holders, indices_of, take, widen
from shardwise.nn.intercept import Intercept, look_up_own, statistics_by
from shardwise.nn.multihead_attention import AttentionShard, is_torchs_attention
from shardwise.nn.watch import as_whole
from shardwise.sharding.ranges import Ranges
from shardwise.sharding.regions import Region, Split, Weight, extent, join, owner_of


class Reduce(Protocol):
    def __call__(self, partial: Tensor, site: str, is_statistic: bool = False, /) -> Tensor:
        """The sum over the ranks. It may consume `partial`. The other arguments serve the numerical check."""


Defer = Callable[[Tensor, Split], Tensor | None]  # may give a stand-in for a head's gathered output


class ConfigView:
    """One module's view of a shared config. What is set on it concerns that module alone."""

    def __init__(self, config: Any, on_read: Callable[[str], None] | None = None) -> None:
        self._viewed, self._on_read = config, on_read

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_viewed":
            raise AttributeError(name)
        if self._on_read:
            self._on_read(name)
        return getattr(self._viewed, name)


def unviewed(value: Any) -> Any:
    """The shared config behind a view. Anything else is returned as it is."""
    return value._viewed if isinstance(value, ConfigView) else value


def wire(
    modules: Mapping[str, nn.Module],
    region: Region,
    weights: Mapping[str, Weight],
    rank: int,
    reduce: Reduce,
    defer: Defer | None = None,
) -> None:
    for path, values in region.attributes.items():
        _set_attribute(modules, path, values[rank])
    for site, by_rank in region.norms.items():
        _share_statistics(modules[site], site, by_rank, rank, region.full_width, reduce)
    for name, split in region.styled("column", "row", "gathered", "embedding").items():
        site = owner_of(name)
        hooks = _ShardHooks(site, split, rank, weights[name].shape[split.axis], reduce)
        if split.style == "embedding":
            Intercept({functional.embedding: hooks.look_up}).around(modules[site])
        elif split.style == "gathered":
            modules[site].register_forward_hook(partial(hooks.gather, defer), prepend=True)
        elif split.style == "row":
            modules[site].register_forward_hook(hooks.add_up, prepend=True)
            if (attention := attention_of(modules, region)) is not None:
                hooks.split_attention(attention, modules[attention])
            if region.full_width:
                modules[site].register_forward_pre_hook(hooks.narrow)
        elif region.full_width:
            modules[site].register_forward_hook(hooks.widen, prepend=True)


def attention_of(modules: Mapping[str, nn.Module], region: Region) -> str | None:
    """The path of the `nn.MultiheadAttention` that the region splits by heads, if it does."""
    for path in set(map(owner_of, region.styled("column"))):
        if is_torchs_attention(modules[path]) and region.styled("row").keys() == {join(path, "out_proj.weight")}:
            return path
    return None


class _ShardHooks:
    """The hooks for one rank's shard of a matrix."""

    def __init__(self, site: str, split: Split, rank: int, size: int, reduce: Reduce) -> None:
        self._site, self._ranges, self._size, self._reduce = site, split.ranges[rank], size, reduce
        self._split = split
        self._repeats = self._ranges in split.ranges[:rank]  # with more ranks than heads, some add nothing

    def widen(self, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        return widen(output, -1, self._ranges, self._size)

    def narrow(self, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args[0].shape[-1] != self._size:
            raise ValueError(f"{self._site} takes {self._size} channels, not {args[0].shape[-1]}")
        return take(args[0], -1, self._ranges), *args[1:]

    def add_up(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return self.add_up(module, args, output[0]), *output[1:]
        return as_whole(self._reduce(output * 0 if self._repeats else output, self._site))

    def split_attention(self, path: str, module: Any) -> None:
        """Like torch's, its forward does not call `out_proj`, so it has to add up by itself."""

        def add_weights(own: Tensor) -> Tensor:
            return as_whole(self._reduce(own * 0 if self._repeats else own, path, True))

        heads = tuple(range(run.start // module.head_dim, run.stop // module.head_dim) for run in self._ranges)
        module.forward = AttentionShard(module, heads, partial(self.add_up, module, ()), add_weights).forward

    def gather(self, defer: Defer | None, module: nn.Module, args: Any, output: Tensor) -> Any:
        if defer and (deferred := defer(output, self._split)) is not None:
            return as_whole(deferred)
        return self.add_up(module, args, self.widen(module, args, output))

    def look_up(self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
        [rows] = self._ranges
        vectors = look_up_own(input, weight, rows, self._size, padding_idx, **options)
        return as_whole(self._reduce(vectors * 0 if self._repeats else vectors, self._site))


def _set_attribute(modules: Mapping[str, nn.Module], path: str, value: int) -> None:
    owner, _, name = path.rpartition(".")
    if owner in modules:
        setattr(modules[owner], name, value)
        return
    module: Any = modules[owner_of(owner)]
    if not isinstance(module.config, ConfigView):
        module.config = ConfigView(module.config)
    setattr(module.config, name, value)


def _share_statistics(
    norm: nn.Module, site: str, by_rank: tuple[Ranges, ...], rank: int, full_width: bool, reduce: Reduce
) -> None:
    size, own = extent(by_rank), by_rank[rank]
    shares = 1 / (count_holders(by_rank, size)[indices_of(own)].double() * size)  # a shared channel counts once

    def mean(x: Tensor) -> Tensor:
        exact = take(x, -1, own) if full_width else x
        exact = exact.float() if x.itemsize < 4 else exact
        return as_whole(reduce((exact @ shares.to(exact)).unsqueeze(-1), site, True)).to(x.dtype)

    statistics_by(mean).around(norm)
