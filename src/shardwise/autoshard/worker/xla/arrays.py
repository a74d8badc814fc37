"""Between torch tensors and the arrays that JAX takes and gives."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from shardwise.tensors.dtypes import Array, dtype_name
from shardwise.tensors.torch_arrays import to_array


def jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(dtype_name(dtype))


def for_jax(tensor: Tensor) -> Array:
    values: Array = to_array(tensor).view(jax_dtype(tensor.dtype))
    return values


def from_jax(array: Any) -> Tensor:
    values = np.array(array)
    is_bfloat16 = values.dtype == jnp.bfloat16
    return torch.from_numpy(values.view(np.uint16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(values)
