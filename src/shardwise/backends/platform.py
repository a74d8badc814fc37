"""What a backend states about itself. The caller reads it, so a `platform.py` imports no torch, Triton or JAX."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal, NamedTuple

from shardwise.backends.cuda.discovery import Gpu
from shardwise.errors import InvalidArgument
from shardwise.host import Host
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.formats.traits import FormatTraits

if TYPE_CHECKING:
    from shardwise.config import Options

FreeMemory = dict[str, tuple[int, str]]  # by device: bytes, and what has them
# What a platform may decline, beside options. All are about a model that runs on its own code.
Feature = Literal["training", "generation", "generate_method", "quantized"]


class FoundDevices(NamedTuple):
    choices: list[list[str]]  # one device for each rank, fewest ranks first
    free_memory: FreeMemory
    gpus: Sequence[Gpu] = ()  # of the choices


class StepLimits(NamedTuple):
    tokens: int
    outputs: int  # rows of logits


class Quota(NamedTuple):
    """What a large call may always add to a small one's step. Each makes that step about half as long again."""

    sequences: int
    prompt_tokens: int
    late_prompt_tokens: int  # they attend to more, and so cost more


class Overheads(NamedTuple):
    """What the kernels reach of a device's peaks, and fixed costs in seconds."""

    bandwidth_share: float
    arithmetic_share: float
    layer: float  # norms, and starting its kernels
    step: float  # for each stage: passing the order on, and Python
    request: float  # scheduling and sampling


class Finding(NamedTuple):
    """A line of `shardwise doctor`."""

    topic: str
    fact: str
    advice: str = ""
    fatal: bool = False


STEP_TOKENS, STEP_OUTPUTS = 512, 128
SMALLEST_GPU_STEP = StepLimits(256, 32)
CPU_QUOTA, ACCELERATOR_QUOTA = Quota(4, 8, 4), Quota(64, 512, 512)
CPU_TOKEN_COST, ACCELERATOR_TOKEN_COST = 0.08, 0.01
TORCH_PROCESS_BYTES = 250_000_000  # Python with torch


