"""A quantized weight on a mesh. It stays packed, and gradients flow through its products to what is trained.

It works beneath autograd, which therefore saves the packed weight for the backward pass. Views and casts only change
how it is seen. Products dequantize a few rows at a time, and any other operation gets a temporary dequantized copy.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.autoshard.modules.held_matrices import HeldMatrices
from shardwise.backends.interface import Matrix
from shardwise.backends.tensor_kernels import TrainingKernels
from shardwise.errors import InvalidArgument
from shardwise.global_tensor.dispatch import OF_MODEL
from shardwise.nn import onednn
from shardwise.nn.float32_matmul import slow_dtypes
from shardwise.tensors.module_tree import named_tensors

aten = torch.ops.aten
_PANEL_ITEMS = 1 << 23  # weights that are dequantized at a time
_FEW_ROWS = 32  # of inputs; reading the weights then takes longer than multiplying by them


class FrozenWeight(Tensor):
    """Its strides and offset index the values as if those lay in memory as [matrices, outputs, inputs]."""

    held: HeldMatrices
    weight_name: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, held: HeldMatrices, name: str, layout: Tensor) -> "FrozenWeight":
        """`layout` is a meta tensor."""
        weight: FrozenWeight = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=held.device
        )
        weight.held, weight.weight_name = held, name
        return weight

    @staticmethod
    def parameter(held: HeldMatrices, name: str) -> "FrozenWeight":
        layout = torch.empty(*[len(held.matrices)] * held.is_stack, held.outputs, held.inputs, device="meta")
        layout = layout.to(held.dtype)
        weight = FrozenWeight(held, name, layout.mT if held.is_transposed else layout)
        vars(weight).update({"_is_param": True, OF_MODEL: 0})  # it has no gradient to correct
        return weight

    def refuse(self, change: str) -> NoReturn:
        raise InvalidArgument(
            f"{self.weight_name} is quantized, so it cannot be {change}. Train a LoRA adapter on it, as with "
            "shardwise.train.add_lora, or load an unquantized model."
        )

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenWeight":
        self.requires_grad = requires_grad
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value and OF_MODEL in vars(self):  # DoRA makes parameters of its views
            self.refuse("trained")
        if name == "data" and getattr(value, "held", None) is not self.held:  # `Module.to` sets a cast of it
            self.refuse("replaced or moved")
        super().__setattr__(name, value)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """Whoever asks for that means to read its memory."""
        return self.clone(memory_format=memory_format)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Dequantized, so that it can be trained, as PEFT's modules_to_save are."""
        values = self.contiguous()
        return nn.Parameter(values, requires_grad=False) if isinstance(self, nn.Parameter) else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Quantized weight {self.weight_name} of the shape {list(self.shape)}"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # as inference mode needs
                return result
            handler = _HANDLERS.get(func, _view if func.is_view else None)
            if handler and (result := handler(func, *args, **kwargs)) is not NotImplemented:  # type: ignore[no-untyped-call]
                return result
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
            for each in tree_leaves(written):
                if isinstance(each, FrozenWeight):
                    each.refuse("changed")
            args, kwargs = tree_map_only(FrozenWeight, _dequantized, (args, kwargs))
            return func(*args, **kwargs)


def frozen_weights(model: nn.Module) -> Iterator[FrozenWeight]:
    return (each for _, each in named_tensors(model) if isinstance(each, FrozenWeight))


