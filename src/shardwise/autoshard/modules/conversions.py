"""Running transformers' own renamings and conversions of a checkpoint, without reading it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from shardwise.errors import ShardwiseError, explained
from shardwise.global_tensor.slicing import select
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.sharding.ranges import Ranges, consecutive
from shardwise.tensors.dtypes import Array
from shardwise.tensors.sources import ListedTensor, TensorSource, same_values, whole
from shardwise.tensors.torch_arrays import to_array, to_tensor
from shardwise.tensors.views import Joined, Squeezed, Transposed, Window, WithNewAxis

LACKING_STEP = (AttributeError, TypeError, NotImplementedError)  # what a step raises that Lazy lacks


def convert_catalog(model: Any, catalog: dict[str, ListedTensor]) -> tuple[dict[str, TensorSource], list[str]]:
    """Sources under the names of the model's state_dict, and the stored names that have no place there."""
    plain, conversions, unused = sort_catalog(model, catalog)
    sources: dict[str, TensorSource] = dict(plain)
    for name, conversion in conversions.items():
        with explained(f"The checkpoint's tensors for {name} don't fit together"):
            sources |= conversion.sources()
    return sources, unused


def sort_catalog(
    model: Any, catalog: dict[str, ListedTensor]
) -> tuple[dict[str, ListedTensor], dict[str, "_Conversion"], list[str]]:
    """Into the tensors that are at most renamed, those that are converted, and the unused ones."""
    state, mapping = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    plain: dict[str, ListedTensor] = {}
    conversions: dict[str, _Conversion] = {}
    unused = []
    for key in sorted(catalog, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        is_saved_unconverted = pattern is not None and _is_as_in_module(catalog[key])
        if key in state and (name not in state or is_saved_unconverted):
            name, pattern = key, None
        if name not in state:
            unused.append(key)
        elif pattern is not None:
            conversions.setdefault(name, _Conversion(by_pattern[pattern], name, model)).inputs.append(
                (key, pattern, catalog[key])
            )
        elif not same_values(plain.setdefault(name, catalog[key]), catalog[key]):
            raise ShardwiseError(f"{catalog[key].path} holds {name} twice, under two spellings. Remove one.")
    return plain, conversions, unused


def _is_as_in_module(stored: ListedTensor) -> bool:
    return (
        stored.is_transposed is not None if isinstance(stored, QuantizedStack) else isinstance(stored, QuantizedTensor)
    )


@dataclass
class _Conversion:
    converter: Any
    name: str
    model: Any
    inputs: list[tuple[str, str, ListedTensor]] = field(default_factory=list)  # key, pattern, tensor

    def run(self, open_tensor: Callable[[ListedTensor], Any]) -> dict[str, Any]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, stored in self.inputs:
            converter.add_tensor(self.name, key, pattern, open_tensor(stored))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def sources(self) -> dict[str, TensorSource]:
        try:
            return {name: lazy.source for name, lazy in self.run(Lazy).items()}
        except LACKING_STEP:
            shapes = self.run(lambda stored: torch.empty(stored.shape, device="meta"))
            return {name: _ConvertedWhole(self, name, tuple(each.shape)) for name, each in shapes.items()}


@dataclass(frozen=True)
class _ConvertedWhole:
    conversion: _Conversion
    name: str
    shape: tuple[int, ...]

    @cached_property
    def _tensor(self) -> Any:
        return self.conversion.run(lambda stored: to_tensor(stored.read(whole(stored.shape))))[self.name]

    def read(self, selection: Sequence[Ranges]) -> Array:
        return to_array(select(self._tensor, selection))


class Lazy:
    """Stands for a tensor in the commonest conversions."""

    def __init__(self, source: TensorSource) -> None:
        self.source, self.shape = source, torch.Size(source.shape)

    def contiguous(self) -> "Lazy":
        return self

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def squeeze(self, dim: int) -> "Lazy":
        return Lazy(Squeezed(self.source, dim % len(self.shape))) if self.shape[dim] == 1 else self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        steps: dict[Any, Callable[..., Any]] = {torch.cat: _cat, torch.stack: _stack, torch.transpose: _transpose}
        steps |= {torch.split: _split, torch.chunk: _chunk}
        return steps[func](*args, **kwargs or {}) if func in steps else NotImplemented


def _cat(parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    return Lazy(Joined(tuple(part.source for part in parts), dim % len(parts[0].shape)))


def _stack(parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    return _cat([Lazy(WithNewAxis(part.source, dim % (len(part.shape) + 1))) for part in parts], dim)


def _split(lazy: Lazy, sizes: Sequence[int], dim: int = 0) -> list[Lazy]:
    if sum(sizes) != lazy.shape[dim]:
        raise ValueError(f"a tensor of the shape {list(lazy.shape)} cannot be cut into {list(sizes)}")
    return [Lazy(Window(lazy.source, dim % len(lazy.shape), part)) for part in consecutive(sizes)]


def _chunk(lazy: Lazy, chunks: int, dim: int = 0) -> list[Lazy]:
    return _split(lazy, [each.shape[dim] for each in torch.empty(lazy.shape, device="meta").chunk(chunks, dim)], dim)


def _transpose(lazy: Lazy, dim0: int, dim1: int) -> Lazy:
    return Lazy(Transposed(lazy.source, dim0 % len(lazy.shape), dim1 % len(lazy.shape)))
