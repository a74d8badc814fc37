"""Having each host download only what its ranks hold of a model on the hub."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwise.checkpoint.needed_ranges import Need, fetch
from shardwise.checkpoint.wrapped import is_of_tower
from shardwise.protocol.job import DecoderJob


def fetch_shards(jobs: Mapping[int, Any]) -> None:
    """On a host, for its ranks' jobs."""
    fetch(need for rank, job in jobs.items() for need in _needs(job, rank))


def fetch_towers(models: Sequence[Any]) -> None:
    """On the caller's host, where a vision tower runs."""
    towers = filter(None, (getattr(model, "tower", None) for model in models))
    fetch((tensor, None) for tower in towers for name, tensor in tower.catalog.items() if is_of_tower(name))


def _needs(job: Any, rank: int) -> Iterator[Need]:
    if isinstance(job, DecoderJob):
        transposed = job.spec.transposed_weights
        for name, tensor in (job.tensors or {}).items():
            selection = job.plan.tensors[name].selection(rank % job.plan.ranks)
            yield tensor, selection[0] if selection and name not in transposed else None
    else:  # a model on its own code
        yield from ((tensor, None) for name, tensor in job.tensors.items() if job.cut.runs(name))
    if job.draft:
        yield from _needs(job.draft, rank)
