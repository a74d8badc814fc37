"""Starting the ranks."""

import subprocess
import sys

import pytest

import shardwise as sw
from shardwise.errors import CommunicatorFailed, KernelsFailed
from shardwise.frontend.engine_client import EngineClient
from shardwise.planning import rank_start
from support.models import assert_folder_matches, edit_json, saved, tiny
from support.processes import all_end

pytestmark = pytest.mark.slow


def test_a_bad_checkpoint_is_refused_and_leaves_no_ranks(tmp_path, monkeypatch):
    clients, create = [], EngineClient.__init__
    monkeypatch.setattr(EngineClient, "__init__", lambda self, *args: clients.append(self) or create(self, *args))
    edit_json(saved(tiny(), tmp_path) / "config.json", num_hidden_layers=1)
    with pytest.raises(sw.ShardwiseError, match="no place"):
        sw.LLM(tmp_path, tp=2)
    [client] = clients
    assert all_end(client.pool.pids)


def test_new_ranks_get_the_same_job_if_the_all_reduce_fails_its_check(llama, llama_folder, monkeypatch):
    clients, wait = [], EngineClient.wait_until_ready

    def failing_once(self, seconds):
        clients.append(self)
        if self is clients[0]:
            raise CommunicatorFailed("It gave a wrong value.")
        return wait(self, seconds)

    monkeypatch.setattr(EngineClient, "wait_until_ready", failing_once)
    monkeypatch.setattr(rank_start, "on_next_route", lambda setups, _: setups)  # CPUs have only one
    assert_folder_matches(llama_folder, llama)
    assert all_end(clients[0].pool.pids)


def test_two_failed_checks_of_the_kernels_give_one_notice(llama, llama_folder, monkeypatch, caplog):
    clients, wait = {}, EngineClient.wait_until_ready

    def failing_twice(self, seconds):
        if (turn := clients.setdefault(self, len(clients))) < 2:
            raise KernelsFailed(f"Fault {turn}.", in_graph=not turn)
        return wait(self, seconds)

    monkeypatch.setattr(EngineClient, "wait_until_ready", failing_twice)
    assert_folder_matches(llama_folder, llama)
    tried = [(each.setups[-1].backend, each.setups[-1].uses_graphs) for each in clients]
    assert tried == [("cpu", True), ("cpu", False), ("reference", False)]
    [notice] = caplog.messages
    assert notice.endswith("PyTorch's operations, which are slower. The cause: Fault 1.")


def test_the_ranks_start_before_the_caller_imports_torch_and_it_never_imports_peft(llama_folder):
    script = """if True:
        import sys, shardwise as sw
        from shardwise.frontend.engine_client import EngineClient
        create = EngineClient.__init__
        EngineClient.__init__ = lambda *arguments: print("torch" in sys.modules) or create(*arguments)
        sw.LLM(sys.argv[1], tp=2).close()
        print("peft" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script, llama_folder], text=True).split() == ["False"] * 2
