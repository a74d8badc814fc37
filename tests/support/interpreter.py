"""Makes Triton's interpreter quicker, and makes it notice a load or a store outside the kernel's tensors."""

from dataclasses import replace

import numpy as np
import torch
from triton.runtime import interpreter

_Function, _Builder = interpreter.InterpretedFunction, interpreter.InterpreterBuilder
_run, _call, _load, _store = (
    _Function.run,
    _Function.__call__,
    _Builder.create_masked_load,
    _Builder.create_masked_store,
)
_patch_tensor = interpreter._patch_lang_tensor
_patched, _spans = set(), []


def _spans_of(argument):
    if isinstance(argument, torch.Tensor):
        last = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
        yield argument.data_ptr(), argument.data_ptr() + (last + 1) * argument.itemsize * bool(argument.numel())
    elif isinstance(argument, tuple):
        for each in argument:
            yield from _spans_of(each)
        if hasattr(argument, "terms"):  # it stands for the adapters' matrices
            starts = argument.origin.data_ptr() + 16 * argument.origin.itemsize * argument.terms[..., :2]
            for (a, b), (*_, rank, _, outputs) in zip(
                starts.view(-1, 2).tolist(), argument.terms.view(-1, 5).tolist(), strict=True
            ):
                yield b, b + rank * outputs * argument.origin.itemsize
                yield a, a + rank * argument.length * argument.origin.itemsize
        if getattr(argument, "experts", None) is not None:  # it also stands for the tensors of the other experts
            for *shifts, blocks in argument.experts.tolist():
                zeros = next(
                    (each for each in (argument.factors, argument.input_scales) if each is not None), argument.zeros
                )
                parts = (argument.items, argument.scales, zeros, argument.order)
                for part, shift in zip(parts, shifts, strict=True):
                    if part is not None and blocks >= 0:
                        start = part.data_ptr() + 16 * shift * part.itemsize
                        yield (
                            start,
                            start + part.nbytes * (blocks / (argument.depth // 32) if parts[1] is not None else 1),
                        )


def _launch(self, *arguments, **options):
    _patched.clear()
    _spans[:] = np.array(list(_spans_of(arguments)), np.float64).T
    return _run(self, *arguments, **options)


def _call_within(self, *arguments, **options):
    """Triton patches its whole language again for each nested call, which is most of its time."""
    if self.fn.__module__ in _patched:
        return self.rewrite()(*arguments, **options)
    _patched.add(self.fn.__module__)
    return _call(self, *arguments, **options)


def _check(pointers, mask):
    used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if used.size:
        starts, stops = _spans
        assert ((starts <= used.min()) & (used.max() < stops)).any(), "the kernel reaches outside its tensors"


def _checked_load(self, pointers, mask, *others):
    _check(pointers, mask)
    return _load(self, pointers, mask, *others)


def _checked_store(self, pointers, value, mask, *others):
    _check(pointers, mask)
    return _store(self, pointers, value, mask, *others)


def _patch_with_index(tensor, scope):
    """Triton 3.6 calls int() on an array of one item, which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    tensor.__index__ = lambda self: int(self.handle.data.item())


interpreter._patch_lang_tensor = _patch_with_index
_Function.run, _Function.__call__ = _launch, _call_within
_Builder.create_masked_load, _Builder.create_masked_store = _checked_load, _checked_store
# Its check of each integer sum triples their cost, and reports nothing outside debug mode.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