class Platform:
    """The defaults are those of plain PyTorch, with one process for each rank."""

    name: str  # as the `backend` option takes it
    worker: str  # the dotted name of its `Worker`, which only a rank imports

    # Devices
    device_kinds: tuple[str, ...] = ()  # that it finds and speaks for, such as "cuda", whichever backend runs on them
    has_numbered_devices = False
    default_devices = "auto"  # where `backend` names it and `devices` is left out
    yields_to_cpus = False  # under devices="auto", for a model that its devices cannot hold
    has_one_process = False  # which drives all the devices
    traces_modules = False  # its devices run a torch module only as traced programs, with shards of one shape

    # Memory
    process_bytes = TORCH_PROCESS_BYTES  # on each rank's device, beside weights, activations and the cache
    pads_shards = False  # every rank holds as much of each tensor as any other
    aligns_from_width = math.inf  # MLPs at least this wide are sharded in whole quantization blocks
    runs_experts_at_once = False  # all of a token's, so their activations add up
    samples_on_device = False

    # Speed
    overheads: Overheads | None = None  # None if there is no estimate for it
    compiles_ahead = False  # a program for each shape of step, on first use or in `warmup`

    # Collectives
    has_communicator = False  # it all-reduces device tensors in their own dtype, and not float32 in host memory

    # What it cannot do
    layer_features: frozenset[str] | None = None  # those that it has of what a model's spec `needs`; None for all
    mixes_adapters = False  # its `embed` and `linear` take an AdaptedMatrix
    declined: Mapping[Feature, str] = MappingProxyType({})  # with the message that refuses it
    declined_options: Mapping[tuple[str, ...], str] = MappingProxyType({})  # with the reason
    own_options: Mapping[tuple[str, ...], str] = MappingProxyType({})  # with the reason why other devices refuse them

    def has_device(self, name: str) -> bool:
        """Whether the `devices` option may hold this."""
        found = re.fullmatch(r"(\w+)(:\d+)?" if self.has_numbered_devices else r"(\w+)", name)
        return found is not None and found[1] in self.device_kinds

    def check_options(self, options: "Options") -> None:
        """For its devices. It may also settle those that were left open."""

    def require(self, feature: Feature, **details: str) -> None:
        if feature in self.declined:
            raise InvalidArgument(self.declined[feature].format(**details))

    def has_kernels_for(self, traits: FormatTraits) -> bool:
        """A kernel would misread the codes of a format that it was not written for."""
        return True

    def check_formats(self, kinds: Iterable[str]) -> None:
        if lacking := sorted(kind for kind in set(kinds) if not self.has_kernels_for(FORMATS[kind])):
            names = " or ".join(lacking)
            raise InvalidArgument(f'The {self.name} backend has no kernels for {names}. Use backend="reference".')

    def block_bytes(self, quant_format: QuantFormat) -> float:
        """That 32 weights take in its memory."""
        return quant_format.block_bytes

    def find_default_devices(self, options: "Options", host: Host) -> FoundDevices | None:
        """For devices="auto". With None, the next platform is asked."""
        return None

    def find_devices(self, options: "Options", host: Host) -> FoundDevices:
        """Those that the options name. By default they use the host's memory, and a NUMA node gets one rank."""
        devices, stages = options.devices, options.pp * options.dp
        if not isinstance(devices, list):
            nodes = len({core.node for core in host.cores()}) if devices in ("auto", "cpu") else 1
            tp = max(1, nodes // stages) if options.tp == "auto" else int(options.tp)
            devices = ["cpu" if devices == "auto" else devices] * tp * stages
        return FoundDevices([devices], dict.fromkeys(["cpu", *devices], host.free_memory()))

    def runs_on(self, devices: Sequence[str]) -> bool:
        return kinds_of(devices) <= set(self.device_kinds)

    def check_devices(self, devices: Sequence[str]) -> None:
        """Where `backend` names it."""
        if not self.runs_on(devices):
            raise InvalidArgument(f'backend="{self.name}" cannot run on {listed(devices)}. Leave the option out.')

    def obstacle(self, gpus: Sequence[Gpu] = ()) -> str | None:
        """Why its kernels cannot run on this host. Unless `backend` names it, the next platform then runs."""
        return None

    def warn_of_limits(self, gpus: Sequence[Gpu]) -> None:
        """Where it runs, but slowly."""

    def runnable_dtype(self, dtype: str, gpus: Sequence[Gpu]) -> str:
        """It warns if that is another."""
        return dtype

    def rank_settings(self, options: "Options", devices: Sequence[str]) -> object:
        """What its worker finds in `RankSetup.settings`."""
        return None

    def step_limits(self, devices: Sequence[str]) -> StepLimits:
        return StepLimits(STEP_TOKENS, STEP_OUTPUTS)

    def smallest_step(self, devices: Sequence[str]) -> StepLimits:
        """Steps are halved down to this where their working memory is needed for the model."""
        return self.step_limits(devices)

    def process_bytes_on(self, devices: Sequence[str], tp: int) -> int:
        """`process_bytes`, or less where that counts what these ranks do without."""
        return self.process_bytes

    def default_cache_tokens(self, devices: Sequence[str], context: int) -> int:
        """The cache gets one whole context if that is more, and less if memory is short."""
        return 65_536

    def gathered_attention(self, limits: StepLimits, context: int) -> tuple[int, int]:
        """If it pads shards: how many cached tokens attention copies at once, and how many scores a head keeps."""
        return 0, 0

    def quota(self, device: str) -> Quota:
        return CPU_QUOTA if device == "cpu" else ACCELERATOR_QUOTA

    def token_cost(self, devices: Sequence[str]) -> float:
        """Of each further token in a step, as a share of a step for one token."""
        return CPU_TOKEN_COST if "cpu" in devices else ACCELERATOR_TOKEN_COST

    def all_reduce_methods(self, devices: Sequence[str]) -> tuple[str, ...]:
        """Values of the `all_reduce` option that its devices have. The first is the default."""
        return ("host",)

    def rounds_alike(self, instruction_sets: set[str], gpus: Sequence[Gpu]) -> bool:
        """Whether several ranks get the same bits from one product. PyTorch's may even depend on the threads."""
        return False

    def examine(self, time_all_reduce: Callable[[list[str]], Finding]) -> Iterator[Finding]:
        """For `shardwise doctor`. `time_all_reduce` starts a rank on each of the devices that it is given."""
        return iter(())


def kinds_of(devices: Sequence[str]) -> set[str]:
    return {device.partition(":")[0] for device in devices}


def listed(devices: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(devices))
