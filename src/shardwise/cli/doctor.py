"""`shardwise doctor`."""

import os
import platform
import time
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from itertools import combinations
from typing import NamedTuple

import typer

from shardwise import native, system
from shardwise.backends.cuda import discovery
from shardwise.backends.xla import discovery as xla_discovery
from shardwise.distributed.collectives.routes import DESCRIPTIONS
from shardwise.errors import ShardwiseError
from shardwise.host import Host
from shardwise.sharding.sizes import format_bytes
from shardwise.spmd.launcher import launch


class Finding(NamedTuple):
    topic: str
    fact: str
    advice: str = ""
    fatal: bool = False


def doctor() -> None:
    """Report devices, instruction set and limits, and what to do about each problem."""
    findings = list(examine(Host()))
    for finding in findings:
        print(f"{finding.topic:<16} {finding.fact}")
        if finding.advice:
            print(f"{'':<16} -> {finding.advice}")
    if any(finding.fatal for finding in findings):
        raise typer.Exit(1)


def examine(host: Host) -> Iterator[Finding]:
    packages = ", ".join(f"{name} {version(name)}" for name in ("shardwise", "torch", "transformers"))
    yield Finding("Software", f"{packages}, Python {platform.python_version()}")
    yield Finding("System", f"{platform.system()} on {platform.machine()}")
    yield _kernels()
    yield from _cores(host)
    free, limit = host.free_memory()
    advice = "Raise the limit if a model does not fit." if "container" in limit else ""
    yield Finding("Memory", f"{limit} leaves {format_bytes(free)} free", advice)
    yield _huge_pages(host)
    yield _shared_memory()
    yield from _gpus()
    yield _xla_devices()


def _kernels() -> Finding:
    if not native.is_built():
        return Finding("Instruction set", "the native module was not built, so decoding is slow", native.BUILD_ADVICE)
    try:
        chosen, supported = native.instruction_set(), native.module().instruction_sets()
    except (ShardwiseError, ImportError) as error:
        return Finding("Instruction set", str(error), "Unset SHARDWISE_ISA, or reinstall shardwise.", fatal=True)
    advice = "" if chosen == supported[0] else f"Unset SHARDWISE_ISA to use {supported[0]}, which is faster."
    return Finding("Instruction set", f"{chosen} (this processor runs {', '.join(supported)})", advice)


def _cores(host: Host) -> Iterator[Finding]:
    cores, quota = host.cores(), host.cpu_quota()
    nodes = len({core.node for core in cores})
    yield Finding("CPU", f"{len(cores)} cores in the affinity mask, on {nodes} NUMA node{'s' * (nodes > 1)}")
    if quota is None:
        yield Finding("CPU quota", "none")
    else:
        advice = "Threads are limited to the quota. Raise it for more speed." if quota < len(cores) else ""
        yield Finding("CPU quota", f"{quota:g} cores", advice)


def _huge_pages(host: Host) -> Finding:
    setting = host.root / "sys/kernel/mm/transparent_hugepage/enabled"
    if not setting.exists():
        return Finding("Huge pages", "not offered by this kernel")
    if "[never]" in setting.read_text():
        return Finding("Huge pages", "off", f"For faster decoding, write madvise to {setting} as root.")
    return Finding("Huge pages", "available")


def _shared_memory() -> Finding:
    try:
        os.close(system.create_shared_file(1 << 20))
    except OSError as error:
        advice = "Allow memfd_create, or set SHARDWISE_POSIX=1 and point TMPDIR at a folder with free space."
        return Finding("Shared memory", str(error), advice, fatal=True)
    return Finding("Shared memory", "works (/dev/shm is not used)")


def _gpus() -> Iterator[Finding]:
    found = discovery.survey()
    if not found.cards:
        advice = "Install a driver and a build of PyTorch that suit each other and the card." if found.is_fault else ""
        yield Finding("GPUs", f"none that can be used: {found.obstacle}", advice)
        return
    for card in found.cards:
        memory = f"{format_bytes(card.free)} of {format_bytes(card.total)} free"
        yield Finding("GPU", f"{card}, {memory}", _limits_of(card))
    obstacle = discovery.triton_obstacle()
    yield Finding("Triton", "cannot run, so decoding is slow" if obstacle else version("triton"), obstacle or "")
    if len(found.cards) > 1:
        yield _peer_access(found.cards)
        yield _links([card.device for card in found.cards if card.free])


def _xla_devices() -> Finding:
    if find_spec("jax") is None:
        return Finding("XLA devices", "none, since the xla extra is not installed")
    try:
        found = xla_discovery.survey(1)
    except ShardwiseError as error:
        fact, _, advice = str(error).partition("\n")
        return Finding("XLA devices", fact, advice)
    devices = "only host devices" if found.platform == "cpu" else f"{len(found.free)} ({found.kind})"
    return Finding("XLA devices", f"{devices}, with JAX {version('jax')}")


def _limits_of(card: discovery.Gpu) -> str:
    if card.is_older_than(7, 5):
        return "It is too old for the kernels, so the slow reference back end runs, in float16 or float32."
    return "Models run in float16 or float32 on it, and without tensor cores." if card.is_older_than(8, 0) else ""


def _peer_access(present: list[discovery.Gpu]) -> Finding:
    pairs = list(combinations(present, 2))
    apart = [f"{a.device} and {b.device}" for a, b in pairs if b.device not in a.peers or a.device not in b.peers]
    if not apart:
        return Finding("Peer access", "between all cards")
    which = "any cards" if len(apart) == len(pairs) else ", ".join(apart)
    return Finding("Peer access", f"none between {which}", "NCCL copies through host memory there, which is slower.")


def _links(devices: list[str]) -> Finding:
    """Starts a rank on each card, as a model would."""
    if len(devices) < 2:
        return Finding("Links", "not tried, since fewer than two cards have free memory")
    try:
        way, seconds = launch(_time_a_sum, ranks=len(devices), devices=devices)[0]
    except ShardwiseError as error:
        return Finding("Links", str(error).splitlines()[0], "Run one rank, or see what NCCL_DEBUG=INFO prints.", True)
    advice = "" if way == "nccl" else "NCCL failed its check. See what NCCL_DEBUG=INFO prints."
    return Finding("Links", f"{DESCRIPTIONS[way]}: 16 KiB in {seconds * 1e6:.0f} µs, outside a CUDA graph", advice)


def _time_a_sum(repeats: int = 200) -> tuple[str, float]:
    import torch

    from shardwise.distributed.collectives import cuda
    from shardwise.distributed.mesh import Mesh

    place = Mesh()._place
    assert place.device and place.links
    values, start = torch.zeros(4096, device=cuda.use_device(place.device)), time.perf_counter()
    for _ in range(repeats):
        values = place.links.all_reduce(values)
    values.cpu()
    return place.way, (time.perf_counter() - start) / repeats
