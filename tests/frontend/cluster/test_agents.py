"""An agent on loopback, and how ranks are dealt to Ray's nodes."""

import json
import operator
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import shardwise as sw
from shardwise import native
from shardwise.config import Options
from shardwise.distributed.host_agent import Agent, AgentClient
from shardwise.errors import HostLost
from shardwise.frontend.cluster import torchrun_hosts
from shardwise.frontend.cluster.hosts import Assignment, Cluster, for_a_host
from shardwise.planning.hardware import Resources, bundles_for
from shardwise.sharding.grid import Grid
from support import zoo
from support.adapters import trained
from support.models import PROMPT, assert_close, assert_matches, logits_of, saved

pytestmark = pytest.mark.slow


def test_an_agent_runs_calls_until_goodbye():
    agent = Agent("127.0.0.1")
    node = AgentClient(agent.introduction(), 5)
    assert node.start(operator.add, 1, 2).result() == 3
    with pytest.raises(sw.ShardwiseError, match=r"On the host .*127.0.0.1.*ZeroDivisionError"):
        node.start(operator.truediv, 1, 0).result()
    with ThreadPoolExecutor() as threads:
        served = threads.submit(agent.serve, lambda: True)
        node.leave()
        assert served.result(5) is True


def test_a_slow_call_is_awaited_and_a_silent_agent_is_not(monkeypatch):
    monkeypatch.setattr("shardwise.distributed.host_agent.LEAST_LOAD_TIMEOUT", 0)
    place = json.loads(Agent("127.0.0.1").introduction())
    node = AgentClient(json.dumps(place), 1.9)
    unread = node.start(bytes, 10**7)
    assert node.start(time.sleep, 2.1).result() is None
    assert len(unread.result()) == 10**7
    with pytest.raises(sw.ShardwiseError, match="SystemExit"):
        node.start(sys.exit).result()
    with socket.create_server(("127.0.0.1", 0)) as frozen, pytest.raises(HostLost, match="timed out"):
        AgentClient(json.dumps(place | {"port": frozen.getsockname()[1]}), 0.1)
    node.timeout = 0.1
    with pytest.raises(HostLost, match="is stuck"):
        node.start(time.sleep, 1).result()


def open_cluster(folders, options):
    nodes = [AgentClient(Agent("127.0.0.1").introduction(), 60) for _ in folders]
    assignments = {node: Assignment(range(i, i + 1), str(folders[i])) for i, node in enumerate(nodes)}
    return Cluster(assignments, "cpu", lambda: [node.leave() for node in nodes])


@pytest.mark.exhaustive
def test_each_host_reads_the_adapters(llama, llama_folder, tmp_path, monkeypatch):
    model = trained(llama, tmp_path)
    monkeypatch.setattr(torchrun_hosts, "open_cluster", lambda _, options: open_cluster([llama_folder] * 2, options))
    with sw.LLM(llama_folder, cluster="torchrun", tp=1, pp=2, adapters={"mine": tmp_path}) as llm:
        assert_close(llm.logits(PROMPT, adapter="mine"), logits_of(model, PROMPT))
        assert_matches(llm, llama)


@pytest.mark.exhaustive
def test_a_model_on_its_own_code_reads_each_host_s_copy(tmp_path, monkeypatch):
    model, options = zoo.build("olmo2"), {"cluster": "torchrun", "tp": 1, "pp": 2}
    folders = [saved(model, tmp_path / "first"), saved(model, tmp_path / "second", max_shard_size="200KB")]
    monkeypatch.setattr(torchrun_hosts, "open_cluster", lambda _, options: open_cluster(folders, options))
    with sw.LLM(folders[0], **options) as llm:
        assert_matches(llm, model)
    model.model.layers[1].mlp.up_proj.weight.data[7, 3] += 1e-3
    folders[1] = saved(model, tmp_path / "tuned")
    with pytest.raises(sw.ShardwiseError, match=r"differs from the one here, in its model\.layers\.1\.mlp\.up_proj"):
        sw.LLM(folders[0], **options)


