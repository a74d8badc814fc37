"""What surrounds each call of a prepared model."""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.collectives.group import gather
from shardwise.modules.tree import is_transformers
from shardwise.nn.gradients import paired
from shardwise.nn.placed import Placed
from shardwise.nn.sharded import replaced
from shardwise.train.losses import Counting, loss_in


def wrap_forward(model: nn.Module, placed: Placed, autocast: bool) -> None:
    forward, device_type = model.forward, torch.device(placed.device).type
    takes = inspect.signature(forward).parameters
    config: Any = model.config if is_transformers(model) else None
    has_cache = (
        config and hasattr(config.get_text_config(), "use_cache") and bool({"use_cache", "kwargs"} & takes.keys())
    )

    @functools.wraps(forward)
    def step(*args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled()
        if trains and has_cache and len(args) < 2 and kwargs.get("past_key_values") is None:
            kwargs.setdefault("use_cache", False)
        weighs = trains and placed.replicas.weighs_loss and kwargs.get("num_items_in_batch") is None
        precision = torch.autocast(device_type, torch.bfloat16) if autocast else contextlib.nullcontext()
        counting = Counting()
        with precision, counting if weighs else contextlib.nullcontext():
            output = forward(*args, **kwargs)
        if weighs and (loss := loss_in(output)) is not None:
            overall = _over_replicas(loss, counting.count((args, kwargs)), placed)
            return replaced(output, lambda each: overall if each is loss else each)
        return output

    model.forward = step


def _over_replicas(loss: Tensor, count: float, placed: Placed) -> Tensor:
    """The whole batch's mean. The replicas' gradients are averaged, so each is first scaled by its share."""
    sums, counts = zip(*gather(placed.mesh._replicas, (loss.item() * count if count else 0, count)), strict=True)
    mean = torch.tensor(sum(sums), dtype=torch.float64) / sum(counts)
    share = count * placed.mesh.dp / sum(counts) if count else 0
    return paired(loss, lambda own: mean.to(own), lambda gradient: gradient * share)
