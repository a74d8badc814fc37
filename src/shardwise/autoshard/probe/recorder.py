"""Recording the operations that a split module's calls apply to one rank's channels."""

import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.probe.calls import Call
from shardwise.nn.watch import NO_SITE, WATCH, Operation, Watch, origin_of, users_modules
from shardwise.sharding.regions import Region, owner_of, paths_above, pattern_of

RETURNED = "return"
_Weight = tuple[nn.Module, str, str, str]  # its module, table, name and region


class _Present(threading.local):
    """The call that is running. Each thread has its own, since forwards may run in lockstep."""

    watch: Watch | None = None
    is_paused = False
    entry = Call()  # the outermost one, while it is watched


class Recorder:
    """Wraps the methods that can reach a split weight. Their operations are added to `known`."""

    def __init__(self, model: nn.Module, regions: Mapping[str, Region], known: set[Operation]) -> None:
        self._known, self._patterns = known, {name: pattern_of(name) for name in regions}
        self._present = _Present()
        self._weights: dict[str, list[_Weight]] = defaultdict(list)  # by each module above them
        modules, own = dict(model.named_modules()), set(users_modules(model))
        for region_name, region in regions.items():
            for name in region.weights:
                owner, attribute = modules[owner_of(name)], name.rpartition(".")[2]
                table = "_buffers" if attribute in owner._buffers else "_parameters"
                for path in ("", *paths_above(name)):
                    self._weights[path].append((owner, table, attribute, region_name))
        counts = {path: name for name, region in regions.items() for path in region.attributes}
        owners = {owner_of(path.replace("config.", "")): name for path, name in counts.items()}
        self._resized = {path: name for path, name in owners.items() if modules.get(path) in own}
        self._has_users_code = bool(own)
        for path in self._weights:
            for name in _methods(modules[path], is_root=not path):
                setattr(modules[path], name, self._wrapped(modules[path], path, name))

    def _wrapped(self, module: nn.Module, path: str, name: str) -> Callable[..., Any]:
        of_instance = vars(module).get(name)

        @functools.wraps(getattr(module, name))
        def guarded(*args: Any, **kwargs: Any) -> Any:
            method = of_instance or getattr(type(module), name).__get__(module)  # the class may be patched later
            if self._has_users_code and torch.compiler.is_compiling():  # compiled, it could not be watched
                return torch.compiler.disable(guarded)(*args, **kwargs)
            if self._present.is_paused or torch.compiler.is_compiling():
                return method(*args, **kwargs)
            call, watch = Call(kwargs, args, name, path), self._present.watch
            return self._enter(module, method, call) if watch is None else self._descend(watch, module, method, call)

        return guarded

    def _enter(self, module: nn.Module, method: Callable[..., Any], call: Call) -> Any:
        """The outermost call."""
        is_repeat = torch._C._current_graph_task_id() != -1  # checkpointing runs again what was watched
        if is_repeat or self._may_skip(module, call):
            return self._unwatched(method, call)
        watch = self._present.watch = Watch(self._known, self._patterns)
        token = WATCH.set(watch)
        try:
            self._mark_weights(watch, call.module)
            return self._run(watch, method, call)
        finally:
            WATCH.reset(token)
            self._present.watch = None

    def _may_skip(self, module: nn.Module, call: Call) -> bool:
        return False

    def _run(self, watch: Watch, method: Callable[..., Any], call: Call) -> Any:
        with watch:
            result = self._watched(watch, method, call)
        for tensor in () if call.module else tensors_in(result):  # a submodule may give a rank's own channels
            if (region := watch.region_of(tensor)) and not isinstance(tensor, nn.Parameter):
                watch.record(region, RETURNED, (call.method,), NO_SITE, True)
        if watch.new:
            self._settle(watch, call)
        return result

    def _descend(self, watch: Watch, module: nn.Module, method: Callable[..., Any], call: Call) -> Any:
        return self._watched(watch, method, call)

    def _settle(self, watch: Watch, call: Call) -> None:
        self._known.update(watch.new)
        watch.new = {}

    def _unwatched(self, method: Callable[..., Any], call: Call) -> Any:
        self._present.is_paused = True
        try:
            return method(*call.args, **call.kwargs)
        finally:
            self._present.is_paused = False

    def _watched(self, watch: Watch, method: Callable[..., Any], call: Call) -> Any:
        """New operations are settled in the innermost call that takes and gives only whole values."""
        earlier, watch.new, outer = watch.new, {}, watch.resized
        watch.resized = self._resized.get(call.module, outer)
        try:
            result = method(*call.args, **call.kwargs)
            if watch.new and not any(map(watch.region_of, tensors_in([call.args, call.kwargs, result]))):
                self._settle(watch, call)
            return result
        finally:
            watch.new, watch.resized = earlier | watch.new, outer

    def _mark_weights(self, watch: Watch, path: str) -> None:
        watch.mark_all(
            [(dict.get(vars(each)[table], name), region) for each, table, name, region in self._weights[path]]
        )


def _methods(module: nn.Module, is_root: bool) -> set[str]:
    """A library's other methods reach the weights through a forward."""
    own = [each for each in type(module).__mro__ if origin_of(each.__module__) == "user"]
    inherited = {name for each in type(module).__mro__ if each not in own for name in vars(each)}
    names = {name for each in own for name in vars(each)} - inherited
    methods = {name for name in names if name[:2] != "__" and inspect.isfunction(inspect.getattr_static(module, name))}
    is_plain_layer = not (is_root or module._modules) and origin_of(type(module).__module__) == "torch"
    return methods if is_plain_layer else {"forward", *methods}
