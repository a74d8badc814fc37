"""The ranks of a program that runs on every one of them."""

import atexit
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from shardwise.distributed.axis_group import Place
from shardwise.distributed.batch_split import count_rows, split_rows
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.distributed.collectives.gloo import GlooGroup, distributed
from shardwise.distributed.collectives.process_group import gather, has_launcher
from shardwise.distributed.seeds import share_unchosen_seed
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer, check_keywords
from shardwise.sharding.modes import check_rows, sides_of

_PLACES = WeakKeyDictionary[Any, Place]()  # for as long as torch's default group lasts


class Mesh:
    """All the ranks that `shardwise.launch` or torchrun started: `dp` replicas of `pp` stages of `tp` ranks.

    Args:
        tp: The consecutive ranks that split each layer. By default, as many as `dp` and `pp` leave.
        dp: The copies of a model, each of which trains on its own part of a batch.
        pp: The pipeline stages of a copy, each of which holds some of the layers.
        mode: "2d", "2.5d" and "3d" arrange the `tp` ranks as a grid, which also divides every activation.
        depth: For "2.5d", how many square grids there are. By default 2.
    """

    def __init__(
        self,
        *,
        tp: int | None = None,
        dp: int = 1,
        pp: int = 1,
        mode: Literal["1d", "2d", "2.5d", "3d"] = "1d",
        depth: int | None = None,
        **unknown: Any,
    ) -> None:
        check_keywords(unknown, ["tp", "dp", "pp", "mode", "depth"])
        self._place = place = _place_among_all_ranks()
        self._ranks = ranks = distributed.get_world_size()
        self.dp: int = check_integer("dp", dp, 1)
        self.pp: int = check_integer("pp", pp, 1)
        self.tp: int = max(1, ranks // (self.dp * self.pp)) if tp is None else check_integer("tp", tp, 1)
        self._sides = sides = sides_of(self.tp, mode, depth)
        self.mode, self.depth = mode, sides.depth
        if self.tp * self.pp * self.dp != ranks:
            stages, factor = (f", pp is {pp}", " * pp") if self.pp > 1 else ("", "")
            raise InvalidArgument(
                f"tp is {self.tp}{stages} and dp is {dp}, but {ranks} ranks were started. That must be tp{factor} * dp."
            )
        self._world = place.group
        self._splitting = place.line(self.tp, 1)
        self._stages = place.line(self.pp, self.tp)
        self._replicas = place.line(self.dp, self.tp * self.pp)
        self._heads = place.line(sides.heads, 1)
        self._inputs = place.line(sides.inputs, sides.heads)
        self._weights = place.line(sides.weights, sides.heads * sides.inputs)
        self._rows = place.line(sides.weights * sides.depth, sides.heads * sides.inputs)
        self._depth = place.line(sides.depth, self.tp // sides.depth)
        self.rank: int = distributed.get_rank()
        self.tp_rank: int = self._splitting.index
        self.pp_rank: int = self._stages.index
        self.dp_rank: int = self._replicas.index

    def split_batch(self, batch: Any) -> Any:
        """Divides the rows of a tensor, or of each tensor in a dict or a tuple, among the replicas.

        The result still looks like the whole batch, and so does everything that is computed from it. The rows need
        not divide by `dp`.
        """
        if self._is_grid:
            check_rows("The batch", count_rows(batch), self._sides.rows, self.mode, self.dp)
        return split_rows(batch, self._replicas, self._sides.rows)

    def __repr__(self) -> str:
        stages, mode = f", pp={self.pp}" * (self.pp > 1), f", mode={self.mode!r}" * self._is_grid
        depth = f", depth={self.depth}" * (self.mode == "2.5d")
        return f"Mesh(tp={self.tp}, dp={self.dp}{stages}{mode}{depth}) on rank {self.rank}"

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    @property
    def _is_grid(self) -> bool:
        return self.mode != "1d"

    def _sum(self, partial: Tensor) -> Tensor:
        return self._splitting.sum(partial)

    def _links(self, device: str, way: str = "auto") -> Communicator:
        """Those among all the ranks."""
        place = self._place
        if place.links is None:
            place.way = place.way if way == "auto" else way
        elif way not in ("auto", place.way) and self._ranks > 1:
            raise InvalidArgument(
                f"all_reduce is {way!r}, but these ranks have opened their links with {place.way!r}. "
                "Give the option to launch, or under torchrun to the first load."
            )
        return place.open_links(device)

    def _from_first(self, value: Any) -> Any:
        return gather(self._world, None if self.rank else value)[0]


def attach(place: Place) -> None:
    _PLACES[distributed.group.WORLD] = place


def _place_among_all_ranks() -> Place:
    if not distributed.is_initialized():
        if not has_launcher():
            raise ShardwiseError(
                "A mesh or a parallel layer needs a program that runs on every rank. Put the code in a function and "
                "call shardwise.launch(function, ranks=2), or start the script with torchrun --nproc-per-node 2."
            )
        distributed.init_process_group("gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    if distributed.group.WORLD not in _PLACES:
        heartbeat = np.zeros(1, np.uint64)
        attach(Place(GlooGroup(distributed.new_group(backend="gloo"), heartbeat), heartbeat))
        share_unchosen_seed(_PLACES[distributed.group.WORLD].group)
    return _PLACES[distributed.group.WORLD]
