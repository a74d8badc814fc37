"""/metrics, and the figures that the page shows."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shardwise.distributed.caller.local_pool import Rank
from shardwise.protocol.messages import Load
from shardwise.server.generator import Generator
from shardwise.server.service import Service

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service, self.registry = service, CollectorRegistry()
        own: dict[str, Any] = {"namespace": "shardwise", "registry": self.registry}
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of prompts and embedding inputs.", **own)
        self.drafted_tokens = Counter("drafted_tokens", "Draft tokens proposed by speculative decoding.", **own)
        self.accepted_tokens = Counter("accepted_tokens", "Draft tokens that the model accepted.", **own)
        self.first_token_seconds = Histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", buckets=_BUCKETS, **own
        )
        self.registry.register(self)

    def ranks(self) -> list[dict[str, Any]]:
        return [vars(rank) | {"resident_bytes": _resident_bytes(rank)} for rank in self._service.model.ranks]

    def collect(self) -> Iterator[Metric]:
        service = self._service
        load = service.model.load if isinstance(service.model, Generator) else Load()
        for kind, name, meaning, value in [
            (GaugeMetricFamily, "sequences_admitted", "Sequences counted against --max-queue.", service.admitted),
            (GaugeMetricFamily, "sequences_running", "Sequences in the running batch.", load.running),
            (GaugeMetricFamily, "sequences_waiting", "Sequences waiting to be scheduled.", load.waiting),
            (GaugeMetricFamily, "cache_used_ratio", "The share of the KV cache in use.", load.cache_used),
            (GaugeMetricFamily, "tokens_per_second", "Tokens generated, averaged over 5 s.", service.tokens_per_second),
            (CounterMetricFamily, "generated_tokens", "Tokens generated since the ranks started.", load.sampled),
            (CounterMetricFamily, "collective_seconds", "Rank 0's time in host collectives.", load.collective_seconds),
            (CounterMetricFamily, "restarts", "Restarts of the ranks.", service.restarts),
        ]:
            yield kind(f"shardwise_{name}", meaning, value)
        for name, meaning in [("weight_bytes", "Bytes of weights."), ("resident_bytes", "Resident host memory.")]:
            family = GaugeMetricFamily(f"shardwise_rank_{name}", meaning, labels=["rank"])
            for index, rank in enumerate(self.ranks()):
                if rank[name] is not None:
                    family.add_metric([str(index)], rank[name])
            yield family


def _resident_bytes(rank: Rank) -> int | None:
    if rank.host != "localhost":
        return None
    with contextlib.suppress(OSError):  # a dead rank, or no Linux
        return int(Path(f"/proc/{rank.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    return None
