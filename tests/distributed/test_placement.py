import os
from pathlib import Path

import pytest

import shardwise as sw
from shardwise import system
from shardwise.distributed.placement import place_ranks
from shardwise.host import Core, Host
from support.cores import all_cores
from support.hosts import fake_host
from support.models import assert_folder_matches, assert_matches


@pytest.fixture
def big_host(monkeypatch):
    """Two NUMA nodes of 16 cores, each core with two hardware threads."""
    monkeypatch.setattr(system, "allowed_cpus", lambda: list(range(64)))
    files = {}
    for cpu in range(64):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 32},{cpu % 32 + 32}"
        files[f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}"] = ""
    return files


@pytest.mark.parametrize(
    ("limits", "quota"),
    [
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "150000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 32),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "7 1", "sys/fs/cgroup/a/b/cpu.max": "max 1"}, 7),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "500000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            5,
        ),
    ],
)
@pytest.mark.parametrize("tp", [1, 2, 3, 5])
def test_threads_follow_the_quota_and_ranks_keep_to_their_own_cores(big_host, tmp_path, limits, quota, tp):
    host = fake_host(tmp_path, big_host | limits)
    placements = place_ranks(host.cores(), host.cpu_quota(), [1] * tp, None)
    assert sum(each.threads for each in placements) == max(tp, quota)
    assert sorted(cpu for each in placements for cpu in each.cpus) == list(range(64))
    for each in placements:
        assert 1 <= each.threads <= len(each.cpus) / 2
        assert {(cpu + 32) % 64 for cpu in each.cpus} == set(each.cpus)
        assert tp == 1 or len({cpu % 2 for cpu in each.cpus}) == 1
        assert each.crowded == (tp > quota)


@pytest.fixture(autouse=True)
def _all_cores():
    with all_cores():
        yield


def test_cores_follow_shares():
    cores = [Core(0, (cpu,)) for cpu in range(8)]
    assert [each.threads for each in place_ranks(cores, None, [3, 1], None)] == [6, 2]
    assert [each.threads for each in place_ranks(cores, None, [100, 1], None)] == [7, 1]


@pytest.mark.parametrize(
    "files",
    [
        {
            "sys/fs/cgroup/memory.max": "1000",
            "sys/fs/cgroup/memory.current": "700",
            "sys/fs/cgroup/memory.stat": "anon 200\ninactive_file 400\nactive_file 100",
        },
        {
            "proc/self/cgroup": "4:memory:/job",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
        },
    ],
)
def test_a_containers_cached_files_count_as_free(tmp_path, files):
    assert fake_host(tmp_path, files).free_memory()[0] == 800


def test_running_ranks_are_pinned_apart_and_import_no_torch(llm):
    first, second = (os.sched_getaffinity(rank.pid) for rank in llm.ranks)
    if len({core.speed for core in Host().cores()}) == 1:  # or a rank's first thread may keep to its fastest cores
        assert first | second == os.sched_getaffinity(0)
    assert not first & second or len(first | second) == 1
    assert "libtorch" not in Path(f"/proc/{llm.ranks[0].pid}/maps").read_text()


@pytest.mark.fresh_processes
def test_more_ranks_than_cores(llama, llama_folder):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        with sw.LLM(llama_folder, tp=3) as llm:
            assert [os.sched_getaffinity(rank.pid) for rank in llm.ranks] == [{max(allowed)}] * 3
            assert_matches(llm, llama)
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.fresh_processes
def test_the_posix_twins(llama, llama_folder, monkeypatch):
    monkeypatch.setenv("SHARDWISE_POSIX", "1")
    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.delattr(os, "sched_getaffinity")
    assert_folder_matches(llama_folder, llama, threads=2)


@pytest.mark.parametrize(
    "files",
    [
        {"sys/fs/cgroup/memory.events": "oom 5\noom_kill 3", "proc/vmstat": "oom_kill 9"},
        {"proc/self/cgroup": "4:memory:/", "sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 3"},
        {"proc/vmstat": "pgfault 1\noom_kill 3"},
    ],
)
def test_kills_for_lack_of_memory_are_counted_in_the_nearest_group(tmp_path, files):
    assert fake_host(tmp_path, files).out_of_memory_kills() == 3
