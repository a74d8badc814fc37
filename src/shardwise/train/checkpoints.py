"""Saving a run so that it resumes on any mesh. docs/training.md describes the format."""

import contextlib
import copy
import json
import math
import os
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.checkpoint.atomic_folder import replacing
from shardwise.checkpoint.manifest import MANIFEST, digest_of, listed_files, write_manifest
from shardwise.checkpoint.source import ModelSource
from shardwise.distributed.collectives.process_group import gather_merged
from shardwise.distributed.lockstep import barrier, on_every_rank, on_first_rank
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.nn.mesh_state import MeshState, placement_of
from shardwise.parts import as_local
from shardwise.parts.marks import mark
from shardwise.parts.parameters import split_of
from shardwise.train.chunks import Chunked, list_chunked, read_chunks, write_chunks
from shardwise.train.clipping import norm_of
from shardwise.train.layout import boxes, check_shapes, counted_boxes, stored_tensors, whole_shape
from shardwise.train.optimizer_state import OptimizerState
from shardwise.train.replicas import replicas_of

FORMAT_VERSION = 1
_HEADER, _STATE, _TENSORS = "training.json", "state.pickle", "tensors"
_WEIGHT = "model/"


@as_local()
def save_checkpoint(
    model: nn.Module,
    optimizer: Optimizer,
    folder: str | os.PathLike[str],
    *,
    scheduler: Any = None,
    data_position: Any = None,
    timeout: float = 30,
) -> None:
    """Replaces the folder in one step, so that a kill or a full disk leaves the former checkpoint whole.

    Args:
        data_position: Any picklable value, such as the number of steps so far. Rank 0's is kept.
        timeout: How many seconds rank 0 waits for the others to make the call.
    """
    placed = placement_of(model)
    mesh = placed.mesh
    barrier("save_checkpoint", timeout)
    weights, frozen = _weights(model, placed)
    held = OptimizerState(optimizer, model, mesh)
    state = {
        "optimizer": held.described(),
        "scheduler": scheduler and scheduler.state_dict(),
        "random": mesh.world.gather_objects(placed.streams.all_states()),
        "data_position": data_position,
        "frozen": _norms(frozen, placed),
        "frozen_checksums": _checksums(frozen, placed),
        "lora": placed.lora and placed.lora.config,
    }
    header = {
        "format_version": FORMAT_VERSION,
        "tp": mesh.tp,
        "dp": mesh.dp,
        "pp": mesh.pp,
        "device": torch.device(placed.device).type,
    }
    with contextlib.ExitStack() as stack:

        def begin() -> Path:
            with explained("The scheduler's state or data_position cannot be saved", InvalidArgument):
                pickled = pickle.dumps(state)
            new = stack.enter_context(replacing(folder))
            (new / _HEADER).write_text(json.dumps(header, indent=2) + "\n")
            (new / _STATE).write_bytes(pickled)
            return new

        def commit() -> None:
            write_manifest(new)
            stack.close()

        new = on_first_rank(begin)
        on_every_rank(lambda: _check_shared(new, mesh.rank))
        write_chunks(new / _TENSORS, _chunked(weights | held.tensors(), placed))
        on_first_rank(commit)


