"""Answering a save's questions as if one rank held the whole module."""

from torch import Tensor, nn

from shardwise.checkpoint.dtypes import Array
from shardwise.checkpoint.torch_arrays import to_array
from shardwise.parts.channels import select
from shardwise.remote.fingerprints import Fingerprint
from shardwise.remote.holdings import Holdings, Piece
from shardwise.traced.weights import DeviceWeights


class DeviceHoldings(Holdings):
    def __init__(self, skeleton: nn.Module, weights: DeviceWeights) -> None:
        super().__init__(skeleton, 0)
        self._weights = weights

    def _read(self, piece: Piece) -> Array:
        return to_array(select(self._weights.whole(piece.name), piece.selection))

    def _fingerprints(self, tensor: Tensor) -> list[Fingerprint]:
        """No call changes a buffer, so there is nothing to compare."""
        return []
