"""The collectives between hosts. Threads stand for ranks, and talk over loopback."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest

import shardwise as sw
from shardwise import native
from shardwise.distributed.channel import LOOPBACK, listen
from shardwise.distributed.collectives.multi_host import across_hosts
from shardwise.distributed.handshake import new_key
from shardwise.distributed.links import Links, Peers
from shardwise.sharding.ranges import consecutive


def on_threads(function, count):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(function, range(count)))


def open_groups(sizes, is_native=True):
    """Each rank's group and heartbeat, for hosts with these numbers of ranks."""
    module, hosts, ranks = native.module(), consecutive(sizes), sum(sizes)
    style, listeners = module.WaitStyle(spin=False, futex=True), [listen(LOOPBACK) for _ in range(ranks)]
    peers, heartbeats = Peers(new_key(), [each.getsockname() for each in listeners], 30), np.zeros(ranks, np.uint64)
    memory = {host: np.zeros(module.SharedGroup.bytes_needed(len(host)) + 128, np.uint8) for host in hosts}

    def join(rank):
        [host] = [each for each in hosts if rank in each]
        shared, uncounted = memory[host][-memory[host].ctypes.data % 128 :], np.zeros(1, np.uint64)
        local = module.SharedGroup(shared, host.index(rank), len(host), uncounted, style, "portable")
        links, speakers = Links(listeners[rank], rank, peers), [each.start for each in hosts]
        return across_hosts(links, "test", speakers, local, heartbeats[rank : rank + 1], style if is_native else None)

    return on_threads(join, ranks), heartbeats


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1), (2, 1, 3), (1, 1, 1, 1)], ids=str)
def test_every_rank_gets_the_sum_in_order_at_any_size(sizes, is_native):
    (groups, heartbeats), ranks = open_groups(sizes, is_native), sum(sizes)
    parts = np.random.default_rng(0).standard_normal((ranks, 2_000_003 if ranks == 2 else 140_001), np.float32)
    expected = reduce(np.add, (reduce(np.add, parts[host.start : host.stop]) for host in consecutive(sizes)))
    messages = [bytes([rank]) * [300_000, 0, 5][rank % 3] for rank in range(ranks)]

    def run(rank):
        for count in (0, 1, 2048, 20_011, 65_536, parts.shape[1]):
            groups[rank].all_reduce(values := parts[rank, :count].copy())
            assert np.array_equal(values, expected[:count])
        assert groups[rank].all_gather(messages[rank]) == messages
        assert groups[rank].broadcast(messages[rank]) == messages[0]
        assert groups[rank].broadcast(b"unread" * rank) == b""

    on_threads(run, ranks)
    assert len(set(heartbeats.tolist())) == 1


def test_ranks_in_unlike_collectives_raise():
    groups, _ = open_groups((1, 1))

    def run(rank):
        for _ in range(2):  # and so does every later call
            with pytest.raises(sw.RankFailed, match=f"Rank {1 - rank} is in another collective"):
                groups[rank].all_reduce(np.zeros(65_536 + rank, np.float32))

    on_threads(run, 2)


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_rank_that_has_gone_is_named(is_native):
    groups, _ = open_groups((1, 1), is_native)
    del groups[1]
    with pytest.raises(sw.RankFailed, match="Rank 1 was lost to rank 0"):
        groups[0].all_gather(b"anyone?")


def test_waiting_ranks_sleep_and_are_ahead_of_the_one_that_they_wait_for():
    groups, heartbeats = open_groups((2, 1, 1))

    def run(rank):
        if rank == 2:
            time.sleep(0.5)
            assert heartbeats.argmin() == 2
        started = time.thread_time()
        groups[rank].all_reduce(np.zeros(8, np.float32))
        return time.thread_time() - started

    assert max(on_threads(run, 4)) < 0.05
