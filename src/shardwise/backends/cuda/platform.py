"""Choosing among GPUs, and what the Triton kernels need of them."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import TYPE_CHECKING

from shardwise.backends.cuda import discovery
from shardwise.backends.cuda.discovery import Gpu
from shardwise.backends.cuda.self_check.verdicts import Verdicts
from shardwise.backends.platform import (
    SMALLEST_GPU_STEP,
    Finding,
    FoundDevices,
    Overheads,
    Platform,
    StepLimits,
    kinds_of,
    listed,
)
from shardwise.errors import InvalidArgument
from shardwise.host import Host
from shardwise.logger import warn
from shardwise.quantization.formats.ggml import GGML_KINDS
from shardwise.quantization.formats.traits import FormatTraits
from shardwise.sharding.sizes import format_bytes

if TYPE_CHECKING:
    from shardwise.config import Options

_LIMITS = StepLimits(2048, 256)
_LONE_PROCESS_BYTES = 400_000_000  # with no NCCL. A GPU's free memory is measured with one context on it.
_HOST_BYTES = 2_000_000_000  # of an integrated GPU's memory: for the caller, and a rank's PyTorch and CUDA libraries
_CACHE_TOKENS = 524_288  # a full batch of 2,048 each; a GPU's cache takes its memory at once


class CudaPlatform(Platform):
    name = "cuda"
    worker = "shardwise.backends.cuda.worker.CudaWorker"
    device_kinds = ("cuda", "xpu")  # it finds other makers' GPUs too, on which the reference backend runs
    has_numbered_devices = yields_to_cpus = True
    process_bytes = 1_000_000_000  # the CUDA context, NCCL, cuBLAS, graphs and widened weights
    aligns_from_width = 512  # a GPU reads rows several times as fast when they are aligned
    runs_experts_at_once = samples_on_device = has_communicator = True
    mixes_adapters = True
    overheads = Overheads(0.95, 0.6, 12e-6, 50e-6, 2e-6)  # fitted to an H100

    def has_kernels_for(self, traits: FormatTraits) -> bool:
        """They unpack codes of any width, but each table and each kind of coded scales needs its own care."""
        is_plain = traits.values is None and not traits.scale_codes and not traits.has_factors
        return is_plain or traits.name in ("lut4", "fp8", "mxfp4", "nvfp4", *GGML_KINDS)

    def find_default_devices(self, options: "Options", host: Host) -> FoundDevices | None:
        if not (found := discovery.survey()).gpus:
            if found.is_fault:
                warn(f"No GPU is used, since {found.obstacle}.")
            return None
        if options.backend != self.name and not any(gpu.free for gpu in found.gpus):
            warn("No GPU is used, since each is full, or another process has it to itself.")
            return None
        if (least := _least_ranks(options)) > len(found.gpus):
            warn(f"{least} ranks share {', '.join(map(str, found.gpus))}, which is slower than one rank on each.")
        return _found(_fewest_first(found.gpus, options), found.gpus, host)

    def find_devices(self, options: "Options", host: Host) -> FoundDevices:
        devices, least = options.devices, _least_ranks(options)
        if devices in self.device_kinds:
            present, obstacle = _gpus_of(devices)
            if len(present) < least:
                advice = obstacle or f'To put several ranks on one, list it for each: ["{devices}:0", "{devices}:0"].'
                raise InvalidArgument(
                    f"devices={devices!r} needs {least} of them, and there are {len(present)}. {advice}"
                )
            return _found(_fewest_first(present, options), present, host)
        named = [self._with_index(device) for device in (devices if isinstance(devices, list) else [devices] * least)]
        present = []
        for kind in kinds_of(named) & set(self.device_kinds):
            wanted = [device for device in named if device.startswith(kind)]
            of_kind, obstacle = _gpus_of(kind, wanted)
            for device in (each for each in wanted if each not in {gpu.device for gpu in of_kind}):
                others = obstacle or f"Those that PyTorch can use are {', '.join(gpu.device for gpu in of_kind)}."
                raise InvalidArgument(f"There is no device {device!r}. {others}")
            present += of_kind
        return _found([named], present, host)

    def runs_on(self, devices: Sequence[str]) -> bool:
        return kinds_of(devices) == {"cuda"}

    def check_devices(self, devices: Sequence[str]) -> None:
        is_interpreted = set(devices) == {"cpu"} and os.environ.get("TRITON_INTERPRET") == "1"
        if not is_interpreted and not self.runs_on(devices):
            raise InvalidArgument(
                f'backend="cuda" needs an NVIDIA GPU for every rank, and cannot run on {listed(devices)}. '
                "Leave the option out, or see `shardwise doctor`."
            )

    def obstacle(self, gpus: Sequence[Gpu] = ()) -> str | None:
        for gpu in gpus:
            if gpu.capability is None or gpu.is_older_than(7, 5):
                return f"{gpu} is no NVIDIA GPU of sm_75 or later, which the kernels need."
        return discovery.triton_obstacle() if gpus else None

    def warn_of_limits(self, gpus: Sequence[Gpu]) -> None:
        if old := _before_ampere(gpus):
            warn(f"The kernels use no tensor cores on {old}, so long prompts and large batches are slow.")

    def runnable_dtype(self, dtype: str, gpus: Sequence[Gpu]) -> str:
        if dtype == "bfloat16" and (old := _before_ampere(gpus)):
            warn(f'{old} has no bfloat16, so the model runs in float16. Should it overflow, give dtype="float32".')
            return "float16"
        return dtype

    def step_limits(self, devices: Sequence[str]) -> StepLimits:
        return _LIMITS if self.runs_on(devices) else super().step_limits(devices)  # in Triton's interpreter

    def smallest_step(self, devices: Sequence[str]) -> StepLimits:
        return SMALLEST_GPU_STEP if self.runs_on(devices) else super().smallest_step(devices)

    def process_bytes_on(self, devices: Sequence[str], tp: int) -> int:
        return _LONE_PROCESS_BYTES if tp == 1 and len(set(devices)) == len(devices) else self.process_bytes

    def default_cache_tokens(self, devices: Sequence[str], context: int) -> int:
        if not self.runs_on(devices):
            return super().default_cache_tokens(devices, context)
        return min(_LIMITS.outputs * context, _CACHE_TOKENS)

    def all_reduce_methods(self, devices: Sequence[str]) -> tuple[str, ...]:
        return ("nccl", "symmetric", "host") if self.runs_on(devices) else ("host",)

    def rounds_alike(self, instruction_sets: set[str], gpus: Sequence[Gpu]) -> bool:
        return len({gpu.name for gpu in gpus}) <= 1

    def examine(self, time_all_reduce: Callable[[list[str]], Finding]) -> Iterator[Finding]:
        from importlib.metadata import version  # late, since every start imports this module

        if not (found := discovery.survey()).gpus:
            advice = (
                "Install a driver and a build of PyTorch that suit each other and the GPU." if found.is_fault else ""
            )
            yield Finding("GPUs", f"none that can be used: {found.obstacle}", advice)
            return
        for gpu in found.gpus:
            free = f"{format_bytes(_free_memory(gpu, Host())[0])} of {format_bytes(gpu.total)} free"
            yield Finding("GPU", f"{gpu}, {free}{', shared with the CPUs' * gpu.is_integrated}", _limits_of(gpu))
        obstacle = discovery.triton_obstacle()
        yield Finding("Triton", "cannot run, so decoding is slow" if obstacle else version("triton"), obstacle or "")
        yield from _self_checks(found.gpus)
        if len(found.gpus) > 1:
            yield _peer_access(found.gpus)
            yield time_all_reduce([gpu.device for gpu in found.gpus if gpu.free])

    def _with_index(self, device: str) -> str:
        kind, _, index = device.partition(":")
        return f"{kind}:{int(index or 0)}" if kind in self.device_kinds else device


def _least_ranks(options: "Options") -> int:
    return (1 if options.tp == "auto" else int(options.tp)) * options.pp * options.dp


def _found(choices: list[list[str]], present: list[Gpu], host: Host) -> FoundDevices:
    used = [gpu for gpu in present if gpu.device in choices[-1]]
    free = {gpu.device: _free_memory(gpu, host) for gpu in used}
    return FoundDevices(choices, dict.fromkeys(["cpu", *choices[-1]], host.free_memory()) | free, used)


def _free_memory(gpu: Gpu, host: Host) -> tuple[int, str]:
    """For an integrated GPU, the driver takes cached files for used memory, and knows of no container's limit."""
    if not gpu.is_integrated or not gpu.free:
        return gpu.free, f"the GPU {gpu.device}"
    return max(0, host.free_memory()[0] - _HOST_BYTES), f"the GPU {gpu.device}, which shares the host's memory,"


