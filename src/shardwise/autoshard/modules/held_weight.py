"""A weight that a backend holds, dense or quantized, while the model's own code sees an ordinary one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.autoshard.modules.held_matrices import HeldMatrices
from shardwise.autoshard.modules.read_only import protect_views, refuse_writing, written_by
from shardwise.backends.worker import MatrixUse
from shardwise.errors import InvalidArgument

_FACTS = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_meta", "is_cpu", "is_cuda", "is_nested")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in (*_FACTS, "itemsize", "is_sparse", "is_quantized", "grad", "grad_fn")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.__len__),
    *(Tensor.is_complex, torch.is_floating_point),
}


class HeldWeight(Tensor):
    """Products and look-ups go to the kernels. At any other use it is unpacked, once."""

    held: HeldMatrices
    expert: int | None  # if it is one matrix of a stack
    is_transposed: bool  # its last axes are [inputs, outputs]
    is_stack: bool
    takes_any_id: bool  # a look-up gives zeros for the ids that are outside it
    _is_param = True

    def __new__(cls, held: HeldMatrices, is_transposed: bool, expert: int | None = None) -> "HeldWeight":
        is_stack = held.is_stack and expert is None
        shape = (*[len(held.matrices)] * is_stack, *(held.outputs, held.inputs)[:: -1 if is_transposed else 1])
        weight: HeldWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=held.dtype, device=held.device)
        weight.held, weight.expert, weight.is_transposed, weight.is_stack = held, expert, is_transposed, is_stack
        weight.takes_any_id = held.in_engine
        return weight

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.held.nbytes

    def as_plain(self, keeps: bool = True) -> Tensor:
        """Without `keeps`, it may be a copy."""
        values = self.held.keep_unpacked() if keeps else self.held.unpacked()
        values = values if self.expert is None else values[self.expert]
        return values if self.is_transposed == self.held.is_transposed else values.mT

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (handler := _HANDLERS.get(func)) and (result := handler(*args, **kwargs)) is not NotImplemented:
            return result
        if func is Tensor.__hash__ or (func in _NEED_NO_VALUES and args and args[0].held.is_packed):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if any(map(_is_quantized, written_by(func, args, kwargs))):
            refuse_writing()
        copies = [each.held.keep_unpacked() for each in tree_leaves((args, kwargs)) if _is_quantized(each)]
        return protect_views(cls.__torch_dispatch__(func, types, args, kwargs), copies)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.as_plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def matrix_uses(module: nn.Module) -> Iterator[MatrixUse]:
    """As far as the kinds of its modules tell."""
    for each in module.modules():
        weights: list[Any] = list(each._parameters.values())
        for weight in (own for own in weights if isinstance(own, HeldWeight)):
            kind: Any = "stack" if weight.is_stack else "table" if isinstance(each, nn.Embedding) else "product"
            yield MatrixUse(kind, weight.held.matrices, each._parameters.get("bias") is not None)


def _is_quantized(value: Any) -> bool:
    return isinstance(value, HeldWeight) and value.held.is_quantized


def can_multiply(x: Any, weight: Any) -> bool:
    """The kernels know nothing of gradients, tracing or other kinds of tensors."""
    if type(weight) is not HeldWeight or type(x) not in (Tensor, nn.Parameter) or not (held := weight.held).is_packed:
        return False
    if held.in_engine:
        return x.dtype is held.dtype
    if x.is_nested or x.layout != torch.strided or x.device != held.device:
        return False
    if (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        return False
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return False
    return x.dtype is held.dtype and not torch.is_autocast_enabled(held.device.type)


def _product(x: Any, weight: Any, bias: Any, is_transposed: bool) -> Any:
    if torch._C._is_any_autocast_enabled() and type(weight) is HeldWeight and weight.held.is_quantized:
        return _autocast_product(x, weight, bias, is_transposed)
    if not can_multiply(x, weight) or weight.is_stack or weight.is_transposed != is_transposed:
        return NotImplemented
    held, shape = weight.held, x.shape
    if not shape or shape[-1] != held.inputs:
        raise RuntimeError(f"A tensor of the shape {list(shape)} cannot be multiplied by {held.inputs} inputs' weights")
    if bias is not None and (isinstance(bias, HeldWeight) or bias.shape != (held.outputs,) or bias.requires_grad):
        return _product(x, weight, None, is_transposed) + bias
    matrix = held.matrices[weight.expert or 0]
    if len(shape) == 2:
        return held.kernels.multiply(x, matrix, bias)
    rows = x.reshape(shape[:-1].numel(), held.inputs)
    if held.padded_rows and not held.is_stack and held.padded_rows.concern(x, held.matrices):
        return held.padded_rows.multiply(held.kernels, rows, held.matrices, bias).view(*shape[:-1], held.outputs)
    return held.kernels.multiply(rows, matrix, bias).view(*shape[:-1], held.outputs)


def _autocast_product(x: Any, weight: HeldWeight, bias: Any, is_transposed: bool) -> Any:
    """Left to torch, every matrix would be widened and kept."""
    kind = weight.held.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    with torch.autocast(kind, enabled=False):
        if dtype is None or torch._C._is_any_autocast_enabled():
            return NotImplemented
        product = _product(x.to(dtype).to(weight.held.dtype), weight, bias, is_transposed)
    return product if product is NotImplemented else product.to(dtype)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return _product(input, weight, bias, False)


def _addmm(input: Any, mat1: Any, mat2: Any, **options: Any) -> Any:
    return NotImplemented if options else _product(mat1, mat2, input, True)


def _matmul(input: Any, other: Any = None, **options: Any) -> Any:
    if options or not can_multiply(input, other):
        return NotImplemented
    if not other.is_stack:
        return _product(input, other, None, True)
    if input.ndim != 3 or len(input) != len(other.held.matrices) or not other.is_transposed or not len(input):
        return NotImplemented
    return torch.stack([other.held.kernels.multiply(*each) for each in zip(input, other.held.matrices, strict=True)])


def _embedding(input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Any:
    if type(weight) is not HeldWeight or weight.is_transposed or weight.is_stack or not weight.held.is_packed:
        return NotImplemented
    if max_norm is not None:
        return refuse_writing() if weight.held.is_quantized else NotImplemented
    if input.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"The ids of an embedding must be int64 or int32, not {input.dtype}.")
    held, ids = weight.held, input.reshape(-1).long()
    if not held.in_engine and (outside := ids[(ids < 0) | (ids >= held.outputs)]).numel():
        raise InvalidArgument(f"The id {int(outside[0])} is outside an embedding table of {held.outputs} rows.")
    return held.kernels.look_up(ids, held.matrices[weight.expert or 0]).to(held.dtype).view(*input.shape, held.inputs)


def _transposed(weight: HeldWeight) -> HeldWeight:
    return HeldWeight(weight.held, not weight.is_transposed, weight.expert)


def _reversed(input: HeldWeight) -> Any:
    return NotImplemented if input.is_stack else _transposed(input)


def _transpose(input: HeldWeight, dim0: int, dim1: int) -> Any:
    axes = {axis if axis < 0 else axis - 2 - input.is_stack for axis in (dim0, dim1)}
    return _transposed(input) if axes == {-2, -1} else NotImplemented


def _one_expert(weight: Any, index: Any) -> Any:
    if type(weight) is not HeldWeight or not weight.is_stack:
        return NotImplemented
    if type(index) is not int and not (isinstance(index, Tensor) and not index.ndim and index.dtype is torch.int64):
        return NotImplemented
    return HeldWeight(weight.held, weight.is_transposed, range(len(weight.held.matrices))[int(index)])


def _cast(weight: Any, *args: Any, **kwargs: Any) -> Any:
    """One that changes nothing."""
    if type(weight) is not HeldWeight:  # it gives only its dtype
        return weight.to(args[0].device, args[0].dtype) if len(args) == 1 and not kwargs else NotImplemented
    wanted: Sequence[Any] = [*args, *kwargs.values()]
    wanted = [part for each in wanted for part in ((each.dtype, each.device) if isinstance(each, Tensor) else (each,))]
    return weight if all(each in (weight.held.dtype, weight.held.device) for each in wanted) else NotImplemented


def _keep_frozen(weight: HeldWeight, requires_grad: bool = True) -> Any:
    return NotImplemented if requires_grad or not weight.held.is_packed else weight


_HANDLERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], _matmul),
    **dict.fromkeys([torch.bmm, Tensor.bmm], _matmul),
    **dict.fromkeys([Tensor.T.__get__, Tensor.t, torch.t], _reversed),  # type: ignore[attr-defined]
    **dict.fromkeys([torch.transpose, Tensor.transpose], _transpose),
    **dict.fromkeys([Tensor.to, Tensor.type_as], _cast),
    Tensor.mT.__get__: _transposed,  # type: ignore[attr-defined]
    Tensor.type: lambda weight, dtype=None, **_: _cast(weight, dtype),
    Tensor.float: lambda weight, **_: _cast(weight, torch.float32),
    Tensor.__getitem__: _one_expert,
    Tensor.requires_grad_: _keep_frozen,
    Tensor.detach: lambda weight: weight,
    Tensor.data.__get__: lambda weight: weight if weight.held.is_quantized else NotImplemented,  # type: ignore[attr-defined]
}
