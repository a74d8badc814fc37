"""Building a model without memory for its weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwise.errors import InvalidArgument

# Those that make weights. `with torch.device("meta")` would cover all, but from_pretrained refuses to run under it.
_CONSTRUCTORS = (torch.empty, torch.zeros, torch.ones, torch.full)


class OnDevice(TorchFunctionMode):
    """In its `with` block, modules get their weights on `device` and in `dtype`."""

    def __init__(self, dtype: torch.dtype, device: str | torch.device = "meta", enabled: bool = True) -> None:
        super().__init__()
        if enabled and not isinstance(dtype, torch.dtype):
            raise InvalidArgument(f"dtype must be a torch dtype, such as torch.float16, not {dtype!r}.")
        self._dtype, self._device, self._enabled = dtype, device, enabled

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = dict(kwargs or {})
        if self._enabled and func is torch.cat and args and len({each.device for each in args[0]}) > 1:
            args = (
                [each.to(self._device) for each in args[0]],
                *args[1:],
            )  # as Gemma 4 pads its frequencies with zeros
        if not self._enabled or func not in _CONSTRUCTORS:
            return func(*args, **keywords)
        if keywords.get("device") is None:
            keywords["device"] = self._device
        tensor = func(*args, **keywords)
        # Weights become int8 only in init_inference.
        return tensor.to(self._dtype) if tensor.is_floating_point() and self._dtype.is_floating_point else tensor
