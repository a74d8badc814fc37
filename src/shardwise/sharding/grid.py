"""How ranks are numbered: replica by replica, and within a replica stage by stage."""

from typing import NamedTuple


class Grid(NamedTuple):
    tp: int
    pp: int = 1
    dp: int = 1

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.stated().items())

    def stated(self) -> dict[str, int]:
        """The sizes that a user would give."""
        return {name: size for name, size in self._asdict().items() if size > 1 or name == "tp"}

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def stages(self) -> list[range]:
        """Of all the replicas."""
        return [self.stage_of(rank) for rank in range(0, self.ranks, self.tp)]

    @property
    def replicas(self) -> list[range]:
        return [self.replica_of(rank) for rank in range(0, self.ranks, self.tp * self.pp)]

    def stage_of(self, rank: int) -> range:
        return _run_of(rank, self.tp)

    def replica_of(self, rank: int) -> range:
        return _run_of(rank, self.tp * self.pp)

    def neighbour(self, rank: int, steps: int) -> int:
        """The like rank of a later or earlier stage. After the last stage comes the first."""
        replica = self.replica_of(rank)
        return replica[(rank - replica.start + steps * self.tp) % len(replica)]


def _run_of(rank: int, size: int) -> range:
    return range(rank - rank % size, rank - rank % size + size)
