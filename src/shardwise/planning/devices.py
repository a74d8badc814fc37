"""Which devices and back end the options come to, and how much memory each device has free."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from shardwise import native
from shardwise.backends.cuda import discovery
from shardwise.backends.cuda.discovery import Gpu
from shardwise.config import Options, is_xla
from shardwise.distributed.collectives.routes import Route
from shardwise.errors import InvalidArgument, ShardwiseError, warn
from shardwise.host import Core, Host
from shardwise.planning import xla_devices

FreeMemory = dict[str, tuple[int, str]]  # by device: bytes, and what has them
_ALIKE = 0.85  # a card with this much of another's free memory gets an equal share
_SHARE_STEPS = 24  # coarse, so that a little more or less free memory gives the same layout


class Machine(NamedTuple):
    """A host, and the ranks that it runs."""

    name: str
    ranks: range
    cores: list[Core]
    cpu_quota: float | None
    instruction_set: str = ""


def memory_on(host: int, device: str) -> str:
    """A key in a cluster's FreeMemory."""
    return f"{device}/{host}"


def memories_of(devices: Sequence[str], machines: Sequence[Machine]) -> list[str]:
    """For each rank, its key in FreeMemory."""
    if not machines:
        return list(devices)
    return [memory_on(index, devices[rank]) for index, machine in enumerate(machines) for rank in machine.ranks]


@dataclass(frozen=True)
class AvailableDevices:
    """Where a model may run. Make it before any rank starts and claims memory."""

    choices: list[list[str]]  # one device for each rank, fewest ranks first; the first that holds the model is used
    free_memory: FreeMemory
    cards: list[Gpu] = field(default_factory=list)  # of the choices
    machines: Sequence[Machine] = ()  # of a cluster

    @staticmethod
    def find(options: Options, host: Host) -> "AvailableDevices":
        if options.on_xla:
            free = xla_devices.free_memory(options, host)
            return AvailableDevices([list(free)], free)
        choices, present = _choices(options, host)
        used = [card for card in present if card.device in choices[-1]]
        free = dict.fromkeys(["cpu", "mps"], host.free_memory()) | {
            card.device: (card.free, f"the GPU {card.device}") for card in used
        }
        choose_route(options, choices[-1])  # refuses early
        return AvailableDevices(choices, free, used)

    def options_on(self, devices: list[str], options: Options) -> Options:
        """With shares that follow the free memory of unequal cards, and a back end that the cards can run."""
        ranks_on, size = Counter(memories := memories_of(devices, self.machines)), len(devices) // options.dp
        of_each = [self.free_memory[memory][0] / ranks_on[memory] for memory in memories]
        room = [min(of_each[rank::size]) for rank in range(size)]  # the replicas are laid out alike
        are_cards = set(devices) <= {card.device for card in self.cards}
        if options.shares is None and are_cards and min(room) < _ALIKE * max(room):
            shares = [max(1, round(_SHARE_STEPS * each / max(room))) for each in room]
            options = replace(options, shares=shares)
        return replace(options, backend="reference") if options.backend == "auto" and self.obstacle else options

    def splits_a_stage(self, tp: int) -> bool:
        """Between hosts."""
        return any(machine.ranks.start % tp for machine in self.machines)

    def rounds_alike(self, backend: str, tp: int) -> bool:
        """Whether a stage's ranks get the same bits from one product. PyTorch's may even depend on the threads."""
        if backend == "cpu":
            return not self.splits_a_stage(tp) or len({each.instruction_set for each in self.machines}) == 1
        return tp == 1 or backend == "xla" or (backend == "cuda" and len({card.name for card in self.cards}) <= 1)

    def runnable(self, dtype: str) -> str:
        return self._bfloat16_or_else if dtype == "bfloat16" else dtype

    def check_kernels(self, options: Options) -> None:
        """For the fast decoder: says what the cards cannot do."""
        if options.backend == "cuda" and self.obstacle:
            raise ShardwiseError(f'backend="cuda" cannot run: {self.obstacle}')
        if options.backend == "auto" and self.obstacle:
            warn(f"The slow reference back end runs on the GPUs: {self.obstacle}")
        elif options.backend != "reference" and (old := self._older_than(8, 0)):
            warn(f"The kernels use no tensor cores on {old}, so long prompts and large batches are slow.")

    @cached_property
    def obstacle(self) -> str | None:
        """To the cuda back end."""
        for card in self.cards:
            if card.capability is None or card.is_older_than(7, 5):
                return f"{card} is no NVIDIA card of sm_75 or later, which the kernels need."
        return discovery.triton_obstacle() if self.cards else None

    @cached_property
    def _bfloat16_or_else(self) -> str:
        if old := self._older_than(8, 0):
            warn(f'{old} has no bfloat16, so the model runs in float16. Should it overflow, give dtype="float32".')
        return "float16" if old else "bfloat16"

    def _older_than(self, major: int, minor: int) -> Gpu | None:
        return next((card for card in self.cards if card.is_older_than(major, minor)), None)


