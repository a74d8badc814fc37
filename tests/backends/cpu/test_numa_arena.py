import mmap
import threading

import numpy as np

from shardwise import native, system
from shardwise.backends.cpu import numa_arena
from shardwise.host import Core


def test_a_page_is_first_touched_on_the_node_of_the_thread_that_reads_it(monkeypatch):
    members = [Core(0, (0, 1))] * 2 + [Core(0, (2,), 0.5), Core(1, (3,)), Core(3, (4, 5)), Core(3, (4, 5))]
    cpus_of_node, thread, touched_from = {0: {0, 1, 2}, 1: {3}, 3: {4, 5}}, threading.local(), {}
    touch = numa_arena._touch

    def record(firsts):
        for index in range(len(firsts)):
            assert touched_from.setdefault(firsts.ctypes.data // mmap.PAGESIZE + index, thread.cpus) == thread.cpus
        touch(firsts)

    monkeypatch.setattr(system, "pin_to", lambda cpus: setattr(thread, "cpus", cpus))
    monkeypatch.setattr(numa_arena, "_touch", record)
    module, arena = native.module(), numa_arena.NumaArena(members)
    team = module.Team(len(members), module.WaitStyle(spin=False, futex=True), speeds=[each.speed for each in members])
    for panels, panel_bytes in [(37, 3 * mmap.PAGESIZE + 64), (0, 64), (1, 64), (300, 70_000)]:
        array = arena.take(panels * panel_bytes)
        assert not array.any()
        array[:] = 255
        for member, core in enumerate(members):
            # A run's last panel may be cut.
            for panel in range(team.share_start(panels, member), team.share_start(panels, member + 1) - 1):
                middle = array.ctypes.data + panel * panel_bytes + panel_bytes // 2
                assert touched_from[middle // mmap.PAGESIZE] == cpus_of_node[core.node]
    assert all(np.all(array == 255) for array in arena.taken)  # no later touch wrote to them
