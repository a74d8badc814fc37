"""What starting any kind of ranks needs: their places, and showing their progress."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from shardwise import native
from shardwise.backends.platform import kinds_of
from shardwise.backends.registry import PLATFORMS, platform_of
from shardwise.config import Options
from shardwise.distributed.caller.pool import Pool
from shardwise.distributed.placement import place_ranks
from shardwise.distributed.rank_setup import RankSetup
from shardwise.errors import CommunicatorFailed, KernelsFailed
from shardwise.host import Host
from shardwise.logger import warn
from shardwise.planning.devices import Machine, Topology, choose_route
from shardwise.planning.kernel_fallback import KernelFallback
from shardwise.sharding.grid import Grid


class Loading(Protocol):
    pool: Pool
    setups: Sequence[RankSetup]

    def wait_until_ready(self, seconds: float) -> bool: ...


L = TypeVar("L", bound=Loading)


def setups_for(
    options: Options,
    host: Host,
    devices: list[str],
    backend: str,
    expected_bytes: int = 0,
    machines: Sequence[Machine] = (),
) -> list[RankSetup]:
    """`backend` may also be the library whose code the ranks run. `expected_bytes` are one replica's.

    Only shares that the user gave may be in `options`. They divide the cores, which other shares follow.
    """
    if native.is_built():
        native.instruction_set()  # refuses a wrong SHARDWISE_ISA before any rank starts
    elif "cpu" in devices and backend not in PLATFORMS:  # the decoder has its own warning
        warn("The native module was not built, so all-reduces are slow. See `shardwise doctor`.")
    route = choose_route(options, devices, machines)
    if backend in PLATFORMS and not PLATFORMS[backend].has_communicator:
        if route.way != "host" and options.all_reduce != "auto":
            warn(f"all_reduce={options.all_reduce!r} has no effect: the {backend} backend goes through host memory.")
        route = route._replace(way="host")
    platform, grid = platform_of(devices), options.grid_of(len(devices))
    shares, settings = [*options.shares_of(grid.tp * grid.pp)] * grid.dp, platform.rank_settings(options, devices)
    if platform.has_one_process:
        grid, shares, devices = Grid(1, 1, 1), [1], list(kinds_of(devices))
    topology = None if machines else Topology.of(host)
    if topology:
        machines = [Machine("", range(grid.ranks), topology.cores, topology.cpu_quota)]
    placements = [
        placement
        for each in machines
        for placement in place_ranks(each.cores, each.cpu_quota, [shares[rank] for rank in each.ranks], options.threads)
    ]
    if topology and expected_bytes and set(devices) == {"cpu"}:
        shares = [*(topology.shares(grid.ranks, options, expected_bytes) or ())] * grid.dp or shares
    hosts, bytes_per_share = tuple(each.ranks for each in machines), expected_bytes * grid.dp / sum(shares)
    return [
        RankSetup(
            backend,
            device,
            placement,
            native.is_built(),
            int(bytes_per_share * share),
            route,
            rank,
            grid,
            hosts,
            settings,
        )
        for rank, (device, placement, share) in enumerate(zip(devices, placements, shares, strict=True))
    ]


def on_next_route(setups: Sequence[RankSetup], failure: CommunicatorFailed) -> list[RankSetup]:
    """For new ranks. Ending a process is the only sure way out of a kernel that hangs."""
    instead = setups[0].route.fallback()
    warn(setups[0].route.explain_fallback(instead, failure))
    return [replace(setup, route=instead) for setup in setups]


def finish_loading(
    ranks: L,
    parameters: int,
    restart: Callable[[Sequence[RankSetup]], L],
    fallback: KernelFallback,
    quiet_seconds: float = 0,
) -> L:
    """The ranks that are ready in the end. `restart` starts new ones, and gives them the same job."""
    while True:
        try:
            _show_loading(ranks, parameters, quiet_seconds)
        except CommunicatorFailed as failure:
            ranks = restart(on_next_route(ranks.setups, failure))
        except KernelsFailed as failure:
            fallback.note(failure)
            ranks = restart(fallback.applied(ranks.setups))
        else:
            fallback.announce()
            return ranks


def _show_loading(ranks: Loading, parameters: int, quiet_seconds: float) -> None:
    shown_from = time.monotonic() + quiet_seconds
    while time.monotonic() < shown_from:
        if ranks.wait_until_ready(0.1):
            return
    from huggingface_hub.utils.tqdm import tqdm

    with tqdm(total=parameters, desc="Loading weights", unit="", unit_scale=True, leave=False) as bar:
        while not ranks.wait_until_ready(0.1):
            if progress := int(ranks.pool.shared_state.loaded.sum()) - bar.n:
                bar.update(progress)
