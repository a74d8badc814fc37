"""Loading a rank's part of a module that keeps its own forward."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from shardwise.checkpoint.dtypes import Array
from shardwise.collectives.group import Group, share_other_generators
from shardwise.engine.messages import Ready, Setup
from shardwise.modules.rotary import forget_earlier_lengths
from shardwise.modules.skeleton import InCaller, Skeleton, weight_bytes
from shardwise.probe.verifier import guarding
from shardwise.ranks.member import Member
from shardwise.remote.messages import Fetch, ModuleJob
from shardwise.sharding.ranges import Ranges
from shardwise.worker.joining import open_links


def load_part(member: Member, setup: Setup, group: Group) -> tuple[Any, ModuleJob]:
    torch.set_num_threads(setup.placement.threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # float32 convolutions would be off by 1e-3
    links = open_links(member, setup, group)
    skeleton, job = take_job(member, setup)

    def reduce(partial: torch.Tensor, *_: Any) -> torch.Tensor:
        return links.all_reduce(partial.contiguous())

    with guarding(skeleton.module, job.plan, is_sealed=True):
        model = skeleton.fill(job.plan, setup.index, setup.device, reduce, member.count_read)
    if job.words:  # under LLM, while a handle behaves as its module does
        forget_earlier_lengths(model)
    share_other_generators(group)  # also shows the caller which rank is behind, should one be stuck while loading
    member.send(Ready(weight_bytes(model)))
    return model, job


def take_job(member: Member, setup: Setup) -> tuple[Skeleton, ModuleJob]:
    gc.disable()  # imports make many lasting objects
    if setup.backend == "transformers":
        import_module("transformers.modeling_utils")  # seconds, which pass while the caller probes
    job: ModuleJob = member.inbox.get()
    skeleton = Skeleton.unpickled(job.skeleton)
    gc.freeze()
    gc.enable()
    for name, source in skeleton.sources.items():
        if isinstance(source, InCaller):
            skeleton.sources[name] = _Fetched(member, name, source.shape)
    return skeleton, job


@dataclass(frozen=True)
class _Fetched:
    member: Member
    name: str
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        self.member.send(Fetch(self.name, selection))
        values: Array = self.member.inbox.get()
        return values
