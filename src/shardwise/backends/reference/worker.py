"""A rank on plain PyTorch."""

from shardwise.backends.interface import Capacity
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.backends.worker import Worker


class ReferenceWorker(Worker):
    def backend(self, rank: int, dtype: str, capacity: Capacity) -> ReferenceBackend:
        return ReferenceBackend(self.setup.device, dtype, capacity, self.group, self.setup.placement.threads)
