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
_ATEN = torch.ops.aten
_INDEXING = {_ATEN.index.Tensor, _ATEN.index_put_.default, _ATEN.index_put.default}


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
            indices = [each for each in args[1] if each is not None]
            self.found |= any(
                each.dtype in (torch.bool, torch.uint8) or each.device != args[0].device for each in indices
            )
        else:
            self.found |= not _TAGS.isdisjoint(func.tags) or _waits_for_copy(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def _waits_for_copy(func: Any, args: Any, kwargs: Any) -> bool:
    """Between the host and a device. A graph cannot hold such a copy."""
    if func is _ATEN.lift_fresh.default:  # of `torch.tensor`, which has copied unseen
        return not args[0].is_cpu
    if func is _ATEN._to_copy.default:
        is_cpu = (kwargs.get("device") or args[0].device).type == "cpu"
        return bool(is_cpu != args[0].is_cpu)
    # `CudaDevice.write` does not wait, and comes only in a first step.
    return bool(func is _ATEN.copy_.default and args[0].is_cpu != args[1].is_cpu and not any(args[2:]))


class _Conversions(TorchFunctionMode):
    def __init__(self, reads: HostReads) -> None:
        super().__init__()
        self._reads = reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._reads.found |= func in _UNSEEN
        return func(*args, **kwargs or {})
