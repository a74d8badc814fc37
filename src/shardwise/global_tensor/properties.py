"""A GlobalTensor's shape, gradient and other properties, which need no collective."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import InvalidArgument
from shardwise.global_tensor.fallback import GatheredView
from shardwise.global_tensor.metrics import metrics
from shardwise.global_tensor.op_call import STRIDES, OpCall
from shardwise.global_tensor.parameters import local_values, parameter_shard
from shardwise.global_tensor.partial_loss import Partial
from shardwise.global_tensor.placements import BatchShard, WeightShard
from shardwise.global_tensor.scope import RowCount, caller, is_called_by_internals, is_called_by_script, scope
from shardwise.global_tensor.tensor import from_local, placement_of, to_local
from shardwise.global_tensor.torch_ops import METADATA

SAME_FOR_A_SHARD = METADATA | {
    *("ndimension", "get_device", "names", "is_mps", "is_xla", "is_xpu", "is_quantized", "is_mkldnn"),
    *("is_inference", "is_pinned", "is_conj", "is_neg", "grad_fn", "_is_view", "_base", "_version", "output_nr"),
    *("untyped_storage", "storage_offset", "result_type", "_has_compatible_shallow_copy_type", "__dir__"),
    *("retains_grad", "__hash__", "new_full", "retain_grad", "register_post_accumulate_grad_hook"),
    *("grad_dtype", "is_signed", "_backward_hooks", "_post_accumulate_grad_hooks", "record_stream", "_is_zerotensor"),
}
_READ_MEMORY = ("safetensors", "triton")  # they take an address together with the whole shape


def visible_placement(tensor: Tensor) -> Any:
    """The placement that the calling code should see. `tensor` is unwrapped."""
    if split := parameter_shard(tensor):
        return None if split.shows_shard() else split.shards
    return placement_of(tensor)


def _size(call: OpCall) -> Any:
    x = call.args[0] if call.args else call.x
    is_in_backward = not scope.running and scope.is_in_model  # where checkpointing compares what it has saved
    if (placement := visible_placement(x)) is None or (is_in_backward and is_called_by_internals()):
        return call.run()
    shape = placement.whole_shape(local_values(x).shape)
    dim = call.argument(1, "dim")
    if call.name in ("shape", "size"):
        result = torch.Size(shape) if dim is None else shape[dim]
    elif call.name == "__len__":
        result = shape[0] if shape else call.run()
    else:
        result = prod(shape) * (x.itemsize if call.name == "nbytes" else 1)
    if type(placement) is not BatchShard or scope.runs_models_code or not shape:
        return result
    # The user's code may divide a loss by what it has read, or sum it over the ranks.
    axis = 0 if call.name == "__len__" else placement.axis if dim is None else dim % len(shape)
    if axis == placement.axis and placement.group and is_called_by_script():
        metrics.note_rows()
        metrics.note(placement.size if isinstance(result, torch.Size) else result, is_total=True)
    if isinstance(result, torch.Size) and placement.is_local_batch:
        scope.batch.shape_was_read = True
        return torch.Size([RowCount(size) if at == axis else size for at, size in enumerate(shape)])
    scope.batch.was_counted |= axis == placement.axis
    return result


def _layout(call: OpCall) -> Any:
    if not is_sharded(placement := visible_placement(call.x)) or is_called_by_internals():
        return call.run()
    own = local_values(call.x)
    return call.func(STRIDES.on_meta(own, placement.whole_shape(own.shape)), *call.args[1:], **call.kwargs)


def _data(call: OpCall) -> Any:
    x, placement = call.x, visible_placement(call.x)
    if len(call.args) > 1:
        return _assign(call, placement)
    if placement is None:
        return call.run()
    # `.data` would not count a change, which a gathered copy must notice.
    return from_local(local_values(call.run()) if type(placement) is WeightShard else x.detach(), placement)


def _gradient(call: OpCall) -> Any:
    x, placement = call.x, visible_placement(call.x)
    if call.func.__name__ == "__delete__" or len(call.args) > 1:
        return _assign(call, placement)
    gradient = call.run()
    if gradient is None or not (is_sharded(placement) or type(placement) is WeightShard) or is_called_by_internals():
        return gradient
    return from_local(corrected(x, local_values(gradient).detach(), placement), placement)


def _assign(call: OpCall, placement: Any) -> Any:
    """Setting `.data` or `.grad`. Either tensor may be the shard."""
    target, value = call.args[0], call.argument(1, "value")
    placement = placement if target is call.x else None
    if value is None or visible_placement(value) == placement or type(visible_placement(value)) is Partial:
        if value is not None and local_values(target) is not target and local_values(value) is value:
            return local_values(getattr(target, call.name)).copy_(value)
        return call.run()
    whole = visible_placement(value).gather(value) if is_sharded(visible_placement(value)) else value
    if is_sharded(placement) and list(whole.shape) != placement.whole_shape(local_values(target).shape):
        raise InvalidArgument(
            f"A tensor that is split cannot take a {call.name} of another shape, {list(whole.shape)}."
        )
    return call.func(target, placement.take(whole).clone() if is_sharded(placement) else whole)


def is_sharded(placement: Any) -> bool:
    return type(placement) in (BatchShard, WeightShard) and bool(placement.groups)


def corrected(x: Tensor, gradient: Tensor, placement: Any) -> Tensor:
    """A leaf has a hook for it, and so has a parameter."""
    is_corrected = parameter_shard(x) or "_corrects" in vars(x) or not placement.groups
    return gradient if is_corrected else placement.true_gradient(gradient)


def _requires_grad(call: OpCall) -> Any:
    x, result = call.x, call.run()
    if result is True or result is False:  # it was only read
        return result
    is_new_leaf = x.is_leaf and x.requires_grad and "_corrects" not in vars(x)
    if is_sharded(placement := placement_of(x)) and is_new_leaf and not is_called_by_internals():
        vars(x)["_corrects"] = x.register_hook(placement.true_gradient)
    return result


def _register_hook(call: OpCall) -> Any:
    x, placement, hook = call.x, visible_placement(call.x), call.argument(1, "hook")
    if not is_sharded(placement) or is_called_by_internals():
        return call.run()
    if local_values(x) is not x:
        raise InvalidArgument("With zero=2 or 3, a hook on a parameter's gradient would never run. Use zero=1.")
    is_raw = not parameter_shard(x) and "_corrects" not in vars(x)
    ranks = prod(group.size for group in placement.groups) if is_raw else 1

    def seeing_whole(gradient: Tensor) -> Any:
        own = placement.true_gradient(gradient) if is_raw else gradient.view_as(gradient)
        changed = hook(from_local(own, placement))
        if changed is None:
            return None
        return (to_local(changed) if placement_of(changed) == placement else placement.take(changed)) * ranks

    return x.register_hook(seeing_whole)


def _describe(call: OpCall) -> Any:
    x, placement = call.x, visible_placement(call.x)
    if not is_sharded(placement):
        return repr(x.view_as(x)) if placement_of(x) else call.run()
    if known := vars(x).get("_known_whole"):
        return repr(known.whole)
    own = local_values(x)
    return f"Shard of a {placement.whole_shape(own.shape)} tensor, of which this rank holds {own.data!r}"


def _address(call: OpCall) -> Any:
    if is_sharded(visible_placement(call.x)) and (library := caller()).startswith(_READ_MEMORY):
        raise InvalidArgument(
            f"{library} reads a tensor's memory, but this rank holds only a shard of it. To save a model, use "
            "shardwise.train.save_pretrained. torch.empty(x.shape).copy_(x) gives any other tensor whole."
        )
    return call.run()


def _copy(call: OpCall) -> Any:
    if type(placement := visible_placement(call.x)) is GatheredView:
        placement.refresh("deepcopy")
    copied = local_values(call.x).detach().clone()
    return (from_local(copied, placement) if is_sharded(placement) else copied).requires_grad_(call.x.requires_grad)


PROPERTIES: dict[str, Callable[[OpCall], Any]] = {
    **dict.fromkeys(["shape", "size", "numel", "nelement", "__len__", "nbytes"], _size),
    **dict.fromkeys(["grad", "_grad"], _gradient),
    **dict.fromkeys(["requires_grad", "requires_grad_"], _requires_grad),
    **dict.fromkeys(["stride", "is_contiguous"], _layout),
    "data": _data,
    "register_hook": _register_hook,
    "__repr__": _describe,
    "data_ptr": _address,
    "__deepcopy__": _copy,
}
