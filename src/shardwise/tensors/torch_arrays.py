"""Between torch tensors and the arrays that checkpoints are read as."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import STORAGE, Array
from shardwise.tensors.sources import TensorSource, read_in_pieces


def to_array(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(values: Array) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if values.dtype == STORAGE["bfloat16"] else tensor


def read_tensor(
    source: TensorSource,
    selection: Sequence[Ranges],
    dtype: torch.dtype,
    device: str = "cpu",
    count_read: Callable[[int], None] = lambda items: None,
) -> Tensor:
    tensor = torch.empty(list(map(total_length, selection)), dtype=dtype, device=device)
    if not selection:
        return tensor.copy_(to_tensor(source.read(selection)))
    row = 0
    for piece in read_in_pieces(source, selection) if tensor.numel() else ():
        tensor[row : row + len(piece)] = to_tensor(piece)
        row += len(piece)
        count_read(piece.size)
    return tensor
