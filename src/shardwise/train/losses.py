"""Finding a call's loss, and whether it is a sum or what it is the mean of."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.collectives.batches import count_rows
from shardwise.nn.intercept import Intercept

_OVER_TOKENS = [functional.cross_entropy, functional.nll_loss]
_LOSSES = {each for name, each in vars(functional).items() if name.endswith(("_loss", "kl_div")) or "entropy" in name}
_KEEP_A_SUM = ("AddBackward", "ToCopyBackward", "CloneBackward", "SumBackward", "ViewBackward", "NegBackward")


@dataclass(frozen=True)
class Weight:
    count: float
    is_sum: bool = False
    rows: float | None = None  # only if the count is a guess, and it might as well be these


class Counting(Intercept):
    """Only the model knows whether it shifts, masks or sums, so this watches torch's loss functions."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(_OVER_TOKENS, self._note))
        self._count: Tensor | None = None  # of the first cross-entropy that is a mean
        self._sums: list[Any] = []  # autograd's nodes of the losses that are no means
        self._first_sum: tuple[Tensor, Tensor | int, int] | None = None  # its total, tokens and targets
        self._saw_mean = self._has_divisor = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func in _LOSSES and result.requires_grad:
            if (kwargs or {}).get("reduction") not in ("sum", "none"):
                self._saw_mean = True
                return result
            self._sums.append(result.grad_fn)
            if self._first_sum is None:
                tokens = _tokens(*args, **kwargs) if func in _OVER_TOKENS else None
                targets = args[1].numel()
                self._first_sum = result.detach().sum(), targets if tokens is None else tokens, targets
        return result

    def note_call(self, kwargs: Mapping[str, Any]) -> None:
        self._has_divisor |= kwargs.get("num_items_in_batch") is not None

    def weight(self, loss: Tensor, batch: Any) -> Weight:
        is_divided = self._has_divisor and (self._sums or not self._saw_mean)  # some models ignore the keyword
        if is_divided or self._is_sum(loss.grad_fn, loss.output_nr):
            return Weight(1, is_sum=True)
        rows = count_rows(batch)
        if self._first_sum:  # perhaps it was divided by a count, which the values then show
            total, tokens, targets = map(float, self._first_sum)
            tolerance = max(1e-5, *(2 * torch.finfo(each.dtype).eps for each in (loss, self._first_sum[0])))
            misses = {count: abs(loss.item() * count - total) for count in (tokens, rows, targets)}
            if not misses[count := min(misses, key=misses.__getitem__)] > tolerance * abs(total):
                return Weight(count)
            if self._count is None:
                return Weight(tokens, rows=rows)
        return Weight(float(rows if self._count is None else self._count))

    def _is_sum(self, node: Any, output: int) -> bool:
        if node is None or not self._sums or node in self._sums:
            return node in self._sums
        if node.name() == "_DDPSinkBackward":  # all of the model's outputs pass through it
            return any(self._is_sum(*edge) for edge in node.next_functions[output : output + 1])
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        return node.name().startswith(_KEEP_A_SUM) and all(self._is_sum(*edge) for edge in edges)

    def _note(self, *args: Any, **kwargs: Any) -> Any:
        if self._count is None and kwargs.get("reduction", "mean") == "mean":
            self._count = _tokens(*args, **kwargs)
        return NotImplemented


def _tokens(input: Tensor, target: Tensor, weight: Any = None, ignore_index: int = -100, **_: Any) -> Tensor | None:
    if target.is_floating_point():
        return None
    is_counted = target != ignore_index
    return is_counted.sum() if weight is None else weight[target[is_counted]].sum()


def is_in_doubt(weights: list[Weight]) -> bool:
    """Whether some are sums and some means, or rows would give other shares than the counts that were guessed."""
    if len({each.is_sum for each in weights}) > 1:
        return True
    others = [each.count if each.rows is None else each.rows for each in weights]
    total, of_others = sum(each.count for each in weights), sum(others)
    pairs = zip(weights, others, strict=True)
    return not all(math.isclose(each.count * of_others, other * total) for each, other in pairs)


def loss_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, list | tuple) and not hasattr(output, "loss"):
        output = next(iter(output), None)
    loss = getattr(output, "loss", output)
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None
