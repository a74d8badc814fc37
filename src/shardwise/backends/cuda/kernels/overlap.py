"""Programmatic dependent launch: from sm_90 on, a kernel starts while those before it still run.

A kernel marked `@overlapped` must call `wait_for_inputs` in every program, before it stores anything and before it
loads what an earlier kernel of the step may have written.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.language.target_info import cuda_capability_geq

from shardwise.backends.cuda.kernels.numerics import INTERPRETED

_HOPPER = tl.constexpr(9)


@cache
def _overlaps() -> bool:
    return not INTERPRETED and bool(cuda_capability_geq(_HOPPER.value))


def overlapped(kernel: Any) -> Any:
    return triton.heuristics({"launch_pdl": lambda _: _overlaps()})(kernel)


@triton.jit
def wait_for_inputs() -> None:
    if not INTERPRETED and cuda_capability_geq(_HOPPER):
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()
