"""Answering a save's requests as if one rank held the whole module."""

from torch import Tensor, nn

from shardwise.autoshard.protocol.fingerprints import Fingerprint
from shardwise.autoshard.protocol.messages import ShardRequest
from shardwise.autoshard.worker.weight_reader import WeightReader
from shardwise.autoshard.worker.xla.weights import DeviceWeights
from shardwise.tensors.gather import Patch, patches


class DeviceWeightReader(WeightReader):
    def __init__(self, skeleton: nn.Module, weights: DeviceWeights) -> None:
        super().__init__(skeleton, 0)
        self._weights = weights

    def _read(self, request: ShardRequest) -> list[Patch]:
        shards = self._weights.shards(request.name)
        return [patch for held, values in shards for patch in patches(held, request.wanted, values.__getitem__)]

    def _fingerprints(self, tensor: Tensor) -> list[Fingerprint]:
        """No call changes a buffer, so there is nothing to compare."""
        return []
