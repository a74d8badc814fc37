import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import openai
import pytest

from support.forking.client import SHARDWISE
from support.models import saved, tiny
from support.processes import all_end, eventually
from support.serving import serving

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 900_000}


@pytest.fixture(scope="module")
def server(endless_text_folder):
    with serving(endless_text_folder, "--max-queue", "70", "--timeout", "3") as running:
        yield running


def is_idle(server):
    return eventually(lambda: server.metric("sequences_admitted") == server.metric("cache_used_ratio") == 0)


def test_a_client_that_leaves_frees_its_cache_and_its_place(server):
    with server.complete("a", stream=True, n=70, **ENDLESS):
        assert eventually(lambda: server.metric("sequences_running") == 70 and server.metric("cache_used_ratio") > 0)
        assert eventually(lambda: server.metric("tokens_per_second") > 0)
        with pytest.raises(openai.RateLimitError):
            server.complete("a")
    assert is_idle(server)
    with pytest.raises(openai.APITimeoutError):
        server.complete("a", timeout=0.5, **ENDLESS)
    assert is_idle(server)
    assert server.metric("time_to_first_token_seconds_count") >= 1 and server.metric("collective_seconds_total") > 0


def test_an_unread_stream_is_paused_while_others_are_served(server):
    def is_paused():
        before = server.metric("generated_tokens_total")
        time.sleep(0.5)
        return server.metric("generated_tokens_total") == before

    expected = server.complete("b").choices
    with server.complete("a", stream=True, n=64, logit_bias={"70": 100}, **ENDLESS) as stream:
        assert server.complete("b").choices == expected
        assert eventually(is_paused, 60)
        assert server.complete("b").choices == expected
        paused_at = server.metric("generated_tokens_total")
        assert eventually(lambda: list(islice(stream, 200)) and server.metric("generated_tokens_total") > paused_at, 60)
    assert is_idle(server)


def test_many_clients_get_the_answers_of_one(server):
    def ask(number):
        if number % 10 == 0:
            with server.complete("a", stream=True, **ENDLESS) as stream:
                return bool(next(stream))
        return server.complete("ab" * (number % 7 + 1), max_tokens=8).choices[0].text

    alone = list(map(ask, range(70)))
    with ThreadPoolExecutor(32) as clients:
        assert list(clients.map(ask, range(210))) == alone * 3
    assert is_idle(server)


@pytest.mark.parametrize(("fault", "cause"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "stuck")])
def test_a_failed_rank_fails_its_requests_and_is_started_again(fault, cause, server, endless_text_folder):
    expected, pids, config = server.complete("a").choices, server.rank_pids(), endless_text_folder / "config.json"
    with ThreadPoolExecutor() as clients, server.complete("a", stream=True, **ENDLESS) as stream:
        whole = clients.submit(server.complete, "a", **ENDLESS)
        assert eventually(lambda: server.metric("sequences_running") == 2)
        hidden = config.rename(config.with_suffix(".hidden"))  # so that the first restart fails too
        try:
            os.kill(pids[1], fault)
            with pytest.raises(openai.APIError, match=f"Rank 1 .*{cause}"):
                list(stream)
            assert whole.exception().status_code == server.fetch("/health")[0] == 503
        finally:
            hidden.rename(config)
    assert eventually(lambda: server.fetch("/health")[0] == 200, 60)
    assert server.complete("a").choices == expected and all_end(pids) and is_idle(server)


def test_a_restart_refuses_other_weights(tmp_path):
    model = tiny()
    with serving(saved(model, tmp_path), stderr=subprocess.PIPE) as server:
        pids = server.rank_pids()
        model.lm_head.weight.data[57] += 1
        saved(model, tmp_path)
        os.kill(pids[0], signal.SIGKILL)
        assert server.process.wait(60) == 1 and all_end(pids)
        assert f"of {tmp_path} changed after it was loaded" in server.process.stderr.read()


def test_a_prompt_that_can_never_fit_is_refused_and_the_next_runs(text_folder, text_llm):
    with serving(text_folder, "--kv-cache-tokens", "64") as server:
        with pytest.raises(openai.BadRequestError, match="100 tokens"):
            server.complete([5] * 100)
        assert server.complete([5] * 5).choices[0].text == text_llm.generate([5] * 5, max_tokens=16)[0].text
        assert is_idle(server)


@pytest.mark.fresh_processes
def test_sigterm_lets_running_requests_finish(endless_text_folder):
    with serving(endless_text_folder, command=[Path(sys.executable).with_name("shardwise")]) as server:
        pids = server.rank_pids()
        os.kill(pids[0], signal.SIGSTOP)  # so that the request is surely still running
        with ThreadPoolExecutor() as clients:
            reply = clients.submit(server.complete, "a", max_tokens=500)
            assert eventually(lambda: server.metric("sequences_admitted"))
            server.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(1)
            os.kill(pids[0], signal.SIGCONT)
            assert reply.result().usage.completion_tokens == 500
        assert server.process.wait(30) == 0 and all_end(pids)


def test_a_port_in_use_is_reported_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = subprocess.run([*SHARDWISE, "serve", "./nothing", "--port", port], capture_output=True, text=True)
    assert result.returncode == 1 and f"Port {port}" in result.stderr
