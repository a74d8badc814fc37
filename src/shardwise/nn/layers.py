"""Linear layers and an embedding table whose weights are divided among the ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.distributed.mesh import Mesh, rank_mesh
from shardwise.distributed.rank_mesh import RankMesh
from shardwise.errors import InvalidArgument, check_integer
from shardwise.global_tensor import as_local
from shardwise.global_tensor.collectives import with_backward
from shardwise.global_tensor.parameters import make_global
from shardwise.global_tensor.placements import AxisShard, WeightShard
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.slicing import take, widen
from shardwise.nn.intercept import look_up_own
from shardwise.sharding.ranges import Dealer, scaled
from shardwise.sharding.regions import Split, join


class _Layer(nn.Module):
    """`local_range` is what this rank holds of the sharded size."""

    weight: nn.Parameter

    def __init__(self, size_name: str, size: int, head_size: int, mesh: Mesh | None) -> None:
        super().__init__()
        self._mesh, self._size = rank_mesh(mesh or Mesh()), check_integer(size_name, size, 1)
        if self._mesh.is_grid or self._mesh.pp > 1:
            raise InvalidArgument(
                f'Parallel layers need mode="1d" and pp=1, not {self._mesh}. Build the model from torch\'s layers, '
                "and give it to shardwise.parallelize."
            )
        if size % check_integer("head_size", head_size, 1):
            raise InvalidArgument(f"{size_name} is {size}, which is no multiple of the head_size {head_size}.")
        self._ranges = [scaled(run, head_size) for run in Dealer([1] * self._mesh.tp).deal(size // head_size)]
        self.local_range = self._ranges[self._mesh.tp_rank]
        self._split_axes: dict[str, int] = {}
        self._seed = self._mesh.world.broadcast_object(int(torch.randint(2**62, (), device="cpu")))

    def extra_repr(self) -> str:
        return f"{self.local_range.start}:{self.local_range.stop} of {self._size}, weight={list(self.weight.shape)}"

    def _add(self, name: str, shape: list[int], axis: int | None, bound: float | None, **placement: Any) -> None:
        """Uniform within `bound`, or else normal, as torch's own layers start. Whole tensors agree between ranks."""
        if axis is not None:
            self._split_axes[name], shape[axis] = axis, len(self.local_range)
        values = torch.empty(shape, **placement)
        if not values.is_meta:
            stream = 0 if axis is None else 1 + self._mesh.tp_rank + self._mesh.tp * len(self._parameters)
            generator = torch.Generator(values.device).manual_seed(self._seed + stream)
            values = (
                values.uniform_(-bound, bound, generator=generator) if bound else values.normal_(generator=generator)
            )
        self.register_parameter(name, parameter := nn.Parameter(values))
        if axis is not None and self._mesh.tp > 1:
            slicing = AxisShard(self._mesh.head_group, axis, tuple((run,) for run in self._ranges), self._size)
            make_global(parameter, WeightShard((slicing,), keeps_shape=True))

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        with scope.inside(self):
            return super()._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _splits(self) -> dict[str, Split]:
        ranges = tuple((run,) for run in self._ranges)
        return {name: Split("sliced", axis, ranges) for name, axis in self._split_axes.items()}

    def _own(self, x: Tensor) -> Tensor:
        return take(x, -1, (self.local_range,))

    def _gathered(self, x: Tensor) -> Tensor:
        return self._mesh.tp_group.all_reduce(widen(x, -1, (self.local_range,), self._size))

    @as_local()
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "local_range"] = torch.tensor([self.local_range.start, self.local_range.stop])

    @as_local()
    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Takes whole tensors, or this rank's own state. `state` is torch's copy, and ours to change."""
        own = [self.local_range.start, self.local_range.stop]
        if (saved := state.pop(prefix + "local_range", None)) is not None:
            if saved.tolist() != own:
                raise InvalidArgument(f"{prefix}weight is the shard {saved.tolist()}, but this rank holds {own}.")
        else:
            for name, axis in self._split_axes.items():
                if (whole := state.get(prefix + name)) is None:
                    continue
                if whole.shape[axis : axis + 1] != (self._size,):
                    raise InvalidArgument(
                        f"{prefix}{name} has the shape {list(whole.shape)}, but its axis {axis} should be {self._size}."
                    )
                shard = take(whole, axis, (self.local_range,))
                state[prefix + name] = shard.clone(memory_format=torch.contiguous_format)
        super()._load_from_state_dict(state, prefix, *others)


class ColumnParallelLinear(_Layer):
    """An `nn.Linear` whose output features are sharded across the ranks.

    Followed by a `RowParallelLinear`, it makes an MLP or an attention block that needs only one all-reduce.
    `load_state_dict` takes the weights of an ordinary `nn.Linear`, and keeps this rank's shard.

    Args:
        in_features: The size of the input.
        out_features: The size of the whole output. It need not divide by the number of ranks.
        bias: Whether to add a learned bias.
        gather_output: Whether to return all the output features. If False, each rank returns only its own, for a
            `RowParallelLinear` to take.
        head_size: Each rank gets a multiple of this many output features, so that no attention head is divided.
        mesh: The ranks to shard across. By default, all of them.
        device: As for torch's layer.
        dtype: As for torch's layer.

    Attributes:
        local_range: The output features that this rank holds.

    Example:
        ```python
        mlp = torch.nn.Sequential(
            ColumnParallelLinear(512, 2048, gather_output=False),
            torch.nn.GELU(),
            RowParallelLinear(2048, 512, input_is_parallel=True),
        )
        ```
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = True,
        head_size: int = 1,
        mesh: Mesh | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("out_features", out_features, head_size, mesh)
        self.in_features, self.out_features, self.gather_output = in_features, out_features, gather_output
        bound = check_integer("in_features", in_features, 1) ** -0.5
        self._add("weight", [out_features, in_features], 0, bound, device=device, dtype=dtype)
        self.register_parameter("bias", None)
        if bias:
            self._add("bias", [out_features], 0, bound, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = with_backward(x, lambda same: same.view_as(same), self._mesh.tp_group.all_reduce)
        own = functional.linear(x, self.weight, self._parameters["bias"])
        return with_backward(own, self._gathered, self._own) if self.gather_output else own


class RowParallelLinear(_Layer):
    """An `nn.Linear` whose input features are sharded across the ranks. An all-reduce gives each the whole output.

    Args:
        in_features: The size of the whole input. It need not divide by the number of ranks.
        out_features: The size of the output.
        bias: Whether to add a learned bias.
        input_is_parallel: Whether the input has only this rank's features, as it does after a `ColumnParallelLinear`
            with `gather_output=False`.
        head_size: Each rank gets a multiple of this many input features. Give the same as to the layer before.
        mesh: The ranks to shard across. By default, all of them.
        device: As for torch's layer.
        dtype: As for torch's layer.

    Attributes:
        local_range: The input features that this rank holds.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        input_is_parallel: bool = False,
        head_size: int = 1,
        mesh: Mesh | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("in_features", in_features, head_size, mesh)
        self.in_features, self.input_is_parallel = in_features, input_is_parallel
        self.out_features = check_integer("out_features", out_features, 1)
        self._add("weight", [out_features, in_features], 1, in_features**-0.5, device=device, dtype=dtype)
        self.register_parameter("bias", None)
        if bias:
            self._add("bias", [out_features], None, in_features**-0.5, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        expected = len(self.local_range) if self.input_is_parallel else self.in_features
        if x.shape[-1] != expected:
            raise InvalidArgument(
                f"With input_is_parallel={self.input_is_parallel}, rank {self._mesh.rank} takes {expected} features, "
                f"not {x.shape[-1]}. Check gather_output and head_size of the layer before."
            )
        own = x if self.input_is_parallel else with_backward(x, self._own, self._gathered)
        whole = with_backward(functional.linear(own, self.weight), self._mesh.tp_group.all_reduce)
        bias = self._parameters["bias"]
        return whole if bias is None else whole + bias.to(whole.dtype)


class ParallelEmbedding(_Layer):
    """An `nn.Embedding` whose vocabulary is sharded across the ranks. An all-reduce gives each the whole output.

    Its `weight` can be tied to that of a `ColumnParallelLinear` with `num_embeddings` output features.

    Args:
        num_embeddings: The size of the whole vocabulary. It need not divide by the number of ranks.
        embedding_dim: The size of each vector.
        padding_idx: An id whose vector starts as zeros and gets no gradient.
        mesh: The ranks to shard across. By default, all of them.
        device: As for torch's layer.
        dtype: As for torch's layer.

    Attributes:
        local_range: The ids that this rank holds.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        mesh: Mesh | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("num_embeddings", num_embeddings, 1, mesh)
        self.num_embeddings, self.embedding_dim = num_embeddings, check_integer("embedding_dim", embedding_dim, 1)
        self.padding_idx = padding_idx
        self._add("weight", [num_embeddings, embedding_dim], 0, None, device=device, dtype=dtype)
        if padding_idx is not None:
            row = check_integer("padding_idx", padding_idx, -num_embeddings, num_embeddings - 1) % num_embeddings
            if row in self.local_range:
                self.weight.data[row - self.local_range.start] = 0

    def forward(self, ids: Tensor) -> Tensor:
        own = look_up_own(ids, self.weight, self.local_range, self._size, self.padding_idx)
        return with_backward(own, self._mesh.tp_group.all_reduce)


def find_layers(model: nn.Module) -> tuple[RankMesh | None, dict[str, Split]]:
    """The mesh of the parallel layers in a model, and how they split their parameters."""
    layers = {path: each for path, each in model.named_modules() if isinstance(each, _Layer)}
    if len({each._mesh.tp for each in layers.values()}) > 1:
        raise InvalidArgument("The model's parallel layers are on different meshes. Give each the same mesh.")
    splits = {join(path, name): split for path, each in layers.items() for name, split in each._splits().items()}
    return next((each._mesh for each in layers.values()), None), splits
