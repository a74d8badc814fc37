"""Saving a module that keeps its own forward, by reading its tensors back from the ranks."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shardwise.autoshard.modules.save import save_pretrained
from shardwise.autoshard.protocol.fingerprints import agree
from shardwise.autoshard.protocol.messages import PlaneRequest, ShardRequest, ShardRequests, StateDictEntry
from shardwise.checkpoint.writer import save_folder
from shardwise.errors import ShardwiseError
from shardwise.models.held_weights import Question
from shardwise.models.weight_reader import grouped_on_ranks
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import GroupedTensor
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.tensor_plan import TensorPlan
from shardwise.tensors.gather import GatheredTensor, Patch, Selection, incomplete
from shardwise.tensors.module_tree import is_transformers
from shardwise.tensors.sources import ComputedTensor, TensorSource
from shardwise.tensors.views import Transposed

Ask = Callable[[ShardRequests], list[Any]]  # gives every rank's answer


def save_module(
    folder: str | os.PathLike[str], skeleton: Any, plan: ModulePlan, ask: Ask, add_files: Callable[[Path], object]
) -> None:
    if is_transformers(skeleton):
        save_pretrained(folder, skeleton, *whole_tensors(plan, ask, widen=False), add_files)
    else:  # only load_state_dict will read it
        save_folder(folder, *whole_tensors(plan, ask, widen=True), add_files)


def whole_tensors(plan: ModulePlan, ask: Ask, widen: bool) -> tuple[dict[str, TensorSource], dict[str, str]]:
    """The state_dict, where tied names have the same source, and its dtypes. Nothing is read yet."""
    lists = ask(dict.fromkeys(range(plan.tp)))
    for error in (each for each in lists if isinstance(each, ShardwiseError)):
        raise error
    state = lists[0].items()
    sources = {entry.name: _whole(plan, ask, [each[name] for each in lists], widen) for name, entry in state}
    return {name: sources[entry.name] for name, entry in state}, {name: entry.dtype for name, entry in state}


def _whole(plan: ModulePlan, ask: Ask, by_rank: list[StateDictEntry], widen: bool) -> TensorSource:
    name, split = by_rank[0].name, plan.splits.get(by_rank[0].name)
    if split and split.ranges:
        tensor = plan.tensor(name)
        is_sound = all(entry.shape == tensor.local_shape(rank) for rank, entry in enumerate(by_rank))
    else:  # rank 0 has the true values of a "once" bias
        tensor = TensorPlan(by_rank[0].shape)
        is_sound = bool(split) or all(agree(by_rank[0].fingerprints, entry.fingerprints) for entry in by_rank)
    if not is_sound:
        raise incomplete(name)
    shards = [tensor.selection(rank) for rank in range(plan.tp if tensor.splits else 1)]
    quantization = plan.weights[name].quantization if name in plan.weights else None
    if quantization is None:
        return _gathered(ask, name, tensor.shape, shards)
    formats = {expert: each for entry in by_rank for expert, each in entry.formats.items()}
    shape = tensor.shape[-2:][:: -1 if quantization.is_transposed else 1]

    def matrix(expert: int | None) -> GroupedTensor:
        def ask_ranks(question: Question) -> list[list[Patch]]:
            request = PlaneRequest(name, expert, question.plane, question.rows)
            return [each or [] for each in ask(dict.fromkeys(range(len(shards)), request))]

        return grouped_on_ranks(ask_ranks, name, shape, formats[expert])

    if len(tensor.shape) == 3:
        stack = QuantizedStack.of([matrix(each) for each in range(tensor.shape[0])], quantization.is_transposed)
        return ComputedTensor(stack.shape, stack.read) if widen else stack
    if widen:  # a view of it gives floats
        return Transposed(matrix(None), 0, int(quantization.is_transposed))
    return matrix(None)


def _gathered(ask: Ask, name: str, shape: tuple[int, ...], shards: Sequence[Selection]) -> GatheredTensor:
    def fetch(wanted: Selection) -> list[Patch]:
        answers = ask({rank: ShardRequest(name, held, wanted) for rank, held in enumerate(shards)})
        return [patch for answer in reversed(answers) for patch in answer or ()]  # so the first holder counts

    return GatheredTensor(name, shape, fetch)
