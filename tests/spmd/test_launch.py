"""One program on every rank, and classes from the caller's own script."""

import os
import subprocess
import sys

import pytest
import torch
from jupyter_client.manager import start_new_kernel

import shardwise as sw
from support.models import PROMPT, assert_close, logits_of

pytestmark = pytest.mark.slow

UNDER_TORCHRUN = """
import sys, torch, shardwise as sw
mesh = sw.Mesh(tp=2)
model, layer = sw.load(sys.argv[1], mesh=mesh), sw.nn.ColumnParallelLinear(2, 3, bias=False)
layer.load_state_dict({"weight": torch.arange(6.0).view(3, 2)})
torch.manual_seed(mesh.rank)
ids = torch.tensor([%s])
sampled = model.generate(ids, do_sample=True, max_new_tokens=20)
replica, _ = sw.train.prepare(sw.load(sys.argv[1], mesh=sw.Mesh(dp=2)), torch.optim.SGD, zero=2)
replica(ids, labels=ids).loss.backward()
norm = sw.train.clip_grad_norm(replica, 1)
torch.save([model(ids).logits[0], layer(torch.ones(2)), norm, sampled], f"{mesh.rank}.pt")
"""
OWN_CLASSES = """
import dataclasses, torch, shardwise as sw
SCALE = 3

@dataclasses.dataclass
class Result:
    value: torch.Tensor

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 21), torch.nn.Linear(21, 4)

    def forward(self, x):
        return Result(SCALE * self.down(self.up(x).relu()))

net, x = Net(), torch.randn(5, 8)
with sw.parallelize(net, tp=2) as handle:
    result = handle(x)
    print(type(result) is Result, torch.allclose(result.value, net(x).value, atol=1e-5), handle.plan.sharded_fraction)
"""


def test_under_torchrun(llama, llama_folder, tmp_path):
    (tmp_path / "script.py").write_text(UNDER_TORCHRUN % PROMPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, *rendezvous, "script.py", llama_folder], cwd=tmp_path, check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    ids = torch.tensor([PROMPT])
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(llama(ids, labels=ids).loss, list(llama.parameters())))
    assert_close(first[:3], [logits_of(llama, PROMPT), torch.tensor([1.0, 5, 9]), norm])
    assert_close(first, second, 0)


def test_classes_of_a_script():
    assert subprocess.check_output([sys.executable, "-c", OWN_CLASSES], text=True, timeout=300) == "True True 1.0\n"


@pytest.mark.exhaustive
def test_local_classes_of_a_script_that_share_a_name():
    code = """
import collections, shardwise as sw
class Result: pass
def main():
    class Result: pass
    def run():
        Made = collections.namedtuple("Result", "value")
        return Result(), Made(1), Made(2)
    [(local, *made)] = sw.launch(run, ranks=1)
    print(type(local) is Result, [each.value for each in made])
main()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300) == "True [1, 2]\n"


def test_a_function_from_the_current_folder(tmp_path):
    (tmp_path / "own.py").write_text("def answer(): return 42")
    code = "import own, shardwise as sw; print(sw.launch(own.answer, ranks=1))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path, timeout=300) == "[42]\n"


@pytest.mark.exhaustive
def test_classes_of_a_notebook():
    manager, client = start_new_kernel()
    messages = []
    try:
        client.execute_interactive(OWN_CLASSES, output_hook=lambda each: messages.append(each["content"]), timeout=300)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "".join(each["text"] for each in messages if each.get("name") == "stdout") == "True True 1.0\n"


@pytest.mark.parametrize(("given", "expected"), [(None, "8000"), ("5", "5")])
def test_threads_spin_briefly_unless_the_user_says_otherwise(monkeypatch, given, expected):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    if given:
        monkeypatch.setenv("GOMP_SPINCOUNT", given)
    assert sw.launch(os.getenv, "GOMP_SPINCOUNT", ranks=1) == [expected]


def test_torch_distributed_works_inside():
    def total(start):
        value = torch.tensor(start + sw.Mesh().rank)
        torch.distributed.all_reduce(value)
        return sw.Mesh().rank, int(value)

    assert sw.launch(total, 10, ranks=2) == [(0, 21), (1, 21)]


@pytest.mark.parametrize(("raises", "message"), [(True, "ZeroDivisionError"), (False, "returned while another")])
def test_a_rank_that_leaves_the_others_waiting(raises, message):
    def run():
        layer = sw.nn.RowParallelLinear(4, 4)
        return 1 / (not raises) if sw.Mesh().rank else layer(torch.ones(4))

    with pytest.raises(sw.RankFailed, match=message) as failure:
        sw.launch(run, ranks=2)
    assert failure.value.rank == 1
