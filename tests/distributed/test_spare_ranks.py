"""Ranks that start before their arguments are known."""

import os
import subprocess
import sys

import pytest

import shardwise as sw
from shardwise.distributed.caller.spare_ranks import spare_ranks
from support.models import assert_matches
from support.processes import all_end, children

pytestmark = pytest.mark.slow


@pytest.mark.sweep("True")
@pytest.mark.parametrize("is_suitable", [True, False])
def test_spares_become_ranks_if_the_environment_is_unchanged_and_the_rest_end(
    is_suitable, llama, llama_folder, monkeypatch
):
    earlier = set(children(os.getpid()))
    with spare_ranks(3):
        spares = set(children(os.getpid())) - earlier
        if not is_suitable:
            monkeypatch.setenv("SHARDWISE_ISA", "portable")
        with sw.LLM(llama_folder, tp=1, pp=2) as llm:
            pids = {rank.pid for rank in llm.ranks}
            assert (len(spares), len(spares & pids)) == (3, 2 * is_suitable)
            assert all_end(spares - pids)
            assert_matches(llm, llama)


def test_a_spare_ends_quietly_with_a_caller_that_is_killed():
    script = """if True:
        import os
        from shardwise.distributed.caller.spare_ranks import spare_ranks
        with spare_ranks(1):
            os.kill(os.getpid(), 9)"""
    ended = subprocess.run([sys.executable, "-c", script], stderr=subprocess.PIPE, timeout=30)  # the spare has the pipe
    assert (ended.returncode, ended.stderr) == (-9, b"")
