"""Measuring hosts and links, through agents on loopback."""

import sys
from itertools import combinations

import pytest

import shardwise as sw
from shardwise import system
from shardwise.backends.cpu.host_speed import Measured, measure
from shardwise.config import Options
from shardwise.distributed import link_speed
from shardwise.distributed.host_agent import Agent, AgentClient
from shardwise.distributed.link_speed import Link, measure_link, open_echo
from shardwise.distributed.placement import place_ranks
from shardwise.frontend.cluster import speeds, torchrun_hosts
from shardwise.frontend.cluster.hosts import Assignment, Cluster
from shardwise.host import Host
from shardwise.planning.shares import balanced_shares
from support.models import assert_matches


class Scripted(AgentClient):
    """A host that reports these bandwidths, one after the other."""

    def __init__(self, *bandwidths):
        super().__init__(Agent("127.0.0.1").introduction(), 60)
        self.bandwidths = list(bandwidths)

    def start(self, function, *arguments):
        if function is not measure:
            return super().start(function, *arguments)
        rate = 1e9 * self.bandwidths.pop(0)
        return super().start(Measured, rate, rate, 1e11)


@pytest.fixture(autouse=True)
def _real_shares(monkeypatch):
    monkeypatch.setattr("shardwise.planning.devices.balanced_shares", balanced_shares)


@pytest.fixture
def cluster_of(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path))

    def of(*nodes):
        assignments = {node: Assignment(range(i, i + 1), str(llama_folder)) for i, node in enumerate(nodes)}
        return Cluster(assignments, "cpu", lambda: [node.leave() for node in nodes])

    return of


def shares_on(cluster, **given):
    options = Options(**given)
    available = cluster.survey(options)
    cluster.close()
    return available.options_on(available.choices[0], options).shares


def test_noise_does_not_make_equal_hosts_unequal(cluster_of):
    assert shares_on(cluster_of(Scripted(20, 20), Scripted(17, 17))) is None
    assert shares_on(cluster_of(Scripted(20, 9, 12), Scripted(11, 14, 19))) is None
    assert shares_on(cluster_of(Scripted(*[15] * 5), Scripted(22, 16, 16, 14, 15))) is None


def test_noise_does_not_hide_a_slow_host(cluster_of):
    assert shares_on(cluster_of(Scripted(10, 20, 21, 20, 12), Scripted(10, 13, 10, 9, 10))) == [24, 12]


def test_shares_last_from_start_to_start_until_a_host_changes(cluster_of, monkeypatch):
    monkeypatch.setattr(speeds, "_slowest_link", lambda _: Link(1e9, 1e-4))
    found = [shares_on(cluster_of(Scripted(*[24] * 5), Scripted(*[rate] * 5))) for rate in (12, 13, 11, 6, 23, 13)]
    assert found == [[24, 12], [24, 12], [24, 12], [24, 6], None, [24, 12]]


@pytest.mark.parametrize("given", [{"shares": [1, 1]}, {"dp": 2}])
def test_nothing_is_measured_in_vain(cluster_of, given):
    assert shares_on(cluster_of(Scripted(), Scripted()), **given) == given.get("shares")


@pytest.mark.slow
@pytest.mark.parametrize("latency", [1e-9, pytest.param(1e-1, marks=pytest.mark.exhaustive)])
def test_unequal_hosts_give_the_answers_of_one(cluster_of, llama, llama_folder, monkeypatch, caplog, latency):
    cluster = cluster_of(Scripted(*[3e-3] * 5), Scripted(*[1e-3] * 5))
    monkeypatch.setattr(torchrun_hosts, "open_cluster", lambda *_: cluster)
    monkeypatch.setattr(speeds, "_slowest_link", lambda _: Link(1e9, latency))
    crowd = len(system.allowed_cpus()) + 1  # both hosts have the same cores, so neither may spin
    with sw.LLM(llama_folder, cluster="torchrun", threads=crowd) as llm:
        assert_matches(llm, llama)
        first, second = (rank.weight_bytes for rank in llm.ranks)
    is_staged = "runs in stages" in caplog.text
    assert is_staged == (latency > 1e-3)
    assert is_staged or first > 2 * second


def test_a_host_is_measured_for_any_ranks():
    measured = measure(place_ranks(Host().cores(), None, [1] * 3, None))
    assert all(1e7 < each < 1e14 for each in measured)


def test_a_link_is_measured_and_a_stranger_is_dropped(monkeypatch):
    echo = open_echo("127.0.0.1")
    with pytest.raises(sw.ShardwiseError, match="did not accept this job's key"):
        measure_link(echo._replace(key=bytes(32)))
    bare = link_speed._round_trip

    def slowed(connection, size):
        return 1e-6 * bare(connection, size) + 0.004 + size / 1e7

    monkeypatch.setattr(link_speed, "_round_trip", slowed)
    assert measure_link(echo) == pytest.approx((1e7, 0.002), rel=0.01)
    with pytest.raises(sw.ShardwiseError, match=f"The link to port {echo.port} of 127.0.0.1 failed"):
        measure_link(echo)


@pytest.mark.skipif(sys.platform != "linux", reason="interfaces are chosen only on Linux")
def test_the_link_that_is_measured_is_that_of_the_chosen_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    echo = open_echo("127.0.0.2")
    assert echo.address == "127.0.0.1" and measure_link(echo).bandwidth > 0


@pytest.mark.skipif(sys.platform != "linux", reason="interfaces are chosen only on Linux")
def test_no_other_interface_stands_in_for_a_missing_one(cluster_of, llama_folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    monkeypatch.setattr(torchrun_hosts, "open_cluster", lambda *_: cluster_of(Scripted(), Scripted()))
    with pytest.raises(sw.ShardwiseError, match=r"On the host .* GLOO_SOCKET_IFNAME is 'absent0'"):
        sw.LLM(llama_folder, cluster="torchrun", tp=2, shares=[1, 1])


@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_every_link_is_measured_once_and_no_host_twice_at_a_time(count):
    rounds = list(speeds._rounds_of_pairs(count))
    assert sorted(pair for each in rounds for pair in each) == list(combinations(range(count), 2))
    assert all(len({host for pair in each for host in pair}) == 2 * len(each) for each in rounds)
