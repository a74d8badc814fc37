"""Answering a save's requests for a module's tensors."""

from typing import Any

from torch import Tensor, nn

from shardwise.autoshard.modules.int8 import Int8Weight
from shardwise.autoshard.protocol.fingerprints import fingerprint
from shardwise.autoshard.protocol.messages import ShardRequest, ShardRequests, StateDictEntry
from shardwise.errors import ShardwiseError, explained
from shardwise.tensors.dtypes import READABLE, dtype_name
from shardwise.tensors.gather import Patch, patches
from shardwise.tensors.module_tree import is_transformers, named_tensors
from shardwise.tensors.torch_arrays import to_array


class WeightReader:
    """Calls may have changed the module's buffers, so it lists them anew for each save."""

    def __init__(self, model: nn.Module, rank: int) -> None:
        self._model, self._rank, self._tensors = model, rank, dict[str, Tensor]()
        self._as_loaded = self._versions()

    def answer(self, requests: ShardRequests) -> list[Patch] | dict[str, StateDictEntry] | ShardwiseError | None:
        if self._rank not in requests:
            return None
        if (request := requests[self._rank]) is None:
            try:
                with explained("The state_dict cannot be made"):
                    return self._list()
            except ShardwiseError as error:  # raised here, it would end the ranks
                return error
        return self._read(request)

    def _read(self, request: ShardRequest) -> list[Patch]:
        tensor: Any = self._tensors[request.name]
        shard = getattr(tensor.held, request.plane) if request.plane else tensor
        return patches(request.held, request.wanted, lambda index: to_array(shard[index]))

    def _list(self) -> dict[str, StateDictEntry]:
        for name, _ in sorted(self._versions() - self._as_loaded) if is_transformers(self._model) else ():
            raise ShardwiseError(  # as RWKV does, which would rescale the saved weights a second time
                f"The model has changed {name} while it ran, so a saved copy could give other results. "
                "Load it again, and save it before its first call."
            )
        self._tensors = dict(named_tensors(self._model))
        first_names = {id(tensor): name for name, tensor in reversed(self._tensors.items())}
        listed = {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if id(tensor) not in first_names:
                raise ShardwiseError(f"{name} of the state_dict is no parameter or buffer, so it cannot be saved.")
            if (dtype := dtype_name(tensor.dtype)) not in READABLE:
                raise ShardwiseError(f"{name} has the dtype {dtype}, which cannot be saved.")
            # On XLA devices the module stays a skeleton, and no call changes a buffer.
            is_compared = not isinstance(tensor, nn.Parameter) and not tensor.is_meta
            fingerprints = [fingerprint(tensor)] if is_compared else []
            listed[name] = StateDictEntry(first_names[id(tensor)], tuple(tensor.shape), dtype, fingerprints)
        return listed

    def _versions(self) -> set[tuple[str, int]]:
        parameters = self._model.named_parameters()
        return {(name, each._version) for name, each in parameters if not isinstance(each, Int8Weight)}
