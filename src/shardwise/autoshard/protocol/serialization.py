"""Pickling arguments and results. Large tensors go through a shared file, and some objects by reference."""

import io
import mmap
import os
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.autoshard.modules.code_pickler import CodePickler, key_of_received, sent_class
from shardwise.autoshard.protocol.buffers import Buffers
from shardwise.global_tensor.torch_ops import bytes_of

_LEAST_SHARED_BYTES = 1 << 16
Reference = tuple[Any, ...]


class Packer(CodePickler):
    """`refer` gives a reference for an object that stays where it is, or None."""

    def __init__(self, exchange: int = -1, offset: int = 0, refer: Callable[[Any], Reference | None] = lambda _: None):
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._exchange, self.offset, self._refer = exchange, offset, refer
        self._tensors: dict[int, tuple[Tensor, Reference | None]] = {}  # holds each, so that its id is not reused
        self._parameters: set[int] = set()  # of the modules met so far; any other travels as its values

    def pack(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> Reference | None:
        """A tensor travels once, however often it occurs. transformers' outputs hold each of theirs twice."""
        if isinstance(value, torch.nn.Module):
            self._parameters.update(map(id, vars(value).get("_parameters", {}).values()))
        if not isinstance(value, Tensor):
            return self._refer(value)
        if id(value) not in self._tensors:
            self._tensors[id(value)] = value, self._reference_to(value)
        return self._tensors[id(value)][1]

    def _reference_to(self, value: Tensor) -> Reference | None:
        if (reference := self._refer(value)) is not None:
            return reference
        if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_nested:
            return None
        if id(value) in self._parameters and type(value) is torch.nn.Parameter:
            return "parameter", value.requires_grad, *self._written(value)
        return "tensor", *self._written(value)

    def _written(self, value: Tensor) -> tuple[torch.dtype, tuple[int, ...], bytes | int]:
        data = bytes_of(value)
        if self._exchange < 0 or len(data) < _LEAST_SHARED_BYTES:
            return value.dtype, tuple(value.shape), bytes(data)
        start = self.offset
        while data:
            written = os.pwrite(self._exchange, data, self.offset)
            data, self.offset = data[written:], self.offset + written
        return value.dtype, tuple(value.shape), start


def refer_to_script_class(value: Any) -> Reference | None:
    """For what goes back to the caller. Sent by value, a class would have its methods replaced by copies."""
    key = key_of_received(value) if isinstance(value, type) else None
    return ("script", key, value.__name__) if key else None


def unpack(
    data: bytes,
    exchange: int = -1,
    device: str = "cpu",
    buffers: Buffers | None = None,
    finish: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    **resolvers: Callable[..., Any],
) -> Any:
    """Each further keyword names a kind of reference."""

    def tensor(dtype: torch.dtype, shape: tuple[int, ...], place: bytes | int) -> Tensor:
        values = (buffers or Buffers()).empty(shape, dtype)
        if isinstance(place, bytes):
            bytes_of(values)[:] = place
        else:  # torch copies on all its threads, where a read would use one
            stored = np.frombuffer(mmap.mmap(exchange, place + values.nbytes), np.uint8, offset=place)
            values.view(-1).view(torch.uint8).copy_(torch.from_numpy(stored))
        return finish(values.to(device))

    def parameter(requires_grad: bool, *stored: Any) -> Tensor:
        return torch.nn.Parameter(tensor(*stored), requires_grad)

    resolvers |= {"tensor": tensor, "parameter": parameter, "script": sent_class}
    resolved: dict[int, tuple[Reference, Any]] = {}  # pickle makes a repeated reference the same object

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Reference) -> Any:
            if id(reference) not in resolved:
                resolved[id(reference)] = reference, resolvers[reference[0]](*reference[1:])
            return resolved[id(reference)][1]

    try:
        return Unpacker(io.BytesIO(data)).load()
    finally:
        resolved.clear()  # the class keeps it until the next garbage collection


def random_state() -> bytes:
    """It goes wherever the call does, so that `torch.manual_seed` gives the samples of one process."""
    return torch.get_rng_state().numpy().tobytes()


def set_random_state(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