@as_local()
def load_checkpoint(
    model: nn.Module,
    optimizer: Optimizer | None,
    folder: str | os.PathLike[str],
    *,
    scheduler: Any = None,
    timeout: float = 30,
) -> Any:
    """Restores what was saved, on any mesh and at any ZeRO stage, and returns the `data_position`.

    With None for the optimizer, only the weights are loaded. A checkpoint that is refused changes nothing.
    Loading unpickles, so load only what you trust.
    """
    placed = placement_of(model)
    mesh = placed.mesh
    barrier("load_checkpoint", timeout)
    if not isinstance(folder, str | os.PathLike):
        raise InvalidArgument(f"load_checkpoint takes the model, the optimizer and a folder, not {folder!r}.")
    path = Path(folder).expanduser()
    header = on_every_rank(lambda: _verify(path, mesh.rank, mesh.world.size))[0]
    state, stored = pickle.loads((path / _STATE).read_bytes()), list_chunked(path / _TENSORS)
    weights, frozen = _weights(model, placed)
    _check_fit(path, stored, weights, placed)
    _check_base(path, state, frozen, placed)
    if scheduler is not None:
        _check_scheduler(path, state["scheduler"], scheduler)
    held = OptimizerState(optimizer, model, mesh) if optimizer is not None else None
    read_chunks(
        path / _TENSORS, _chunked(weights | (held.make_room(state["optimizer"], stored) if held else {}), placed)
    )
    if held:
        held.commit(state["optimizer"])
        for name, tensor in held.tensors().values() if placed.steps_on_wholes else ():
            if split := split_of(model.get_parameter(name)):
                mark(tensor, split.slices)
        _restore_random_state(state["random"], header, placed)
    if scheduler is not None:
        scheduler.load_state_dict(state["scheduler"])
    return state["data_position"]


def read_data_position(folder: Path) -> Any:
    """For a caller that may refuse it, and so must see it before anything is loaded."""
    with explained(f"{folder / _STATE} cannot be read"):
        return pickle.loads((folder / _STATE).read_bytes())["data_position"]


def _weights(model: nn.Module, placed: MeshState) -> tuple[dict[str, tuple[str, Tensor]], dict[str, Tensor]]:
    """Those to store, by key, and those that LoRA leaves as they were. A tied one comes once."""
    replicas_of(placed).rest()
    check_shapes(model, placed)
    unique = dict({id(each): (name, each) for name, each in reversed(stored_tensors(model).items())}.values())
    frozen: dict[str, Tensor] = {
        name: each
        for name, each in unique.items()
        if placed.lora and isinstance(each, nn.Parameter) and not each.requires_grad
    }
    kept = (name for name, each in unique.items() if name not in frozen and all(whole_shape(name, each, placed)))
    return {_WEIGHT + name: (name, unique[name]) for name in kept}, frozen


def _chunked(tensors: dict[str, tuple[str, Tensor]], placed: MeshState) -> dict[str, Chunked]:
    chunked = {key: Chunked(whole_shape(*each, placed), boxes(*each, placed)) for key, each in tensors.items()}
    for key, (_, tensor) in tensors.items():
        if key.startswith(_WEIGHT) and not isinstance(tensor, nn.Parameter) and placed.mesh.dp_rank:
            # Statistics differ between replicas, and the first one's are kept.
            chunked[key] = Chunked(chunked[key].shape, [replace(box, is_first=False) for box in chunked[key].boxes])
    return chunked


def _norms(tensors: dict[str, Tensor], placed: MeshState) -> dict[str, float]:
    own = {name: norm_of([box.values for box in counted_boxes(name, each, placed)]) for name, each in tensors.items()}
    by_rank = placed.mesh.world.gather_objects(own)
    return {name: math.hypot(*(each.get(name, 0) for each in by_rank)) for name in set().union(*by_rank)}


def _checksums(tensors: dict[str, Tensor], placed: MeshState) -> dict[str, int]:
    """Sums of every value's bits, weighted by row. They are exact, and so the same on any mesh."""
    own = dict.fromkeys(tensors, 0)
    for name, tensor in tensors.items():
        for box in counted_boxes(name, tensor, placed):
            values = torch.atleast_1d(box.values)
            rows = values.reshape(len(values), -1).split(256)
            sums = torch.cat([each.float().contiguous().view(torch.int32).sum(1) for each in rows]).tolist()
            own[name] += sum(row * each for row, each in enumerate(sums, 1 + sum(box.start[:1])))
    by_rank = placed.mesh.world.gather_objects(own)
    return {name: sum(each.get(name, 0) for each in by_rank) for name in set().union(*by_rank)}


