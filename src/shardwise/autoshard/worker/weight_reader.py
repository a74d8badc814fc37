"""Answering a save's requests for a module's tensors."""

from typing import Any

from torch import Tensor, nn

from shardwise.autoshard.modules.held_weight import HeldWeight
from shardwise.autoshard.modules.skeleton import model_dtypes
from shardwise.autoshard.protocol.fingerprints import fingerprint
from shardwise.autoshard.protocol.messages import PlaneRequest, ShardRequest, ShardRequests, StateDictEntry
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
        if isinstance(request, PlaneRequest):
            weight: Any = self._tensors[request.name]
            return list(weight.held.quantized_patches(request.expert, request.plane, request.rows))
        return self._read(request)

    def _read(self, request: ShardRequest) -> list[Patch]:
        tensor = self._tensors[request.name]
        if isinstance(tensor, HeldWeight) and tensor.held.is_packed:
            return patches(request.held, request.wanted, tensor.held.dense_part)
        dtype = model_dtypes(self._model).get(request.name, tensor.dtype)
        return patches(request.held, request.wanted, lambda index: to_array(tensor[index].to(dtype)))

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
            if (dtype := dtype_name(model_dtypes(self._model).get(name, tensor.dtype))) not in READABLE:
                raise ShardwiseError(f"{name} has the dtype {dtype}, which cannot be saved.")
            # On XLA devices the module stays a skeleton, and no call changes a buffer.
            is_compared = not isinstance(tensor, nn.Parameter) and not tensor.is_meta
            fingerprints = [fingerprint(tensor)] if is_compared else []
            held = tensor.held if isinstance(tensor, HeldWeight) else None
            formats = dict(zip(held.experts, held.formats, strict=False)) if held else {}
            listed[name] = StateDictEntry(first_names[id(tensor)], tuple(tensor.shape), dtype, fingerprints, formats)
        return listed

    def _versions(self) -> set[tuple[str, int]]:
        parameters = self._model.named_parameters()
        return {
            (name, each.held.version if isinstance(each, HeldWeight) else each._version) for name, each in parameters
        }
