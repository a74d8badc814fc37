"""Ranks, threads, shares and memory on made-up machines."""

import os
import random
import time
from collections import Counter
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app
from shardwise.cli.doctor import examine
from shardwise.config import Options
from shardwise.frontend.llm import engine_of
from shardwise.host import Core, Host, Node
from shardwise.planning import devices
from shardwise.planning.devices import AvailableDevices, Topology
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.rank_start import setups_for
from shardwise.planning.shares import balanced_shares, resources_of
from support.cores import all_cores
from support.hosts import FakeNode, capacity_files, pretend, topology_files
from support.models import PROMPT, assert_close, assert_matches, dealt, logits_of, saved, tiny, tiny_config

TWO_SOCKETS = topology_files([FakeNode(8)] * 2, smt=True)
CLUSTERED = topology_files([FakeNode(4, socket=socket) for socket in (0, 0, 1, 1)])
WITH_CXL = topology_files([FakeNode(4, 8), FakeNode(4, 8), FakeNode(0, 100)])
# Four performance cores with two hardware threads each, and eight efficiency cores with one.
HYBRID = {"sys/devices/cpu_core/cpus": "0-7", "sys/devices/cpu_atom/cpus": "8-15"} | {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}" if cpu < 8 else str(cpu)
    for cpu in range(16)
}
BIG_LITTLE = capacity_files(dict(enumerate([397] * 4 + [1002] * 2 + [1024] * 2)))
EIGHT_BILLION = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
EIGHT_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}


def cpuset(nodes):
    return {"proc/self/status": f"Name:\tpython\nMems_allowed:\tff\nMems_allowed_list:\t{nodes}\nThreads:\t1\n"}


def policy(text):
    return {"proc/self/numa_maps": f"55d0c0de0000 {text} file=/opt/a:1/python mapped=2 N0=2 kernelpagesize_kB=4\n"}


@pytest.fixture(autouse=True)
def _shares_follow_the_host(monkeypatch):
    monkeypatch.setattr(devices, "balanced_shares", balanced_shares)


@pytest.fixture
def host_with(monkeypatch, tmp_path):
    return lambda files, cpus=None: pretend(monkeypatch, tmp_path / "root", files, cpus)


def settle(host, **given):
    """The ranks' placements, and their shares."""
    available = AvailableDevices.find(options := Options(devices="cpu", **given), host)
    [ranks] = available.choices
    setups = setups_for(options, host, ranks, "cpu")
    return [setup.placement for setup in setups], available.options_on(ranks, options).shares


def layout_of(folder, **options):
    model_config = ModelConfig(folder, Options(devices="cpu", **options), Host())
    return model_config.lay_out(model_config.expected_weights())


