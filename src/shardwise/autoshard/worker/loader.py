"""Loading a rank's shard of a module that keeps its own forward."""

import gc
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch

from shardwise import native
from shardwise.autoshard.modules.held_weight import matrix_uses
from shardwise.autoshard.modules.skeleton import InCaller, Skeleton, weight_bytes
from shardwise.autoshard.protocol.messages import Fetch, ModuleJob
from shardwise.autoshard.worker.torch_setup import set_up_torch
from shardwise.autoshard.worker.verifier import guarding
from shardwise.backends.module_kernels import check_kernels, open_kernels
from shardwise.distributed.collectives.process_group import ProcessGroup, share_other_generators
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.distributed.worker.groups import open_communicator
from shardwise.distributed.worker.process import RankProcess
from shardwise.host import Host
from shardwise.nn.float32_matmul import slow_dtypes
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import MODEL_DTYPES, dtype_name
from shardwise.tensors.sources import ComputedTensor


def load_shard(process: RankProcess, setup: RankSetup, group: ProcessGroup) -> tuple[Any, ModuleJob]:
    set_up_torch(setup)
    communicator = open_communicator(process, setup, group)
    skeleton, job = take_job(process, setup)

    def reduce(own: torch.Tensor, *_: Any) -> torch.Tensor:
        return communicator.all_reduce(own.contiguous())

    kernels = open_kernels(setup, group, communicator, _main_dtype(skeleton.module), job.rounds_inputs)
    with guarding(skeleton.module, job.plan, is_sealed=True):
        model = skeleton.fill(
            job.plan,
            setup.index,
            setup.device,
            reduce,
            process.count_read,
            kernels=kernels,
            dense=_faster_dtypes(setup.device),
        )
    check_kernels(process, setup, kernels, matrix_uses(model))
    share_other_generators(group)  # also shows the caller which rank is behind, should one be stuck while loading
    process.send(Ready(weight_bytes(model)))
    return model, job


def _faster_dtypes(device: str) -> set[torch.dtype]:
    """Those in which the kernels multiply at least as fast as torch. MKL is at its best only on Intel's processors."""
    if device != "cpu" or not native.is_built() or not native.instruction_set().startswith(("avx", "amx")):
        return set()
    return {*slow_dtypes(), *[torch.float32] * Host().is_amd()}


def _main_dtype(module: torch.nn.Module) -> str:
    sizes = Counter[str]()
    for each in module.parameters():
        sizes[dtype_name(each.dtype)] += each.numel()
    return max(MODEL_DTYPES, key=sizes.__getitem__)


def take_job(process: RankProcess, setup: RankSetup) -> tuple[Skeleton, ModuleJob]:
    gc.disable()  # imports make many lasting objects
    if setup.backend == "transformers":
        import_module("transformers.modeling_utils")  # seconds, which pass while the caller probes
    job: ModuleJob = process.inbox.get()
    skeleton = Skeleton.unpickled(job.skeleton)
    gc.freeze()
    gc.enable()
    for name, source in skeleton.sources.items():
        if isinstance(source, InCaller):
            skeleton.sources[name] = ComputedTensor(source.shape, partial(_fetch, process, name))
    return skeleton, job


def _fetch(process: RankProcess, name: str, selection: Sequence[Ranges]) -> Any:
    process.send(Fetch(name, selection))
    return process.inbox.get()