def test_an_agent_stops_waiting_for_a_caller_that_cannot_come():
    assert Agent("127.0.0.1").serve(iter([True, False]).__next__) is False


def test_hosts_get_whole_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "near").mkdir()
    sent = for_a_host(Options(adapter="near", draft="./near", cache_dir="near"), 1)
    assert {str(sent.adapter), str(sent.draft), str(sent.cache_dir)} == {str(tmp_path / "near")}


def test_a_native_module_is_known_by_its_sources(tmp_path, monkeypatch):
    place = json.loads(Agent("127.0.0.1").introduction())
    monkeypatch.setattr(native, "find_spec", lambda _: SimpleNamespace(origin=str(tmp_path / "_native.so")))
    (tmp_path / "_native.sha256").write_text("0123456789")  # as if only the host had been rebuilt since
    with pytest.raises(sw.ShardwiseError, match="has shardwise's native build 01234567"):
        AgentClient(json.dumps(place), 5).check_versions()


def test_an_agent_reads_nothing_from_a_client_without_its_key():
    place = json.loads(Agent("127.0.0.1").introduction())
    with pytest.raises(HostLost, match="did not accept this job's key"):
        AgentClient(json.dumps(place | {"key": "00" * 32}), 5)


@pytest.mark.parametrize("name", ["shardwise", "shardwise's native build", "Python", "NumPy", "torch", "transformers"])
def test_another_version_is_refused_by_name(name):
    place = json.loads(Agent("127.0.0.1").introduction())
    AgentClient(json.dumps(place), 5).check_versions()
    place["versions"][name] = "0.0"
    with pytest.raises(sw.ShardwiseError, match=rf"\(127.0.0.1\) has {name} 0.0, and this program runs \w"):
        AgentClient(json.dumps(place), 5).check_versions()


@pytest.mark.parametrize(
    ("nodes", "grid", "threads", "gpus", "expected"),
    [
        ([(64, 0)] * 2, Grid(1, 2), None, False, [(1, (64, 0))] * 2),
        ([(64, 0)] * 2, Grid(2), None, False, [(1, (64, 0))] * 2),
        ([(0, 0), (8, 0), (4, 0), (16, 0)], Grid(2), None, False, [(1, (16, 0)), (1, (8, 0))]),
        ([(64, 0), (2, 0)], Grid(2), None, False, [(2, (64, 0))]),
        ([(64, 0)] * 2, Grid(2), 32, False, [(2, (64, 0))]),
        ([(64, 0)] * 2, Grid(2), 64, False, [(1, (64, 0))] * 2),
        ([(8, 0), (96, 8), (96, 8)], Grid(8, 2), None, True, [(8, (8, 8))] * 2),
        ([(96, 6)] * 3, Grid(4, 3), None, True, [(4, (4, 4))] * 3),
        ([(96, 6)] * 2, Grid(4, 3), None, True, [(6, (6, 6))] * 2),
        ([(96, 8)], Grid(8, 2), None, True, []),
    ],
)
def test_how_ranks_are_dealt_to_rays_nodes(nodes, grid, threads, gpus, expected):
    assert bundles_for([Resources(*each) for each in nodes], grid, threads, gpus) == expected


@pytest.mark.parametrize(("host", "secret"), [("0", None), ("1", None), ("1", "")])
def test_torchruns_hosts_do_not_meet_without_a_secret(llama_folder, monkeypatch, host, secret):
    monkeypatch.delenv("SHARDWISE_CLUSTER_SECRET", raising=False)
    variables = {"GROUP_WORLD_SIZE": "2", "GROUP_RANK": host, "LOCAL_RANK": "0", "SHARDWISE_CLUSTER_SECRET": secret}
    for name, value in variables.items():
        if value is not None:
            monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="Set SHARDWISE_CLUSTER_SECRET"):
        sw.LLM(llama_folder, cluster="torchrun")
