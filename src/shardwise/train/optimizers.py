"""Holding an optimizer to the weights that it would give in one process."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.errors import InvalidArgument
from shardwise.global_tensor import as_local
from shardwise.nn.mesh_state import MeshState
from shardwise.train.lora import check_adapter_is_all


@as_local()
def adopt_optimizer(made: object, model: nn.Module, state: MeshState) -> Optimizer:
    """Checks it now, and again before each step, since groups, rates and what is frozen may change."""
    if not isinstance(made, Optimizer):
        raise InvalidArgument(f"make_optimizer must return a torch optimizer, not {made!r}.")
    if state.stage and isinstance(made, torch.optim.LBFGS):
        raise InvalidArgument("LBFGS updates each weight from all the others, and a stage has only some. Use pp=1.")
    tried = 0

    def check_groups(groups: list[dict[str, Any]]) -> None:
        nonlocal tried
        _check_parameters(groups, model)
        if state.stage:
            _check_stages_agree(groups, state)
        is_sharded = state.splits or state.blocks or state.replicas.zero > 1
        if groups[tried:] and (is_sharded or (state.replicas.zero and _list_by_parameter(made, groups))):
            _check_elementwise(made, groups[tried:], state)
        tried = len(groups)

    def settling(closure: Any) -> Any:
        def run() -> Any:
            with torch._C._EnableTorchFunction():
                loss = closure()
            state.replicas.settle_gradients()
            return loss

        return run if callable(closure) else closure

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        state.replicas.settle_gradients()
        check_groups(optimizer.param_groups)
        check_adapter_is_all(state)
        _check_rates(optimizer, state)
        closure = {"closure": settling(kwargs["closure"])} if "closure" in kwargs else {}
        return (args[0], *map(settling, args[1:2]), *args[2:]), kwargs | closure

    check_groups(made.param_groups)
    adopted: Optimizer = state.replicas.adopt(made)
    adopted.register_step_pre_hook(before_step)
    # If it was tried on a shard, it may work on the values that the rank holds.
    step = adopted.step  # perhaps a scheduler's wrapper

    @functools.wraps(step)
    def local_step(_self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        may_fuse = type(made) in (torch.optim.Adam, torch.optim.AdamW) and not (args or kwargs)
        as_held = contextlib.nullcontext() if state.steps_on_wholes else as_local()
        with as_held, _fusing(adopted.param_groups if may_fuse else []):
            result = step(*args, **kwargs)
        with as_local():  # fused kernels and ZeRO do not, and gathered copies would not know that they are stale
            torch.autograd.graph.increment_version([each for group in adopted.param_groups for each in group["params"]])
        return result

    vars(adopted)["step"] = MethodType(local_step, adopted)
    return adopted


@contextlib.contextmanager
def _fusing(groups: list[dict[str, Any]]) -> Iterator[None]:
    """On a CPU, torch's default Adam takes three times as long as its fused one, which ignores a tensor's strides."""

    def suits(group: dict[str, Any]) -> bool:
        tensors = [each for weight in group["params"] for each in (weight, weight.grad) if each is not None]
        is_default = all(group.get(name) is None for name in ("fused", "foreach")) and not group.get("differentiable")
        return is_default and all(x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() for x in tensors)

    chosen = list(filter(suits, groups))
    for group in chosen:
        group["fused"] = True
    try:
        yield
    finally:
        for group in chosen:
            group["fused"] = None


def _check_parameters(groups: list[dict[str, Any]], model: nn.Module) -> None:
    own = set(map(id, model.parameters()))
    if any(id(each) not in own for group in groups for each in group["params"]):
        raise InvalidArgument(
            "The optimizer has a parameter that is not the model's, so the ranks would not keep it in step. Make it "
            "part of the model before prepare, and make the optimizer inside make_optimizer, from the parameters "
            "that it is given or from model.named_parameters()."
        )


def _check_stages_agree(groups: list[dict[str, Any]], state: MeshState) -> None:
    """A checkpoint keeps the first stage's settings for all. The rates have a check of their own."""
    plain = (int, float, tuple)
    own = [{key: each for key, each in group.items() if isinstance(each, plain) and key != "lr"} for group in groups]
    if len(set(state.mesh.pp_group.gather_objects(str(own)))) > 1:
        raise InvalidArgument(
            "The stages' optimizers have different parameter groups. Make the same groups in the same order on every "
            "rank, and keep those that are empty on some stage."
        )


def _check_rates(optimizer: Optimizer, state: MeshState) -> None:
    by_rank = state.mesh.world.gather_objects(str([float(group.get("lr") or 0) for group in optimizer.param_groups]))
    if other := next((rank for rank, each in enumerate(by_rank) if each != by_rank[0]), None):
        raise InvalidArgument(
            f"The learning rates are {by_rank[0]} on rank 0 and {by_rank[other]} on rank {other}, so their weights "
            "would drift apart. Step the scheduler on every rank, and average a metric that it reads over the ranks "
            "first, with torch.distributed.all_reduce."
        )


def _check_elementwise(optimizer: Optimizer, groups: list[dict[str, Any]], state: MeshState) -> None:
    """Each group's settings are tried on a small matrix, and on its top half."""
    values = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0), device="cpu").to(state.device)
    values[:, 4:] *= 10
    name, listed = type(optimizer).__name__, _list_by_parameter(optimizer, groups)
    failure: Exception | None = ValueError(f"it has {listed} for each parameter") if listed else None
    for group in () if listed else groups:
        try:
            whole, half = _stepped(optimizer, group, values), _stepped(optimizer, group, values[:, :4])
        except Exception as error:  # it may be tied to its own parameters
            failure = error
            continue
        if not torch.allclose(whole[:4], half, atol=1e-5):
            raise InvalidArgument(
                f"{name} updates a weight from the rest of its matrix, of which a rank has only a shard. Use an "
                "optimizer that treats each weight alone, such as AdamW or SGD, or tp=1 and zero=0 or 1."
            )
    # At stage 1, ranks with unequal shards would step on different parameters, and wait for each other.
    if failure and (zero := state.replicas.zero):
        raise InvalidArgument(
            f"{name} could not be tried on a part of the weights, as zero={zero} needs: {failure!r}. Use zero=0."
        )
    state.steps_on_wholes |= failure is not None


def _list_by_parameter(optimizer: Optimizer, groups: list[dict[str, Any]]) -> str | None:
    """Its key. With one, as in LoRA-FA, what happens to one parameter says nothing of the others."""
    usual = {"params", "param_names", *optimizer.defaults}
    lists = ((key, each, group) for group in groups for key, each in group.items() if isinstance(each, list))
    return next((key for key, each, group in lists if key not in usual and len(each) == len(group["params"])), None)


def _stepped(optimizer: Optimizer, group: dict[str, Any], values: Tensor) -> Tensor:
    weight, trial = nn.Parameter(values[0].clone()), object.__new__(type(optimizer))
    own = {name: value for name, value in vars(optimizer).items() if name != "step"}  # a scheduler wraps that
    hooks: dict[str, Any] = {name: {} for name in own if name.endswith("_hooks")}
    groups = [group | {"params": [weight], "lr": 0.1}]
    vars(trial).update(own | hooks | {"state": defaultdict(dict), "param_groups": groups, "_params": [weight]})
    closure = {"closure": lambda: 0.0} if "closure" in inspect.signature(trial.step).parameters else {}
    with torch.random.fork_rng(devices=[]):
        for gradient in values[1:]:
            weight.grad = gradient.clone()
            trial.step(**closure)
    return weight.detach()
