"""How long a layout takes to decode on known hardware. docs/guides/cluster-planning.md explains the terms."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

from shardwise.backends.sparsity import Sparsity
from shardwise.distributed.link_speed import Link
from shardwise.models.layers.interface import DecodeStep, Work
from shardwise.models.shard_plan import DecoderPlan
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.layout import Layout
from shardwise.tensors.dtypes import STORAGE

_Rates = tuple[float, float]  # a rank's bytes and operations a second


class Timing:
    """For one replica, whose requests each have `context` tokens."""

    def __init__(self, layout: Layout, available: AvailableDevices, context: int, sparsity: Sparsity | None) -> None:
        self._layout, self._model, self._platform = layout, layout.spec, available.platform
        assert self._platform.overheads and available.network, "the devices were measured or described"
        self._overheads, self._link, self._network = self._platform.overheads, available.link, available.network
        self._machines = available.machines
        self._hosts = [index for index, machine in enumerate(self._machines) for _ in machine.ranks]  # by rank
        spans = sparsity.spans([context - 1])[0].tolist() if sparsity else [(0, context)]
        self._visible_tokens = sum(stop - start for start, stop in spans)
        self._dense = cache(self._dense_work)

    def seconds_per_token(self, requests: int, replicas: int = 1) -> float:
        """In which each of these requests gets one more, on the slowest of this many busy replicas."""
        grid = self._layout.grid
        steps = min(grid.pp, requests)  # in flight
        tokens = requests / steps
        others_busy = (steps * replicas - 1) / max(1, grid.pp * grid.dp - 1)  # the part of the other stages
        computing, rounds = cache(self._computing), []
        for replica in grid.replicas:
            hosts = [[self._hosts[rank] for rank in grid.stage_of(first)] for first in replica[:: grid.tp]]
            stages = [
                computing(index, tokens, self._rates(own, others_busy)) + self._all_reducing(plan, tokens, own)
                for index, (plan, own) in enumerate(zip(self._layout.stages, hosts, strict=True))
            ]
            # A step must go all the way round, and every step must pass the slowest stage.
            rounds.append(max(sum(stages) + self._hops(hosts, tokens), steps * max(stages)))
        return max(rounds)

    def _rates(self, hosts: list[int], others_busy: float) -> tuple[_Rates, ...]:
        """For each rank of a stage. A host's busy ranks divide its bandwidth."""
        by_host = {}
        for host in set(hosts):
            machine, own = self._machines[host], hosts.count(host)
            assert machine.speed
            by_host[host] = machine.speed.bandwidth(own + others_busy * (len(machine.ranks) - own)), machine.speed.flops
        return tuple(by_host[host] for host in hosts)

    def _computing(self, stage: int, tokens: float, rates: tuple[_Rates, ...]) -> float:
        """Ranks wait for each other in every layer, so each kernel counts with its slowest."""
        plan, fixed = self._layout.stages[stage], self._overheads

        def work_of(names: Iterable[str]) -> Work:
            return self._matrices({name: plan.tensors[name].shape for name in names})

        step, by_kind = DecodeStep(tokens, self._visible_tokens, work_of), []
        for bandwidth, flops in set(rates):
            ranks = tuple(rank for rank, own in enumerate(rates) if own == (bandwidth, flops))
            dense = self._dense(stage, ranks)
            work = [Work(dense.bytes, tokens * dense.flops)]
            for each in plan.sublayers:
                work.append(each.spec.work([each.shards[rank] for rank in ranks], self._layout.sizing, step))
            by_kind.append([_overlapped(each.bytes / bandwidth, each.flops / flops) for each in work])
        kernels = sum(map(max, zip(*by_kind, strict=True)))
        return kernels + len(plan.layers) * fixed.layer + fixed.step + tokens * fixed.request * plan.is_last

    def _dense_work(self, stage: int, ranks: tuple[int, ...]) -> Work:
        """For one token. Each tensor counts with the largest part that these ranks have."""
        model, plan = self._model, self._layout.stages[stage]
        unread = {*model.token_tables, model.position_table} - {model.head_weight if plan.is_last else None}
        unread |= plan.routed.keys()
        return self._matrices(
            {
                name: max(map(tensor.local_shape, ranks), key=math.prod)
                for name, tensor in plan.tensors.items()
                if name not in unread and len(tensor.shape) == 2
            }
        )

    def _matrices(self, shapes: dict[str, tuple[int, ...]]) -> Work:
        size = sum(self._layout.bytes_of(name, shape) for name, shape in shapes.items())
        return Work(size, 2 * sum(map(math.prod, shapes.values())))

    def _all_reducing(self, plan: DecoderPlan, tokens: float, hosts: Sequence[int]) -> float:
        model, layout = self._model, self._layout
        widths = [model.hidden] * len(plan.layers if model.residual == "parallel" else plan.sublayers)
        widths += [width for each in plan.sublayers for width in each.spec.all_reduces(layout.sizing)]
        widths += [0] + [model.hidden] * (plan.layers.start == 0) + [0] * plan.is_last  # order, table, samples
        itemsize = STORAGE[layout.dtype if self._platform.has_communicator else "float32"].itemsize
        return len(widths) * self._one_all_reduce(tokens * itemsize * sum(widths) / len(widths), hosts)

    def _one_all_reduce(self, size: float, hosts: Sequence[int]) -> float:
        count, network = len(set(hosts)), self._network
        within = _all_reduce(size, max(map(hosts.count, set(hosts))), self._link)
        if not self._platform.has_communicator and count > 1:  # summed, exchanged between the hosts, and handed out
            one_hop = _message((count - 1) * size, network)
            return 2 * within + min(one_hop, 2 * _message((count - 1) / count * size, network))
        return within + _all_reduce(size, count, network)

    def _hops(self, hosts: Sequence[Sequence[int]], tokens: float) -> float:
        """Between the stages' first ranks. The last stage sends only its samples."""
        if len(hosts) == 1:
            return 0
        firsts = [own[0] for own in hosts]
        sizes = [4 * tokens * self._model.hidden] * (len(hosts) - 1) + [0]
        return sum(
            _message(size, self._link if sender == receiver else self._network)
            for size, sender, receiver in zip(sizes, firsts, firsts[1:] + firsts[:1], strict=True)
        )


def _overlapped(reading: float, arithmetic: float) -> float:
    """A roofline with a round corner: the longer of the two, and a quarter more where they are equal."""
    return math.pow(reading**3 + arithmetic**3, 1 / 3)


def _message(size: float, link: Link) -> float:
    return link.latency + size / link.bandwidth


def _all_reduce(size: float, ranks: int, link: Link) -> float:
    """The latency of a tree, and the traffic of a ring."""
    return 2 * math.ceil(math.log2(ranks)) * link.latency + 2 * (ranks - 1) / ranks * size / link.bandwidth
