"""Watching a rank's real calls for operations on split values that no numerical check has covered."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from shardwise.autoshard.modules.outputs import cache_fields, is_cache, tensors_in
from shardwise.autoshard.modules.stage import Ended
from shardwise.autoshard.probe.calls import Call
from shardwise.autoshard.probe.recorder import Recorder
from shardwise.autoshard.worker.own_channels import OwnHeads, confine_all
from shardwise.errors import InvalidArgument
from shardwise.nn.watch import Operation, Watch, origin_of, users_modules
from shardwise.sharding.regions import Region, pattern_of
from shardwise.tensors.module_tree import repeated_layers

_MOST_KEYS = 64
_CALLS_IN_TURN = 32  # where only a library's code runs, and nothing can change it, whole calls take turns too
# Takes new operations with their regions, the innermost call that has them all, and the user's own call.
Verify = Callable[[dict[Operation, str], Call, Call], None]
Place = tuple[Any, ...]  # the attributes and indices that lead to a tensor in a cache


class _Turns:
    """Watching takes about as long as a small layer's work for one token, so like layers take turns.

    Out of its turn, a layer is still watched if its kinds of arguments or its attributes are new. So is one with the
    user's hooks. The user's code always is, unless it decodes from a cache and reads no values.
    """

    def __init__(self, turn: int, alike: int, may_change: bool = True) -> None:
        self.turn, self.alike = turn, alike
        self.seen: set[Any] = set()
        self.reads_values = False
        self.ran_users_code = False  # such as a function in place of an activation
        self.has_users_code = self.has_users_hooks = False
        self._tables: list[dict[Any, Any]] = []  # its modules' attributes, children and hooks
        self._state = None if may_change else self._present_state()

    def needs_watching(self, module: nn.Module, call: Call) -> bool:
        arguments = (*call.args, *call.kwargs.values())
        self.turn = (self.turn + 1) % self.alike
        if self._present_state() != self._state:
            self._look_at(module)
        is_users = self.has_users_code or self.ran_users_code
        if self.reads_values or self.has_users_hooks or (is_users and not any(map(is_cache, arguments))):
            return True
        key = (self._state, *call.kwargs, *map(_kind_of, arguments))
        if key in self.seen:
            return not self.turn
        self.seen = {key} | (self.seen if len(self.seen) < _MOST_KEYS else set())
        return True

    def _present_state(self) -> int:
        return hash(tuple(map(id, chain.from_iterable(map(dict.values, self._tables)))))

    def _look_at(self, module: nn.Module) -> None:
        modules = list(module.modules())
        hooks = [table for each in modules[1:] for table in (each._forward_hooks, each._forward_pre_hooks)]
        self._tables = [*hooks, *(table for each in modules for table in (vars(each), each._modules))]
        self._state = self._present_state()
        self.has_users_hooks = any(_is_users(hook) for table in hooks for hook in table.values())
        self.has_users_code = bool(users_modules(module))


class Guard(Recorder):
    """Operations that are not `known` go to `verify`. Most calls can go unwatched, since like ones take turns."""

    def __init__(
        self, model: nn.Module, regions: Mapping[str, Region], known: set[Operation], verify: Verify, is_sealed: bool
    ) -> None:
        super().__init__(model, regions, known)
        self._verify, self._is_sealed = verify, is_sealed
        self._layers = _layers(model, self._weights)
        self._calls: dict[str, _Turns] = {}
        if is_sealed and not self._has_users_code and not any(each.by_user for each in known):
            self._calls = {path: _Turns(0, _CALLS_IN_TURN, may_change=False) for path in self._weights}
        modules = dict(model.named_modules())
        configs = (vars(each).get("config") for each in modules.values())
        self._configs = list({id(each): vars(each) for each in configs if hasattr(each, "__dict__")}.values())
        self._settings: list[tuple[int, ...]] = []
        self._sharded_in_cache: set[Place] = set()  # kept, since a layer that is not watched marks nothing
        for region in () if is_sealed else regions.values():
            for site in region.split_outputs:
                modules[site].register_forward_hook(self._after_column, prepend=True)
            for site in region.split_inputs:
                modules[site].register_forward_pre_hook(functools.partial(self._before_row, site))

    @property
    def _is_outside(self) -> bool:
        """As when the user calls one layer of a region."""
        return not torch.compiler.is_compiling() and self._present.watch is None and not self._present.is_paused

    def _after_column(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if self._is_outside:
            confine_all(tensors_in(output))

    def _before_row(self, site: str, _module: nn.Module, args: Any) -> None:
        """The gradient of what the user passes to a module is taken to be of whole values."""
        if self._is_outside and torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args)):
            raise InvalidArgument(
                f"{site} is a part of a split region, and gives its input no gradient when it is called alone. Call "
                "the module that has the whole region."
            )

    def _may_skip(self, module: nn.Module, call: Call) -> bool:
        if (settings := [tuple(map(id, each.values())) for each in self._configs]) != self._settings:
            self._settings = settings
            self._forget_calls()
        return call.module in self._calls and not self._calls[call.module].needs_watching(module, call)

    def _forget_calls(self) -> None:
        for turns in (*self._layers.values(), *self._calls.values()):
            turns.seen.clear()

    def _run(self, watch: Watch, method: Callable[..., Any], call: Call) -> Any:
        self._present.entry = call
        try:
            result = super()._run(watch, method, call)
            if not self._is_sealed:  # what a hook or an attribute has kept, or a submodule returns
                verified = [] if call.module else list(tensors_in(result))
                cached = list(_in_caches([*call.args, *call.kwargs.values(), result]))
                self._sharded_in_cache.update(place for place, each in cached if watch.region_of(each))
                confine_all(watch.marked(), [*verified, *(each for _, each in cached)])
                confine_all((each for place, each in cached if place in self._sharded_in_cache), kind=OwnHeads)
            return result
        except BaseException as error:
            if isinstance(error, Ended) and not watch.new:  # all that ran has been verified
                raise
            self._forget_calls()  # or the same call would pass next time
            raise
        finally:
            self._present.entry = Call()

    def _descend(self, watch: Watch, module: nn.Module, method: Callable[..., Any], call: Call) -> Any:
        layer = self._layers.get(call.module) if call.method == "forward" else None
        if layer is None or _get_current_function_mode() is not watch:
            return self._watched(watch, method, call)
        with _pop_mode_temporarily():
            if not layer.needs_watching(module, call):
                return self._unwatched(method, call)
        self._mark_weights(watch, call.module)  # FSDP has just put others in their place
        watch.reads_values = watch.ran_users_code = False
        result = self._watched(watch, method, call)
        layer.reads_values, layer.ran_users_code = watch.reads_values, watch.ran_users_code
        return result

    def _settle(self, watch: Watch, call: Call) -> None:
        new, watch.new = watch.new, {}
        self._verify(new, call, self._present.entry)


def _layers(model: nn.Module, above_weights: Iterable[str]) -> dict[str, _Turns]:
    paths = set(above_weights).intersection(repeated_layers(model))
    modules = {path: model.get_submodule(path) for path in sorted(paths)}
    kinds = {path: (pattern_of(path), *map(type, each.modules())) for path, each in modules.items()}
    counts, turns, layers = Counter(kinds.values()), Counter[Any](), {}
    for path, kind in kinds.items():
        layers[path] = _Turns(turns[kind], counts[kind])
        turns[kind] += 1
    return layers


def _is_users(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return origin_of(getattr(function, "__module__", None) or "") == "user"


def _in_caches(values: Iterable[Any]) -> Iterator[tuple[Place, Tensor]]:
    """Those of the caches among some arguments and results."""
    for value in values:
        for cache in [value] if is_cache(value) else [value[field] for field in cache_fields(value)]:
            yield from _with_places(cache, (type(cache),))
        if isinstance(value, tuple):
            yield from _in_caches(value)


def _with_places(value: Any, place: Place, parents: tuple[int, ...] = ()) -> Iterator[tuple[Place, Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif id(value) not in parents and not callable(value):
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, each in enumerate(value) if isinstance(value, list | tuple) else fields.items():
            yield from _with_places(each, (*place, key), (*parents, id(value)))


def _kind_of(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return tuple(map(int.bit_length, argument.shape))
    return repr(argument) if argument is None or isinstance(argument, bool | str) else type(argument)
