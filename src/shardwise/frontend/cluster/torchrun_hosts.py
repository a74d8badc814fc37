"""Hosts that torchrun has started. The first runs the user's program, and each of the others becomes an agent."""

import atexit
import json
import os
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.distributed.caller.pool import POLL_SECONDS
from shardwise.distributed.handshake import SECRET_VARIABLE
from shardwise.distributed.host_agent import Agent, AgentClient
from shardwise.distributed.links import own_address
from shardwise.errors import HostLost, InvalidArgument, explained
from shardwise.frontend.cluster.hosts import Assignment, Cluster, for_a_host
from shardwise.host import Host
from shardwise.logger import warn
from shardwise.planning.devices import AvailableDevices
from shardwise.sharding.grid import Grid
from shardwise.sharding.ranges import Dealer

_RENDEZVOUS_SECONDS, _QUIET_SECONDS = 600, 10
# torchrun gives a process its hosts once, so they serve every model that it loads.
_met: list[tuple[AgentClient, str]] = []


def count_hosts() -> int:
    """0 unless torchrun started this process."""
    return int(os.environ.get("GROUP_WORLD_SIZE", 0))


def serve_unless_first(model: object) -> None:
    """It returns only in the first process of the first host."""
    if not count_hosts():
        raise InvalidArgument('cluster="torchrun" needs a program that torchrun has started on every host.')
    if os.environ["LOCAL_RANK"] != "0":  # a host's agent starts all of its ranks
        sys.exit(0)
    # The agents' keys pass through torchrun's store, which anyone may read and write, on every address.
    if count_hosts() > 1 and not os.environ.get(SECRET_VARIABLE):
        raise InvalidArgument(
            f"Set {SECRET_VARIABLE} to the same secret on every host, before torchrun. `openssl rand -hex 32` makes "
            "one. Without it, anyone who can reach torchrun's port could run code on the hosts."
        )
    if (host := os.environ["GROUP_RANK"]) == "0":
        return
    with explained("This host could not connect to the first"):
        agent = Agent(own_address(os.environ["MASTER_ADDR"]))
        # The first host reports a wrong name. If this one left now, that one could only wait.
        _store().set(host, json.dumps([agent.introduction(), str(model)]))
    if not agent.serve(_is_first_host_up):
        print("Error: The first host was lost, or the link to it is cut.", file=sys.stderr)
        sys.stderr.flush()
        os._exit(1)  # exit handlers might wait for it
    sys.exit(0)


def open_cluster(model: object, options: Options) -> Cluster | None:
    """None on one host."""
    serve_unless_first(model)
    if (hosts := count_hosts()) == 1:
        return None
    resolved = ModelSource.resolve(model)
    if not _met:
        _met.extend(_rendezvous(hosts, resolved, options.timeout))
    nodes = [node for node, _ in _met]
    for node in nodes:
        node.timeout = options.timeout
        node.check_versions()
    # Each host has named the first model in its own words. Later ones it hears of only from here.
    names = [name if resolved == _met[0][1] else resolved for _, name in _met]
    assignments = map(Assignment, _deal_ranks(nodes, options), names)
    return Cluster(dict(zip(nodes, assignments, strict=True)), options.devices, close=lambda: None)


def _deal_ranks(nodes: Sequence[AgentClient], options: Options) -> list[range]:
    devices = [answer.result() for answer in [node.start(_devices, for_a_host(options, "auto")) for node in nodes]]
    counts = list(map(len, devices))
    tp = max(1, sum(counts) // (options.pp * options.dp)) if options.tp == "auto" else int(options.tp)
    grid = Grid(tp, options.pp, options.dp)
    if not all(runs := Dealer(counts).deal(grid.ranks)):
        raise InvalidArgument(
            f"{grid} has too few ranks for the {len(nodes)} hosts that torchrun started. Raise tp, pp or dp, "
            "or start fewer hosts."
        )
    if options.tp == "auto" and "cpu" not in devices[0] and any(run.start % tp for run in runs):  # CPUs are measured
        warn(
            f"With {grid}, every layer's all-reduces cross the network. For a stage on each host, give pp={len(nodes)}."
        )
    return runs


def _devices(options: Options) -> list[str]:
    return AvailableDevices.find(options, Host()).choices[-1]


def _rendezvous(hosts: int, model: str, timeout: float) -> list[tuple[AgentClient, str]]:
    met = []
    with explained("The hosts could not connect to one another"):
        for host in range(1, hosts):
            introduction, name = json.loads(_wait_for(host))
            met.append((node := AgentClient(introduction, timeout), name))
            atexit.register(node.leave)
    own = Agent(own_address(met[0][0].address))  # on threads of this process
    return [(AgentClient(own.introduction(), timeout), model), *met]


def _wait_for(host: int) -> Any:
    """In short steps, since Ctrl-C cannot interrupt the store."""
    for polls in range(round(_RENDEZVOUS_SECONDS / POLL_SECONDS)):
        if _store().check([str(host)]):
            introduction = _store().get(str(host))
            _store().delete_key(str(host))  # it has the agent's key, and the store answers anyone
            return introduction
        if polls == round(_QUIET_SECONDS / POLL_SECONDS):
            warn(
                f"Waiting for the host with node rank {host} to load the model too. Its output may show why it has not."
            )
        time.sleep(POLL_SECONDS)
    raise HostLost(f"The host with node rank {host} did not come to load the model in {_RENDEZVOUS_SECONDS} seconds.")


def _is_first_host_up() -> bool:
    try:
        _store().check(["0"])
    except RuntimeError:  # the store has gone with it
        return False
    return True


@cache
def _store() -> Any:
    from shardwise.distributed.collectives.gloo import distributed

    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # then it is up already, or gone for good
    serves = os.environ["RANK"] == "0" and not is_torchruns
    place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    wait = timedelta(seconds=_QUIET_SECONDS if is_torchruns else _RENDEZVOUS_SECONDS)
    store = distributed.TCPStore(*place, None, serves, wait, wait_for_workers=False, multi_tenant=True)
    return distributed.PrefixStore(f"shardwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
