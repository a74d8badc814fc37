"""Finding a call's loss, and how many tokens it is the mean of."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from shardwise.collectives.batches import count_rows
from shardwise.nn.intercept import Intercept


class Counting(Intercept):
    """Only the model knows whether it shifts or masks its labels, so this watches its first cross-entropy."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys([functional.cross_entropy, functional.nll_loss], self._note))
        self._count: Tensor | None = None

    def count(self, batch: Any) -> float:
        return float(count_rows(batch) if self._count is None else self._count)

    def _note(self, input: Tensor, target: Tensor, weight: Any = None, ignore_index: int = -100, **_: Any) -> Any:
        if self._count is None and not target.is_floating_point():
            is_counted = target != ignore_index
            self._count = is_counted.sum() if weight is None else weight[target[is_counted]].sum()
        return NotImplemented


def loss_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, list | tuple) and not hasattr(output, "loss"):
        output = next(iter(output), None)
    loss = getattr(output, "loss", output)
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None
