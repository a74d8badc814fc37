"""Accumulating the gradient of one mean over micro-batches and replicas."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardwise.collectives.group import gather
from shardwise.collectives.mesh import Mesh
from shardwise.errors import InvalidArgument, check_number
from shardwise.nn.placed import Placed, placement_of
from shardwise.nn.samples import samples_of
from shardwise.train.layout import local
from shardwise.train.losses import Counting, Weight, is_in_doubt, loss_in
from shardwise.train.pipeline import run_stages, sum_shared_gradients
from shardwise.train.replicas import replicas_of


def forward_backward(
    model: nn.Module,
    micro_batches: Iterable[Any],
    *,
    compute_loss: Callable[[Any, Any], Tensor] | None = None,
    weight: Callable[[Any], float] | None = None,
) -> Tensor:
    """Adds the gradient of the mean loss over every replica's micro-batches, and returns that loss.

    Losses that are sums are added up instead, unless `weight` is given.

    Args:
        micro_batches: This replica's. Each is a dict of keywords, a tuple of arguments, or a tensor.
        compute_loss: Takes the model and a micro-batch, and returns its mean loss. By default, the model's own.
        weight: Gives what a micro-batch's loss is the mean of. By default, the tokens that its cross-entropy
            counts, or else its rows.
    """
    placed = placement_of(model)
    mesh, replicas = placed.mesh, replicas_of(placed, to_train=True)
    if isinstance(micro_batches, Mapping | Tensor):
        raise InvalidArgument("micro_batches must be a list of batches. For a single one, give [batch].")
    batches, real = _equally_many(list(micro_batches), mesh)
    if placed.stage:
        placed.stage.check_alike(
            [samples_of(tuple(each) if type(each) in (list, tuple) else (each,), {}) for each in batches]
        )
    is_weighed = len(batches) * mesh.dp > 1
    replicas.rest()
    replicas.average_the_rest()
    parameters = list(model.parameters())  # after a fault, FSDP's copies may stand in for them
    earlier = _set_aside(parameters)
    # A count is known only after its forward pass, so the scale starts as a guess from the first.
    losses, weights, guess = [], [], 0.0

    def scaled_loss(index: int) -> Tensor:
        nonlocal guess
        batch = batches[index]
        with _counting(model) if is_weighed and not weight else contextlib.nullcontext() as counting:
            loss = _loss(model, _on_device(batch, placed.device), compute_loss)
        given = check_number("A weight", float(weight(batch)), 0) if weight else 1
        found = counting.weight(loss, batch) if counting else Weight(given if is_weighed else 1)
        count = found.count * (index < real)
        guess = guess or sum(gather(mesh._replicas.group, count)) * len(batches) or 1
        if count:
            losses.append(loss.detach())
            weights.append(found)
        return loss * (count * mesh.dp / guess)

    try:
        _run_all(model, placed, len(batches), scaled_loss)
    except Exception:
        _finish(parameters, 0, earlier)
        raise
    own = sum(loss.item() * each.count for loss, each in zip(losses, weights, strict=True))
    results, guess = gather(mesh._stages.group, (gather(mesh._replicas.group, (own, weights)), guess))[-1]
    sums, by_replica = zip(*results, strict=True)
    weights = [each for of_one in by_replica for each in of_one]
    if is_in_doubt(weights):
        _finish(parameters, 0, earlier)
        raise InvalidArgument(
            "The loss is reduced in a way of its own, so it cannot be told whether it is a mean over tokens or over "
            'rows. Give weight=, such as `lambda batch: len(batch["input_ids"])` for rows.'
        )
    total = 1 if any(each.is_sum for each in weights) else sum(each.count for each in weights)
    _finish(parameters, guess / total if total else 1, earlier)
    return torch.tensor(sum(sums) / total if total else math.nan, device=placed.device)


def _run_all(model: nn.Module, placed: Placed, count: int, loss_of: Callable[[int], Tensor]) -> None:
    replicas = replicas_of(placed)
    if not placed.stage:
        for index in range(count):
            with replicas.accumulating(is_last=index == count - 1):
                loss_of(index).backward()
        return
    with replicas.accumulating(is_last=False):  # DDP would take the last forward pass for that of the next backward
        run_stages(placed, count, loss_of)
    replicas.settle_gradients()
    sum_shared_gradients(model, placed, replicas)


@contextlib.contextmanager
def _counting(model: nn.Module) -> Iterator[Counting]:
    counting = Counting()
    with counting, model.register_forward_pre_hook(lambda *call: counting.note_call(call[2]), with_kwargs=True):
        yield counting


def _equally_many(batches: list[Any], mesh: Mesh) -> tuple[list[Any], int]:
    """With the number of real ones. The rest are repeats, since the replicas' collectives must pair up."""
    lengths = gather(mesh._replicas.group, len(batches))
    if not any(lengths):
        raise InvalidArgument("micro_batches is empty on every replica.")
    spare = batches[-1:]
    if not all(lengths):
        lender = lengths.index(max(lengths))
        spare = gather(mesh._replicas.group, _on_device(spare, "cpu") if mesh.dp_rank == lender else [])[lender]
    return batches + spare * (max(lengths) - len(batches)), len(batches)


def _on_device(batch: Any, device: str) -> Any:
    if isinstance(batch, Mapping):  # a tokenizer's result is no dict
        batch = dict(batch)
    return tree_map_only(Tensor, lambda each: each.to(device), batch)


def _loss(model: nn.Module, batch: Any, compute_loss: Callable[[Any, Any], Tensor] | None) -> Tensor:
    if compute_loss:
        output = compute_loss(model, batch)
    elif isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, list | tuple) else model(batch)
    if (loss := loss_in(output)) is None:
        raise InvalidArgument(
            f"{'compute_loss' if compute_loss else 'The model'} returned no loss: a scalar, a tuple that starts with "
            'one, or a dict with "loss". Put labels in the batch, or give a compute_loss that returns a scalar.'
        )
    return loss


@torch.no_grad()
def _set_aside(parameters: list[nn.Parameter]) -> dict[nn.Parameter, Tensor]:
    """Gradients from before this call, which its last scaling must not touch."""
    earlier = {
        each: local(each.grad).clone() for each in parameters if each.grad is not None and local(each.grad).any()
    }
    for each in earlier:
        local(each.grad).zero_()
    return earlier


@torch.no_grad()
def _finish(parameters: list[nn.Parameter], scale: float, earlier: dict[nn.Parameter, Tensor]) -> None:
    gradients = [local(each.grad) for each in parameters if each.grad is not None]
    if not scale and gradients:  # a product would keep NaNs
        torch._foreach_zero_(gradients)
    elif scale != 1 and gradients:
        torch._foreach_mul_(gradients, scale)
    for parameter, gradient in earlier.items():
        local(parameter.grad).add_(gradient)
