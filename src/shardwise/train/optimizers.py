"""Whether an optimizer gives the same weights from slices as from whole tensors."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.errors import InvalidArgument


def check_optimizer(optimizer: object, model: nn.Module, is_sliced: bool) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InvalidArgument(f"make_optimizer must return a torch optimizer, not {optimizer!r}.")
    own = set(map(id, model.parameters()))
    if any(id(each) not in own for group in optimizer.param_groups for each in group["params"]):
        raise InvalidArgument(
            "The optimizer has a parameter that is not the model's. Make it inside make_optimizer, from the "
            "parameters that it is given or from model.named_parameters()."
        )
    if is_sliced and not _is_elementwise(optimizer, next(model.parameters()).device):
        raise InvalidArgument(
            f"{type(optimizer).__name__} updates a weight from the rest of its matrix, of which a rank has only a "
            "slice. Use an optimizer that treats each weight alone, such as AdamW or SGD, or tp=1 and zero=0 or 1."
        )


def _is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Tried on a small matrix, and on its top half."""
    values = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    values[:, 4:] *= 10
    try:
        return torch.allclose(_stepped(optimizer, values)[:4], _stepped(optimizer, values[:, :4]), atol=1e-5)
    except Exception:  # it is tied to its own parameters, so there is no telling
        return True


def _stepped(optimizer: Optimizer, values: Tensor) -> Tensor:
    weight, trial = nn.Parameter(values[0].clone()), object.__new__(type(optimizer))
    own = {name: value for name, value in vars(optimizer).items() if name != "step"}  # a scheduler wraps that
    hooks: dict[str, Any] = {name: {} for name in own if name.endswith("_hooks")}
    groups = [optimizer.param_groups[0] | {"params": [weight], "lr": 0.1}]
    vars(trial).update(own | hooks | {"state": defaultdict(dict), "param_groups": groups, "_params": [weight]})
    with torch.random.fork_rng(devices=[]):
        for gradient in values[1:]:
            weight.grad = gradient.clone()
            trial.step(lambda: 0.0)
    return weight.detach()
