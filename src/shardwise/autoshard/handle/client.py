"""Turning a Python call into a message to the ranks, and their replies into its result."""

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.autoshard.handle.copies import Copies, Copy
from shardwise.autoshard.handle.gradients import depending_on
from shardwise.autoshard.handle.proxies import RemoteCache, StaysInCaller, with_callbacks_kept
from shardwise.autoshard.handle.save import save_module
from shardwise.autoshard.handle.session import Session
from shardwise.autoshard.modules.code import CodeSnapshot
from shardwise.autoshard.modules.outputs import is_cache
from shardwise.autoshard.probe.calls import Call
from shardwise.autoshard.protocol.arguments import written_back
from shardwise.autoshard.protocol.buffers import Buffers
from shardwise.autoshard.protocol.fingerprints import agree
from shardwise.autoshard.protocol.messages import Callback, Invoke, ReadBack, ShardRequests
from shardwise.autoshard.protocol.serialization import Packer, Reference, random_state, set_random_state, unpack
from shardwise.autoshard.protocol.settings import pack_settings, setting_keys
from shardwise.autoshard.protocol.torch_modes import TorchModes
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.nn.watch import users_modules
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.regions import join
from shardwise.tensors.module_tree import is_transformers

_ON_ATTRIBUTES = ("__getattr__", "__setattr__")
_DIFFERENT_RESULTS = (
    "The ranks have different results for this call, so it returns or uses a part of a split region. "
    "Put such a call among example_inputs, or remove that region from the plan."
)
_DIFFERENT_CAPTURES = (
    "One of these modules works inside a split region, in a layout that cannot be gathered. "
    "Capture the linear layer before it, or the module around it."
)


@dataclass
class _CacheEntry:
    number: int  # by which the ranks know it
    sources: list[Tensor]  # the tensors that require gradients, among those that it was computed from