def _check_shared(new: Path, rank: int) -> None:
    if not new.is_dir():
        raise ShardwiseError(f"Rank {rank} cannot see {new}. A checkpoint needs a folder that all the hosts share.")


def _verify(path: Path, rank: int, ranks: int) -> dict[str, Any]:
    """Before anything is changed. The ranks divide the files among them."""
    if not (path / _HEADER).is_file():
        raise InvalidArgument(f"{path} has no {_HEADER}, so it is no folder that save_checkpoint wrote.")
    with explained(f"{path / _HEADER} cannot be read"):
        header: dict[str, Any] = json.loads((path / _HEADER).read_bytes())
        if header["format_version"] > FORMAT_VERSION:
            raise ShardwiseError(
                f"{path} was saved in format version {header['format_version']}, and this shardwise knows only "
                f"version {FORMAT_VERSION}. Upgrade shardwise."
            )
    if not (files := listed_files(ModelSource(str(path.resolve())))):
        raise ShardwiseError(f"{path} lacks {MANIFEST}, which was saved with it. Copy the folder again.")
    for name in sorted(files)[rank::ranks]:
        if not (path / name).is_file() or digest_of(path / name) != files[name]:
            raise ShardwiseError(f"{path / name} is missing or has changed since it was saved. Copy the folder again.")
    return header


def _check_fit(path: Path, stored: dict[str, Any], weights: dict[str, tuple[str, Tensor]], placed: MeshState) -> None:
    own = {key: list(whole_shape(*each, placed)) for key, each in weights.items()}
    ours = gather_merged(placed.mesh.pp_group.cpu_group, own)
    theirs = {key: list(shape) for key, (shape, _) in stored.items() if key.startswith(_WEIGHT)}
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            raise InvalidArgument(
                f"{key.removeprefix(_WEIGHT)} is {theirs.get(key, 'absent')} in {path}, and {ours.get(key, 'absent')} "
                "in this model. Build the model, and any LoRA, as for the run that saved it."
            )


def _check_base(path: Path, state: dict[str, Any], frozen: dict[str, Tensor], placed: MeshState) -> None:
    norms, checksums = _norms(frozen, placed), _checksums(frozen, placed)
    saved = state.get("frozen_checksums", checksums)  # the first release kept only norms
    for name, norm in state["frozen"].items():
        if not math.isclose(norm, norms.get(name, math.nan), rel_tol=1e-5) or saved[name] != checksums[name]:
            raise InvalidArgument(f"{path} adapts a model with another {name}. Load that model, in the same dtype.")
    for name in ("lora_alpha", "alpha_pattern", "use_rslora") if placed.lora else ():
        if state["lora"][name] != placed.lora.config[name]:
            raise InvalidArgument(f"{path} was saved with {name}={state['lora'][name]!r}. Give add_lora the same.")


def _check_scheduler(path: Path, saved: Any, scheduler: Any) -> None:
    if saved is None:
        raise InvalidArgument(f"{path} was saved without a scheduler. Leave out scheduler, or save it too.")
    with explained(f"{path} was saved with another scheduler than this {type(scheduler).__name__}", InvalidArgument):
        # A trial on a copy, which shares the optimizer so that no weight is copied.
        optimizer = getattr(scheduler, "optimizer", None)
        copy.deepcopy(scheduler, {id(optimizer): optimizer}).load_state_dict(copy.deepcopy(saved))


def _restore_random_state(by_rank: list[Any], header: dict[str, Any], placed: MeshState) -> None:
    mesh = placed.mesh
    tp, pp, dp = header["tp"], header.get("pp", 1), header["dp"]
    is_same = (tp, pp, dp) == (mesh.tp, mesh.pp, mesh.dp)
    of_torch, *others = by_rank[mesh.rank if is_same else tp * pp * mesh.dp_rank * (dp == mesh.dp)]
    is_same_device = header["device"] == torch.device(placed.device).type
    placed.streams.set_all_states(of_torch if is_same_device else of_torch[:1], *others)