def _gpus_of(kind: str, measured: list[str] | None = None) -> tuple[list[Gpu], str]:
    """If there are none, with a sentence that says why."""
    found = discovery.survey(measured) if kind == "cuda" else discovery.Survey([], "PyTorch sees none")
    is_nvidia = kind == "cuda" and discovery.torch_cuda_version() is not None
    present = found.gpus if is_nvidia else discovery.seen_by_torch(kind)
    return present, "" if present else f"No GPU can be used, since {found.obstacle}."


def _fewest_first(present: list[Gpu], options: "Options") -> list[list[str]]:
    """The emptiest GPUs first. An older one would limit every rank, so it joins only if the ranks need it."""
    most, least = max(1, *(gpu.free for gpu in present)), _least_ranks(options)

    def age(gpu: Gpu) -> int:
        return gpu.is_older_than(8, 0) + gpu.is_older_than(7, 5)

    first, *others = ordered = sorted(present, key=lambda gpu: (not gpu.free, age(gpu), -round(10 * gpu.free / most)))
    alike = [first.device, *(gpu.device for gpu in others if gpu.free and age(gpu) == age(first))]
    if options.tp != "auto" or len(alike) < least:
        return [[ordered[rank % len(ordered)].device for rank in range(least)]]
    return [alike[:count] for count in range(least, len(alike) + 1, least)]


