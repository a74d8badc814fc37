"""Which device a rank of a mesh puts its shard of a module on."""

import os
from dataclasses import replace

import torch

from shardwise.backends.cuda import discovery
from shardwise.config import Options
from shardwise.distributed.collectives import cuda
from shardwise.distributed.rank_mesh import RankMesh
from shardwise.errors import InvalidArgument
from shardwise.host import Host
from shardwise.planning.devices import AvailableDevices, choose_route


def settle_on_mesh(options: Options, mesh: RankMesh) -> tuple[str, AvailableDevices]:
    """This rank's device, with its communicator open. GPUs come with no choices: other hosts' memory is unknown."""
    device = _own_device(options, mesh)
    kind, _, index = device.partition(":")
    exists = kind in ("cpu", "mps") or int(index) < torch.get_device_module(kind).device_count()
    devices, found = zip(*mesh.world.gather_objects((device, exists)), strict=True)
    if not all(found):  # raised on every rank
        raise InvalidArgument(f"Rank {found.index(False)} has no device {devices[found.index(False)]!r}.")
    if len({each.partition(":")[0] for each in devices}) > 1:
        raise InvalidArgument(f"The ranks of a mesh need devices of one kind, not {', '.join(devices)}.")
    choose_route(options, list(devices))  # refuses NCCL on CPUs
    if kind in ("cpu", "mps"):
        return device, AvailableDevices.find(replace(options, devices=device), Host())
    if kind == "cuda":
        cuda.use_device(device)
        mesh.context.open_communicator(device, options.all_reduce)
    held = mesh.world.gather_objects(discovery.seen_by_torch(kind, [int(index)])[0])
    return device, AvailableDevices([], {}, held)


def _own_device(options: Options, mesh: RankMesh) -> str:
    device = str(options.devices[mesh.tp_rank] if isinstance(options.devices, list) else options.devices)
    local_rank, given = int(os.environ.get("LOCAL_RANK", mesh.rank)), mesh.context.device
    if given and device in ("auto", given.partition(":")[0]):
        return given
    if device == "auto":
        has_gpus = torch.version.cuda and torch.cuda.is_available()
        return f"cuda:{local_rank % torch.cuda.device_count()}" if has_gpus else "cpu"
    return f"{device}:{local_rank}" if device in ("cuda", "xpu") else device
