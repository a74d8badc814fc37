"""The native kernels, on this host's cores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardwise import native
from shardwise.backends.cuda.discovery import Gpu
from shardwise.backends.platform import FoundDevices, Overheads, Platform
from shardwise.errors import ShardwiseError
from shardwise.host import Host
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.ggml import GGML_KINDS
from shardwise.quantization.formats.traits import FormatTraits

if TYPE_CHECKING:
    from shardwise.config import Options


class CpuPlatform(Platform):
    name = "cpu"
    worker = "shardwise.backends.cpu.worker.CpuWorker"
    device_kinds = ("cpu",)
    default_devices = "cpu"
    mixes_adapters = True
    process_bytes = 40_000_000  # Python with NumPy
    overheads = Overheads(1.0, 0.7, 10e-6, 300e-6, 100e-6)

    def find_default_devices(self, options: "Options", host: Host) -> FoundDevices:
        return self.find_devices(options, host)

    def check_devices(self, devices: Sequence[str]) -> None:
        super().check_devices(devices)
        if not native.is_built():
            raise ShardwiseError(f'backend="cpu" needs the native module, which was not built. {native.BUILD_ADVICE}')

    def obstacle(self, gpus: Sequence[Gpu] = ()) -> str | None:
        return None if native.is_built() else "the native module was not built. See `shardwise doctor`."

    def has_kernels_for(self, traits: FormatTraits) -> bool:
        return traits.name in ("int8", "int6", "int5", "int4", "lut4", "fp8", "mxfp4", "nvfp4", *GGML_KINDS)

    def block_bytes(self, quant_format: QuantFormat) -> float:
        return quant_format.packed_bytes

    def rounds_alike(self, instruction_sets: set[str], gpus: Sequence[Gpu]) -> bool:
        return len(instruction_sets) <= 1