def _before_ampere(gpus: Sequence[Gpu]) -> Gpu | None:
    return next((gpu for gpu in gpus if gpu.is_older_than(8, 0)), None)


def _limits_of(gpu: Gpu) -> str:
    if gpu.is_older_than(7, 5):
        return "It is too old for the kernels, so the slow reference backend runs, in float16 or float32."
    return "Models run in float16 or float32 on it, and without tensor cores." if gpu.is_older_than(8, 0) else ""


def _self_checks(present: list[Gpu]) -> Iterator[Finding]:
    for gpu in {gpu.card: gpu for gpu in present}.values():
        found = Verdicts([gpu.card]).listed()
        if formats := sorted({name for _, each in found if not each.cause for name in each.subject.split(", ")}):
            yield Finding("Kernel check", f"{gpu.name}: passed, with {', '.join(formats)} weights")
        for path, each in (pair for pair in found if pair[1].cause):
            advice = f"{each.cause.splitlines()[0]} See {path}, and delete it to check again."
            yield Finding("Kernel check", f"{gpu.name}: {each.explanation}", advice)
        if not found:
            yield Finding("Kernel check", f"{gpu.name}: none yet with these versions. It runs when a model loads.")


def _peer_access(present: list[Gpu]) -> Finding:
    pairs = list(combinations(present, 2))
    apart = [f"{a.device} and {b.device}" for a, b in pairs if b.device not in a.peers or a.device not in b.peers]
    if not apart:
        return Finding("Peer access", "between all GPUs")
    which = "any GPUs" if len(apart) == len(pairs) else ", ".join(apart)
    return Finding("Peer access", f"none between {which}", "NCCL copies through host memory there, which is slower.")
