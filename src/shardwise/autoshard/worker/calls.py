"""A rank of `load` and `parallelize`. Every rank makes each call, and rank 0 speaks for all."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.capture import capturing
from shardwise.autoshard.modules.code import set_variables
from shardwise.autoshard.modules.held_weight import HeldWeight
from shardwise.autoshard.modules.outputs import cache_fields, is_cache
from shardwise.autoshard.modules.state import assign
from shardwise.autoshard.protocol.arguments import Arguments, WithArguments
from shardwise.autoshard.protocol.fingerprints import Fingerprint, fingerprint
from shardwise.autoshard.protocol.messages import Abandon, Callback, Done, Invoke, ReadBack
from shardwise.autoshard.protocol.serialization import (
    Packer,
    Reference,
    random_state,
    refer_to_script_class,
    set_random_state,
    unpack,
)
from shardwise.autoshard.protocol.settings import apply_settings
from shardwise.autoshard.worker.loader import load_shard
from shardwise.autoshard.worker.padding import PaddingSkipper
from shardwise.autoshard.worker.weight_reader import WeightReader
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.worker.groups import join
from shardwise.distributed.worker.process import RankProcess
from shardwise.errors import InvalidArgument
from shardwise.nn.watch import users_modules
from shardwise.sharding.module_plan import ModulePlan


class _Abandoned(BaseException):
    """Not an Exception, so that the model's own handlers let it pass."""


def serve(process: RankProcess) -> NoReturn:
    setup, group = join(process)
    model, job = load_shard(process, setup, group)
    reader = WeightReader(model.requires_grad_(False), process.rank)
    answer_calls(process, _Callee(process, group, setup.device, model, job.plan).run, reader)


def answer_calls(
    process: RankProcess, run: Callable[[Invoke], tuple[bytes, bytes, list[Fingerprint]]], reader: WeightReader
) -> NoReturn:
    """`run` gives a call's result, the random state after it, and the result's fingerprints."""
    while True:
        if isinstance(message := process.inbox.get(), Invoke):  # an Abandon may come after its call has ended
            try:
                outcome = run(message)
            except torch.AcceleratorError:  # such as an index out of range; every later kernel fails too
                raise
            except (Exception, _Abandoned) as error:
                process.send(Done(int(process.heartbeat[0]), process.describe(error).error))
            else:
                process.send(Done(int(process.heartbeat[0]), None, *outcome))
        elif isinstance(message, ReadBack):
            process.send(Done(int(process.heartbeat[0]), answer=reader.answer(message.requests)))


class _Callee:
    def __init__(self, process: RankProcess, group: ProcessGroup, device: str, model: Any, plan: ModulePlan) -> None:
        self._process, self._group, self._device, self._model, self._plan = process, group, device, model, plan
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._caches: dict[int, Any] = {}
        self._has_own_code = bool(users_modules(model))
        self._padding = PaddingSkipper(model, group)
        model.register_forward_pre_hook(self._end_if_abandoned)

    def run(self, call: Invoke) -> tuple[bytes, bytes, list[Fingerprint]]:
        result, fingerprints = self._pack(self._result_of(call), call.exchange_used)
        return result, random_state(), fingerprints

    def _result_of(self, call: Invoke) -> Any:
        self._caches = {number: self._caches[number] for number in call.caches}
        apply_settings(self._model, call.settings)
        if call.settings or call.variables or call.method == "__setattr__":
            self._padding.forget_checks()
        if call.variables:
            set_variables(unpack(call.variables, device=self._device))
        set_random_state(call.random_state)
        if self._device != "cpu":  # its own generator must agree between the ranks
            torch.get_device_module(self._device).manual_seed_all(int(torch.randint(2**62, ())))
        args, kwargs = unpack(
            call.arguments,
            self._process.exchange,
            self._device,
            cache=self._caches.__getitem__,
            callback=lambda index: CallsBack(partial(self._call_back, index)),
        )
        module = self._model.get_submodule(call.module)
        if call.method == "__getattr__":
            value = getattr(module, *args)
            return value.as_plain(keeps=False) if isinstance(value, HeldWeight) else value
        if call.method == "__setattr__":
            return _edit(module, *args)
        is_kept = any(each is cache for each in (*args, *kwargs.values()) for cache in self._caches.values())
        arguments = Arguments(args, kwargs, with_containers=self._has_own_code and not is_kept)
        with call.modes.applied(self._device):
            if call.captured is None and (call.module, call.method) == ("", "__call__"):
                result = self._padding.call(args, kwargs)
            elif call.captured is None:
                result = getattr(module, call.method)(*args, **kwargs)
            else:
                with capturing(self._model, call.captured, self._plan, self._process.rank, self._group) as result:
                    getattr(module, call.method)(*args, **kwargs)
        return arguments.added_to(result)

    def _pack(self, result: Any, offset: int) -> tuple[bytes, list[Fingerprint]]:
        fingerprints = []
        output = result.result if isinstance(result, WithArguments) else result
        opaque = {id(output[field]) for field in cache_fields(output)}

        def refer(value: Any) -> Reference | None:
            if id(value) in opaque or is_cache(value):
                return "cache", self._number_of(value)
            if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
                fingerprints.append(fingerprint(value))
                return ("left out",) if self._process.rank else None
            if isinstance(value, nn.Module) and id(value) in self._paths:
                return "module", self._paths[id(value)]
            return refer_to_script_class(value)

        packed = Packer(self._process.exchange, offset, refer).pack(result)
        return b"" if self._process.rank else packed, fingerprints

    def _number_of(self, cache: Any) -> int:
        for number, known in self._caches.items():
            if known is cache:
                return number
        self._caches[number := max(self._caches, default=0) + 1] = cache
        return number

    def _call_back(self, index: int, method: str, args: Any, kwargs: Any) -> Any:
        answer = b""
        if self._process.rank == 0:
            self._process.send(Callback(index, method, Packer().pack((args, kwargs)), random_state()))
            answer = b"" if isinstance(message := self._process.inbox.get(), Abandon) else message
        if not (answer := self._group.all_gather(answer)[0]):
            raise _Abandoned
        result, state = unpack(answer, device=self._device)
        set_random_state(state)
        return result

    def _end_if_abandoned(self, *_: Any) -> None:
        """Only Abandon can come during a call, and only to rank 0."""
        if self._group.all_gather(b"" if self._process.inbox.empty() else b"!")[0]:
            raise _Abandoned


def _edit(module: nn.Module, name: str, value: Any) -> None:
    """Through `data`, so that `save` does not take it for a change that the model has made."""
    old = getattr(module, name)
    target = old.data if isinstance(old, Tensor) else old
    if assign(target, value) is not target:
        raise InvalidArgument(f"The edit of {name} was not made, since it changes its type, shape or dtype.")


class CallsBack:
    """What a rank has in place of a streamer, a logits processor or a stopping criterion."""

    def __init__(self, call: Callable[[str, Any, Any], Any]) -> None:
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("__call__", args, kwargs)

    def put(self, value: Any) -> None:
        self._call("put", (value,), {})

    def end(self) -> None:
        self._call("end", (), {})
