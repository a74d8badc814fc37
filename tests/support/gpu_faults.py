"""Faults for the check at start-up to find: on a GPU, or else in Triton's interpreter under a stand-in for one."""

import os
import threading
import time
from pathlib import Path

import torch
import triton
import triton.language as tl

from shardwise.backends.cuda import matrices
from shardwise.backends.cuda.backend import CudaBackend

FEW_STEPS = ((18, 3), (1, 1), (1,))  # the interpreter pays for each token


def hook(folder, *faults):
    """Code for `run_in_ranks`. The faults are on the last rank, and each start of that rank leaves a line in a file."""
    in_ranks = f"from support.gpu_faults import install; install({str(folder)!r}, {faults})"
    return f"import sys\nif 'shardwise.worker' in sys.orig_argv: {in_ranks}"


@triton.jit
def _does_not_compile(x):
    tl.store(x + tl.arange(0, 3), 0)  # a size must be a power of two


def install(folder, faults):
    from shardwise.backends.cuda.self_check import checker

    def is_faulty(*names):
        return state["is_last"] and any(name in faults for name in names)

    def note(event):
        with Path(folder, "events").open("a") as file:
            print(event, file=file)

    def hang():
        note("hangs")
        threading.Event().wait()

    def project(gpu, x, *others, **options):
        if is_faulty("failed compile"):
            _does_not_compile[(1,)](x)
        if is_faulty("hanging kernel"):
            hang()
        if is_faulty("crash"):
            os.abort()
        if is_faulty("no memory"):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        if is_faulty("slow compile") and not state.get("has_compiled"):
            note("compiles")
            for _ in range(30):
                time.sleep(0.1)
                triton.knobs.compilation.listener()
            state["has_compiled"] = not note("has compiled")
        out = plain_project(gpu, x, *others, **options)
        if is_faulty("wrong kernel") and len(x) == 1:
            out[:, -1:] = 0
        return out

    def capture_of(backend):
        def faulty(work):
            if is_faulty("failed capture") and torch.cuda.is_available():
                return plain_capture_of(backend)(lambda: torch.ones(1, device="cuda").item())
            if is_faulty("failed capture"):
                raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
            results = work()
            return hang if is_faulty("hanging replay") else lambda: results

        if not backend._communicator.capturable:
            return None
        if is_faulty("bad replay of the model") and hasattr(backend, "model_dtype"):
            return faulty
        return faulty if is_faulty("bad replay", "hanging replay", "failed capture") else plain_capture_of(backend)

    def start(self, process, setup, *others, **options):
        if is_last := setup.rank == setup.grid.ranks - 1:
            note("starts with the kernels")
        state["is_last"] = is_last
        plain_start(self, process, setup, *others, **options)

    def compare(*arguments):
        note("checks")
        return plain_compare(*arguments)

    state = {"is_last": False}
    plain_project, matrices.project = matrices.project, project
    plain_capture_of, CudaBackend._capture = CudaBackend._capture, capture_of
    plain_start, checker.Checker.__init__ = checker.Checker.__init__, start
    plain_compare, checker.Comparison = checker.Comparison, compare
    if not torch.cuda.is_available():
        _run_on_the_cpu()


def _run_on_the_cpu():
    import support.interpreter  # noqa: F401
    from shardwise.autoshard.runner.packed import PackedForward
    from shardwise.backends.cuda.self_check import comparison
    from shardwise.backends.reference.backend import ReferenceBackend
    from support import fake_gpus

    def on_cpu(function):
        return lambda *arguments: function(*("cpu" if str(each)[:5] == "cuda:" else each for each in arguments))

    fake_gpus.install({})
    comparison._STEPS = FEW_STEPS
    ReferenceBackend.__init__, PackedForward.__init__ = map(on_cpu, (ReferenceBackend.__init__, PackedForward.__init__))
