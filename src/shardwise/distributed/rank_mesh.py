"""A mesh as one rank sees it: its coordinates, and its process group along each axis."""

from shardwise.distributed.rank_context import rank_context
from shardwise.errors import InvalidArgument, check_integer
from shardwise.sharding.modes import grid_shape


class RankMesh:
    """Users get it wrapped in a `Mesh`."""

    def __init__(self, tp: int | None, dp: int, pp: int, mode: str, depth: int | None) -> None:
        self.context = context = rank_context()
        self.world, ranks = context.world, context.world.size
        self.dp, self.pp = check_integer("dp", dp, 1), check_integer("pp", pp, 1)
        self.tp = max(1, ranks // (self.dp * self.pp)) if tp is None else check_integer("tp", tp, 1)
        self.grid = grid = grid_shape(self.tp, mode, depth)
        self.mode, self.is_grid = mode, mode != "1d"
        if self.tp * self.pp * self.dp != ranks:
            stages, factor = (f", pp is {pp}", " * pp") if self.pp > 1 else ("", "")
            raise InvalidArgument(
                f"tp is {self.tp}{stages} and dp is {dp}, but {ranks} ranks were started. That must be tp{factor} * dp."
            )
        self.tp_group = context.group(self.tp, 1)
        self.pp_group = context.group(self.pp, self.tp)
        self.dp_group = context.group(self.dp, self.tp * self.pp)
        # The axes of the grid within `tp_group`. In 1D, `head_group` is all of it and the others have one rank.
        self.head_group = context.group(grid.heads, 1)
        self.input_group = context.group(grid.inputs, grid.heads)
        self.weight_group = context.group(grid.weights, grid.heads * grid.inputs)
        self.row_group = context.group(grid.weights * grid.depth, grid.heads * grid.inputs)
        self.depth_group = context.group(grid.depth, self.tp // grid.depth)
        self.rank, self.tp_rank = self.world.index, self.tp_group.index
        self.pp_rank, self.dp_rank = self.pp_group.index, self.dp_group.index

    def __repr__(self) -> str:
        stages, mode = f", pp={self.pp}" * (self.pp > 1), f", mode={self.mode!r}" * self.is_grid
        depth = f", depth={self.grid.depth}" * (self.mode == "2.5d")
        return f"Mesh(tp={self.tp}, dp={self.dp}{stages}{mode}{depth}) on rank {self.rank}"

    def __deepcopy__(self, memo: object) -> "RankMesh":
        return self
