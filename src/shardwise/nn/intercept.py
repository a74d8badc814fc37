"""Changing one torch call inside a module's own forward, whatever else that forward does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwise.errors import InvalidArgument


class Intercept(TorchFunctionMode):
    """A handler has its function's signature, and may return NotImplemented to leave the call as it is."""

    def __init__(self, handlers: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func)
        result = handler(*args, **kwargs or {}) if handler else NotImplemented
        return func(*args, **kwargs or {}) if result is NotImplemented else result

    def around(self, module: torch.nn.Module) -> None:
        forward = module.forward

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        module.forward = intercepted


def statistics_by(mean: Callable[[Tensor], Tensor]) -> Intercept:
    """Has norms take their means over the last axis from `mean`, which keeps that axis."""

    def plain_mean(input: Tensor, dim: Any = None, keepdim: bool = False, **other: Any) -> Any:
        if other or dim not in (-1, input.ndim - 1, (-1,), [-1]):
            return NotImplemented
        return mean(input) if keepdim else mean(input).squeeze(-1)

    return Intercept(dict.fromkeys([torch.mean, Tensor.mean], plain_mean) | norms_by(mean))


def norms_by(mean: Callable[[Tensor], Tensor]) -> dict[Any, Callable[..., Any]]:
    def rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Any:
        if len(normalized_shape) != 1:
            return NotImplemented
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        x = x * torch.rsqrt(mean(x * x) + (torch.finfo(x.dtype).eps if eps is None else eps))
        return (x if weight is None else x * weight).to(input.dtype)

    def layer_norm(
        input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        if len(normalized_shape) != 1:
            return NotImplemented
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        x = rms_norm(x - mean(x), normalized_shape, weight, eps)
        return (x if bias is None else x + bias).to(input.dtype)

    return {functional.rms_norm: rms_norm, functional.layer_norm: layer_norm}


def look_up_own(ids: Tensor, table: Tensor, rows: range, size: int, padding_idx: int | None, **options: Any) -> Tensor:
    """Vectors from a table that has only `rows` of `size`, and zeros for the other ids."""
    if getattr(table, "takes_any_id", False):  # in the engine, which has checked the ids
        return functional.embedding(ids - rows.start, table)
    if (outside := ids[(ids < 0) | (ids >= size)]).numel():
        raise InvalidArgument(f"The id {int(outside[0])} is outside an embedding table of {size} rows.")
    if not rows:
        return table.sum(0).expand(*ids.shape, -1).clone()  # zeros that take part in the backward pass
    foreign = (ids < rows.start) | (ids >= rows.stop)
    padding = padding_idx % size - rows.start if padding_idx is not None and padding_idx % size in rows else None
    vectors = functional.embedding((ids - rows.start).masked_fill(foreign, 0), table, padding, **options)
    return vectors.masked_fill(foreign.unsqueeze(-1), 0)
