"""The public `Mesh`."""

from typing import Any, Literal

from shardwise.distributed.batch_split import count_rows, split_rows
from shardwise.distributed.rank_mesh import RankMesh
from shardwise.errors import InvalidArgument, check_keywords
from shardwise.sharding.modes import check_rows


class Mesh:
    """Arranges the ranks that `shardwise.launch` or torchrun started for tensor, pipeline and data parallelism.

    Create it on every rank with the same arguments, and pass it to `shardwise.load`, `shardwise.parallelize` or the
    layers of `shardwise.nn` as `mesh=`. `tp * pp * dp` must equal the number of ranks.

    Args:
        tp: The tensor-parallel size: how many consecutive ranks shard each layer. By default, all the ranks that
            `dp` and `pp` leave.
        dp: The data-parallel size: how many replicas of the model there are. Each trains on its share of a batch.
        pp: The number of pipeline stages in a replica. Each holds some of the layers.
        mode: `"1d"` shards each matrix along one axis, as Megatron-LM does. `"2d"`, `"2.5d"` and `"3d"` arrange the
            `tp` ranks as a grid, which shards both axes and the activations too.
        depth: For `"2.5d"`, the number of square grids. By default 2.

    Attributes:
        rank: This process's number among all the ranks, from 0.
        tp_rank: Its number among the ranks that shard the same layers.
        pp_rank: The number of its pipeline stage.
        dp_rank: The number of its replica.

    Example:
        ```python
        def train():
            mesh = shardwise.Mesh(tp=2, dp=2)
            model = shardwise.load("distilbert/distilgpt2", mesh=mesh)


        shardwise.launch(train, ranks=4)
        ```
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
        self._mesh = mesh = RankMesh(tp, dp, pp, mode, depth)
        self.tp, self.dp, self.pp, self.mode, self.depth = mesh.tp, mesh.dp, mesh.pp, mode, mesh.grid.depth
        self.rank, self.tp_rank, self.pp_rank, self.dp_rank = mesh.rank, mesh.tp_rank, mesh.pp_rank, mesh.dp_rank

    def split_batch(self, batch: Any) -> Any:
        """Divides a batch's rows among the data-parallel replicas.

        Each replica computes only its own rows. But the result still looks like the whole batch, as does everything
        that is computed from it, so a loss or a metric needs no all-reduce of your own.

        Args:
            batch: A tensor, or a dict or tuple of tensors, the same on every rank. Its rows need not divide by `dp`.

        Returns:
            The batch in the same structure, to be passed to the model.
        """
        mesh = self._mesh
        if mesh.is_grid:
            check_rows("The batch", count_rows(batch), mesh.grid.rows, mesh.mode, mesh.dp)
        return split_rows(batch, mesh.dp_group, mesh.grid.rows)

    def __repr__(self) -> str:
        return repr(self._mesh)

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self


def rank_mesh(mesh: object) -> RankMesh:
    if not isinstance(mesh, Mesh):
        raise InvalidArgument(f"mesh must be a shardwise.Mesh, not {mesh!r}.")
    return mesh._mesh
