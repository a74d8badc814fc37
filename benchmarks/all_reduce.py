"""A rank that times all-reduces of 8 KiB, as called from Python. Rank 0 prints microseconds, as JSON.

run.py starts two of these in the peers' environment, with shardwise's native module on the path.
"""

import json
import mmap
import os
import sys
import time

import _native
import deepspeed
import numpy as np
import torch
from deepspeed.comm.torch import build_shm_op

rank, descriptor, pairs = map(int, sys.argv[1:4])
build_shm_op()  # compiles on first use, which should not be confined to one core
os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
torch.set_num_threads(1)
os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_SIZE": "2"}
deepspeed.init_distributed("gloo", init_method=f"file://{sys.argv[4]}", rank=rank, world_size=2)

memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
style = _native.WaitStyle(spin=True, futex=True)
group = _native.SharedGroup(memory, rank, 2, np.zeros(1, np.uint64), style, _native.instruction_sets()[0])
tensor = torch.zeros(2048)
contenders = {
    "shardwise": (group.all_reduce, tensor.numpy(), 20_000),
    # The operator itself, without the Python layers of deepspeed.comm.
    "deepspeed": (torch.ops.deepspeed.inference_all_reduce_.default, tensor, 20_000),
    "gloo": (torch.distributed.all_reduce, tensor, 300),
}
timings = {name: [] for name in contenders}
for _ in range(pairs):
    for name, (all_reduce, values, calls) in contenders.items():
        tensor.fill_(rank + 1)
        all_reduce(values)
        assert (tensor == 3).all(), name
        tensor.zero_()
        start = time.perf_counter()
        for _ in range(calls):
            all_reduce(values)
        timings[name].append((time.perf_counter() - start) / calls * 1e6)
if rank == 0:
    print(json.dumps(timings), flush=True)
torch.distributed.barrier()
os._exit(0)  # gloo aborts in its destructors here
