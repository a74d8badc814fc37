"""A backend that lives outside the package. It borrows the native kernels, and notes the size of each step."""

from pathlib import Path
from types import MappingProxyType

from shardwise.backends.cpu.worker import CpuWorker
from shardwise.backends.model_runner import ModelRunner
from shardwise.backends.platform import Platform, StepLimits


class ToyPlatform(Platform):
    name = "toy"
    worker = "support.toy_platform.ToyWorker"
    device_kinds = ("toy",)
    default_devices = "toy"
    declined = MappingProxyType({"training": "Toys do not learn."})
    declined_options = MappingProxyType({("pp",): "toys have one stage"})

    def __init__(self, log=None):
        self._log = log

    def has_kernels_for(self, traits):
        return traits.name == "int8"

    def rank_settings(self, options, devices):
        return self._log

    def step_limits(self, devices):
        return StepLimits(tokens=8, outputs=4)


class ToyWorker(CpuWorker):
    def runner(self, decoders):
        return _NotingRunner(super().runner(decoders), Path(f"{self.setup.settings}{self.setup.rank}"))


class _NotingRunner(ModelRunner):
    def __init__(self, runner, log):
        self._runner, self._log = runner, log

    def run(self, chunks, capturing=False, picks=()):
        with self._log.open("a") as file:
            print(sum(len(chunk.tokens) for chunk in chunks), file=file)
        return self._runner.run(chunks, capturing)
