"""The process that drives all the XLA devices of `load` and `parallelize`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NoReturn

import jax
import torch
from torch import Tensor

from shardwise.autoshard.modules.code import set_variables
from shardwise.autoshard.probe.padding import padded_plan
from shardwise.autoshard.protocol.messages import Invoke
from shardwise.autoshard.protocol.serialization import Packer, Reference, refer_to_script_class, unpack
from shardwise.autoshard.protocol.settings import SettingKey, apply_settings
from shardwise.autoshard.worker.calls import answer_calls
from shardwise.autoshard.worker.loader import take_job
from shardwise.autoshard.worker.xla.programs import Program, Signature
from shardwise.autoshard.worker.xla.weights import DeviceWeights
from shardwise.backends.xla.devices import Devices
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.distributed.worker.process import RankProcess

_KEPT_PROGRAMS = 64


def serve(process: RankProcess) -> NoReturn:
    setup: RankSetup = process.inbox.get()
    torch.set_grad_enabled(False)
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it prints errors that the caller gets anyway
    devices = Devices(setup.settings, process.heartbeat)
    skeleton, job = take_job(process, setup)
    with jax.enable_x64(True):  # or int64 ids and float64 tables would be cut to 32 bits without a word
        plan = padded_plan(job.plan)
        weights = DeviceWeights(skeleton, plan, devices, process.count_read)
        build = partial(Program, model=skeleton.module, plan=plan, weights=weights, devices=devices)
        process.send(Ready(weights.bytes_per_device))
        answer_calls(process, _Callee(process, skeleton.module, build).run, weights)


class _Callee:
    def __init__(self, process: RankProcess, model: Any, build: Callable[[Signature], Program]) -> None:
        self._process, self._model, self._program = process, model, lru_cache(_KEPT_PROGRAMS)(build)
        self._settings: dict[SettingKey, bytes] = {}  # those that the caller has changed

    def run(self, call: Invoke) -> tuple[bytes, bytes, list[Any]]:
        apply_settings(self._model, call.settings)
        self._settings |= call.settings
        if call.variables:
            set_variables(unpack(call.variables))
            self._program.cache_clear()
        arguments = unpack(call.arguments, self._process.exchange)
        signature, tensors = Signature.of(call.module, call.method, arguments, self._settings, call.captured)
        program = self._program(replace(signature, grad=call.modes.grad))
        outcome = program.outcome
        results = dict(zip(map(id, outcome.tensors), program(tensors), strict=True))

        def refer(value: Any) -> Reference | None:
            if isinstance(value, Tensor):
                return packer.persistent_id(results[id(value)]) if id(value) in results else None
            if id(value) in outcome.modules:
                return "module", outcome.modules[id(value)]
            return refer_to_script_class(value)

        packer = Packer(self._process.exchange, call.exchange_used, refer)
        return packer.pack(outcome.value), call.random_state, []
