"""Floating-point formats in NumPy, which has no bfloat16: its bits travel as uint16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

STORAGE: dict[str, np.dtype[Any]] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
}
# With the types that a module's buffers may have.
READABLE = STORAGE | {name: np.dtype(name) for name in ("int64", "int32", "int16", "int8", "uint8", "bool")}
MODEL_DTYPES = ("float32", "bfloat16", "float16")


def dtype_name(dtype: object) -> str:
    """Of a torch dtype, or of its name in either spelling."""
    return str(dtype).removeprefix("torch.")


def convert(values: Array, dtype: str) -> Array:
    """Rounds to nearest even, as torch does."""
    if values.dtype == STORAGE[dtype]:
        return values
    if values.dtype == STORAGE["bfloat16"]:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    if dtype != "bfloat16":
        return values.astype(STORAGE[dtype], copy=False)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)
