"""Our boxes as the chunks of a PyTorch distributed checkpoint, which reads them back into any other boxes."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardwise.errors import ShardwiseError
from shardwise.train.boxes import Box

_checkpoints: Any = dcp


@dataclass(frozen=True)
class Chunked:
    shape: tuple[int, ...]
    boxes: list[Box]


def write_chunks(folder: Path, tensors: Mapping[str, Chunked]) -> None:
    with _reported("Writing the checkpoint failed"):
        _checkpoints.save({}, checkpoint_id=folder, planner=_Writing(tensors))


def list_chunked(folder: Path) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    stored = _checkpoints.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {key: (tuple(each.size), each.properties.dtype) for key, each in stored.items()}


def read_chunks(folder: Path, tensors: Mapping[str, Chunked]) -> None:
    with _reported(f"Reading {folder} failed"):
        _checkpoints.load({}, checkpoint_id=folder, planner=_Reading(tensors))


@contextlib.contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except _checkpoints.CheckpointException as error:  # on every rank
        rank, (cause, _) = min(error.failures.items())
        raise ShardwiseError(f"{what} on rank {rank}: {cause}") from error


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.start), box.values.shape)


def _values(tensors: Mapping[str, Chunked]) -> dict[MetadataIndex, Tensor]:
    return {MetadataIndex(key, box.start): box.values for key, each in tensors.items() for box in each.boxes}


class _Writing(DefaultSavePlanner):
    """Of the replicas that offer the same chunk, the base class picks one."""

    def __init__(self, tensors: Mapping[str, Chunked]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors, self._values = tensors, _values(tensors)

    def create_local_plan(self) -> Any:
        self.plan = SavePlan([])
        for key, each in self._tensors.items():
            for box in (box for box in each.boxes if box.is_first):
                data = TensorWriteData(_chunk(box), TensorProperties(box.values.dtype), torch.Size(each.shape))
                self.plan.items.append(WriteItem(MetadataIndex(key, box.start), WriteItemType.SHARD, tensor_data=data))
        return self.plan

    def resolve_data(self, write_item: Any) -> Tensor:
        return self._values[write_item.index].contiguous()


class _Reading(DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, Chunked]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors, self._values = tensors, _values(tensors)

    def create_local_plan(self) -> Any:
        stored: Any = self.metadata and self.metadata.state_dict_metadata
        wanted = {key: list(map(_chunk, each.boxes)) for key, each in self._tensors.items()}
        return LoadPlan(
            [item for key in wanted for item in create_read_items_for_chunk_list(key, stored[key], wanted[key])]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._values[index]
