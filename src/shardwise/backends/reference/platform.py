"""Plain PyTorch, on any device that it has."""

from collections.abc import Sequence

from shardwise.backends.platform import Platform, kinds_of


class ReferencePlatform(Platform):
    name = "reference"
    worker = "shardwise.backends.reference.worker.ReferenceWorker"
    device_kinds = ("mps",)
    mixes_adapters = True

    def runs_on(self, devices: Sequence[str]) -> bool:
        return kinds_of(devices) <= {"cpu", "mps", "cuda", "xpu"}
