"""Taking the tensors of a quantized module out of a catalog, checked against each other and the settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.quantization.views import RepeatedRows
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import MODEL_DTYPES, Array
from shardwise.tensors.sources import Catalog, ListedTensor, TensorSource, whole
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.views import ListedView, WithNewAxis

Settings = Mapping[str, Any]


class Reader(NamedTuple):
    """Of the checkpoints that have one quantization_config."""

    assemble: Callable[[Catalog], Catalog] = dict  # replaces each matrix's parts by a GroupedTensor
    kinds: Collection[str] = ()  # the formats that the settings promise; none where only the tensors can tell


def check_setting(method: str, name: str, value: Any, supported: Collection[Any] = ()) -> None:
    """With no `supported` values, the setting must be off."""
    is_supported = any(type(value) is type(each) and value == each for each in supported) if supported else not value
    if not is_supported:
        stated = name if isinstance(value, dict) else f"{name} {value!r}"
        ours = f" These are: {', '.join(map(repr, supported))}." if supported else ""
        raise ShardwiseError(
            f"The checkpoint is quantized ({method}) with {stated}, which is not supported.{ours} "
            "Use another checkpoint of the model, or the original with quantize."
        )


def groups_in(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class _CheckedBytes(ListedView):
    name: str
    largest: int
    mask: int

    def read(self, selection: Sequence[Ranges]) -> Array:
        codes = np.ascontiguousarray(self.source.read(selection))
        if (codes & self.mask).max(initial=0) > self.largest:  # the kernels would take it for a usual number
            raise ShardwiseError(
                f"{self.name} in {self.path} holds NaN or a negative scale. Download or quantize it again."
            )
        return codes


@dataclass(frozen=True)
class StoredModule:
    catalog: Catalog
    module: str

    def has(self, part: str) -> bool:
        return f"{self.module}.{part}" in self.catalog

    def dtype_of(self, part: str) -> str | None:
        return self.catalog[f"{self.module}.{part}"].dtype if self.has(part) else None

    def shape_of(self, part: str) -> tuple[int, ...]:
        return self.catalog[f"{self.module}.{part}"].shape if self.has(part) else ()

    def take(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> ListedTensor:
        """With no `shapes`, any matrix will do."""
        name = f"{self.module}.{part}"
        if name not in self.catalog:
            raise ShardwiseError(f"The checkpoint lacks {name}, which its quantization_config calls for.")
        tensor = self.catalog.pop(name)
        if tensor.dtype not in dtypes:
            raise self.error(part, tensor, f"has the dtype {tensor.dtype}, not {' or '.join(dtypes)}")
        if tensor.shape not in shapes if shapes else len(tensor.shape) != 2 or 0 in tensor.shape:
            wanted = list(shapes[0]) if shapes else "that of a matrix"
            raise self.error(part, tensor, f"has the shape {list(tensor.shape)}, not {wanted}")
        return tensor

    def take_scales(self, part: str, *shapes: tuple[int, ...]) -> ListedTensor:
        return self.take(part, MODEL_DTYPES, *shapes)

    def take_bytes(
        self, part: str, dtypes: Collection[str], shapes: Sequence[tuple[int, ...]], largest: int, mask: int = 255
    ) -> ListedView:
        """8-bit floats as uint8. Reading one whose bits in `mask` exceed `largest` is an error."""
        stored = self.take(part, dtypes, *shapes)
        assert isinstance(stored, StoredTensor)
        name = f"{self.module}.{part}"
        return _CheckedBytes(replace(stored, dtype="uint8"), stored.path, "uint8", name, largest, mask)

    def take_groups(self, part: str, inputs: int, size: int, is_required: bool) -> int | TensorSource:
        """Act-order shuffles the inputs among the groups, and leaves the groups' sizes as they are."""
        if not self.has(part) and not (is_required and size < inputs):
            return size
        tensor = self.take(part, ("int32", "int64"), (inputs,))
        stored, in_order = tensor.read(whole([inputs])), np.arange(inputs) // size
        if np.array_equal(stored, in_order) or (not is_required and (stored == -1).all()):
            return size
        if not np.array_equal(np.sort(stored), in_order):
            raise self.error(part, tensor, f"does not put {size} inputs in each of the groups 0 to {in_order[-1]}")
        return tensor

    def error(self, part: str, tensor: ListedTensor, fault: str) -> ShardwiseError:
        return ShardwiseError(
            f"{self.module}.{part} in {tensor.path} {fault}. The file is damaged, or its quantization_config is wrong."
        )


@dataclass(frozen=True)
class Tiles:
    matrix: tuple[int, ...]  # its shape
    height: int
    width: int

    @property
    def grid(self) -> tuple[int, int]:
        return groups_in(self.matrix[0], self.height), groups_in(self.matrix[1], self.width)

    @property
    def stored_shapes(self) -> list[tuple[int, ...]]:
        """Writers differ in whether they keep last axes of length 1."""
        return [self.grid[:axes] for axes in (2, 1, 0) if set(self.grid[axes:]) <= {1}]

    def by_output(self, stored: TensorSource) -> TensorSource:
        """As [outputs, groups]."""
        while len(stored.shape) < 2:
            stored = WithNewAxis(stored, len(stored.shape))
        return stored if self.height == 1 else RepeatedRows(stored, self.height, (self.matrix[0], self.grid[1]))


def check_block(name: str, block: Any) -> tuple[int, int]:
    if not isinstance(block, list | tuple) or [isinstance(size, int) and size > 0 for size in block] != [True, True]:
        raise ShardwiseError(f"The quantization_config's {name} must be two positive integers, not {block!r}.")
    return block[0], block[1]
