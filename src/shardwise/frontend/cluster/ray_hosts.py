"""Hosts from a running Ray cluster: one bundle of a placement group, and one agent, on each."""

import contextlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial
from importlib.util import find_spec
from typing import Any

from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.distributed.caller.pool import LEAST_LOAD_TIMEOUT
from shardwise.distributed.host_agent import Agent, AgentClient
from shardwise.errors import InvalidArgument, ShardwiseError, explained, install_advice
from shardwise.frontend.cluster.hosts import Assignment, Cluster
from shardwise.planning.hardware import Resources, bundles_for
from shardwise.sharding.grid import Grid
from shardwise.sharding.ranges import consecutive
from shardwise.threads import in_background

_RELEASE_SECONDS = 2


def open_cluster(model: object, options: Options) -> Cluster:
    name, ray, seconds = ModelSource.resolve(model), _joined(), max(options.timeout, LEAST_LOAD_TIMEOUT)
    bundles = _bundles_when_free(ray, options, seconds)
    wanted = [{"CPU": each.cpus, "GPU": each.gpus} for _, each in bundles]
    nodes: list[AgentClient] = []
    with contextlib.ExitStack() as on_failure, explained("Ray could not start the hosts' agents"):
        group = ray.util.placement_group(wanted, strategy="STRICT_SPREAD")
        close = on_failure.callback(partial(_release, ray, group, nodes))
        if not group.wait(seconds):
            raise ShardwiseError(f"Ray did not set aside {wanted} in {seconds:g} seconds. See `ray status`.")
        strategy = partial(ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy, group)
        kind = ray.remote(_Actor)
        actors = [
            kind.options(num_cpus=each.cpus, num_gpus=each.gpus, scheduling_strategy=strategy(index)).remote()
            for index, (_, each) in enumerate(bundles)
        ]
        introductions = ray.get([actor.introduce.remote() for actor in actors], timeout=seconds)
        for actor, introduction in zip(actors, introductions, strict=True):
            actor.serve.remote(seconds)  # which keeps the actor alive
            nodes.append(AgentClient(introduction, options.timeout))
            nodes[-1].check_versions()
        on_failure.pop_all()
    runs = consecutive(ranks for ranks, _ in bundles)
    assignments = [Assignment(run, name, each.cpus) for run, (_, each) in zip(runs, bundles, strict=True)]
    devices = options.devices if bundles[0][1].gpus else "cpu"  # Ray does not hide the GPUs that it has not granted
    return Cluster(dict(zip(nodes, assignments, strict=True)), devices, close)


def _bundles_when_free(ray: Any, options: Options, seconds: float) -> list[tuple[int, Resources]]:
    totals = [_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    most_gpus = max((each.gpus for each in totals), default=0)
    gpus = options.devices != "cpu" and (options.devices != "auto" or most_gpus > 0)
    grid = Grid(max(1, most_gpus * gpus) if options.tp == "auto" else int(options.tp), options.pp, options.dp)
    needs = f"{grid} needs {options.threads or 1} CPU{' and 1 GPU' * gpus} for each of {grid.ranks} ranks"
    if not bundles_for(totals, grid, options.threads, gpus):
        have = ", ".join(f"{each.cpus} CPUs and {each.gpus} GPUs" for each in totals)
        raise InvalidArgument(f"{needs}, and the nodes of the Ray cluster have {have}. Add nodes, or use fewer ranks.")
    deadline, last = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        free = [_resources(each) for each in ray._private.state.available_resources_per_node().values()]
        # What a model has just given back takes a moment to show, so a busy cluster is looked at twice.
        if sorted(free) in (sorted(totals), last) and (bundles := bundles_for(free, grid, options.threads, gpus)):
            return bundles
        last = sorted(free)
        time.sleep(0.5)
    raise ShardwiseError(f"{needs}, and Ray had fewer free for {seconds:g} seconds. See `ray status`.")


def _resources(amounts: dict[str, float]) -> Resources:
    return Resources(int(amounts.get("CPU", 0)), int(amounts.get("GPU", 0)))


def _joined() -> Any:
    if not find_spec("ray"):
        raise ShardwiseError(f'cluster="ray" needs Ray. {install_advice("ray")}')
    import ray

    if not ray.is_initialized():
        advice = "Start one with `ray start`, and set RAY_ADDRESS if this host is not part of it"
        if os.environ.get("RAY_ADDRESS") == "local":  # with which Ray would start one
            raise ShardwiseError(f'cluster="ray" joins a running cluster, and RAY_ADDRESS is "local". {advice}.')
        with explained(f'cluster="ray" found no running cluster. {advice}. Ray says'):
            ray.init(address="auto")
    return ray


def _release(ray: Any, group: Any, nodes: Sequence[AgentClient]) -> None:
    for node in nodes:
        node.leave()
    if ray.is_initialized():  # otherwise the call would start a cluster
        # Ray's head may be behind the cut link. If this fails, Ray removes the group itself when this process ends.
        with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
            wait([in_background(ray.util.remove_placement_group, group)], _RELEASE_SECONDS)


class _Actor:
    def introduce(self) -> str:
        import ray

        self._agent = Agent(ray.util.get_node_ip_address())
        return self._agent.introduction()

    def serve(self, seconds: float) -> None:
        import ray

        deadline = time.monotonic() + seconds
        if self._agent.serve(lambda: time.monotonic() < deadline):
            ray.actor.exit_actor()
        os._exit(1)  # without asking Ray's head, which may be out of reach