def choose_backend(options: Options, devices: list[str]) -> str:
    on_cpus, listed = set(devices) == {"cpu"}, ", ".join(dict.fromkeys(devices))
    if options.backend != "auto" and (options.backend == "xla") != is_xla(devices):
        raise InvalidArgument(f'backend="{options.backend}" cannot run on {listed}. Leave the option out.')
    if is_xla(devices):
        return "xla"
    if options.backend == "auto":
        return "cuda" if _are_cuda(devices) else "cpu" if on_cpus and native.is_built() else "reference"
    if options.backend == "cpu" and not on_cpus:
        raise InvalidArgument(f'backend="cpu" cannot run on {listed}. Leave the option out.')
    if options.backend == "cpu" and not native.is_built():
        raise ShardwiseError(f'backend="cpu" needs the native module, which was not built. {native.BUILD_ADVICE}')
    is_interpreted = on_cpus and os.environ.get("TRITON_INTERPRET") == "1"
    if options.backend == "cuda" and not is_interpreted and not _are_cuda(devices):
        raise InvalidArgument(
            f'backend="cuda" needs an NVIDIA GPU for every rank, and cannot run on {listed}. Leave the option out, '
            "or see `shardwise doctor`."
        )
    return options.backend


def choose_route(options: Options, devices: list[str], machines: Sequence[Machine] = ()) -> Route:
    """The first to try."""
    if options.all_reduce in ("nccl", "symmetric") and not _are_cuda(devices):
        raise InvalidArgument(
            f"all_reduce={options.all_reduce!r} needs a GPU for every rank, and cannot run on "
            f"{', '.join(dict.fromkeys(devices))}. Leave the option out."
        )
    if options.grid_of(len(devices)).tp == 1 or not _are_cuda(devices):
        return Route()
    shares_cards = len(set(memories_of(devices, machines))) < len(devices)
    return Route("nccl" if options.all_reduce == "auto" else options.all_reduce, shares_cards)


def _are_cuda(devices: list[str]) -> bool:
    return all(device.startswith("cuda") for device in devices)


def _choices(options: Options, host: Host) -> tuple[list[list[str]], list[Gpu]]:
    devices, stages = options.devices, options.pp * options.dp
    ranks = None if options.tp == "auto" else int(options.tp) * stages
    least = ranks or stages
    if devices in ("cuda", "xpu"):
        present, obstacle = _cards_of(devices)
        if len(present) < least:
            advice = obstacle or f'To put several ranks on one, list it for each: ["{devices}:0", "{devices}:0"].'
            raise InvalidArgument(f"devices={devices!r} needs {least} of them, and there are {len(present)}. {advice}")
        return _fewest_first(present, ranks, stages), present
    if devices == "auto" and options.backend != "cpu":
        if present := (found := discovery.survey()).gpus:
            if least > len(present):
                warn(f"{least} ranks share {', '.join(map(str, present))}, which is slower than one rank on each.")
            return _fewest_first(present, ranks, stages), present
        if found.is_fault:
            warn(f"No GPU is used, since {found.obstacle}.")
    if devices in ("auto", "cpu"):
        return [["cpu"] * (ranks or stages * max(1, len({core.node for core in host.cores()}) // stages))], []
    named = [_with_index(device) for device in (devices if isinstance(devices, list) else [devices] * least)]
    present = []
    for kind in {device.partition(":")[0] for device in named} - {"cpu", "mps"}:
        wanted = [device for device in named if device.startswith(kind)]
        of_kind, obstacle = _cards_of(kind, wanted)
        for device in (each for each in wanted if each not in {card.device for card in of_kind}):
            others = obstacle or f"Those that PyTorch can use are {', '.join(card.device for card in of_kind)}."
            raise InvalidArgument(f"There is no device {device!r}. {others}")
        present += of_kind
    return [named], present


def _with_index(device: str) -> str:
    kind, _, index = device.partition(":")
    return f"{kind}:{int(index or 0)}" if kind in ("cuda", "xpu") else device


def _cards_of(kind: str, measured: list[str] | None = None) -> tuple[list[Gpu], str]:
    """If there are none, with a sentence that says why."""
    found = discovery.survey(measured) if kind == "cuda" else discovery.Survey([], "PyTorch sees none")
    is_nvidia = kind == "cuda" and discovery.torch_cuda_version() is not None
    present = found.gpus if is_nvidia else discovery.seen_by_torch(kind)
    return present, "" if present else f"No GPU can be used, since {found.obstacle}."


def _fewest_first(present: list[Gpu], ranks: int | None, stages: int) -> list[list[str]]:
    """The emptiest cards first. An older card would limit every rank, so it joins only if `ranks` needs it."""
    most = max(1, *(card.free for card in present))

    def age(card: Gpu) -> int:
        return card.is_older_than(8, 0) + card.is_older_than(7, 5)

    ordered = sorted(present, key=lambda card: (not card.free, age(card), -round(10 * card.free / most)))
    if ranks:
        return [[ordered[rank % len(ordered)].device for rank in range(ranks)]]
    first, *others = ordered
    alike = [first.device, *(card.device for card in others if card.free and age(card) == age(first))]
    return [alike[:count] for count in range(stages, len(alike) + 1, stages)] or _fewest_first(present, stages, stages)
