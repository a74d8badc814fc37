"""What `init_inference` returns."""

from collections.abc import Callable
from typing import Any, Self

import torch

from shardwise.errors import InvalidArgument


class InferenceEngine:
    """Called like the model, which is in `module`. It has that one's other attributes too."""

    def __init__(self, module: Any, max_tokens: int | None, close: Callable[[], None] | None) -> None:
        self.module, self._max_tokens, self._close = module, max_tokens, close

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        ids: Any = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        are_ids = isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point()
        if self._max_tokens and are_ids and (length := ids.shape[1]) > self._max_tokens:
            raise InvalidArgument(f"The prompt has {length} tokens, but max_tokens is {self._max_tokens}. Raise that.")
        return self.module.generate(*args, **kwargs)

    def eval(self) -> Self:
        self.module.eval()
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The weights stay on their ranks' devices."""
        for dtype in (each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)):
            if dtype != getattr(self.module, "dtype", None):
                raise InvalidArgument(f"The ranks' weights cannot become {dtype}. Give dtype to init_inference.")
        return self

    def cuda(self, device: object = None) -> Self:
        return self

    def half(self) -> Self:
        return self.to(torch.float16)

    def bfloat16(self) -> Self:
        return self.to(torch.bfloat16)

    def float(self) -> Self:
        return self.to(torch.float32)

    def destroy(self) -> None:
        """Ends the ranks that `init_inference` started. Dropping the engine and its module does the same."""
        if self._close:
            self._close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "module":
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """The module's attributes are set on it, or a new `generation_config` would have no effect."""
        if name.startswith("_") or name == "module" or hasattr(type(self), name) or not hasattr(self.module, name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)
