"""An install without the native module."""

import os
import signal

import pytest

import shardwise as sw
from shardwise import native
from support.models import PROMPT, assert_matches, greedy

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def not_built(monkeypatch):
    monkeypatch.setattr(native, "is_built", lambda: False)


@pytest.mark.parametrize("tp", [1, 3])
def test_the_reference_runs_over_gloo_with_one_notice(tp, llama, llama_folder, caplog):
    with sw.LLM(llama_folder, tp=tp) as llm:
        assert_matches(llm, llama)
        os.kill(llm.ranks[-1].pid, signal.SIGKILL)
        with pytest.raises(sw.RankFailed, match=f"Rank {tp - 1} .*SIGKILL"):
            llm.generate(PROMPT)
    assert caplog.text.count("native module was not built") == 1


def test_each_stage_of_each_replica_has_its_own_group(llama, llama_folder):
    with sw.LLM(llama_folder, tp=2, pp=2, dp=2) as llm:
        assert [each.token_ids for each in llm.generate([PROMPT] * 2, max_tokens=3)] == [greedy(llama, PROMPT, 3)] * 2


def test_asking_for_the_native_back_end_names_the_compiler(llama_folder):
    with pytest.raises(sw.ShardwiseError, match=r"C\+\+17 compiler"):
        sw.LLM(llama_folder, backend="cpu")
