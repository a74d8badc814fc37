"""Answering a save's questions as if one rank held the whole module."""

from torch import Tensor, nn

from shardwise.autoshard.handle.fingerprints import Fingerprint
from shardwise.autoshard.handle.weight_reader import Holdings, Piece
from shardwise.autoshard.worker.xla.weights import DeviceWeights
from shardwise.parts.channels import select
from shardwise.tensors.dtypes import Array
from shardwise.tensors.torch_arrays import to_array


class DeviceHoldings(Holdings):
    def __init__(self, skeleton: nn.Module, weights: DeviceWeights) -> None:
        super().__init__(skeleton, 0)
        self._weights = weights

    def _read(self, piece: Piece) -> Array:
        return to_array(select(self._weights.whole(piece.name), piece.selection))

    def _fingerprints(self, tensor: Tensor) -> list[Fingerprint]:
        """No call changes a buffer, so there is nothing to compare."""
        return []
