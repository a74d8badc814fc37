"""Random numbers for a shard."""

import contextlib
from collections.abc import Iterator

import torch


def generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    if device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    return [torch.default_generator, torch.get_device_module(device).default_generators[device.index]]


@contextlib.contextmanager
def separate_rng(part: int, device: torch.device) -> Iterator[None]:
    """Ranks that hold the same shard draw the same numbers. All take one number from the common stream."""
    seed = int(torch.randint(1 << 31, (), device="cpu"))
    states = [(each, each.get_state()) for each in generators(device)]
    for generator, _ in states:
        generator.manual_seed(seed + part)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
