"""Ranks that die, raise or hang."""

import errno
import itertools
import os
import signal
import threading
import time

import pytest

import shardwise as sw
from shardwise import system
from shardwise.host import Host
from support.models import PROMPT, assert_matches
from support.processes import all_end, run_in_ranks

pytestmark = [pytest.mark.slow, pytest.mark.fresh_processes]

RAISE_IN_RANK_1 = """
import sys
if sys.orig_argv[3:6] == ["shardwise.worker", "generation", "1"]:
    from shardwise.{module} import {kind}
    {kind}.{method} = lambda *_: 1 / 0
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_fails_running_and_later_calls(endless_folder, rank):
    with sw.LLM(endless_folder, tp=2) as llm:
        stream = llm.stream(PROMPT)
        next(stream)
        os.kill(llm.ranks[rank].pid, signal.SIGKILL)
        killed = time.monotonic()
        for call in (lambda: list(stream), lambda: llm.generate(PROMPT), lambda: llm.logits(PROMPT)):
            with pytest.raises(sw.RankFailed, match=f"Rank {rank} was killed by SIGKILL") as caught:
                call()
            assert caught.value.rank == rank
            assert "memory" not in str(caught.value)
        assert time.monotonic() - killed < 2
        assert all_end([each.pid for each in llm.ranks])


def test_a_kill_for_lack_of_memory_says_so(llama_folder, monkeypatch):
    monkeypatch.setattr(Host, "out_of_memory_kills", lambda _, kills=itertools.count(): next(kills))  # noqa: B008
    with sw.LLM(llama_folder, tp=2) as llm:
        os.kill(llm.ranks[1].pid, signal.SIGKILL)
        with pytest.raises(sw.RankFailed, match="out of memory"):
            llm.generate(PROMPT)


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.sweep("0-True|2-False")
def test_a_stuck_rank_is_named_after_the_timeout(endless_folder, rank, busy):
    with sw.LLM(endless_folder, tp=3, timeout=1) as llm:
        time.sleep(0.1 if busy else 1.5)  # being idle is no fault
        threading.Timer(0.3 * busy, os.kill, (llm.ranks[rank].pid, signal.SIGSTOP)).start()
        time.sleep(0.1)
        started = time.monotonic()
        with pytest.raises(sw.RankFailed, match=f"Rank {rank} is stuck"):
            llm.generate(PROMPT)
        assert time.monotonic() - started >= 1
        assert all_end([each.pid for each in llm.ranks])


def test_a_rank_that_raises_sends_its_traceback(llama_folder, tmp_path, monkeypatch):
    run_in_ranks(
        monkeypatch,
        tmp_path,
        RAISE_IN_RANK_1.format(module="engine.sampling.sampler", kind="SamplingState", method="add_bias"),
    )
    with sw.LLM(llama_folder, tp=2) as llm, pytest.raises(sw.RankFailed, match="Rank 1 raised ZeroDivision") as caught:
        llm.generate(PROMPT, logit_bias={1: 1.0})
    assert "sampler.py" in str(caught.value)


def test_a_rank_that_raises_while_loading(llama_folder, tmp_path, monkeypatch):
    run_in_ranks(
        monkeypatch,
        tmp_path,
        RAISE_IN_RANK_1.format(module="models.weight_loader", kind="WeightLoader", method="__init__"),
    )
    with pytest.raises(sw.RankFailed, match="Rank 1 raised ZeroDivision"):
        sw.LLM(llama_folder, tp=2)


def test_no_room_for_shared_memory_is_an_error_at_the_start(llama_folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system, "create_shared_file", full)
    with pytest.raises(sw.ShardwiseError, match=r"need [\d,]+ bytes of shared memory.* [\d,]+ bytes"):
        sw.LLM(llama_folder, tp=2)


def test_ctrl_c_cancels_the_call_and_leaves_the_model_usable(llama, endless_folder):
    with sw.LLM(endless_folder, tp=2) as llm:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate([PROMPT] * 300)  # these would keep every later request waiting
        assert_matches(llm, llama)
        assert all(os.getpgid(rank.pid) != os.getpgid(0) for rank in llm.ranks)
