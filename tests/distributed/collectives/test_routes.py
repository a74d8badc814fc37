"""The routes between GPUs and their fallbacks, on real ranks with stand-ins for the GPU's calls."""

import os
import re
import subprocess
import sys

import pytest
import torch

import shardwise as sw
from shardwise.autoshard.handle.handle import client_of
from shardwise.cli.doctor import _time_all_reduce
from shardwise.distributed.collectives.routes import Route
from shardwise.distributed.mesh import rank_mesh
from shardwise.distributed.rank_context import rank_context
from shardwise.distributed.worker.out_of_memory import out_of_memory
from shardwise.errors import CommunicatorFailed
from support import fake_gpus
from support.models import assert_close
from support.processes import children, run_in_ranks

pytestmark = pytest.mark.slow

OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.19 GiB of which 512.00 MiB is "
    "free. Including non-PyTorch memory, this process has 78.68 GiB memory in use."
)
UNDER_TORCHRUN = """
import torch, shardwise as sw
from shardwise.distributed.collectives.torchrun import open_in_place
from shardwise.distributed.rank_context import rank_context
from shardwise.errors import CommunicatorFailed
from support.fake_gpus import install

install(faults := {"symmetric": "rounds"})
mesh = sw.Mesh()
communicator = rank_context().open_communicator(f"cuda:{mesh.rank}", "symmetric")
seen = [type(communicator).__name__, rank_context().world.all_reduce(torch.ones(2, 3).T).sum().item()]
faults["nccl"], CommunicatorFailed.DEADLINE = "hangs", 1
try:
    open_in_place("nccl", f"cuda:{mesh.rank}", rank_context().world.cpu_group, rank_context().subgroups)
except sw.ShardwiseError as error:
    print(f"{seen} {error}", flush=True)  # one write, since both ranks print
rank_context().world.cpu_group.all_gather(b"")
__import__("os")._exit(0)
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return fake_gpus.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpus(monkeypatch, driver, tmp_path):
    def plug_in(**faults):
        fake_gpus.plug_in(monkeypatch, driver, (90, fake_gpus.GB), (90, fake_gpus.GB))
        run_in_ranks(monkeypatch, tmp_path, fake_gpus.hook(**faults))

    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    return plug_in


def test_all_reduce_of_any_size_on_one_gpu(gpus, monkeypatch, caplog):
    def run():
        mesh, dtypes = sw.Mesh(), (torch.float32, torch.bfloat16, torch.float16, torch.float64)
        communicator = rank_context().communicator
        for dtype, size in ((dtype, size) for dtype in dtypes for size in (0, 3, 64, 300_000)):
            values, before = (torch.arange(1 + 2 * size) % 50).to(dtype)[1:].view(2, size), communicator._heartbeat[0]
            expected = 3 * values
            assert torch.equal(communicator.all_reduce(values.mul_(1 + mesh.rank)), expected)
            assert communicator._heartbeat[0] == before + 1
        return _time_all_reduce(2)[0], {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}

    gpus()
    monkeypatch.setenv("NCCL_IB_DISABLE", "0")
    (way, first), (_, second) = sw.launch(run, ranks=2, devices=["cuda:0", "cuda:0"], all_reduce="symmetric")
    assert (way, caplog.text) == ("symmetric", "")
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert (first["NCCL_SOCKET_IFNAME"], first["NCCL_IB_DISABLE"]) == ("lo", "0")


@pytest.mark.exhaustive
def test_a_handle_falls_back_until_the_sums_are_right(gpus, monkeypatch, caplog):
    class Net(torch.nn.Sequential):
        def forward(self, x, runs_out=False):
            if runs_out:
                raise torch.OutOfMemoryError(OUT_OF_MEMORY)
            return super().forward(x)

    gpus(symmetric="wrong in a graph", nccl="hangs")
    monkeypatch.setattr(CommunicatorFailed, "DEADLINE", 8)
    net, x = Net(torch.nn.Linear(8, 21), torch.nn.GELU(), torch.nn.Linear(21, 4)), torch.randn(3, 8)
    earlier = set(children(os.getpid()))
    with sw.parallelize(net, tp=2, all_reduce="symmetric") as handle:
        assert client_of(handle).session.setups[0].route.way == "nccl_without_peers"
        assert set(children(os.getpid())) - earlier == {rank.pid for rank in handle.ranks}
        assert [rank.device for rank in handle.ranks] == ["cuda:0", "cuda:1"]
        with pytest.raises(sw.ShardwiseError, match=r"ran out of GPU memory.*2,147,483,648 bytes.*smaller inputs"):
            handle(x, runs_out=True)
        assert_close(handle(x), net(x).detach())
    first, second = caplog.messages
    assert re.search(r'symmetric memory failed.*all_reduce="nccl".*Rank 1 got a wrong sum in a CUDA graph', first)
    assert re.search(r"NCCL failed.*NCCL_P2P_DISABLE=1.*is stuck", second)


def test_a_program_runs_once_after_a_crash_in_the_check(gpus, tmp_path, caplog):
    def run():
        (tmp_path / f"ran {sw.Mesh().rank}").touch(exist_ok=False)
        assert rank_mesh(sw.Mesh()).tp_group.all_reduce(torch.ones(1)) == 2
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)

    gpus(nccl="crashes")
    with pytest.raises(sw.ShardwiseError, match=r"\(2,147,483,648 bytes\), and .*\(536,870,912 bytes\).*smaller batch"):
        sw.launch(run, ranks=2, devices=["cuda:0", "cuda:0"])
    assert re.search(r"goes through host memory.*SIGKILL", caplog.text)


@pytest.mark.exhaustive
@pytest.mark.long
def test_under_torchrun_the_ranks_fall_back_in_place(tmp_path):
    (tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", tmp_path / "script.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ran.stdout.count("['Nccl', 12.0] All-reduce through NCCL hung") == 2, ran.stderr
    assert ran.stderr.count("rounded a sum differently") == 1


def test_the_order_of_routes(monkeypatch):
    def after(route):
        return [] if route.way == "host" else [route.fallback().way, *after(route.fallback())]

    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    assert after(Route("symmetric")) == ["nccl", "nccl_without_peers", "host"]
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert after(Route("nccl")) == ["host"]


def test_only_running_out_of_gpu_memory_is_reworded():
    of_nccl = "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
    for text in ("CUDA error: out of memory\nmore", "Triton Error [CUDA]: out of memory", of_nccl, OUT_OF_MEMORY):
        assert re.match(
            "Rank 1 ran out of GPU.*memory_fraction", str(out_of_memory(RuntimeError(text), 1, "generation"))
        )
    assert "smaller inputs" in str(out_of_memory(RuntimeError(of_nccl), 0, "xla_module"))
    assert out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"), 0, "module") is None
