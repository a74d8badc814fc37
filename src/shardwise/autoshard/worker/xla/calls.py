"""The process that drives all the XLA devices of `load` and `parallelize`."""

import logging
from functools import lru_cache, partial
from typing import Any, NoReturn

import jax
import torch
from torch import Tensor

from shardwise.autoshard.modules.code import set_variables
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.probe.padding import padded_plan
from shardwise.autoshard.protocol.messages import Done, Invoke, ReadBack
from shardwise.autoshard.protocol.serialization import Packer, Reference, refer_to_script_class, unpack
from shardwise.autoshard.protocol.settings import SettingKey, apply_settings
from shardwise.autoshard.worker.loader import take_job
from shardwise.autoshard.worker.xla.programs import Program, Signature
from shardwise.autoshard.worker.xla.weight_reader import DeviceWeightReader
from shardwise.autoshard.worker.xla.weights import DeviceWeights
from shardwise.backends.xla.devices import Devices
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.distributed.worker.process import RankProcess
from shardwise.sharding.module_plan import ModulePlan

_KEPT_PROGRAMS = 64


def serve(process: RankProcess) -> NoReturn:
    setup: RankSetup = process.inbox.get()
    torch.set_grad_enabled(False)
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it prints errors that the caller gets anyway
    devices = Devices(setup.settings, process.heartbeat)
    skeleton, job = take_job(process, setup)
    with jax.enable_x64(True):  # or int64 ids and float64 tables would be cut to 32 bits without a word
        callee = _Callee(process, skeleton, padded_plan(job.plan), devices)
        while True:
            if isinstance(message := process.inbox.get(), Invoke):  # a running program cannot be abandoned
                process.send(callee.run(message))
            elif isinstance(message, ReadBack):
                process.send(callee.read_back(message))


class _Callee:
    def __init__(self, process: RankProcess, skeleton: Skeleton, plan: ModulePlan, devices: Devices) -> None:
        self._process, self._model = process, skeleton.module
        weights = DeviceWeights(skeleton, plan, devices, process.count_read)
        self._reader = DeviceWeightReader(self._model, weights)
        self._settings: dict[SettingKey, bytes] = {}  # those that the caller has changed
        build = partial(Program, model=self._model, plan=plan, weights=weights, devices=devices)
        self._program = lru_cache(_KEPT_PROGRAMS)(build)
        process.send(Ready(weights.bytes_per_device))

    def run(self, call: Invoke) -> Done:
        try:
            result = self._result_of(call)
        except Exception as error:
            return Done(int(self._process.heartbeat[0]), self._process.describe(error).error)
        return Done(int(self._process.heartbeat[0]), None, result, call.random_state)

    def read_back(self, message: ReadBack) -> Done:
        return Done(int(self._process.heartbeat[0]), answer=self._reader.answer(message.requests))

    def _result_of(self, call: Invoke) -> bytes:
        apply_settings(self._model, call.settings)
        self._settings |= call.settings
        if call.variables:
            set_variables(unpack(call.variables))
            self._program.cache_clear()
        arguments = unpack(call.arguments, self._process.exchange)
        signature, tensors = Signature.of(call.module, call.method, arguments, self._settings, call.captured)
        program = self._program(signature)
        outcome = program.outcome
        results = dict(zip(map(id, outcome.tensors), program(tensors), strict=True))

        def refer(value: Any) -> Reference | None:
            if isinstance(value, Tensor):
                return packer.persistent_id(results[id(value)]) if id(value) in results else None
            return (
                ("module", outcome.modules[id(value)]) if id(value) in outcome.modules else refer_to_script_class(value)
            )

        packer = Packer(self._process.exchange, call.exchange_used, refer)
        return packer.pack(outcome.value)
