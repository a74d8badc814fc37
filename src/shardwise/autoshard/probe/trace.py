"""Which matrices feed which. Each tensor's storage carries the matrices whose products it was computed from."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.probe.calls import Call, ProbeMode, cloned
from shardwise.autoshard.probe.stand_in import Use
from shardwise.nn.intercept import Intercept
from shardwise.sharding.regions import Weight, owner_of, paths_above
from shardwise.tensors.module_tree import copy_structure, is_transformers, repeated_layers

_IDS = "the ids"
# A short input may hide that these look across heads, for example when it has fewer tokens than a top-k keeps.
_DECIDING = {"topk", "sort", "argsort", "argmax", "argmin", "kthvalue", "nonzero", "_local_scalar_dense"}


@dataclass
class Usage:
    """What the calls did with one matrix."""

    first_call: Call = field(default_factory=Call)
    feeders: set[str] = field(default_factory=set)
    consumers: set[str] = field(default_factory=set)
    axes: set[tuple[int, int]] = field(default_factory=set)  # (input, output) of its products
    kinds: dict[str, set[str]] = field(default_factory=dict)  # owning module -> "product", "lookup"
    looked_up_by_ids: bool = False
    is_irregular: bool = False  # used in another way, or outside the forward of a module that owns it
    used_outside: set[str] = field(default_factory=set)  # the modules above it that were not running at some use
    is_returned: bool = False
    decides: bool = False


class Trace(ProbeMode):
    def __init__(self, model: nn.Module, weights: dict[str, Weight]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.usage: dict[str, Usage] = defaultdict(Usage)
        self.inputs: dict[str, list[torch.Size | None]] = {}  # module that ran -> shapes of its first call's arguments
        self.owners: dict[str, list[str]] = defaultdict(list)
        for name, weight in weights.items():
            self.owners[weight.tied_to or name].append(owner_of(name))
        self._model, self._running = copy_structure(model), Counter[str]()
        self._names = [_IDS, *weights]
        self._bits = {name: index for index, name in enumerate(self._names)}
        self._feeders: dict[str, int] = defaultdict(int)
        self._deciding = self._returned = 0
        self.differentiates = False  # the sums of a handle's ranks have no gradients
        self._hidden_states = set(repeated_layers(model)) if is_transformers(model) else set()  # users can ask for them
        for name, module in self._model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, name), always_call=True)

    def follow(self, calls: Iterable[Call]) -> None:
        for call in calls:
            args, kwargs = cloned((call.args, call.kwargs))
            for tensor in tensors_in([args, kwargs]):
                if tensor.dtype in (torch.int32, torch.int64) and tensor.numel() and tensor.max() > 1:  # not a mask
                    _set_tags(tensor, 1 << self._bits[_IDS])
            with self, self._watching_exits():
                output = Call(kwargs, args, call.method, call.module).run(self._model, partial(self._observe, call))
            self._returned |= _tags(output)
        for name, tags in self._feeders.items():
            self.usage[name].feeders = self._decode(tags)
            for feeder in self.usage[name].feeders:
                self.usage[feeder].consumers.add(name)
        for name in self._decode(self._returned):
            self.usage[name].is_returned = True
        for name in self._decode(self._deciding):
            self.usage[name].decides = True
        for usage in self.usage.values():
            usage.is_irregular |= self.differentiates

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if (tags := _tags([args, kwargs])) and not name.endswith("_like") and not name.startswith("new_"):
            self._deciding |= tags if name in _DECIDING else 0
            for tensor in tensors_in(result):
                _set_tags(tensor, tags | _tags(tensor))
        return result

    def _watching_exits(self) -> Intercept:
        """For the ways out of a tensor that no operator shows."""

        def to_python(tensor: Tensor, *_args: Any, **_kwargs: Any) -> Any:
            self._deciding |= _tags(tensor)
            return NotImplemented

        def differentiate(*_args: Any, **_kwargs: Any) -> Any:
            self.differentiates = True
            return NotImplemented

        return Intercept(
            dict.fromkeys([Tensor.numpy, Tensor.tolist, Tensor.__array__], to_python)
            | dict.fromkeys([torch.autograd.grad, torch.autograd.backward, Tensor.backward], differentiate)
        )

    def follow_in_training(self, calls: Iterable[Call]) -> None:
        """Where the module allows it: with no labels, many don't."""
        self._model.train()
        for call in calls:
            with contextlib.suppress(Exception):
                self.follow([call])
        self._model.eval()

    def _enter(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running[name] += 1
        self.inputs.setdefault(name, [getattr(each, "shape", None) for each in (*args, *kwargs.values())])

    def _leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        self._running[name] -= 1
        if name in self._hidden_states:
            self._returned |= _tags(next(tensors_in(output), None))

    def _observe(self, call: Call, use: Use) -> None:
        usage = self.usage.setdefault(use.name, Usage(call))
        running = [owner for owner in self.owners[use.name] if self._running[owner]]
        usage.used_outside.update(path for path in paths_above(use.name) if not self._running[path])
        if use.result is None or not running:
            usage.is_irregular = True
        else:
            usage.kinds.setdefault(max(running, key=len), set()).add(use.kind)
        if use.result is not None and use.axes:
            usage.axes.add(use.axes)
            self._feeders[use.name] |= _tags(use.operand)
            _set_tags(use.result, 1 << self._bits[use.name])
        elif use.result is not None:
            usage.looked_up_by_ids |= bool(_tags(use.operand) >> self._bits[_IDS] & 1)

    def _decode(self, tags: int) -> set[str]:
        return {self._names[index] for index, bit in enumerate(reversed(f"{tags:b}")) if bit == "1"} - {_IDS}


def _tags(value: Any) -> int:
    tags = 0
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(value):
            if tensor.layout == torch.strided:
                tags |= getattr(tensor.untyped_storage(), "tags", 0)
    return tags


def _set_tags(tensor: Tensor, tags: int) -> None:
    if tensor.layout == torch.strided:
        tensor.untyped_storage().tags = tags  # type: ignore[attr-defined]
