"""A rank of `launch`: it runs the user's function."""

import os
import sys
import time
from typing import NoReturn

import torch

from shardwise.autoshard.protocol.messages import LEFT_EARLY, Done
from shardwise.autoshard.protocol.serialization import Packer, refer_to_script_class, unpack
from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.collectives.subgroups import InSharedMemory, OverGloo
from shardwise.distributed.rank_context import RankContext, set_rank_context
from shardwise.distributed.seeds import seed_alike
from shardwise.distributed.worker.groups import join, open_communicator, store_of, wait_style
from shardwise.distributed.worker.process import RankProcess
from shardwise.errors import RankFailed, explained


def serve(process: RankProcess) -> NoReturn:
    store = store_of(process)
    setup, group = join(process)
    torch.set_num_threads(setup.placement.threads)
    os.environ["OMP_NUM_THREADS"] = str(setup.placement.threads)  # or accelerate sets its own number
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(process.rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(process.ranks))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    distributed.init_process_group("gloo", store=store, rank=process.rank, world_size=process.ranks)
    shared = (
        InSharedMemory(process.shared_file, process.rank, group, wait_style(setup)) if setup.shared_memory else None
    )
    communicator = open_communicator(process, setup, group)
    context = RankContext(group, process.heartbeat, shared or OverGloo(), setup.device, communicator, setup.route.way)
    context.is_seeded = True
    set_rank_context(context)
    seed_alike(group)
    try:
        sys.path[:], program = process.inbox.get()  # with the current folder, if the caller has it
        function, args = unpack(program)
        result = function(*args)
        with explained("The function's result cannot be sent to the caller"):
            packed = Packer(refer=refer_to_script_class).pack(result)  # this gathers any part in it
        reply: object = Done(int(process.heartbeat[0]), None, packed)
    except BaseException as error:
        reply = process.describe(error)
    sys.stdout.flush()
    process.send(reply)
    while not (shared and shared.is_awaited()):  # the others may still need our end of gloo
        time.sleep(0.2)
    raise RankFailed(process.rank, LEFT_EARLY)