MACHINES = {
    # The files, the affinity mask and the options; then each rank's threads, and the shares.
    "equal sockets": (TWO_SOCKETS, None, {}, [8, 8], None),
    "three ranks on two sockets": (TWO_SOCKETS, None, {"tp": 3}, [4, 4, 8], [12, 12, 24]),
    "a cpuset with more of one socket": (TWO_SOCKETS, range(10), {}, [8, 2], [24, 6]),
    "a cpuset within one socket": (TWO_SOCKETS, range(8, 16), {}, [8], None),
    "siblings add no speed": (TWO_SOCKETS, range(24), {}, [8, 8], None),
    "the user's shares": (TWO_SOCKETS, range(10), {"shares": [1, 1]}, [8, 2], [1, 1]),
    "the user's threads": (TWO_SOCKETS, range(10), {"threads": 2}, [2, 2], None),
    "stages": (TWO_SOCKETS, range(10), {"pp": 2}, [8, 2], [24, 6]),
    "replicas": (TWO_SOCKETS, range(10), {"dp": 2}, [8, 2], None),
    "a quota": (TWO_SOCKETS | {"sys/fs/cgroup/cpu.max": "3 1"}, None, {}, [2, 1], [24, 12]),
    "nearly equal nodes": (topology_files([FakeNode(22), FakeNode(21)]), None, {}, [22, 21], None),
    "cores beyond the bandwidth": (topology_files([FakeNode(48), FakeNode(16)]), None, {}, [48, 16], [24, 12]),
    "half the memory channels": (
        topology_files([FakeNode(16, megabytes_per_second=rate) for rate in (120_000, 60_000)]),
        *(None, {}, [16, 16], [24, 16]),
    ),
    "sub-NUMA clustering": (CLUSTERED, None, {}, [4] * 4, None),
    "a node without memory": (
        topology_files([FakeNode(4, socket=0), FakeNode(4, 0, socket=1), FakeNode(4, socket=1)]),
        *(None, {}, [4, 8], [12, 24]),
    ),
    "a node without cores": (WITH_CXL, None, {}, [4, 4], None),
    "cpuset.mems": (CLUSTERED | cpuset("0,3"), None, {}, [8, 8], None),
    "membind": (TWO_SOCKETS | policy("bind:1"), None, {}, [16], None),
    "interleave": (TWO_SOCKETS | policy("interleave:0-1"), None, {}, [8, 8], None),
    "hybrid": (HYBRID, None, {}, [12], None),
    "hybrid on three ranks": (HYBRID, None, {"tp": 3}, [4, 4, 4], [24, 12, 12]),
    "big.LITTLE": (BIG_LITTLE, None, {"tp": 2}, [4, 4], [24, 9]),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_ranks_threads_and_shares(host_with, machine):
    files, cpus, options, threads, shares = MACHINES[machine]
    placements, found = settle(host_with(files, cpus), **options)
    assert ([each.threads for each in placements], found) == (threads, shares)


def test_cores_join_the_nearest_node_that_is_allowed(host_with):
    placements, _ = settle(host_with(CLUSTERED | cpuset("0,3")))
    assert [each.cpus for each in placements] == [tuple(range(8)), tuple(range(8, 16))]


@pytest.mark.parametrize(
    ("files", "options", "members", "pins"),
    [
        (TWO_SOCKETS, {"tp": 1, "threads": 4}, {(0, 16, 1): 2, (1, 16, 1): 2}, True),
        (TWO_SOCKETS, {"tp": 2}, {(0, 16, 1): 8}, False),
        (HYBRID, {}, {(0, 8, 1): 4, (0, 8, 0.5): 8}, True),
        (HYBRID, {"threads": 3}, {(0, 8, 1): 3}, True),
        (HYBRID, {"threads": 16}, {(0, 8, 0.5): 16}, True),
        (BIG_LITTLE, {"threads": 5}, {(0, 4, 1): 4, (0, 4, 0.375): 1}, True),
    ],
)
def test_threads_spread_over_nodes_and_take_the_fastest_cores(host_with, files, options, members, pins):
    [first, *_], _ = settle(host_with(files), **options)
    assert Counter((each.node, len(each.cpus), each.speed) for each in first.members) == members
    assert first.pins_threads == pins


@pytest.mark.parametrize(
    ("limits", "gigabytes", "owner"),
    [
        ({}, 116, "this machine"),
        (cpuset("0-2"), 116, "this machine"),
        (cpuset("0-1"), 16, "nodes 0-1"),
        (policy("bind:1"), 8, "node 1"),
        (policy("bind=static|balancing:1-2") | cpuset("0,2"), 100, "node 2"),
        (policy("prefer (many):0-1"), 116, "this machine"),
        ({"sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/memory.high": "3000000000"}, 3, "container"),
        ({"sys/fs/cgroup/memory.max": "2000000000", "sys/fs/cgroup/memory.high": "3000000000"}, 2, "container"),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.high": "1000000000"}, 1, "container"),
    ],
)
def test_free_memory_is_what_may_be_used(host_with, limits, gigabytes, owner):
    free, limit = host_with(WITH_CXL | limits).free_memory()
    assert free == pytest.approx(gigabytes * 1e9)
    assert owner in limit


def test_a_model_that_the_allowed_nodes_cannot_hold_is_refused(host_with, tmp_path):
    tiny_config("llama", **EIGHT_BILLION).save_pretrained(tmp_path)
    host_with(WITH_CXL | policy("bind:1"))
    report = CliRunner().invoke(app, ["plan", str(tmp_path)]).stdout
    assert "does not fit" in report
    assert "allows only NUMA node 1, leaves 8.0 GB" in report


def test_a_shard_stays_within_its_nodes_memory(host_with, tmp_path):
    tiny_config("llama", **EIGHT_BILLION).save_pretrained(tmp_path)
    host_with(topology_files([FakeNode(4, 6), FakeNode(4, 64)]))
    first = layout_of(tmp_path).footprints[0]
    assert 4.5e9 < first.weights + first.working < 6e9
    assert layout_of(tmp_path, quantize="int4").shares == [1, 1]  # which is small enough


def test_unequal_shards_keep_quantization_groups_whole(host_with, tmp_path):
    tiny_config("llama", **EIGHT_BILLION).save_pretrained(tmp_path)
    host_with(TWO_SOCKETS, range(11))
    plan = layout_of(tmp_path, quantize="int4").plan
    for first, second in dealt(plan, "inner"):
        assert first % 32 == 0
        assert first / (first + second) == pytest.approx(8 / 11, abs=0.01)
    assert sum(first for first, _ in dealt(plan, "heads")) == pytest.approx(32 * 32 * 8 / 11, abs=1)
    assert len(plan.vocab_ranges[0]) == pytest.approx(128256 * 8 / 11, abs=1)
    assert "shares are 24,9" in CliRunner().invoke(app, ["plan", str(tmp_path)]).stdout


def test_doctor_shows_the_topology(host_with):
    files = WITH_CXL | policy("interleave:0-1") | capacity_files(dict(enumerate([1024, 512, 512] + [1024] * 5)))
    facts = {finding.topic: finding.fact for finding in examine(host_with(files))}
    assert facts["NUMA node 0"] == "2 cores and 2 cores at 50% speed (CPUs 0-3), 8.0 GB free"
    assert facts["NUMA node 2"] == "no cores, 100.0 GB free"
    assert facts["Memory policy"] == "interleave, on nodes 0-1"


def random_topology(generator):
    cores, nodes, cpus = [], {}, iter(range(1000))
    for node in range(generator.randint(1, 4)):
        nodes[node] = Node(generator.randint(1, 100) << 30, generator.choice([None, 30e9, 200e9, 200e9]))
        for speed in sorted(generator.choices([1, 1, 0.5], k=generator.randint(1, 12)), reverse=True):
            cores.append(Core(node, tuple(next(cpus) for _ in range(generator.randint(1, 2))), speed))
    return Topology(cores, generator.choice([None, None, generator.uniform(0.5, 20)]), nodes)


def test_random_machines():
    generator = random.Random(0)
    for _ in range(300):
        topology, ranks = random_topology(generator), generator.randint(1, 6)
        options = Options(tp=ranks, threads=generator.choice([None, None, generator.randint(1, 20)]))
        placements = topology.place(ranks, options)
        if not placements[0].crowded and ranks <= len(topology.cores):
            assert sorted(cpu for each in placements for cpu in each.cpus) == [*range(topology.cores[-1].cpus[-1] + 1)]
            assert ranks < len(topology.nodes) or all(
                len({core.node for core in each.cores}) == 1 for each in placements
            )
        for each in placements:
            assert len(each.members) == each.threads
            assert sum(member.speed for member in each.members) <= sum(core.speed for core in each.cores) + 1e-9
            for member, count in Counter(each.members).items():
                assert set(member.cpus) <= {cpu for core in each.cores if core.node == member.node for cpu in core.cpus}
                assert each.crowded or count <= len(member.cpus)
        resources = resources_of(placements, topology.nodes)
        # Neither prefill nor decoding is further from its best than the worse of them is with equal shares.
        shares = balanced_shares(resources) or [1] * ranks
        assert slowdown(shares, resources) <= 1.1 * slowdown([1] * ranks, resources)
        needed = generator.uniform(0.1, 1) * sum(each.memory for each in resources)
        shares = balanced_shares(resources, needed=needed) or [1] * ranks
        for share, each in zip(shares, resources, strict=True):
            assert needed * (share - 1) / sum(shares) <= 1.05 * each.memory  # shares are whole numbers


def slowdown(shares, resources):
    cores, bandwidth, _ = map(sum, zip(*resources, strict=True))
    return max(
        share / sum(shares) * max(cores / each.cores, bandwidth / each.bandwidth)
        for share, each in zip(shares, resources, strict=True)
    )


@pytest.fixture
def fast_and_slow_node(host_with):
    """Two of the real CPUs, each as a node of its own."""
    with all_cores():
        if len(cpus := sorted(os.sched_getaffinity(0))[:2]) < 2:
            pytest.skip("needs two CPUs")
        host_with(
            topology_files([FakeNode(1)] * 2, cpus=cpus) | capacity_files(dict(zip(cpus, (1024, 384), strict=True)))
        )
        yield cpus


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3_moe", {"expert_parallel": True}),
        pytest.param("llama", {"model_impl": "transformers"}, marks=pytest.mark.slow),
    ],
)
def test_unequal_ranks_match_transformers_and_save_the_whole_model(fast_and_slow_node, tmp_path, family, options):
    model = tiny(family)
    with sw.LLM(saved(model, tmp_path / "model"), **options) as llm:
        assert [os.sched_getaffinity(rank.pid) for rank in llm.ranks] == [{cpu} for cpu in fast_and_slow_node]
        assert llm.ranks[0].weight_bytes > 1.5 * llm.ranks[1].weight_bytes
        assert_matches(llm, model)
        llm.save(tmp_path / "saved")
    reopened = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", experts_implementation="eager")
    assert_close(logits_of(reopened, PROMPT), logits_of(model, PROMPT))


@pytest.mark.slow
def test_one_rank_on_two_nodes_pins_its_threads(fast_and_slow_node, model_cache, tmp_path):
    model = tiny(intermediate_size=700)
    folder = saved(model, tmp_path / "model")
    time.sleep(2.1)  # newer files are not cached
    for is_cached in (False, True):
        with sw.LLM(folder, tp=1) as llm:
            assert_matches(llm, model)
            engine, pid, (fast, slow) = engine_of(llm), llm.ranks[0].pid, fast_and_slow_node
            assert (engine.client.pool.shared_state.loaded.sum() < 0.2 * engine.info.parameters) == is_cached
            places = [os.sched_getaffinity(int(thread.name)) for thread in Path(f"/proc/{pid}/task").iterdir()]
            assert os.sched_getaffinity(pid) == {fast}
            assert places.count({slow}) == 2  # the team's second member, and the thread that touched its pages
