"""`shardwise doctor`."""

import os
import platform
import time
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version

import typer

from shardwise import native, system
from shardwise.backends.platform import Finding
from shardwise.backends.registry import PLATFORMS
from shardwise.distributed.collectives.routes import DESCRIPTIONS
from shardwise.errors import ShardwiseError
from shardwise.host import Host, format_numbers
from shardwise.sharding.sizes import format_bytes
from shardwise.spmd.launcher import launch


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
    for each in PLATFORMS.values():
        yield from each.examine(_all_reduce)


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
    yield from _topology(host)
    if quota is None:
        yield Finding("CPU quota", "none")
    else:
        advice = "Threads are limited to the quota. Raise it for more speed." if quota < len(cores) else ""
        yield Finding("CPU quota", f"{quota:g} cores", advice)


def _topology(host: Host) -> Iterator[Finding]:
    cores, nodes, policy = host.cores(), host.nodes(), host.memory_policy()
    for number in sorted({*nodes, *(core.node for core in cores)}):
        own = [core for core in cores if core.node == number]
        kinds = Counter(core.speed for core in own).items()
        counts = " and ".join(
            f"{count} core{'s' * (count > 1)}" + f" at {speed:.0%} speed" * (speed < 1) for speed, count in kinds
        )
        facts = [f"{counts} (CPUs {format_numbers(cpu for core in own for cpu in core.cpus)})" if own else "no cores"]
        if node := nodes.get(number):
            facts.append(f"{format_bytes(node.free)} free")
            facts += [f"{node.bandwidth / 1e9:.0f} GB/s"] if node.bandwidth else []
        yield Finding(f"NUMA node {number}", ", ".join(facts))
    if policy.nodes:
        advice = "" if policy.mode == "bind" else "Without it, each rank's weights stay on the node of its cores."
        yield Finding("Memory policy", f"{policy.mode}, on nodes {format_numbers(policy.nodes)}", advice)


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


def _all_reduce(devices: list[str]) -> Finding:
    """Starts a rank on each GPU, as a model would."""
    if len(devices) < 2:
        return Finding("All-reduce", "not tried, since fewer than two GPUs have free memory")
    try:
        way, seconds = launch(_time_all_reduce, ranks=len(devices), devices=devices)[0]
    except ShardwiseError as error:
        return Finding(
            "All-reduce", str(error).splitlines()[0], "Run one rank, or see what NCCL_DEBUG=INFO prints.", True
        )
    advice = "" if way == "nccl" else "NCCL failed its check. See what NCCL_DEBUG=INFO prints."
    return Finding("All-reduce", f"{DESCRIPTIONS[way]}: 16 KiB in {seconds * 1e6:.0f} µs, outside a CUDA graph", advice)


def _time_all_reduce(repeats: int = 200) -> tuple[str, float]:
    import torch

    from shardwise.distributed.collectives import cuda
    from shardwise.distributed.rank_context import rank_context

    context = rank_context()
    assert context.device and context.communicator
    values, start = torch.zeros(4096, device=cuda.use_device(context.device)), time.perf_counter()
    for _ in range(repeats):
        values = context.communicator.all_reduce(values)
    values.cpu()
    return context.all_reduce, (time.perf_counter() - start) / repeats
