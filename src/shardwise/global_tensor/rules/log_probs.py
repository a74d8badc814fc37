"""TRL's fused head, on a replica's tokens and a rank's shard of the vocabulary.

Each rank reduces its logits to a few numbers for each token, and only those are exchanged.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from shardwise.global_tensor.collectives import all_gather, average_gradient
from shardwise.global_tensor.fallback import full_tensor, plain
from shardwise.global_tensor.op_call import NoRule
from shardwise.global_tensor.parameters import local_values, parameter_shard
from shardwise.global_tensor.placements import AxisShard, BatchShard
from shardwise.global_tensor.tensor import from_local, placement_of, to_local

_MOST_LOGITS = 1 << 24  # at a time
_PARAMETERS = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale"),
    *("outputs", "support_ids", "score_ids", "vocab_size"),
)


class _Head(NamedTuple):
    scale: float
    softcap: float | None
    temperature: float
    dtype: torch.dtype  # of the products
    wants_squares: bool

    def chunks(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Float32 logits for a run of tokens at a time."""
        size = max(1, _MOST_LOGITS // len(weight))
        for start in range(0, len(hidden), size):
            run = slice(start, start + size)
            logits = functional.linear(hidden[run].to(self.dtype), weight, bias).float()
            if self.softcap:
                logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
            elif self.scale != self.temperature:
                logits.mul_(self.scale / self.temperature)
            yield run, logits

    def slope(self, logits: Tensor) -> Any:
        flat = self.scale / self.temperature
        return flat * (1 - (logits * (self.temperature / self.softcap)).square()) if self.softcap else flat

    def cast(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return weight.to(self.dtype), None if bias is None else bias.to(self.dtype)


class _ShardStatistics(torch.autograd.Function):
    """[7, tokens], of which the first three have gradients. `targets` count from the shard's first token."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, head: _Head) -> Tensor:
        result = hidden.new_zeros(7, len(hidden), dtype=torch.float32)
        log_total, target, expected, log_squares, total, best, is_best = result
        is_own, columns = _own_columns(targets, weight)
        for run, logits in head.chunks(hidden, *head.cast(weight, bias)):
            best[run], first_best = logits.max(-1)
            is_best[run], total[run] = first_best == targets[run], logits.sum(-1)
            target[run] = logits.gather(-1, columns[run]).squeeze(-1).where(is_own[run], 0)
            odds = logits.sub_(best[run, None]).exp()
            sums = odds.sum(-1)
            log_total[run], expected[run] = best[run] + sums.log(), best[run] + logits.mul_(odds).sum(-1) / sums
            if head.wants_squares:
                log_squares[run] = 2 * best[run] + odds.square_().sum(-1).log()
        context.head = head
        context.save_for_backward(hidden, weight, bias, targets, result)
        return result

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        (hidden, weight, bias, targets, result), head = context.saved_tensors, context.head
        of_hidden, of_weight, of_bias = (
            torch.zeros(each.shape, dtype=torch.float32, device=each.device) if is_needed else None
            for each, is_needed in zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        )
        tokens = gradient[:3].ne(0).any(0).nonzero().squeeze(-1)  # not the prompts and the padding
        hidden, (is_own, columns) = hidden[tokens], _own_columns(targets[tokens], weight)
        log_total, _, expected = result[:3, tokens, None]
        by_total, by_target, by_expected = gradient[:3, tokens, None]
        trains_entropy, (weight, bias) = bool(by_expected.any()), head.cast(weight, bias)
        for run, logits in head.chunks(hidden, weight, bias):
            factor = by_total[run] + (by_expected[run] * (logits + 1 - expected[run]) if trains_entropy else 0)
            slope, of_logits = head.slope(logits), logits.sub_(log_total[run]).exp_().mul_(factor)
            of_logits.scatter_add_(-1, columns[run], by_target[run] * is_own[run, None])
            of_logits = (of_logits.mul_(slope) if head.softcap or slope != 1 else of_logits).to(head.dtype)
            if of_hidden is not None:
                of_hidden[tokens[run]] = (of_logits @ weight).float()
            if of_weight is not None and head.dtype == torch.float32:
                of_weight.addmm_(of_logits.T, hidden[run].float())
            elif of_weight is not None:
                of_weight += of_logits.T @ hidden[run].to(head.dtype)
            if of_bias is not None:
                of_bias += of_logits.sum(0, dtype=torch.float32)
        return of_hidden, of_weight, of_bias, None, None


def _own_columns(targets: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return (targets >= 0) & (targets < len(weight)), targets.clamp(0, len(weight) - 1).unsqueeze(-1)


def chunked_log_probs(function: Any, args: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    if tuple(inspect.signature(function.forward).parameters)[1:] != _PARAMETERS or len(args) != len(_PARAMETERS):
        raise NoRule
    hidden, weight, bias, targets, temperature, _, softcap, scale, outputs, support_ids, score_ids, vocabulary = args
    shard, size = _vocabulary_shard(weight), weight.shape[0]
    if support_ids is not None or score_ids is not None or vocabulary not in (None, size):
        raise NoRule
    if bias is not None and _vocabulary_shard(bias) != shard:
        raise NoRule
    rows = placement_of(hidden)
    if type(rows) is not BatchShard or rows.axis:
        rows, hidden, targets = None, full_tensor(hidden), full_tensor(targets)
    elif placement_of(targets) != rows:
        targets = rows.take(full_tensor(targets))
    hidden, targets, weight = plain(to_local(hidden)), plain(to_local(targets)), to_local(weight)

    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    head = _Head(scale, softcap, temperature, dtype, "log_sum_sq_probs" in outputs)
    if shard:
        hidden, targets = average_gradient(shard.group, hidden), targets - shard.own[0].start
    own = _ShardStatistics.apply(hidden, weight, bias if bias is None else to_local(bias), targets, head)[None]  # type: ignore[no-untyped-call]
    found = _joined(all_gather(shard.group, own, 0, [1] * shard.group.size) if shard else own, size)
    results = [each if name == "log_probs" or name in outputs else None for name, each in found.items()]
    return *(from_local(each, rows) if rows and each is not None else each for each in results), None


def _joined(statistics: Tensor, size: int) -> dict[str, Tensor]:
    """TRL's outputs in its order, from [ranks, 7, tokens]."""
    log_totals, targets, expected = statistics[:, :3].unbind(1)
    log_squares, totals, best, is_best = statistics[:, 3:].detach().unbind(1)
    log_total = log_totals.logsumexp(0)
    return {
        "log_probs": targets.sum(0) - log_total,
        "entropy": log_total - (log_totals.softmax(0) * expected).sum(0),
        "log_sum_sq_probs": log_squares.logsumexp(0) - 2 * log_total.detach(),
        "mean_logits": totals.sum(0) / size,
        "is_top1": is_best.gather(0, best.argmax(0, keepdim=True))[0] > 0,
    }


def _vocabulary_shard(tensor: Tensor) -> AxisShard | None:
    """None for a whole one. There is no rule unless each rank has one run of tokens, in the ranks' order."""
    if placement_of(tensor) or local_values(tensor) is not tensor:
        raise NoRule
    if (held := parameter_shard(tensor)) is None or not held.shards.groups:
        return None
    shard, *others = held.shards.steps or [None]
    if shard is None or others or held.shards.first_of or shard.axis:
        raise NoRule
    runs = [run for ranges in shard.ranges for run in ranges]
    if len(runs) != shard.group.size or not all(runs) or any(a.stop != b.start for a, b in pairwise(runs)):
        raise NoRule
    return shard


# For autograd functions, by their full names.
RULES: dict[str, Callable[[Any, tuple[Any, ...]], Any]] = {
    "trl.kernels.chunked_logprob.ChunkedLogProbFunction": chunked_log_probs
}
