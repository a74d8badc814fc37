"""A part's shape, gradient and other properties, which need no exchange between the ranks."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import InvalidArgument
from shardwise.parts.calls import Call
from shardwise.parts.marks import local, mark, placement
from shardwise.parts.metrics import ledger
from shardwise.parts.parameters import held_values, split_of
from shardwise.parts.placements import Rows, Slices
from shardwise.parts.scope import RowCount, caller, is_called_by_plumbing, is_called_by_script, scope
from shardwise.parts.totals import Total

SAME_FOR_A_PART = {
    *("dtype", "device", "layout", "ndim", "dim", "ndimension", "itemsize", "element_size", "get_device", "names"),
    *("is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xla", "is_xpu", "is_nested"),
    *("is_sparse", "is_quantized", "is_mkldnn", "is_contiguous", "is_inference", "is_pinned", "is_conj", "is_neg"),
    *("grad_fn", "is_leaf", "_is_view", "_base", "_version", "output_nr", "retains_grad", "__hash__"),
    *("untyped_storage", "storage_offset", "stride", "result_type", "_has_compatible_shallow_copy_type", "__dir__"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "retain_grad", "register_post_accumulate_grad_hook"),
    *("grad_dtype", "is_signed", "_backward_hooks", "_post_accumulate_grad_hooks", "record_stream", "_is_zerotensor"),
}
_READ_MEMORY = ("safetensors", "triton")  # they take an address together with the whole shape


def held_by(tensor: Tensor) -> Any:
    """The placement that the calling code should see. `tensor` is unmarked."""
    if split := split_of(tensor):
        return None if split.shows_slice() else split.slices
    return placement(tensor)


def _size(call: Call) -> Any:
    x = call.args[0] if call.args else call.x
    is_in_backward = not scope.running and scope.is_in_model  # where checkpointing compares what it has saved
    if (held := held_by(x)) is None or (is_in_backward and is_called_by_plumbing()):
        return call.run()
    shape = held.whole_shape(held_values(x).shape)
    dim = call.argument(1, "dim")
    if call.name in ("shape", "size"):
        result = torch.Size(shape) if dim is None else shape[dim]
    elif call.name == "__len__":
        result = shape[0] if shape else call.run()
    else:
        result = prod(shape) * (x.itemsize if call.name == "nbytes" else 1)
    if type(held) is not Rows or scope.runs_models_code or not shape:
        return result
    # The user's code may divide a loss by what it has read, or sum it over the ranks.
    axis = 0 if call.name == "__len__" else held.axis if dim is None else dim % len(shape)
    if axis == held.axis and held.line and is_called_by_script():
        ledger.note_rows()
        ledger.note(held.size if isinstance(result, torch.Size) else result, is_total=True)
    if isinstance(result, torch.Size) and held.is_piece:
        scope.piece.shape_was_read = True
        return torch.Size([RowCount(size) if at == axis else size for at, size in enumerate(shape)])
    scope.piece.was_counted |= axis == held.axis
    return result


def _data(call: Call) -> Any:
    x, held = call.x, held_by(call.x)
    if len(call.args) > 1:
        return _assign(call, held)
    if held is None:
        return call.run()
    # `.data` would not count a change, which a gathered copy must notice.
    return mark(held_values(call.run()) if type(held) is Slices else x.detach(), held)


def _gradient(call: Call) -> Any:
    x, held = call.x, held_by(call.x)
    if call.func.__name__ == "__delete__" or len(call.args) > 1:
        return _assign(call, held)
    gradient = call.run()
    if gradient is None or not (is_divided(held) or type(held) is Slices) or is_called_by_plumbing():
        return gradient
    return mark(corrected(x, held_values(gradient).detach(), held), held)


def _assign(call: Call, held: Any) -> Any:
    """Setting `.data` or `.grad`. Either tensor may be the part."""
    target, value = call.args[0], call.argument(1, "value")
    held = held if target is call.x else None
    if value is None or held_by(value) == held or type(held_by(value)) is Total:
        if value is not None and held_values(target) is not target and held_values(value) is value:
            return held_values(getattr(target, call.name)).copy_(value)
        return call.run()
    whole = held_by(value).gather(value) if is_divided(held_by(value)) else value
    if is_divided(held) and list(whole.shape) != held.whole_shape(held_values(target).shape):
        raise InvalidArgument(
            f"A tensor that is split cannot take a {call.name} of another shape, {list(whole.shape)}."
        )
    return call.func(target, held.take(whole).clone() if is_divided(held) else whole)


def is_divided(held: Any) -> bool:
    return type(held) in (Rows, Slices) and bool(held.lines)


def corrected(x: Tensor, gradient: Tensor, held: Any) -> Tensor:
    """A leaf has a hook for it, and so has a parameter."""
    return gradient if split_of(x) or "_corrects" in vars(x) or not held.lines else held.true_gradient(gradient)


def _requires_grad(call: Call) -> Any:
    x, result = call.x, call.run()
    if result is True or result is False:  # it was only read
        return result
    is_new_leaf = x.is_leaf and x.requires_grad and "_corrects" not in vars(x)
    if is_divided(held := placement(x)) and is_new_leaf and not is_called_by_plumbing():
        vars(x)["_corrects"] = x.register_hook(held.true_gradient)
    return result


def _register_hook(call: Call) -> Any:
    x, held, hook = call.x, held_by(call.x), call.argument(1, "hook")
    if not is_divided(held) or is_called_by_plumbing():
        return call.run()
    if held_values(x) is not x:
        raise InvalidArgument("With zero=2 or 3, a hook on a parameter's gradient would never run. Use zero=1.")
    is_raw = not split_of(x) and "_corrects" not in vars(x)
    ranks = prod(line.size for line in held.lines) if is_raw else 1

    def seeing_whole(gradient: Tensor) -> Any:
        changed = hook(mark(held.true_gradient(gradient) if is_raw else gradient.view_as(gradient), held))
        if changed is None:
            return None
        return (local(changed) if placement(changed) == held else held.take(changed)) * ranks

    return x.register_hook(seeing_whole)


def _describe(call: Call) -> Any:
    x, held = call.x, held_by(call.x)
    if not is_divided(held):
        return repr(x.view_as(x)) if placement(x) else call.run()
    if known := vars(x).get("_known_whole"):
        return repr(known.whole)
    return (
        f"Part of a {held.whole_shape(held_values(x).shape)} tensor, of which this rank holds {held_values(x).data!r}"
    )


def _address(call: Call) -> Any:
    if is_divided(held_by(call.x)) and (library := caller()).startswith(_READ_MEMORY):
        raise InvalidArgument(
            f"{library} reads a tensor's memory, but this rank holds only a part of it. To save a model, use "
            "shardwise.train.save_pretrained. torch.empty(x.shape).copy_(x) gives any other tensor whole."
        )
    return call.run()


def _copy(call: Call) -> Any:
    copied = held_values(call.x).detach().clone()
    held = held_by(call.x)
    return (mark(copied, held) if is_divided(held) else copied).requires_grad_(call.x.requires_grad)


PROPERTIES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(["shape", "size", "numel", "nelement", "__len__", "nbytes"], _size),
    **dict.fromkeys(["grad", "_grad"], _gradient),
    **dict.fromkeys(["requires_grad", "requires_grad_"], _requires_grad),
    "data": _data,
    "register_hook": _register_hook,
    "__repr__": _describe,
    "data_ptr": _address,
    "__deepcopy__": _copy,
}
