"""Noticing whether code depends on its tensors' values. If it does, its operations cannot be recorded and replayed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_UNSEEN = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}  # on a CPU, they dispatch nothing
_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
_INDEXING = {torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default, torch.ops.aten.index_put.default}


class HostReads(TorchDispatchMode):
    found = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import it, which takes seconds

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # In inference mode, composite operations would arrive whole and hide what they do.
        with torch.inference_mode(False), torch.no_grad(), _Conversions(self), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _INDEXING:
            self.found |= any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
        else:
            self.found |= not _TAGS.isdisjoint(func.tags)
        return func(*args, **kwargs or {})


class _Conversions(TorchFunctionMode):
    def __init__(self, reads: HostReads) -> None:
        super().__init__()
        self._reads = reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._reads.found |= func in _UNSEEN
        return func(*args, **kwargs or {})
