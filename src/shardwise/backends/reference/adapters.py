"""Each row's own adapter, as a loop over the adapters of a step."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from shardwise.backends.interface import Chunk, LowRank, MatrixChange


def rows_by_adapter(chunks: Sequence[Chunk], outputs_only: bool, device: torch.device) -> dict[int, Tensor]:
    """Among the step's tokens, or among those that get logits."""
    rows: dict[int, list[int]] = {}
    stop = 0
    for chunk in chunks:
        start, stop = stop, stop + (chunk.outputs if outputs_only else len(chunk.tokens))
        if chunk.adapter and start < stop:
            rows.setdefault(chunk.adapter, []).extend(range(start, stop))
    return {adapter: torch.tensor(own, device=device) for adapter, own in rows.items()}


def apply_changes(
    out: Tensor,
    x: Tensor,
    changes: Sequence[MatrixChange],
    by_adapter: Mapping[int, Tensor],
    product: Callable[[LowRank, Tensor], Tensor],
) -> None:
    """`out` has what the unchanged matrix makes of `x`."""
    for adapter, rows in by_adapter.items():
        (terms, factors, bias), own = changes[adapter], out[rows].float()
        if factors is not None:
            own *= torch.as_tensor(factors, device=own.device)
        if bias is not None:
            own += torch.as_tensor(bias, device=own.device)
        for term in terms:
            own[:, term.first : term.first + term.b.outputs] += product(term, x[rows])
        out[rows] = own.to(out.dtype)
