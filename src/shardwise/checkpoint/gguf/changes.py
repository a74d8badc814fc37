"""Steps that undo what llama.cpp's converter did to the tensors of a layer."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from shardwise.checkpoint.gguf.tensors import Encoded, joined, log_of_negative

Tensors = dict[str, Encoded]  # of one layer without "blk.N.", or those outside the layers
Step = Callable[[Tensors], None]


def each(pattern: str, change: Callable[[Encoded], Encoded]) -> Step:
    """Changes the tensors whose names start with a match."""

    def step(tensors: Tensors) -> None:
        tensors.update({name: change(tensor) for name, tensor in tensors.items() if re.match(pattern, name)})

    return step


def drop(*starts: str) -> Step:
    """Leaves out the tensors whose names in the file start like this."""

    def step(tensors: Tensors) -> None:
        for name in [name for name, tensor in tensors.items() if tensor.name.startswith(starts)]:
            del tensors[name]

    return step


def split(name: str, rows: Mapping[str, int]) -> Step:
    """Cuts a tensor into runs of rows."""

    def step(tensors: Tensors) -> None:
        if tensor := tensors.pop(name, None):
            if tensor.shape[0] != sum(rows.values()):
                raise ValueError(f"{tensor.name} has {tensor.shape[0]} rows instead of {sum(rows.values())}")
            for (part, size), end in zip(rows.items(), accumulate(rows.values()), strict=True):
                tensors[part] = tensor.rows(range(end - size, end))

    return step


def join(parts: Sequence[str], name: str, groups: int = 1) -> Step:
    """Makes one tensor. Each of its `groups` has an equal share of every part's rows."""

    def step(tensors: Tensors) -> None:
        if tensors.keys() >= set(parts):
            shares = zip(*(tensors.pop(part).chunks(groups) for part in parts), strict=True)
            tensors[name] = joined([share for group in shares for share in group])

    return step


def split_qkv(tensors: Tensors, gated: bool = False) -> None:
    """Undoes --fuse-qkv. `gated` queries have twice the rows."""
    for part in ("weight", "bias"):
        if (fused := tensors.get(f"attn_qkv.{part}")) and (output := tensors.get("attn_output.weight")):
            queries = output.shape[1] * (1 + gated)
            keys = (fused.shape[0] - queries) // 2
            sizes = {f"attn_q.{part}": queries, f"attn_k.{part}": keys, f"attn_v.{part}": keys}
            split(f"attn_qkv.{part}", sizes)(tensors)


def rotary_halves(head_dim: int) -> Step:
    """The converter made each rotary pair of a query or key neighbours."""
    return each(r"attn_[qk]\.", lambda tensor: tensor.reordered(2, head_dim // 2, 1))


def flat(tensor: Encoded) -> Encoded:
    return tensor.reshaped(math.prod(tensor.shape))


# It squeezed [channels, 1, taps], and stored -exp(A_log).
CONVOLUTIONS = each(
    r"(ssm_conv1d|shortconv\.conv)\.weight", lambda tensor: tensor.reshaped(tensor.shape[0], 1, tensor.shape[-1])
)
DECAYS = each("ssm_a$", lambda tensor: flat(tensor).mapped(log_of_negative))
