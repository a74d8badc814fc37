"""Patches for the functions of torch that do not call a tensor's `__torch_function__`."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms, pyfunctorch, vmap
from torch.utils._device import _device_constructors

from shardwise.errors import InvalidArgument
from shardwise.global_tensor.collectives import with_backward
from shardwise.global_tensor.dispatch import dispatch
from shardwise.global_tensor.fallback import full_tensor
from shardwise.global_tensor.metrics import metrics
from shardwise.global_tensor.op_call import NoRule
from shardwise.global_tensor.properties import is_sharded, visible_placement
from shardwise.global_tensor.rules import log_probs
from shardwise.global_tensor.scope import is_called_by_script
from shardwise.global_tensor.tensor import GlobalTensor, Unwrapped

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup

distributed: Any = torch.distributed
TRUE_GRADIENT = "_shardwise_true_gradient"  # on a tensor: an average over ranks, which its gradient still needs
_SUM = distributed.ReduceOp.SUM
_SUMS = ("all_reduce", "reduce")
_GATHERS = {  # with the parameter that takes a rank's own value
    "all_gather": "tensor",
    "all_gather_into_tensor": "input_tensor",
    "all_gather_object": "obj",
    **({"all_gather_single": "input_tensor"} if hasattr(distributed, "all_gather_single") else {}),  # not in torch 2.11
    "gather": "tensor",
    "gather_object": "obj",
}
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray")
_TYPED_CONSTRUCTORS = [
    f"{each}Tensor" for each in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
]
_replicas: list["AxisGroup"] = []  # those that the last batch was divided among


@functools.cache
def watch_functions() -> None:
    """Each of these becomes an operation like any other."""
    unbound = vars(torch.autograd.Function)["apply"]  # a class method in Python, or in later versions in C++

    @functools.wraps(torch.autograd.Function.apply)
    def on_wholes(kind: Any, *args: Any, **kwargs: Any) -> Any:
        apply = unbound.__get__(None, kind)
        if _has_parts(args) and not kind.__module__.startswith(("torch.", "shardwise.")):
            if not kwargs and (rule := log_probs.RULES.get(f"{kind.__module__}.{kind.__name__}")):
                with contextlib.suppress(NoRule):
                    return rule(kind, args)
            return dispatch(apply, args, kwargs, f"{kind.__name__}.apply")
        return apply(*args, **kwargs)

    torch.autograd.Function.apply = classmethod(on_wholes)  # type: ignore[assignment]
    _device_constructors()  # it keeps torch's own, which `with torch.device` looks for
    originals = {name: getattr(torch, name) for name in (*_CONSTRUCTORS, *_TYPED_CONSTRUCTORS)}
    grad = torch.autograd.grad
    holders = gc.get_referrers(grad, *originals.values())  # before the patches hold them too
    for name in _CONSTRUCTORS:
        setattr(torch, name, _dispatching(getattr(torch, name), name))
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    for kind, name in [
        (Tensor, "new_tensor"),
        (torch._C.ScriptFunction, "__call__"),
        (torch._C.ScriptMethod, "__call__"),
    ]:
        setattr(kind, name, _dispatching(getattr(kind, name), f"{kind.__name__}.{name}"))
    Tensor.__init__ = _refusing_shards  # type: ignore[assignment, method-assign]
    for name in _TYPED_CONSTRUCTORS:
        setattr(torch, name, _TypedConstructor(f"torch.{name}", (), {"original": getattr(torch, name)}))
    set_type = torch._C._set_default_tensor_type
    torch._C._set_default_tensor_type = lambda type: set_type(getattr(type, "original", type))
    torch.autograd.grad = _correcting(grad)
    patches = {id(each): getattr(torch, name) for name, each in originals.items()} | {id(grad): torch.autograd.grad}
    _rebind([each for each in holders if each is not originals], patches)
    for module, name in [(vmap, "_add_batch_dim"), (eager_transforms, "_wrap_for_grad")]:
        setattr(module, name, _gathering_first(getattr(module, name)))


def _rebind(holders: list[Any], patches: dict[int, Any]) -> None:
    """Where a program took the originals before, as by `from torch import tensor`. `patches` is by their ids."""

    def patched(value: Any) -> Any:
        return patches.get(id(value), value)

    for holder in holders:
        if isinstance(holder, CellType):
            holder.cell_contents = patched(holder.cell_contents)
        elif isinstance(names := getattr(holder, "__dict__", holder), dict):
            wrap: Any = staticmethod if "__module__" in names else patched  # in a class, a function would be bound
            names.update({key: wrap(patched(each)) for key, each in names.items() if id(each) in patches})
    for each in gc.get_objects():  # a tuple that holds only types is no referrer
        if type(each) is FunctionType and not patches.keys().isdisjoint(map(id, each.__defaults__ or ())):
            each.__defaults__ = tuple(map(patched, each.__defaults__ or ()))


def _has_parts(args: Any) -> bool:
    return any(isinstance(each, GlobalTensor) for each in args) and torch._C._is_torch_function_enabled()


def _refusing_shards(made: Tensor, /, *args: Any, **_: Any) -> None:
    """By now the legacy constructor has made a plain alias of its argument."""
    if not isinstance(made, GlobalTensor | torch.nn.Parameter) and _has_parts(args):
        with Unwrapped(args) as parts:
            if any(is_sharded(visible_placement(each)) for each in parts):
                raise InvalidArgument("torch.Tensor(x) would give only this rank's shard of x. Use torch.as_tensor(x).")


class _TypedConstructor(type):
    """In place of `torch.FloatTensor` and its like, which cannot be changed. `x.type(it)` goes by its name."""

    original: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return dispatch(cls.original, args, kwargs, cls.__name__) if _has_parts(args) else cls.original(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.original)

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind in (cls, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def _dispatching(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return dispatch(function, args, kwargs, name) if _has_parts(args) else function(*args, **kwargs)

    return run


def _correcting(grad: Callable[..., Any]) -> Callable[..., Any]:
    """torch runs a tensor's hooks before it returns that gradient only if no other input lies behind it."""

    @functools.wraps(grad)
    def run(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        gradients = grad(outputs, inputs, *args, **kwargs)
        if not isinstance(gradients, tuple):
            return gradients
        given = (inputs,) if isinstance(inputs, Tensor) else inputs
        steps = [getattr(each, TRUE_GRADIENT, None) for each in given]
        return tuple(
            with_backward(each, step, step) if step and each is not None else each
            for step, each in zip(steps, gradients, strict=False)
        )

    return run


def _gathering_first(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(tensor: Tensor, *args: Any) -> Any:
        if isinstance(tensor, GlobalTensor):
            with pyfunctorch.temporarily_clear_interpreter_stack():
                tensor = full_tensor(tensor)
        return function(tensor, *args)

    return run


def watch_collectives(replicas: "AxisGroup") -> None:
    """See `MetricTracker`. It patches inside torch's logging wrappers, to reach names that a script has imported."""
    for name in () if _replicas else (*_SUMS, *_GATHERS):
        wrapper = getattr(distributed, name)
        for cell in wrapper.__closure__:
            if cell.cell_contents is wrapper.__wrapped__:
                cell.cell_contents = _watched(cell.cell_contents, name)
    _replicas[:] = [replicas]


def _watched(collective: Callable[..., Any], name: str) -> Callable[..., Any]:
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_called_by_script(depth=2):
            given, [replicas] = signature.bind(*args, **kwargs).arguments, _replicas
            if set(replicas.ranks) <= set(
                distributed.get_process_group_ranks(given.get("group") or distributed.group.WORLD)
            ):
                _check(name, given, replicas)
        return collective(*args, **kwargs)

    return run


def _check(name: str, given: dict[str, Any], replicas: "AxisGroup") -> None:
    if name in _GATHERS:
        metrics.check_gathered(name, given[_GATHERS[name]], replicas)
    elif given.get("op", _SUM) == _SUM and not isinstance(given["tensor"], GlobalTensor):
        values = given["tensor"].detach()
        if (is_total := metrics.counted_already(values, replicas)) is not None and replicas.index:
            values.masked_fill_(is_total, 0)
