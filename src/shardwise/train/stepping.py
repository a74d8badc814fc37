"""What surrounds each call of a prepared model."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.collectives.group import gather
from shardwise.errors import notice
from shardwise.modules.tree import takes_cache
from shardwise.nn.gradients import paired
from shardwise.nn.placed import Placed
from shardwise.nn.sharded import replaced
from shardwise.train.losses import Counting, Weight, is_in_doubt, loss_in


def wrap_forward(model: nn.Module, placed: Placed, autocast: bool) -> None:
    forward, device_type = model.forward, torch.device(placed.device).type
    has_cache = takes_cache(model)

    @functools.wraps(forward)
    def step(*args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled()
        if trains and has_cache and len(args) < 2 and kwargs.get("past_key_values") is None:
            kwargs.setdefault("use_cache", False)
        weighs = trains and placed.replicas.weighs_loss
        precision = torch.autocast(device_type, torch.bfloat16) if autocast else contextlib.nullcontext()
        counting = Counting()
        counting.note_call(kwargs)
        with precision, counting if weighs else contextlib.nullcontext():
            output = forward(*args, **kwargs)
        if weighs and (loss := loss_in(output)) is not None:
            overall = _over_replicas(loss, counting.weight(loss, (*args, kwargs)), placed)
            return replaced(output, lambda each: overall if each is loss else each)
        return output

    model.forward = step


def _over_replicas(loss: Tensor, weight: Weight, placed: Placed) -> Tensor:
    """The whole batch's mean or sum. The replicas' gradients are averaged, so each is first scaled by its share."""
    own = loss.item() * weight.count if weight.count else 0
    sums, weights = zip(*gather(placed.mesh._replicas.group, (own, weight)), strict=True)
    if is_in_doubt(list(weights)) and not placed.mesh.rank:
        _say_that_it_is_a_guess()
    total = 1 if all(each.is_sum for each in weights) else sum(each.count for each in weights)
    overall = torch.tensor(sum(sums), dtype=torch.float64) / total
    share = weight.count * placed.mesh.dp / total if weight.count else 0
    return paired(loss, lambda own: overall.to(own), lambda gradient: gradient * share)


@functools.cache
def _say_that_it_is_a_guess() -> None:
    notice(
        "The model reduces its loss in a way of its own, which is taken for a mean over its targets. If it is not "
        "one, train with shardwise.train.forward_backward and give weight=."
    )
