"""Holding the matrices of a module's linear layers as int8, while its own code sees ordinary weights."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.backends.reference.quantized import QuantizedWeight
from shardwise.errors import InvalidArgument
from shardwise.quantization.tensors import QuantizedTensor, RoundedTensor
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import STORAGE, dtype_name
from shardwise.tensors.module_tree import is_conv1d, named_tensors
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.views import Transposed

_FACTS = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_meta", "is_cpu", "is_cuda", "is_nested")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _FACTS),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.__len__),
    Tensor.requires_grad_,
}


def int8_axes(module: nn.Module, all_linears: bool, stored: Collection[str] = ()) -> dict[str, int]:
    """The axis of the inputs, under every name of each matrix to quantize. What is tied to one shares its values."""
    axes: dict[int, int] = {}
    for each in module.modules():
        weight = each._parameters.get("weight") if is_conv1d(each) or isinstance(each, nn.Linear) else None
        if weight is not None and weight.ndim == 2 and dtype_name(weight.dtype) in STORAGE:
            axes.setdefault(id(weight), 0 if is_conv1d(each) else 1)
    return {
        name: axes.get(id(tensor), 1)
        for name, tensor in named_tensors(module)
        if name in stored or (all_linears and id(tensor) in axes)
    }


def read_int8(
    source: TensorSource,
    selection: Sequence[Ranges],
    axis: int,
    dtype: torch.dtype,
    device: str,
    count_read: Callable[[int], None],
) -> "Int8Weight":
    if not isinstance(source, QuantizedTensor):
        source = RoundedTensor(source if axis else Transposed(source, 0, 1), "int8")
    rows, arrangement = selection[1 - axis], source.arrange(selection[axis])

    def pieces() -> Any:
        for piece in source.pieces(rows, arrangement):
            count_read(len(piece.codes) * len(arrangement.columns))
            yield piece

    held = QuantizedWeight.of(total_length(rows), source.quant_format, arrangement, pieces(), device)
    return Int8Weight(held, axis, dtype)


class Int8Weight(Tensor):
    """A parameter with the shape and dtype of the original. Whatever needs its values gets a widened copy."""

    held: QuantizedWeight  # [outputs, inputs]
    axis: int  # of the inputs
    _is_param = True

    def __new__(cls, held: QuantizedWeight, axis: int, dtype: torch.dtype) -> "Int8Weight":
        shape = held.shape if axis else held.shape[::-1]
        weight: Int8Weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=held.codes.device)
        weight.held, weight.axis = held, axis
        return weight

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.held.nbytes

    def widened(self) -> Tensor:
        # torch refuses writes to an inference tensor and to its views, which would otherwise be lost.
        with torch.inference_mode():
            values = self.held[:].to(self.dtype)
            return (values if self.axis else values.T).contiguous()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in (Tensor.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            return args[0]
        if func in _BY_ROWS and (result := _BY_ROWS[func](*args, **kwargs)) is not NotImplemented:
            return result
        name = getattr(func, "__name__", "")
        is_in_place = name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        if any(isinstance(each, cls) for each in tree_leaves([kwargs.get("out"), args[:1] if is_in_place else ()])):
            _refuse_writing()
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _refuse_writing() -> NoReturn:
    raise InvalidArgument("The model changes a linear layer's weight in place, which int8 cannot. Leave quantize out.")


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, Int8Weight) or not weight.axis or input.dtype != weight.dtype:
        return NotImplemented
    product = weight.held.multiply(input)
    return product if bias is None else product.add_(bias)


def _embedding(input: Tensor, weight: Int8Weight, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Any:
    if max_norm is not None:
        _refuse_writing()
    if not weight.axis:
        return NotImplemented
    if (outside := input[(input < 0) | (input >= len(weight))]).numel():  # indexing would take -1 for the last row
        raise InvalidArgument(f"The id {int(outside[0])} is outside an embedding table of {len(weight)} rows.")
    return weight.held[input.flatten()].to(weight.dtype).reshape(*input.shape, weight.shape[1])


# These spare widening a whole vocabulary at once.
_BY_ROWS: dict[Any, Callable[..., Any]] = {functional.linear: _linear, functional.embedding: _embedding}
