"""One server with several models."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from transformers import BertConfig, BertModel

from shardwise.server.eviction import choose_victims
from shardwise.server.fleet import Fleet
from shardwise.server.memory import Claim, set_budgets
from shardwise.server.model_entry import ModelEntry
from shardwise.server.service import THREADS
from support import tokenizers
from support.forking.client import SHARDWISE
from support.models import greedy, saved, tiny
from support.processes import all_end, eventually
from support.serving import serving_with

PROMPT = [5, 6, 7]


class Trio:
    """Two language models, a and b, and an encoder."""

    def __init__(self, folder):
        self.folder, self.models, self.config = folder, {}, folder / "models.toml"
        for seed, name in enumerate("ab"):
            self.models[name] = model = tiny(seed=seed, vocab_size=tokenizers.VOCABULARY, max_position_embeddings=10**6)
            saved(model, folder / name)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
        saved(BertModel(BertConfig(vocab_size=tokenizers.VOCABULARY, **sizes)), folder / "e")
        tokenizers.byte_level().save_pretrained(folder / "e")

    def serving(self, tables, *flags, **streams):
        self.config.write_text("".join(f'[[models]]\nmodel = "{name}"\n{text}\n' for name, text in tables.items()))
        return serving_with("--config", self.config, *flags, **streams)

    def is_right(self, server, name):
        [choice] = server.complete(PROMPT, {"ignore_eos": True}, name, max_tokens=6, logprobs=0).choices
        return choice.logprobs.tokens == [f"token_id:{token}" for token in greedy(self.models[name], PROMPT, 6)]


@pytest.fixture
def trio(tmp_path):
    return Trio(tmp_path)


def states(server):
    return {each.id: each.state for each in server.client.models.list()}


@pytest.mark.slow
def test_each_model_answers_for_itself_and_outlives_anothers_rank(trio):
    with trio.serving({"e": "", "a": "", "b": "tp = 2"}, "--max-context", "99999") as server:
        assert states(server) == dict.fromkeys("eab", "loaded") and len(server.rank_pids("b")) == 2
        assert trio.is_right(server, "a") and trio.is_right(server, "b")
        assert json.loads(server.fetch("/v1/completions", {"prompt": PROMPT})[1])["model"] == "a"
        assert server.fetch("/v1/completions", {"prompt": PROMPT, "model": "e"})[0] == 400
        assert server.fetch("/v1/completions", {"prompt": PROMPT, "model": str(trio.folder / "a")})[0] == 404
        vector, pids = server.client.embeddings.create(model="e", input="Hi").data, server.rank_pids("a")

        hidden = (trio.folder / "b/config.json").rename(trio.folder / "hidden")  # so that it stays down
        with server.complete(PROMPT, {"ignore_eos": True}, "b", max_tokens=90_000, stream=True) as stream:
            os.kill(server.rank_pids("b")[1], signal.SIGKILL)
            with pytest.raises(openai.APIError, match="SIGKILL"):
                list(stream)
        assert server.fetch("/v1/completions", {"prompt": PROMPT, "model": "b"})[0] == 503
        assert server.fetch("/health") == (200, '{"status":"degraded"}')
        assert trio.is_right(server, "a") and server.client.embeddings.create(model="e", input="Hi").data == vector
        hidden.rename(trio.folder / "b/config.json")
        assert eventually(lambda: states(server)["b"] == "loaded", 60) and trio.is_right(server, "b")
        assert server.rank_pids("a") == pids
        assert [server.metric("errors_total", model=name) for name in "ab"] == [0, 2]
        assert [server.metric("restarts_total", model=name) for name in "ab"] == [0, 1]


@pytest.mark.exhaustive
def test_an_embedders_long_queue_does_not_hold_up_another_model(trio):
    with trio.serving({"e": "", "a": ""}, "--max-context", "99") as server, ThreadPoolExecutor(THREADS) as clients:
        os.kill(pid := server.rank_pids("e")[0], signal.SIGSTOP)
        try:
            queued = [clients.submit(server.fetch, "/v1/embeddings", {"input": "Hi"}) for _ in range(THREADS)]
            assert eventually(lambda: server.metric("sequences_admitted", model="e") == THREADS)
            assert trio.is_right(server, "a") and not any(each.done() for each in queued)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert {each.result()[0] for each in queued} == {200}


@pytest.mark.exhaustive
def test_a_model_whose_files_changed_fails_alone(trio):
    with trio.serving({"a": "", "b": ""}, "--max-context", "99") as server:
        saved(trio.models["a"], trio.folder / "b")
        os.kill(server.rank_pids("b")[0], signal.SIGKILL)
        assert eventually(lambda: states(server)["b"] == "failed", 60) and trio.is_right(server, "a")
        with pytest.raises(openai.InternalServerError, match="changed after it was loaded"):
            server.complete(PROMPT, model="b")


@pytest.mark.slow
def test_under_a_limit_a_model_loads_on_demand_and_waits_for_a_busy_one(trio):
    with trio.serving({"a": "", "b": ""}, "--max-memory", "1GB") as server, ThreadPoolExecutor() as clients:
        assert states(server) == {"a": "unloaded", "b": "unloaded"} and server.fetch("/health")[0] == 200
        with server.complete(PROMPT, {"ignore_eos": True}, "a", max_tokens=90_000, stream=True, logprobs=0) as stream:
            with pytest.raises(openai.APITimeoutError):
                server.complete(PROMPT, model="b", timeout=0.5)
            assert eventually(lambda: states(server)["b"] == "unloaded", 60) and trio.is_right(server, "a")
            pids, other = server.rank_pids("a"), clients.submit(trio.is_right, server, "b")
            assert eventually(lambda: states(server)["b"] == "loading")
            assert all(next(stream) for _ in range(500)) and not other.done()
        assert other.result() and all_end(pids) and states(server) == {"a": "unloaded", "b": "loaded"}
        assert all(clients.map(lambda name: trio.is_right(server, name), "abab"))
        assert sorted(states(server).values()) == ["loaded", "unloaded"] and server.metric("sequences_admitted") == 0


@pytest.mark.exhaustive
def test_under_a_limit_a_failed_load_or_a_dead_rank_is_mended_by_the_next_request(trio):
    with trio.serving({"a": "", "b": ""}, "--max-memory", "4GB", "--max-context", "99") as server:
        hidden = (trio.folder / "b/config.json").rename(trio.folder / "hidden")
        with pytest.raises(openai.InternalServerError, match="b could not be loaded"):
            server.complete(PROMPT, model="b")
        hidden.rename(trio.folder / "b/config.json")
        assert trio.is_right(server, "a") and trio.is_right(server, "b")
        os.kill(server.rank_pids("a")[0], signal.SIGKILL)
        assert eventually(lambda: states(server) == {"a": "unloaded", "b": "loaded"}) and trio.is_right(server, "a")
        assert server.metric("evictions_total") == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "message"), [(["./nothing"], "nothing does not exist"), (["--max-memory", "100MB"], "e needs at least")]
)
def test_a_model_that_can_never_load_stops_the_start(flags, message, trio):
    done = subprocess.run(
        [*SHARDWISE, "serve", trio.folder / "e", *flags, "--port", "0"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "") and message in done.stderr


class Resident(SimpleNamespace):
    is_in_use = is_leaving = False
    __hash__ = object.__hash__


def test_the_idlest_models_leave_and_no_more_than_need_to():
    old, new, busy = Resident(last_used=2), Resident(last_used=3), Resident(last_used=1, is_in_use=True)
    assert choose_victims({old: 4, new: 4, busy: 4}, room=12) == []
    assert choose_victims({old: 4, new: 4, busy: 4}, room=8) == [old]
    assert choose_victims({old: 4, new: 4, busy: 4}, room=4) == [new, old]
    assert choose_victims({old: 1, new: 8, busy: 4}, room=6) == [new]


@pytest.mark.parametrize(("limit", "budgets"), [(20, [8, 11, None]), (7, [6, 7, None])])
def test_a_kv_cache_leaves_room_for_the_models_that_fit_beside_it(limit, budgets, text_folder):
    claims = [Claim(ModelEntry("m", str(text_folder), {}), has_cache) for has_cache in (True, True, False)]
    for claim, gigabytes in zip(claims, (3, 6, 1), strict=True):
        claim.expected = gigabytes * 10**9
    set_budgets(claims, limit * 10**9)
    assert [each.budget and each.budget / 1e9 for each in claims] == budgets


def test_a_restart_frees_the_failed_model_though_it_was_frozen(text_folder):
    async def survives_a_restart():
        fleet, is_ready = Fleet([ModelEntry("m", str(text_folder), {"tp": 1})]), asyncio.Event()
        running, [service] = asyncio.create_task(fleet.run(is_ready.set)), fleet.services
        try:
            await is_ready.wait()
            gc.freeze()  # as the server does
            tokenizer = weakref.ref(service.model._engine.prompts.tokenizer)
            os.kill(service.model.ranks[0].pid, signal.SIGKILL)
            while not service.restarts:
                await asyncio.sleep(0.05)
            return tokenizer() is not None
        finally:
            running.cancel()
            fleet.close()

    assert not asyncio.run(asyncio.wait_for(survives_a_restart(), 300))
