"""The shared-memory collectives between real processes."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest

from shardwise import native, system

# Around the sizes at which the method changes, and 8 MB, which is far more than the mapping holds.
SIZES = [0, 1, 17, 2048, 8191, 8192, 32768, 32769, 2_000_003, *[5] * 300]
RANK = """
import hashlib, mmap, sys
import numpy as np
from shardwise import native
rank, ranks, descriptor, futex, *sizes = map(int, sys.argv[1:])
module = native.module()
memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
style = module.WaitStyle(spin=False, futex=bool(futex))
isa = module.instruction_sets()[-rank % len(module.instruction_sets())]
group = module.SharedGroup(memory, rank, ranks, np.zeros(1, np.uint64), style, isa)
generator, digest = np.random.default_rng(rank), hashlib.sha256()
for size in sizes:
    values = generator.standard_normal(size, np.float32)
    group.all_reduce(values)
    digest.update(values)
    messages = [bytes([peer]) * (size * peer // 3) for peer in range(ranks)]
    assert group.all_gather(messages[rank]) == messages
print(digest.hexdigest())
"""


@pytest.mark.parametrize(("ranks", "futex"), [(1, 1), (2, 1), (3, 1), (5, 1), (3, 0)])
def test_every_rank_gets_the_bits_of_the_sum_in_rank_order(ranks, futex):
    descriptor = system.create_shared_file(native.module().SharedGroup.bytes_needed(ranks))
    commands = [
        [sys.executable, "-c", RANK, *map(str, [rank, ranks, descriptor, futex, *SIZES])] for rank in range(ranks)
    ]
    processes = [subprocess.Popen(each, pass_fds=[descriptor], stdout=subprocess.PIPE, text=True) for each in commands]
    os.close(descriptor)
    generators, digest = [np.random.default_rng(rank) for rank in range(ranks)], hashlib.sha256()
    for size in SIZES:
        digest.update(sum(generator.standard_normal(size, np.float32) for generator in generators))
    try:
        assert [process.communicate(timeout=60)[0].strip() for process in processes] == [digest.hexdigest()] * ranks
    finally:
        for process in processes:
            process.kill()
