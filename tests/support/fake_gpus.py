"""Stand-ins for GPUs: a driver for the caller, and for the ranks CPU tensors with gloo in NCCL's place."""

import os
import signal
import subprocess
import threading
from pathlib import Path

from shardwise.backends.cuda import discovery

GB = 10**9


def build_driver(folder):
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return folder


def plug_in(monkeypatch, driver, *capability_and_free, version=13000, torch_cuda=(13, 0)):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    monkeypatch.setenv("FAKE_CARDS", " ".join(f"{sm}:{int(free)}" for sm, free in capability_and_free))
    monkeypatch.setenv("FAKE_DRIVER", str(version))
    monkeypatch.setattr(discovery, "torch_cuda_version", lambda: torch_cuda)
    monkeypatch.setattr(discovery, "triton_obstacle", lambda: None)


def hook(**faults):
    """Code for `run_in_ranks`. Each keyword is a route, with what goes wrong on its last rank."""
    in_ranks = f"from support.fake_gpus import install; install({faults})"
    return f"import sys\nif 'shardwise.worker' in sys.orig_argv: {in_ranks}"


def nccl_backend(store, rank, ranks):
    from shardwise.distributed.collectives.gloo import FOREVER, distributed

    options = distributed.ProcessGroupGloo._Options()
    options._devices, options._timeout = [distributed.ProcessGroupGloo.create_device("127.0.0.1")], FOREVER
    return distributed.ProcessGroupGloo(store, rank, ranks, options), distributed.ProcessGroup.BackendType.GLOO


def install(faults):
    import torch

    from shardwise.autoshard.modules.skeleton import Skeleton
    from shardwise.autoshard.worker import calls
    from shardwise.backends.cuda.device import CudaDevice
    from shardwise.distributed.collectives import cuda
    from shardwise.distributed.collectives.gloo import distributed
    from shardwise.distributed.collectives.nccl import Nccl, Symmetric

    def symmetric_sum(staging, partial, name):
        """It asks what PyTorch's kernel does."""
        assert staging.shape == partial.shape and staging.dtype == partial.dtype != torch.float16
        assert partial.nbytes % 16 == partial.data_ptr() % 16 == 0
        distributed.all_reduce(staging.copy_(partial), group=distributed.distributed_c10d._resolve_process_group(name))
        return staging.clone()

    def captured(step):
        in_graph.set()
        return step

    def all_reduce(links, partial):
        total = plain_all_reduce(links, partial)
        without_peers = os.environ.get("NCCL_P2P_DISABLE") == "1"
        way = "symmetric" if isinstance(links, Symmetric) else "nccl_without_peers" if without_peers else "nccl"
        fault = faults.get(way) if links._group.rank() == links._group.size() - 1 else None
        if fault == "raises":
            raise RuntimeError("unhandled system error")
        if fault == "hangs":
            threading.Event().wait()
        if fault == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "rounds" and total.shape == (4096,) and total.dtype == torch.float32:
            total[0] = total[0].nextafter(total[0] + 1)
        if fault == "wrong in a graph" and in_graph.is_set():
            total[-1] = 0
        return total

    in_graph, plain_all_reduce, fill, unpack = threading.Event(), Nccl.all_reduce, Skeleton.fill, calls.unpack
    cuda.use_device, cuda.identity_of = lambda device: torch.device("cpu"), lambda device: device
    cuda.nccl_backend, cuda.captured, cuda.symmetric_sum = nccl_backend, captured, symmetric_sum
    cuda.symmetric_buffer = lambda size, device, name: torch.empty(size, dtype=torch.uint8)
    Nccl.all_reduce = all_reduce
    CudaDevice.of = staticmethod(lambda name, on_cpu=CudaDevice.of("cpu"): on_cpu)  # noqa: B008
    Skeleton.fill = lambda self, plan, rank, device, *rest, **named: fill(self, plan, rank, "cpu", *rest, **named)
    calls.unpack = lambda data, exchange, device, **others: unpack(data, exchange, **others)
