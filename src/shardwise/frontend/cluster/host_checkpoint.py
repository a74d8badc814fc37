"""Each host reads its own copy of a checkpoint, and the caller checks that it is the same as its own."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from shardwise.checkpoint.digests import FileState, digests_of, files_behind, key_of
from shardwise.checkpoint.result_cache import kept
from shardwise.config import Options
from shardwise.distributed.host_agent import AgentClient
from shardwise.host import Host
from shardwise.models.identity import checksum_of, first_difference, whole_checksum_of
from shardwise.models.unmerged import UnmergedAdapter
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.draft_config import read_draft
from shardwise.planning.model_config import ModelConfig
from shardwise.protocol.job import DecoderJob
from shardwise.tensors.sources import TensorSource


class Weights(Protocol):
    """Of the decoder, or of a model on its own code."""

    @property
    def tensors(self) -> Mapping[str, TensorSource] | None: ...

    @property
    def settings(self) -> dict[str, Any]: ...

    @property
    def adapters(self) -> Sequence[UnmergedAdapter]: ...


class HostCheckpoint(NamedTuple):
    """A host's own checkpoint."""

    tensors: Mapping[str, TensorSource]
    identity: dict[str, Any]  # its settings, and a sample of each tensor
    digests: list[str]  # of its weight files
    adapters: Sequence[UnmergedAdapter] = ()

    @staticmethod
    def of(model: Weights, in_parts: bool) -> "HostCheckpoint":
        """Samples of a file in parts would take a request for each tensor. The files' digests are still compared."""
        tensors = model.tensors or {}
        checksums = {name: [tensor.shape, not in_parts and checksum_of(tensor)] for name, tensor in tensors.items()}
        identity = model.settings | {"number of tensors": len(tensors)} | checksums
        identity |= {f"adapter {each.name!r}": each.digest() for each in model.adapters}
        digests = sorted(digests_of(map(FileState.of, files_behind(tensors))))
        return HostCheckpoint(tensors, identity, digests, model.adapters)

    def first_difference(self, theirs: "HostCheckpoint", node: AgentClient) -> str | None:
        if (entry := first_difference(self.identity, theirs.identity)) or self.digests == theirs.digests:
            return entry
        # Other files may hold the same values, as after a save with another shard size.
        answer = node.start(_whole_checksums, theirs.tensors)
        return first_difference(_whole_checksums(self.tensors), answer.result())


def reading_from(job: Any, copies: Sequence[HostCheckpoint]) -> Any:
    tensors = copies[0].tensors
    if isinstance(job, DecoderJob):
        tensors = {name: tensors[name] for name in job.plan.tensors}
        job = replace(job, adapters=copies[0].adapters)
    return replace(job, tensors=tensors, draft=job.draft and reading_from(job.draft, copies[1:]))


# These run on the hosts.
_last_read = deque[object](maxlen=4)  # a merged adapter's temporary files must last until the ranks read them


def _whole_checksums(tensors: Mapping[str, TensorSource]) -> Any:
    return kept(key_of(tensors), lambda: {name: whole_checksum_of(tensor) for name, tensor in tensors.items()})


def read_copies(model: str, options: Options, in_parts: bool) -> list[HostCheckpoint]:
    model_config = ModelConfig(model, options, Host(), AvailableDevices([["cpu"]], {}), in_parts)
    read: list[Any]
    if model_config.is_optimized:
        weights, draft = model_config.fetch_weights(), read_draft(model_config)
        read = [weights, draft.fetch_weights(weights) if draft else None]
    else:
        from shardwise.autoshard.generation.layout import read_own_draft
        from shardwise.autoshard.generation.model import OwnCodeModel

        read = [own := OwnCodeModel(model_config), read_own_draft(own, has_weights=True)]
    _last_read.append(read)
    return [HostCheckpoint.of(each, in_parts) for each in read if each]
