"""How long a layout takes to decode on described hardware. docs/guides/cluster-planning.md explains the terms."""

import math
from collections.abc import Iterable, Sequence

from shardwise.backends.registry import platform_of
from shardwise.backends.sparsity import Sparsity
from shardwise.models.layers.interface import DecodeStep, Work
from shardwise.models.shard_plan import DecoderPlan
from shardwise.planning.devices import Machine
from shardwise.planning.hardware import Hardware, Link
from shardwise.planning.layout import Layout
from shardwise.tensors.dtypes import STORAGE


class Timing:
    """For one replica, whose requests each have `context` tokens."""

    def __init__(
        self, layout: Layout, hardware: Hardware, machines: Sequence[Machine], context: int, sparsity: Sparsity | None
    ) -> None:
        self._layout, self._model, self._hardware = layout, layout.spec, hardware
        self._platform = platform_of(hardware.kind)
        assert self._platform.overheads, "the flags take only devices that have an estimate"
        self._overheads = self._platform.overheads
        self._hosts = [index for index, machine in enumerate(machines) for _ in machine.ranks]  # by rank
        spans = sparsity.spans([context - 1])[0].tolist() if sparsity else [(0, context)]
        self._visible_tokens = sum(stop - start for start, stop in spans)
        self._dense = list(map(self._dense_work, layout.stages))

    def seconds_per_token(self, requests: int) -> float:
        """In which each of these requests gets one more, on the slowest replica."""
        grid = self._layout.grid
        steps = min(grid.pp, requests)  # in flight
        tokens = requests / steps
        computing = [self._computing(index, tokens) for index in range(grid.pp)]
        placings = {self._hosts_by_stage(replica) for replica in grid.replicas}
        rounds = []
        for hosts in placings:
            stages = [
                seconds + self._all_reducing(plan, tokens, own)
                for seconds, plan, own in zip(computing, self._layout.stages, hosts, strict=True)
            ]
            # A step must go all the way round, and every step must pass the slowest stage.
            rounds.append(max(sum(stages) + self._hops(hosts, tokens), steps * max(stages)))
        return max(rounds)

    def _hosts_by_stage(self, replica: range) -> tuple[tuple[int, ...], ...]:
        """Counted from the replica's first, so that replicas that are placed alike are equal."""
        hosts, tp = [self._hosts[rank] - self._hosts[replica.start] for rank in replica], self._layout.grid.tp
        return tuple(tuple(hosts[start : start + tp]) for start in range(0, len(hosts), tp))

    def _computing(self, stage: int, tokens: float) -> float:
        plan, dense, fixed = self._layout.stages[stage], self._dense[stage], self._overheads

        def work_of(names: Iterable[str]) -> Work:
            return self._matrices({name: plan.tensors[name].shape for name in names})

        step = DecodeStep(tokens, self._visible_tokens, work_of)
        work = [Work(dense.bytes, tokens * dense.flops)]
        work += [each.spec.work(each.shards, self._layout.sizing, step) for each in plan.sublayers]
        bandwidth = self._hardware.memory_bandwidth * fixed.bandwidth_share
        flops = self._hardware.flops * fixed.arithmetic_share
        kernels = sum(_overlapped(each.bytes / bandwidth, each.flops / flops) for each in work)
        return kernels + len(plan.layers) * fixed.layer + fixed.step + tokens * fixed.request * plan.is_last

    def _dense_work(self, plan: DecoderPlan) -> Work:
        """For one token. Ranks wait for each other in every layer, so each tensor counts with its largest part."""
        model = self._model
        unread = {*model.token_tables, model.position_table} - {model.head_weight if plan.is_last else None}
        unread |= plan.routed.keys()
        return self._matrices(
            {
                name: max(map(tensor.local_shape, range(plan.ranks)), key=math.prod)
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
        hardware, count = self._hardware, len(set(hosts))
        within = _all_reduce(size, max(map(hosts.count, set(hosts))), hardware.link)
        if not self._platform.has_communicator and count > 1:  # summed, gathered round the hosts, and handed out
            return 2 * within + (count - 1) * _message(size, hardware.network)
        return within + _all_reduce(size, count, hardware.network)

    def _hops(self, hosts: Sequence[Sequence[int]], tokens: float) -> float:
        """Between the stages' first ranks. The last stage sends only its samples."""
        if len(hosts) == 1:
            return 0
        firsts, hardware = [own[0] for own in hosts], self._hardware
        sizes = [4 * tokens * self._model.hidden] * (len(hosts) - 1) + [0]
        return sum(
            _message(size, hardware.link if sender == receiver else hardware.network)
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
