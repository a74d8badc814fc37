"""/metrics. Each has a `model` label."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shardwise.server.fleet import Fleet
from shardwise.server.memory import resident_bytes
from shardwise.server.service import Service

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_Readings = dict[str, tuple[str, Callable[[Service], float]]]
_GAUGES: _Readings = {
    "model_loaded": ("1 if the model is loaded and its ranks run.", lambda each: each.state == "loaded"),
    "sequences_admitted": ("Sequences counted against --max-queue.", lambda each: each.admitted),
    "sequences_running": ("Sequences in the running batch.", lambda each: each.load.running),
    "sequences_waiting": ("Sequences waiting to be scheduled.", lambda each: each.load.waiting),
    "cache_used_ratio": ("The share of the KV cache in use.", lambda each: each.load.cache_used),
    "tokens_per_second": ("Tokens generated, averaged over 5 s.", lambda each: each.tokens_per_second),
}
_COUNTERS: _Readings = {
    "generated_tokens": ("Tokens generated since the ranks started.", lambda each: each.load.sampled),
    "collective_seconds": ("Rank 0's time in host collectives.", lambda each: each.load.collective_seconds),
    "restarts": ("Restarts of the ranks.", lambda each: each.restarts),
    "loads": ("Times that the model was loaded.", lambda each: each.loads),
    "evictions": ("Times that the model left to make room.", lambda each: each.evictions),
}


class Metrics(NamedTuple):
    """What routes count, for one model or adapter."""

    prompt_tokens: Counter
    cached_tokens: Counter
    drafted_tokens: Counter
    accepted_tokens: Counter
    first_token_seconds: Histogram


class ServerMetrics:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self.registry = fleet, CollectorRegistry()
        own: dict[str, Any] = {"namespace": "shardwise", "registry": self.registry}
        timed: dict[str, Any] = own | {"labelnames": ["model"], "buckets": _BUCKETS}
        families = Metrics(
            Counter("prompt_tokens", "Tokens of prompts and embedding inputs.", ["model"], **own),
            Counter("cached_tokens", "Tokens of prompts that the prefix cache had.", ["model"], **own),
            Counter("drafted_tokens", "Draft tokens proposed by speculative decoding.", ["model"], **own),
            Counter("accepted_tokens", "Draft tokens that the model accepted.", ["model"], **own),
            Histogram("time_to_first_token_seconds", "From a request's arrival to its first token.", **timed),
        )
        self._by_name = {name: Metrics._make(each.labels(name) for each in families) for name in fleet.names}
        self._requests = Counter("requests", "Requests that have ended.", ["model", "status"], **own)
        self._errors = Counter("errors", "Requests that ended with a status of 500 or above.", ["model"], **own)
        self._seconds = Histogram("request_seconds", "From a request's arrival to the end of its response.", **timed)
        for name in fleet.names:  # a rate needs the zero before the first error
            self._errors.labels(name)
        self.registry.register(self)

    def of(self, name: str) -> Metrics:
        return self._by_name[name]

    def count_request(self, model: str, status: int, seconds: float) -> None:
        self._requests.labels(model, status).inc()
        self._errors.labels(model).inc(status >= 500)
        self._seconds.labels(model).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        for kind, readings in [(GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)]:
            for name, (meaning, read) in readings.items():
                family = kind(f"shardwise_{name}", meaning, labels=["model"])
                for service in self._fleet.services:
                    family.add_metric([service.name], read(service))
                yield family
        for name, meaning in [("weight_bytes", "Bytes of weights."), ("resident_bytes", "Resident host memory.")]:
            family = GaugeMetricFamily(f"shardwise_rank_{name}", meaning, labels=["model", "rank"])
            for service in self._fleet.services:
                for index, rank in enumerate(describe_ranks(service)):
                    if rank[name] is not None:
                        family.add_metric([service.name, str(index)], rank[name])
            yield family


def describe_ranks(service: Service) -> list[dict[str, Any]]:
    ranks = service.model.ranks if service.model else []
    return [vars(rank) | {"resident_bytes": resident_bytes(rank)} for rank in ranks]
