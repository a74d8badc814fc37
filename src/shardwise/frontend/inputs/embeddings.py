"""Prompts that are given as vectors."""

import hashlib
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardwise.combinations import EMBEDDINGS, Limit
from shardwise.errors import InvalidArgument
from shardwise.protocol.messages import Embedded

_KEY = "prompt_embeds"  # as in vLLM


def holds_floats(value: Any, dimensions: int) -> bool:
    return getattr(value, "ndim", None) == dimensions and "float" in str(getattr(value, "dtype", ""))


def is_embedded(prompt: object) -> bool:
    return _KEY in prompt if isinstance(prompt, Mapping) else holds_floats(prompt, 2) or holds_floats(prompt, 3)


def read_embedded(prompt: Any, name: str, width: int | None, padded_width: int) -> Embedded:
    if not width:
        Limit.CALLS_ON_OWN_CODE.check([EMBEDDINGS])
    assert width
    if isinstance(prompt, Mapping):
        if others := [key for key in prompt if key != _KEY]:
            raise InvalidArgument(f"{name} has {others[0]!r} beside {_KEY}, which must stand alone.")
        prompt = prompt[_KEY]
    if holds_floats(prompt, 3) and len(prompt) == 1:
        prompt = prompt[0]
    if not holds_floats(prompt, 2) or prompt.shape[1] != width:
        found = f"{prompt.dtype} {list(prompt.shape)}" if hasattr(prompt, "dtype") else reprlib.repr(prompt)
        raise InvalidArgument(f"{name} must be a float tensor or array of shape [tokens, {width}], not {found}.")
    if hasattr(prompt, "detach"):
        prompt = prompt.detach().cpu().float().numpy()
    with np.errstate(over="ignore"):
        vectors = np.array(prompt, np.float32, order="C")  # a copy, so that the digest stays true
    if len(broken := np.flatnonzero(~np.isfinite(vectors).all(1))):
        raise InvalidArgument(f"{name} has NaN or infinity in its embedding at position {broken[0]}.")
    vectors = np.pad(vectors, ((0, 0), (0, padded_width - width))) if padded_width > width else vectors
    return Embedded(1 + int.from_bytes(hashlib.sha256(vectors.data).digest()[:16]), len(vectors), vectors)