class ModuleClient:
    """Shared by a model's handle and those of its parts. The ranks end when the last of them is gone."""

    def __init__(
        self,
        session: Session,
        skeleton: Any,
        code: CodeSnapshot,
        plan: ModulePlan,
        devices: list[str],
        vet: Callable[[Call], None],
        add_files: Callable[[Path], object],
        handle_for: Callable[["ModuleClient", str], Any],
    ) -> None:
        self.session, self.skeleton, self.plan, self.devices = session, skeleton, plan, devices
        self.close = weakref.finalize(self, session.pool.close)
        self._places = setting_keys(skeleton)
        self._sent_settings = pack_settings(skeleton, self._places)
        self._region_parts = _parts_of_regions(plan)
        self._vet, self._vetted = vet, set[bytes]()
        self._is_as_probed = not users_modules(skeleton)  # a library's branches are tried on all its model types
        self._code, self._copies = code, Copies()
        self._buffers, self._add_files, self._handle_for = Buffers(), add_files, handle_for
        self._caches = weakref.WeakKeyDictionary[RemoteCache, _CacheEntry]()

    def call(self, module: str, method: str, args: Any, kwargs: Any, captured: Sequence[str] | None = None) -> Any:
        if method == "__call__" and module in self._region_parts:
            raise InvalidArgument(f"{module} is a part of a split region. Call the module that has the whole region.")
        if method == "generate":
            self.session.platform.require("generate_method")
        modes = TorchModes.of_caller(self._code)
        if self.session.platform.traces_modules:
            modes.refuse("XLA devices")
        if method == "generate":
            kwargs = with_callbacks_kept(kwargs, getattr(self.skeleton, "generation_config", None))
        with self.session.turn():
            self._send_edits()
            result = self._invoke(Call(kwargs, args, method, module), modes, captured)
        return written_back(result, args, kwargs)

    def read(self, module: str, name: str) -> Any:
        """A copy of a weight or an attribute. If it is edited in place, the next call takes that to the ranks."""
        with self.session.turn(), torch.inference_mode(False):
            self._send_edits()
            return self._copies.hand_out(Copy(module, name, self._get))

    def save(self, folder: str | os.PathLike[str]) -> None:
        def ask(requests: ShardRequests) -> list[Any]:
            return [reply.answer for reply in self.session.invoke(ReadBack(requests))]

        plan = replace(self.plan, tp=1, regions={}) if self.session.platform.has_one_process else self.plan
        with self.session.turn():  # so that no call changes a buffer meanwhile
            self._send_edits()
            save_module(folder, self.skeleton, plan, ask, self._add_files)

    def _get(self, module: str, name: str) -> Any:
        return self._invoke(Call({}, (name,), "__getattr__", module), TorchModes())

    def _send_edits(self) -> None:
        while copy := self._copies.next_edited():
            name = join(copy.path, copy.name)
            try:
                if self.session.platform.traces_modules:
                    raise InvalidArgument(f"{name} was edited in place, which does not reach XLA devices. Load again.")
                if not copy.had(self._get(copy.path, copy.name)):
                    raise InvalidArgument(
                        f"The edit of {name} was not made, since the model has changed it after it was read. Read it "
                        "again, and edit that."
                    )
                self._invoke(Call({}, (copy.name, copy.value), "__setattr__", copy.path), TorchModes())
            finally:
                copy.note_contents()

    def _invoke(self, call: Call, modes: TorchModes, captured: Sequence[str] | None = None) -> Any:
        """Within a turn."""
        callbacks: list[Any] = []
        sources = self._code.requiring_gradients() if call.method not in _ON_ATTRIBUTES else []

        def answer(callback: Callback) -> bytes:
            its_args, its_kwargs = unpack(callback.arguments)
            set_random_state(callback.random_state)
            result = getattr(callbacks[callback.index], callback.method)(*its_args, **its_kwargs)
            return Packer().pack((result if callback.method == "__call__" else None, random_state()))

        packer = Packer(self.session.exchange, refer=lambda value: self._refer(value, callbacks, sources))
        with explained("The arguments cannot be sent to the ranks", InvalidArgument):
            arguments = packer.pack((call.args, call.kwargs))
        if not torch.is_grad_enabled() or (call.method == "generate" and is_transformers(self.skeleton)):
            sources.clear()
        settings, state = pack_settings(self.skeleton, self._places), random_state()
        changed = {name: each for name, each in settings.items() if each != self._sent_settings[name]}
        with self._code.changed_variables() as values:
            with explained("A global value that the model reads has changed, and cannot be sent", InvalidArgument):
                variables = Packer().pack(values) if values else b""
            if changed or values:
                self._vetted, self._is_as_probed = set(), False
            kept, used = [each.number for each in self._caches.values()], packer.offset
            message = Invoke(
                call.module, call.method, arguments, used, state, changed, kept, captured, modes, variables
            )
            self._sent_settings |= dict.fromkeys(changed, b"")  # if the call fails, the ranks may have either
            first, *others = self.session.invoke(message, answer)
            self._sent_settings = settings
        if self.session.platform.traces_modules:  # afterwards, since tracing names its own obstacles better
            self._vet_for_xla(call)
        if not all(agree(first.fingerprints, each.fingerprints) for each in others):
            raise ShardwiseError(_DIFFERENT_RESULTS if captured is None else _DIFFERENT_CAPTURES)
        if first.random_state != state:
            set_random_state(first.random_state)
        finish = partial(depending_on, sources)
        resolvers = {"cache": partial(self._cache, sources), "module": partial(self._handle_for, self)}
        return unpack(first.result, self.session.exchange, "cpu", self._buffers, finish, **resolvers)

    def _vet_for_xla(self, call: Call) -> None:
        if self._is_as_probed or not self.plan.regions or call.method == "__getattr__":
            return
        shapes = Packer(refer=lambda value: (value.shape, value.dtype) if isinstance(value, Tensor) else None)
        if (kind := shapes.pack(vars(call))) not in self._vetted:
            self._vet(call)
            self._vetted.add(kind)

    def _refer(self, value: Any, callbacks: list[Any], sources: list[Tensor]) -> Reference | None:
        if isinstance(value, Tensor):
            sources += [value] * value.requires_grad
            return None
        if isinstance(value, StaysInCaller):
            callbacks.append(value.target)
            return "callback", len(callbacks) - 1
        if isinstance(value, RemoteCache) and (entry := self._caches.get(value)):
            sources += entry.sources
            return "cache", entry.number
        if isinstance(value, RemoteCache) or is_cache(value):
            raise InvalidArgument(
                "A cache must come from an earlier call of this model, since it stays on the ranks. "
                "Leave it out to start one; generate also takes cache_implementation."
            )
        return None

    def _cache(self, sources: list[Tensor], number: int) -> RemoteCache:
        cache = next((each for each, entry in self._caches.items() if entry.number == number), None) or RemoteCache()
        entry = self._caches.setdefault(cache, _CacheEntry(number, []))
        entry.sources = sources[:1] or entry.sources
        return cache


def _parts_of_regions(plan: ModulePlan) -> set[str]:
    """The modules that hold a region's columns or its row, but not both."""
    return {path for region in plan.regions.values() for path in region.split_outputs | region.split_inputs}
