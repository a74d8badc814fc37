"""Telling the user that a GPU ran out of memory, and what would help."""

import re
import sys
import traceback

from shardwise.errors import ShardwiseError
from shardwise.sharding.sizes import format_bytes

_MORE_ROOM = "a 16-bit dtype, more GPUs or a GPU that nothing else uses."
_ADVICE = {  # by the rank's role
    "generation": f"Lower memory_fraction, kv_cache_tokens or max_context, or use quantize, kv_dtype, {_MORE_ROOM}",
    "module_generation": f'Lower kv_cache_tokens or max_context, or use quantize="int8", {_MORE_ROOM}',
    "module": f'Give smaller inputs, or use quantize="int8", {_MORE_ROOM}',
    "xla_module": f"Give smaller inputs, or use {_MORE_ROOM}",
    "tower": f"It runs the vision tower. Send smaller images, lower memory_fraction, or use {_MORE_ROOM}",
    "program": f"Use a smaller batch, gradient checkpointing, {_MORE_ROOM}",
}
# Of PyTorch's allocator, the runtime, Triton, NCCL and cuBLAS. The last four don't say how much they wanted.
_SIGNS = re.compile(
    r"(CUDA|HIP|XPU)( error:|\]:)? out of memory|CUDA failure \d* ?'out of memory'|CUBLAS_STATUS_ALLOC", re.IGNORECASE
)
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def out_of_memory(error: BaseException, rank: int, role: str) -> ShardwiseError | None:
    """None for any other error."""
    if not isinstance(error, RuntimeError) or not _SIGNS.search(text := str(error)):
        return None
    wanted = _size(text, "Tried to allocate {}")
    free, total = _size(text, "of which {} is free"), _size(text, "total capacity of {}")
    if free is None or total is None:
        free, total = _free_and_total()
    asked = f"It asked for {format_bytes(wanted)} ({wanted:,} bytes)" if wanted else text.splitlines()[0].rstrip(".")
    left = f", and {format_bytes(free)} ({free:,} bytes) of the GPU's {format_bytes(total)} were free" if total else ""
    ours = ShardwiseError(f"Rank {rank} ran out of GPU memory. {asked}{left}. {_ADVICE[role]}")
    ours.add_note("".join(traceback.format_exception(error)))
    return ours


def _size(text: str, phrase: str) -> int | None:
    found = re.search(phrase.format(r"([\d.]+) (bytes|[KMG]iB)"), text)
    return int(float(found[1]) * _UNITS[found[2]]) if found else None


def _free_and_total() -> tuple[int, int]:
    try:
        free, total = sys.modules["torch"].cuda.mem_get_info()
    except Exception:  # there may have been no room even for a context
        return 0, 0
    return free, total
