"""Editing exported caches."""

import json
import zlib

import torch
from safetensors.torch import load, save


def metadata_of(data):
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]


def with_tokens(data, tokens):
    """The same keys and values under another prompt, so that answers show whether they were used."""
    tensors = load(data) | {"tokens": torch.tensor(tokens)}
    names = sorted(tensors.keys() - {"checksums"})
    checksums = [zlib.crc32(tensors[name].view(torch.uint8).numpy().tobytes()) for name in names]
    return save(tensors | {"checksums": torch.tensor(checksums)}, metadata_of(data))
