"""Hosts that torchrun has started. The first runs the user's program, and each of the others becomes an agent."""

import atexit
import json
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

from shardwise.errors import InvalidArgument, explained
from shardwise.ranks.host import Host
from shardwise.ranks.node import FIRST_CALL_SECONDS, Agent, Node, own_address, versions
from shardwise.sharding.grid import Grid
from shardwise.sharding.ranges import Dealer
from shardwise.startup.cluster.hosts import Cluster, Grant, for_a_host
from shardwise.startup.devices import Site
from shardwise.startup.options import Options


def is_under_torchrun() -> bool:
    return "GROUP_WORLD_SIZE" in os.environ


def serve_unless_first(model: str, options: Options) -> None:
    """It returns only in the first process of the first host."""
    if not is_under_torchrun():
        raise InvalidArgument('cluster="torchrun" needs a program that torchrun has started on every host.')
    if os.environ["LOCAL_RANK"] != "0":  # a host's agent starts all of its ranks
        sys.exit(0)
    if (host := os.environ["GROUP_RANK"]) == "0":
        return
    with explained("This host could not meet the first"):
        agent = Agent(own_address(os.environ["MASTER_ADDR"]), options.timeout)
        _store().set(host, json.dumps([agent.introduction(), model]))
    if not agent.serve():
        print("Error: The first host was lost, or the link to it is cut.", file=sys.stderr)
        sys.stderr.flush()
        os._exit(1)  # exit handlers might wait for it
    sys.exit(0)


def open_cluster(model: str, options: Options) -> Cluster | None:
    """None on one host."""
    serve_unless_first(model, options)
    if (hosts := int(os.environ["GROUP_WORLD_SIZE"])) == 1:
        return None
    if not (met := _met()):
        met += _meet(hosts, model, options.timeout)
    nodes, own = [node for node, _ in met], versions()
    for node in nodes:
        node.check_versions(own)
    # Each host has named the first model in its own words. Later ones it hears of only from here.
    names = [name if model == met[0][1] else model for _, name in met]
    grants = map(Grant, _deal_ranks(nodes, options), names)
    return Cluster(dict(zip(nodes, grants, strict=True)), close=lambda: None)


def _deal_ranks(nodes: Sequence[Node], options: Options) -> list[range]:
    counts = [answer.wait() for answer in [node.start(_count_devices, for_a_host(options, "auto")) for node in nodes]]
    tp = max(1, sum(counts) // (options.pp * options.dp)) if options.tp == "auto" else int(options.tp)
    grid = Grid(tp, options.pp, options.dp)
    if not all(runs := Dealer(counts).deal(grid.ranks)):
        raise InvalidArgument(
            f"{grid} has too few ranks for the {len(nodes)} hosts that torchrun started. Raise tp, pp or dp, "
            "or start fewer hosts."
        )
    return runs


def _count_devices(options: Options) -> int:
    return len(Site.find(options, Host()).choices[-1])


@cache
def _met() -> list[tuple[Node, str]]:
    """torchrun gives a process its hosts once, so they serve every model that it loads."""
    return []


def _meet(hosts: int, model: str, timeout: float) -> list[tuple[Node, str]]:
    met = []
    with explained(f"Not all of the {hosts} hosts came to load the model"):
        for host in range(1, hosts):
            introduction, name = json.loads(_store().get(str(host)))
            met.append((node := Node(introduction, timeout), name))
            atexit.register(node.leave)
    own = Agent(own_address(met[0][0].address), timeout)  # on threads of this process
    return [(Node(own.introduction(), timeout), model), *met]


@cache
def _store() -> Any:
    from shardwise.collectives.gloo import distributed

    serves = os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    place, wait = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timedelta(seconds=FIRST_CALL_SECONDS)
    store = distributed.TCPStore(*place, None, serves, wait, wait_for_workers=False, multi_tenant=True)
    return distributed.PrefixStore(f"shardwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
