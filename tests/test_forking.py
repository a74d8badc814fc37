"""The suite takes twice as long if its ranks start fresh, and nothing else would say why."""

import os

import psutil
import pytest

import shardwise as sw
from support.forking.client import SERVERS

pytestmark = pytest.mark.slow


def test_ranks_are_forks_of_a_server(llama_folder):
    if SERVERS not in os.environ:
        pytest.skip("no fork servers run here")
    with sw.LLM(llama_folder, tp=1) as llm:
        assert psutil.Process(llm.ranks[0].pid).ppid() != os.getpid()
