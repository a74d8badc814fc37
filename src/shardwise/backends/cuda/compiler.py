"""Compiling the kernels that some work would launch, on several threads. By itself, Triton compiles one at a time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import triton

_MOST_THREADS = 8  # part of the work holds the GIL


def compile_kernels_of(work: Callable[[], object]) -> None:
    """The work runs without its Triton kernels, so it must keep nothing that they would have computed."""
    copy_context().run(_compile, work)  # Triton 3.6 stays in its asynchronous mode after an error


def _compile(work: Callable[[], object]) -> None:
    run, pending = triton.JITFunction.run, {}

    def submit(function: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if isinstance(kernel, triton.FutureKernel):
            pending[id(kernel)] = kernel

    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as threads:
        with triton.AsyncCompileMode(threads):
            triton.JITFunction.run = submit
            try:
                work()
            finally:
                triton.JITFunction.run = run
        # Triton 3.6 also builds a launcher for each kernel with the C compiler, and keeps it on disk.
        launcher = triton.runtime.driver.active.launcher_cls
        list(threads.map(lambda kernel: launcher(kernel.src, kernel.metadata), [k.result() for k in pending.values()]))
