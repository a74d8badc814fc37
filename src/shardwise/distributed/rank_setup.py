"""A rank's first message and its first answer, whatever it runs."""

from dataclasses import dataclass
from typing import Any

from shardwise.distributed.collectives.routes import Route
from shardwise.distributed.placement import Placement
from shardwise.sharding.grid import Grid


@dataclass(frozen=True)
class RankSetup:
    """A rank's first message: all that is known before the config is read."""

    backend: str  # or the library whose code it runs
    device: str
    placement: Placement
    shared_memory: bool  # whether collectives use it, rather than gloo
    expected_bytes: int  # of weights; 0 if unknown
    route: Route  # of all-reduces between GPUs
    rank: int
    grid: Grid
    hosts: tuple[range, ...]  # the ranks of each
    settings: Any = None  # from its platform's `rank_settings`
    # Unless they failed their check on a GPU:
    uses_graphs: bool = True
    uses_kernels: bool = True  # for a module; a decoder gets another backend instead

    @property
    def index(self) -> int:
        """Within its stage."""
        return self.rank % self.grid.tp

    @property
    def stage_by_host(self) -> list[range]:
        stage = self.grid.stage_of(self.rank)
        return [
            both for host in self.hosts if (both := range(max(host.start, stage.start), min(host.stop, stage.stop)))
        ]


@dataclass(frozen=True)
class Ready:
    weight_bytes: int
    cache_bytes: int = 0
