"""Ranks that talk as if they were on several hosts. Their agents are on loopback."""

import os
import signal
import socket

import psutil
import pytest

import shardwise as sw
from shardwise import native
from shardwise.distributed.host_agent import Agent, AgentClient
from shardwise.frontend.cluster import torchrun_hosts
from shardwise.frontend.cluster.hosts import Assignment, Cluster
from shardwise.sharding.ranges import consecutive
from support import zoo
from support.models import PROMPT, assert_close, assert_matches, greedy, logits_of, saved, tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def on_hosts(monkeypatch):
    def load(folder, sizes, **options):
        nodes = [AgentClient(Agent(f"127.0.0.{1 + index}").introduction(), 60) for index in range(len(sizes))]
        assignments = {node: Assignment(run, str(folder)) for node, run in zip(nodes, consecutive(sizes), strict=True)}
        cluster = Cluster(assignments, "cpu", lambda: [node.leave() for node in nodes])
        monkeypatch.setattr(torchrun_hosts, "open_cluster", lambda *_: cluster)
        return sw.LLM(folder, cluster="torchrun", tp=sum(sizes), shares=[1] * sum(sizes), **options)

    return load


def listening(rank):
    return [each.laddr for each in psutil.Process(rank.pid).net_connections() if each.status == psutil.CONN_LISTEN]


@pytest.mark.parametrize(("sizes", "threads"), [((2, 1, 1), 1), pytest.param((1, 1), 2, marks=pytest.mark.exhaustive)])
def test_a_long_prompt_is_sent_while_it_is_computed(on_hosts, sizes, threads, tmp_path):
    model = tiny(hidden_size=1000, head_dim=16, num_attention_heads=4, max_position_embeddings=512)
    prompt = [index * index % 101 for index in range(331)]
    with on_hosts(saved(model, tmp_path), sizes, threads=threads) as llm:
        logits = llm.logits(prompt)
        assert_close(logits, logits_of(model, prompt), 1e-3)
        assert (llm.logits(prompt[:40]) == logits[:40]).all()  # which are too few to be sent ahead


def test_strays_are_dropped_and_a_frozen_rank_is_named(on_hosts, llama, llama_folder):
    with on_hosts(llama_folder, (1, 1, 1), timeout=2) as llm:
        for index, rank in enumerate(llm.ranks):
            [address] = listening(rank)
            assert address.ip == f"127.0.0.{1 + index}"
            with socket.create_connection(address, 10) as stray:
                stray.sendall(bytes(64))
                assert len(stray.makefile("rb").read()) == 32  # the challenge
        assert_matches(llm, llama)
        os.kill(llm.ranks[1].pid, signal.SIGSTOP)
        with pytest.raises(sw.RankFailed, match=r"Rank 1 on .*127.0.0.2\) is stuck"):
            llm.generate(PROMPT)


@pytest.mark.exhaustive
def test_a_killed_rank_is_named_rather_than_those_that_lost_it(on_hosts, llama_folder):
    with on_hosts(llama_folder, (1, 1, 1)) as llm, pytest.raises(sw.RankFailed, match=r"Rank 2 on .*SIGKILL"):
        os.kill(llm.ranks[2].pid, signal.SIGKILL)
        llm.generate(PROMPT)


@pytest.mark.exhaustive
def test_a_model_on_its_own_code(on_hosts, tmp_path):
    with on_hosts(saved(model := zoo.build("olmo2"), tmp_path), (1, 1)) as llm:
        assert_matches(llm, model)


@pytest.mark.exhaustive
def test_without_the_native_module(on_hosts, llama, llama_folder, monkeypatch):
    """The second host's ranks meet at rank 0's store, through the tunnel."""
    monkeypatch.setattr(native, "is_built", lambda: False)
    with on_hosts(llama_folder, (1, 2, 1)) as llm:
        assert llm.generate(PROMPT, max_tokens=4)[0].token_ids == greedy(llama, PROMPT, 4)
        assert {each.ip for each in listening(llm.ranks[1])} == {"127.0.0.1", "127.0.0.2"}