def _layout(weight: FrozenWeight, dtype: torch.dtype) -> Tensor:
    held = weight.held
    values = torch.empty(len(held.matrices) * held.outputs * held.inputs, dtype=dtype, device="meta")
    return values.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _view(func: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.inference_mode(weight.is_inference()):  # a view shares its base's version counter
        layouts = func(_layout(weight, weight.dtype), *args, **kwargs)
        return tree_map_only(Tensor, lambda each: FrozenWeight(weight.held, weight.weight_name, each), layouts)


def _cast(_func: Any, weight: FrozenWeight, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16) or device not in (None, weight.device):
        return NotImplemented
    return FrozenWeight(weight.held, weight.weight_name, _layout(weight, dtype))


def _copy(_func: Any, target: Tensor, source: Tensor, *_: Any) -> Any:
    """A model may load its own state_dict."""
    if not isinstance(target, FrozenWeight) or not isinstance(source, FrozenWeight):
        return NotImplemented
    places = [(id(each.held), each.shape, each.stride(), each.storage_offset()) for each in (target, source)]
    return target if places[0] == places[1] else NotImplemented


def _panels(held: HeldMatrices, rows: range) -> Iterator[range]:
    step = max(1, _PANEL_ITEMS // held.inputs // 64) * 64
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _panel(held: HeldMatrices, matrix: Matrix, rows: range) -> Tensor:
    return cast(TrainingKernels, held.kernels).dequantize(matrix, rows)


def _dequantized(weight: FrozenWeight) -> Tensor:
    """Only the rows that the view reaches are read."""
    held, offset = weight.held, int(weight.storage_offset())
    if not weight.numel():
        return torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    last = offset + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    first_row, end_row = offset // held.inputs, last // held.inputs + 1
    values = torch.empty(end_row - first_row, held.inputs, dtype=weight.dtype, device=weight.device)
    for place in range(first_row // held.outputs, -(-end_row // held.outputs)):
        before = place * held.outputs
        for rows in _panels(held, range(max(first_row - before, 0), min(end_row - before, held.outputs))):
            start = before + rows.start - first_row
            values[start : start + len(rows)] = _panel(held, held.matrices[place], rows)
    return values.as_strided(weight.shape, weight.stride(), offset - first_row * held.inputs)


def _whole_matrix(weight: Tensor) -> Matrix | None:
    """The one that it shows as [outputs, inputs], if any."""
    if not isinstance(weight, FrozenWeight) or not weight.numel():
        return None
    held = weight.held
    place, rest = divmod(int(weight.storage_offset()), held.outputs * held.inputs)
    is_whole = not rest and weight.shape == (held.outputs, held.inputs) and weight.is_contiguous()
    return held.matrices[place] if is_whole else None


def _mm(_func: Any, first: Any, second: Any) -> Any:
    if isinstance(first, FrozenWeight) and not isinstance(second, FrozenWeight):
        product = _mm(_func, second.T, first.T)
        return product if product is NotImplemented else product.T.contiguous()
    if isinstance(first, FrozenWeight) or first.dtype != second.dtype or first.shape[1:] != second.shape[:1]:
        return NotImplemented
    if (matrix := _whole_matrix(second.T)) is not None:
        return _forward(first, second.held, matrix)
    if (matrix := _whole_matrix(second)) is not None:
        return _backward(first, second.held, matrix)
    return NotImplemented


def _forward(x: Tensor, held: HeldMatrices, matrix: Matrix) -> Tensor:
    """From [rows, inputs] to [rows, outputs]. A CPU's kernels multiply in float32."""
    if not x.is_cpu or len(x) < _FEW_ROWS or x.dtype in (torch.float32, *slow_dtypes()):
        return held.kernels.multiply(x, matrix)
    product = x.new_empty(len(x), held.outputs)
    for rows in _panels(held, range(held.outputs)):
        product[:, rows.start : rows.stop] = x @ _panel(held, matrix, rows).to(x.dtype).T
    return product


def _backward(gradient: Tensor, held: HeldMatrices, matrix: Matrix) -> Tensor:
    """From [rows, outputs] to [rows, inputs]."""
    total = gradient.new_zeros(len(gradient), held.inputs, dtype=torch.float32)
    for rows in _panels(held, range(held.outputs)):
        panel = _panel(held, matrix, rows).to(gradient.dtype)
        total += onednn.linear(gradient[:, rows.start : rows.stop].contiguous(), panel.T)
    return total.to(gradient.dtype)


def _addmm(func: Any, bias: Tensor, first: Tensor, second: Tensor, **factors: Any) -> Any:
    product = NotImplemented if factors or isinstance(bias, FrozenWeight) else _mm(func, first, second)
    return product if product is NotImplemented else product.add_(bias)


def _bmm(_func: Any, first: Tensor, second: Tensor) -> Any:
    return torch.stack([a @ b for a, b in zip(first, second, strict=True)]) if len(first) else NotImplemented


def _embedding(_func: Any, weight: FrozenWeight, ids: Tensor, *_: Any) -> Any:
    if (table := _whole_matrix(weight)) is None or ids.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    if (outside := ids[(ids < 0) | (ids >= len(weight))]).numel():
        raise InvalidArgument(f"The id {int(outside[0])} is outside an embedding table of {len(weight)} rows.")
    vectors = weight.held.kernels.look_up(ids.reshape(-1).long(), table)
    return vectors.to(weight.dtype).view(*ids.shape, weight.shape[1])


_HANDLERS: dict[Any, Callable[..., Any] | None] = {
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten.embedding.default: _embedding,
    aten._to_copy.default: _cast,
    aten.copy_.default: _copy,
    aten._unsafe_view.default: _view,
    aten.view.dtype: None,  # it needs the values' bits
}
