"""Ranks start from any kind of program, and never outlive it."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import shardwise as sw
from support.models import PROMPT, assert_folder_matches, greedy, saved, tiny
from support.processes import all_end, children, eventually

pytestmark = [pytest.mark.slow, pytest.mark.fresh_processes]

UNGUARDED = """
import torch
torch.ones(500, 500) @ torch.ones(500, 500)
print("top")
import shardwise as sw
print(sw.LLM({folder!r}, tp=2).generate({prompt}, max_tokens=8)[0].token_ids)
"""
ENDLESS = """
import os, sys, time, shardwise as sw
llm = sw.LLM(sys.argv[1], tp=2, backend=sys.argv[2])
if sys.argv[3] == "forked" and not os.fork():
    sys.stdin.read()  # holds copies of the sockets until the test ends
    os._exit(0)
for index, _ in enumerate(llm.stream([1, 2, 3])):
    if index == 0:
        print(*(rank.pid for rank in llm.ranks), flush=True)
"""


@pytest.mark.parametrize("way", ["script", "-c", "stdin"])
@pytest.mark.sweep("script")
def test_a_program_needs_no_main_guard(way, llama, llama_folder, tmp_path):
    code = UNGUARDED.format(folder=str(llama_folder), prompt=PROMPT)
    (tmp_path / "script.py").write_text(code)
    arguments = {"script": ["script.py"], "-c": ["-c", code], "stdin": []}[way]
    output = subprocess.check_output([sys.executable, *arguments], input=code, text=True, cwd=tmp_path, timeout=120)
    assert output == f"top\n{greedy(llama, PROMPT, 8)}\n"


@pytest.mark.exhaustive
def test_a_notebook(llama, llama_folder):
    manager, client = start_new_kernel()
    printed = []

    def collect(message):
        if message["content"].get("name") == "stdout":
            printed.append(message["content"]["text"])

    try:
        client.execute_interactive(
            UNGUARDED.format(folder=str(llama_folder), prompt=PROMPT), output_hook=collect, timeout=120
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "".join(printed) == f"top\n{greedy(llama, PROMPT, 8)}\n"


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        *(
            pytest.param(moment, number, marks=[pytest.mark.exhaustive] * (number == signal.SIGTERM))
            for moment in ("load", "decode")
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
        ),
        ("forked", signal.SIGKILL),
    ],
)
def test_ranks_end_with_their_caller_and_leave_no_files(moment, number, endless_folder, tmp_path):
    files_before = set(Path("/dev/shm").iterdir())
    backend = "reference" if moment == "load" else "cpu"  # importing torch makes the load last
    command, environment = [sys.executable, "-c", ENDLESS, endless_folder, backend, moment], {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
    ) as caller:
        try:
            if moment == "load":
                assert eventually(lambda: len(children(caller.pid)) == 2, seconds=120)
            pids = children(caller.pid) if moment == "load" else list(map(int, caller.stdout.readline().split()))
            assert len(pids) == 2
            caller.send_signal(number)
            assert all_end(pids)
        finally:
            caller.kill()
    assert set(Path("/dev/shm").iterdir()) == files_before
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_loading_and_closing_leaks_nothing(llama, llama_folder):
    def resources():
        return len(list(Path("/proc/self/fd").iterdir())), threading.active_count(), len(children(os.getpid()))

    assert_folder_matches(llama_folder, llama)
    before = resources()
    for _ in range(5):
        assert_folder_matches(llama_folder, llama)
    assert eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


def test_three_models_start_at_once_whatever_port_is_taken(tmp_path, monkeypatch):
    models = [tiny(seed=seed) for seed in range(3)]
    folders = [saved(model, tmp_path / str(index)) for index, model in enumerate(models)]
    with socket.create_server(("127.0.0.1", 0)) as taken, ThreadPoolExecutor(3) as threads:
        monkeypatch.setenv("MASTER_PORT", str(taken.getsockname()[1]))
        list(threads.map(assert_folder_matches, folders, models))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_can_neither_use_nor_close_the_model(llama, llm):
    if not (child := os.fork()):
        try:
            llm.close()
            llm.generate(PROMPT)
        except sw.ShardwiseError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert llm.generate(PROMPT, max_tokens=4)[0].token_ids == greedy(llama, PROMPT, 4)
