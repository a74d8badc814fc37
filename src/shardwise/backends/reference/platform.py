"""Plain PyTorch, on any device that it has."""

from collections.abc import Sequence

from shardwise.backends.platform import SMALLEST_GPU_STEP, Platform, StepLimits, kinds_of


class ReferencePlatform(Platform):
    name = "reference"
    worker = "shardwise.backends.reference.worker.ReferenceWorker"
    device_kinds = ("mps",)
    mixes_adapters = runs_experts_at_once = True

    def runs_on(self, devices: Sequence[str]) -> bool:
        return kinds_of(devices) <= {"cpu", "mps", "cuda", "xpu"}

    def step_limits(self, devices: Sequence[str]) -> StepLimits:
        """On a GPU, a shorter step would take no less time, since Python issues each of its operations."""
        return StepLimits(2048, 256) if kinds_of(devices) == {"cuda"} else super().step_limits(devices)

    def smallest_step(self, devices: Sequence[str]) -> StepLimits:
        return SMALLEST_GPU_STEP if kinds_of(devices) == {"cuda"} else super().smallest_step(devices)
