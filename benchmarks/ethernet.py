"""Measures a model on several hosts, which are network namespaces with a core each. It needs root, ip and tc."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from functools import partial
from statistics import median

import namespaces
from flags import parse_with_workspace, parser_for
from measurers import HERE
from namespaces import CORES, Link, built
from pairs import interleave, measurer, report

sys.path.append(str(HERE.parent / "tests"))
from support.hub import Hub

LAUNCHERS = {"torchrun": namespaces.torchrun, "ray": namespaces.ray}
GENERATE = ["The capital of France is", "--max-tokens", "24", "--temperature", "0"]


def folder(name):
    if (path := ARGUMENTS.workspace / name).exists():
        return path
    import models  # only now, since it imports torch

    return models.folder(name, ARGUMENTS.workspace)


def network(count=2, shaped=True):
    link = Link(ARGUMENTS.rate, ARGUMENTS.round_trip_us, ARGUMENTS.burst)
    return namespaces.network(count, link if shaped else None, ARGUMENTS.workspace)


def engine_program(model, **options):
    return [HERE / "engines.py", "shardwise", model, json.dumps(options | ARGUMENTS.options)]


def on_this_host(model, cores, **options):
    return measurer(["taskset", "-c", ",".join(map(str, cores)), sys.executable, *engine_program(model, **options)])


@contextlib.contextmanager
def on_two_hosts(model, launcher, shaped=True, **options):
    program = engine_program(model, **{"cluster": launcher, "tp": 2} | options)
    with network(2, shaped) as hosts, LAUNCHERS[launcher](hosts, *program) as command, measurer(command) as measure:
        yield measure


def compare(what, **engines):
    """Each engine over the last."""
    with contextlib.ExitStack() as stack:
        running = {}
        for name, engine in engines.items():  # so that none is loading while another is timed, or measures its hosts
            running[name] = stack.enter_context(engine)
            running[name]("first")
        for job in ARGUMENTS.jobs:
            samples = interleave({name: partial(measure, job) for name, measure in running.items()}, ARGUMENTS.pairs)
            last, theirs = samples.popitem()
            for name, ours in samples.items():
                report(f"{what}, {job}, {name} over {last}".replace("_", " "), ours, theirs, "tokens/s")


def all_reduce():
    """No launcher takes part in it."""
    library = built("exchange", ARGUMENTS.workspace, "-shared", "-fPIC")
    program = [sys.executable, HERE / "network/all_reduce.py", library, ARGUMENTS.bytes, ARGUMENTS.pairs]
    for label, shaped in (("unshaped", False), ("shaped", True)):
        with network(2, shaped) as hosts:
            first, second = (host.command(*program, hosts[0].address, rank) for rank, host in enumerate(hosts))
            with namespaces.in_background(second):
                times = json.loads(subprocess.check_output(first))
        round_trip, gigabits = 2 * median(times["one byte"]), 32_000 / median(times["4 MB"])
        print(f"The {label} link: a round trip of {round_trip:.0f} us, and {gigabits:.2f} Gbit/s each way")
        report(f"All-reduce of {ARGUMENTS.bytes} bytes over bare TCP, {label}", times["ours"], times["bare"], "us")


def small(launcher):
    model = folder("135M")
    two_hosts = {f"{link}_hosts": on_two_hosts(model, launcher, link == "shaped") for link in ARGUMENTS.links}
    compare(f"135M on {launcher}", **two_hosts, shared_memory=on_this_host(model, CORES[:2], tp=2))


def large(launcher):
    """The hosts share one memory bus, so two ranks in shared memory show the most that they can gain."""
    model = folder("1B")
    two = {"two_hosts": on_two_hosts(model, launcher), "shared_memory": on_this_host(model, CORES[:2], tp=2)}
    compare(f"1B on {launcher}", **two, one_host=on_this_host(model, CORES[:1], tp=1))


def unequal(launcher):
    start = partial(on_two_hosts, folder(ARGUMENTS.unequal_model), launcher)
    with namespaces.in_background(["taskset", "-c", str(CORES[1]), built("slow_core", ARGUMENTS.workspace)]) as slowing:
        what = f"{ARGUMENTS.unequal_model} on {launcher} with a host at half speed"
        compare(what, measured_shares=start(), equal_shares=start(shares=[1, 1]))
        assert slowing.poll() is None, "the host was not slowed"


@contextlib.contextmanager
def llama_cpp_on(count, model, **placement):
    """With a server on each of the last `count` hosts."""
    program = [ARGUMENTS.peers / "bin/python", HERE / "network/llama_rpc.py", ARGUMENTS.peers / "libggml-rpc.so"]
    with network() as hosts, contextlib.ExitStack() as stack:
        servers = {f"{host.address}:50052": host for host in hosts[len(hosts) - count :]}
        for endpoint, host in servers.items():
            stack.enter_context(namespaces.in_background(host.command(*program, "serve", endpoint)))
        yield stack.enter_context(measurer(hosts[0].command(*program, model, json.dumps(placement), *servers)))


def llama_cpp():
    import models

    model = models.gguf("1B", "bf16", ARGUMENTS.workspace, ARGUMENTS.peers)
    compare("1B in llama.cpp", two_hosts=llama_cpp_on(1, model, n_gpu_layers=9), one_host=llama_cpp_on(0, model))


def generated(hosts, launcher, model, *flags):
    program = ["-m", "shardwise", "generate", model, *GENERATE, "--cluster", launcher, *flags]
    with LAUNCHERS[launcher](hosts, *program) as command:
        return subprocess.check_output(command, text=True)


def download(launcher):
    """Each host has an empty cache, and a stand-in for the hub that counts what it sends."""
    for name, flags in itertools.product(ARGUMENTS.downloads, (["--tp", 1, "--pp", 2], ["--tp", 2, "--shares", "1,1"])):
        size = sum(path.stat().st_size for path in folder(name).iterdir())
        with network(2, shaped=False) as hosts, contextlib.ExitStack() as stack:
            hubs = [stack.enter_context(host.call(Hub)) for host in hosts]
            for host, hub in zip(hosts, hubs, strict=True):
                hub.repos["owner/model"], home = folder(name), stack.enter_context(tempfile.TemporaryDirectory())
                host.variables |= {"HF_ENDPOINT": hub.url, "HF_HOME": home, "SHARDWISE_CACHE_DIR": home}
                threading.Thread(target=hub.serve_forever, daemon=True).start()
                stack.callback(hub.shutdown)
            generated(hosts, launcher, "owner/model", *flags)
            shares = ", ".join(f"{hub.sent / size:.3f}x in {len(hub.requests)} requests" for hub in hubs)
            print(f"Downloads of {name}'s {size / 1e6:.0f} MB on {launcher} with", *flags, "=", shares, flush=True)


def tokens(launcher):
    model, flags = folder("135M"), ["--dtype", "float32"]
    alone = [sys.executable, "-m", "shardwise", "generate", model, *GENERATE, *flags, "--tp", "1"]
    expected = subprocess.check_output(alone, text=True)
    for count in ARGUMENTS.hosts:
        with network(count) as hosts:
            text = generated(hosts, launcher, model, *flags, "--tp", count)
        assert text == expected, (text, expected)
        print(f"135M on {count} hosts on {launcher} gives the text of one process", flush=True)


if __name__ == "__main__":
    once = {each.__name__: each for each in (all_reduce, llama_cpp)}
    per_launcher = {each.__name__: each for each in (small, large, unequal, download, tokens)}
    parts = {"only": [*once, *per_launcher], "launchers": list(LAUNCHERS), "links": ["unshaped", "shaped"]}
    parts["downloads"] = ["135M", "narrow-8B"]
    parser = parser_for(__doc__, parts, pairs=5)
    parser.add_argument("--jobs", nargs="+", choices=["decode", "prefill", "batch"], default=["decode"])
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--round-trip-us", type=float, default=200)
    parser.add_argument("--burst", type=int, default=3028, help="Of tc's token bucket, in bytes.")
    parser.add_argument("--bytes", type=int, default=8192, help="Of the all-reduce.")
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 3, 4], help="On which tokens are compared.")
    parser.add_argument("--unequal-model", choices=["135M", "360M", "1B"], default="1B")
    parser.add_argument("--options", type=json.loads, default={}, help="For every LLM that is timed, as JSON.")
    ARGUMENTS = parse_with_workspace(parser)
    os.environ |= {"SHARDWISE_CACHE_GB": "0", "TORCH_CPP_LOG_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    for row in ARGUMENTS.only:
        if row in once:
            once[row]()
            continue
        for launcher in ARGUMENTS.launchers:
            per_launcher[row](launcher)
