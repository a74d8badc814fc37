"""Counter-based Gumbel noise: a function of (seed, sample index, position, token id) and nothing else."""

import hashlib
import struct

import numpy as np

from shardwise.tensors.dtypes import Array


def key_of(seed: int, index: int, position: int) -> tuple[int, int]:
    """Two words of 32 bits, since every kind of device has such arithmetic."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, index, position), digest_size=8).digest()
    return struct.unpack("<2I", digest)


def gumbel(seed: int, index: int, position: int, token_ids: Array) -> Array:
    """The largest of log-probability + noise is a sample, so ranks can search their own tokens apart."""
    bits = token_ids.astype(np.uint32)
    for word in key_of(seed, index, position):
        bits ^= word
        _scramble(bits)
    noise: Array = -np.log(-np.log((bits + 0.5) * 2.0**-32))
    return noise


def _scramble(bits: Array) -> None:
    """MurmurHash3's finalizer."""
    bits ^= bits >> 16
    bits *= 0x85EBCA6B
    bits ^= bits >> 13
    bits *= 0xC2B2AE35
    bits ^= bits >> 16
