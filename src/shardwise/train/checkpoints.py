"""Saving a run so that it resumes on any mesh. docs/reference/formats.md describes the format."""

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

from shardwise.autoshard.modules.frozen_weight import FrozenWeight
from shardwise.checkpoint.atomic_folder import replacing
from shardwise.checkpoint.manifest import MANIFEST, digest_of, listed_files, write_manifest
from shardwise.checkpoint.source import ModelSource
from shardwise.distributed.lockstep import barrier, on_every_rank, on_first_rank
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.global_tensor import as_local
from shardwise.global_tensor.parameters import parameter_shard
from shardwise.global_tensor.tensor import from_local
from shardwise.nn.adapters.names import adapter_of, is_replaced, stored_name
from shardwise.nn.mesh_state import MeshState, mesh_state_of
from shardwise.train.boxes import boxes, check_shapes, counted_boxes, global_shape, stored_tensors
from shardwise.train.chunks import Chunked, list_chunked, read_chunks, write_chunks
from shardwise.train.clipping import norm_of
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
    """Saves all that is needed to resume training: the weights, the optimizer and the random state.

    Each rank writes its own shards. The folder is replaced in one step, so a crash or a full disk leaves the former
    checkpoint intact.

    Args:
        model: A model that `prepare` returned.
        optimizer: Its optimizer.
        folder: Where to write. Every host must see the same folder.
        scheduler: A learning-rate scheduler to save too.
        data_position: Any picklable value, such as the number of steps so far. `load_checkpoint` returns rank 0's.
        timeout: How many seconds rank 0 waits for the other ranks to make the same call.
    """
    state = mesh_state_of(model)
    model, mesh = state.model, state.mesh
    barrier("save_checkpoint", timeout)
    weights, frozen = _weights(model, state)
    held = OptimizerState(optimizer, model, state)
    saved_state = {
        "optimizer": held.described(),
        "scheduler": scheduler and scheduler.state_dict(),
        "random": mesh.world.gather_objects(state.rng.all_states()),
        "data_position": data_position,
        "frozen": _norms(frozen, state),
        "frozen_checksums": _checksums(frozen, state),
        "lora": state.lora and state.lora.settings(next(iter(state.lora.configs))),
    }
    header = {
        "format_version": FORMAT_VERSION,
        "tp": mesh.tp,
        "dp": mesh.dp,
        "pp": mesh.pp,
        "device": torch.device(state.device).type,
    }
    pickled = on_every_rank(lambda: _pickled(saved_state, mesh.rank))[0]
    with contextlib.ExitStack() as stack:

        def begin() -> Path:
            new = stack.enter_context(replacing(folder))
            (new / _HEADER).write_text(json.dumps(header, indent=2) + "\n")
            (new / _STATE).write_bytes(pickled)
            return new

        def commit() -> None:
            write_manifest(new)
            stack.close()

        new = on_first_rank(begin)
        on_every_rank(lambda: _check_shared(new, mesh.rank))
        write_chunks(new / _TENSORS, _chunked(weights | held.tensors(), state))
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
    """Restores what `save_checkpoint` wrote, also on another mesh or at another ZeRO stage.

    A checkpoint that does not fit the model is refused before anything is changed. Loading unpickles a file, so load
    only checkpoints that you trust.

    Args:
        model: A model that is built like the saved one.
        optimizer: Its optimizer, or None to load only the weights.
        folder: The checkpoint.
        scheduler: A learning-rate scheduler to restore too.
        timeout: How many seconds rank 0 waits for the other ranks to make the same call.

    Returns:
        The `data_position` that was saved.
    """
    state = mesh_state_of(model)
    model, mesh = state.model, state.mesh
    barrier("load_checkpoint", timeout)
    if not isinstance(folder, str | os.PathLike):
        raise InvalidArgument(f"load_checkpoint takes the model, the optimizer and a folder, not {folder!r}.")
    path = Path(folder).expanduser()
    header = on_every_rank(lambda: _verify(path, mesh.rank, mesh.world.size))[0]
    saved_state, stored = pickle.loads((path / _STATE).read_bytes()), list_chunked(path / _TENSORS)
    weights, frozen = _weights(model, state)
    _check_fit(path, stored, weights, state)
    _check_base(path, saved_state, frozen, state)
    if scheduler is not None:
        _check_scheduler(path, saved_state["scheduler"], scheduler)
    held = OptimizerState(optimizer, model, state) if optimizer is not None else None
    wanted = weights | (held.make_room(saved_state["optimizer"], stored) if held else {})
    read_chunks(path / _TENSORS, _chunked(wanted, state))
    if held:
        held.commit(saved_state["optimizer"])
        for name, tensor in held.tensors().values() if state.steps_on_wholes else ():
            if split := parameter_shard(model.get_parameter(name)):
                from_local(tensor, split.shards)
        _restore_random_state(saved_state["random"], header, state)
    if scheduler is not None:
        scheduler.load_state_dict(saved_state["scheduler"])
    return saved_state["data_position"]


def read_data_position(folder: Path) -> Any:
    """For a caller that may refuse it, and so must see it before anything is loaded."""
    with explained(f"{folder / _STATE} cannot be read"):
        return pickle.loads((folder / _STATE).read_bytes())["data_position"]


def _pickled(saved_state: dict[str, Any], rank: int) -> bytes:
    """Every rank takes part, since a sharded tensor in it is gathered. The pickle then names no class of ours."""
    with (
        explained("The scheduler's state or data_position cannot be saved", InvalidArgument),
        torch._C._EnableTorchFunction(),
    ):
        pickled = pickle.dumps(saved_state)
    return b"" if rank else pickled


def _weights(model: nn.Module, state: MeshState) -> tuple[dict[str, tuple[str, Tensor]], dict[str, Tensor]]:
    """Those to store, by key, and those that LoRA leaves as they were. A tied one comes once."""
    replicas_of(state).rest()
    check_shapes(model, state)
    unique = dict({id(each): (name, each) for name, each in reversed(stored_tensors(model).items())}.values())
    frozen: dict[str, Tensor] = {
        name: each
        for name, each in unique.items()
        if isinstance(each, FrozenWeight) or (state.lora and _is_left_as_it_was(name, each))
    }
    kept = (name for name, each in unique.items() if name not in frozen and all(global_shape(name, each, state)))
    checked = {name: each for name, each in frozen.items() if not is_replaced(name)}  # such as a new, random head
    return {_WEIGHT + stored_name(name): (name, unique[name]) for name in kept}, checked


def _is_left_as_it_was(name: str, tensor: Tensor) -> bool:
    is_frozen = not tensor.requires_grad if isinstance(tensor, nn.Parameter) else is_replaced(name)
    return is_frozen and adapter_of(name) is None


def _chunked(tensors: dict[str, tuple[str, Tensor]], state: MeshState) -> dict[str, Chunked]:
    chunked = {key: Chunked(global_shape(*each, state), boxes(*each, state)) for key, each in tensors.items()}
    for key, (_, tensor) in tensors.items():
        if key.startswith(_WEIGHT) and not isinstance(tensor, nn.Parameter) and state.mesh.dp_rank:
            # Statistics differ between replicas, and the first one's are kept.
            chunked[key] = Chunked(chunked[key].shape, [replace(box, is_first=False) for box in chunked[key].boxes])
    return chunked


def _norms(tensors: dict[str, Tensor], state: MeshState) -> dict[str, float]:
    def pieces(name: str) -> list[Tensor]:
        """Of a few rows each, since a quantized weight is dequantized for it."""
        return [rows for box in counted_boxes(name, tensors[name], state) for rows in _in_rows(box.values)]

    own = {name: math.hypot(*(norm_of([each]) for each in pieces(name))) for name in tensors}
    by_rank = state.mesh.world.gather_objects(own)
    return {stored_name(name): math.hypot(*(each.get(name, 0) for each in by_rank)) for name in set().union(*by_rank)}


def _in_rows(values: Tensor) -> tuple[Tensor, ...]:
    return values.split(256) if values.ndim > 1 else (values,)


def _checksums(tensors: dict[str, Tensor], state: MeshState) -> dict[str, int]:
    """Sums of every value's bits, weighted by row. They are exact, and so the same on any mesh."""
    own = dict.fromkeys(tensors, 0)
    for name, tensor in tensors.items():
        for box in counted_boxes(name, tensor, state):
            values = torch.atleast_1d(box.values)
            rows = values.reshape(len(values), -1).split(256)
            # As numbers, since small tensors that stay between large temporaries fragment the heap.
            sums = [total for each in rows for total in each.float().contiguous().view(torch.int32).sum(1).tolist()]
            own[name] += sum(row * each for row, each in enumerate(sums, 1 + sum(box.start[:1])))
    by_rank = state.mesh.world.gather_objects(own)
    return {stored_name(name): sum(each.get(name, 0) for each in by_rank) for name in set().union(*by_rank)}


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


def _check_fit(path: Path, stored: dict[str, Any], weights: dict[str, tuple[str, Tensor]], state: MeshState) -> None:
    own = {key: list(global_shape(*each, state)) for key, each in weights.items()}
    ours = state.mesh.pp_group.gather_merged(own)
    theirs = {key: list(shape) for key, (shape, _) in stored.items() if key.startswith(_WEIGHT)}
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            raise InvalidArgument(
                f"{key.removeprefix(_WEIGHT)} is {theirs.get(key, 'absent')} in {path}, and {ours.get(key, 'absent')} "
                "in this model. Build the model, and any LoRA, as for the run that saved it."
            )


def _check_base(path: Path, saved_state: dict[str, Any], frozen: dict[str, Tensor], state: MeshState) -> None:
    norms, checksums = _norms(frozen, state), _checksums(frozen, state)
    saved = saved_state.get("frozen_checksums", checksums)  # the first release kept only norms
    for name, norm in saved_state["frozen"].items():
        if not math.isclose(norm, norms.get(name, math.nan), rel_tol=1e-5) or saved[name] != checksums[name]:
            raise InvalidArgument(f"{path} adapts a model with another {name}. Load that model, in the same dtype.")
    for name in ("lora_alpha", "alpha_pattern", "use_rslora") if state.lora else ():
        if saved_state["lora"][name] != state.lora.settings(next(iter(state.lora.configs)))[name]:
            raise InvalidArgument(
                f"{path} was saved with {name}={saved_state['lora'][name]!r}. Give the adapter the same."
            )


def _check_scheduler(path: Path, saved: Any, scheduler: Any) -> None:
    if saved is None:
        raise InvalidArgument(f"{path} was saved without a scheduler. Leave out scheduler, or save it too.")
    with explained(f"{path} was saved with another scheduler than this {type(scheduler).__name__}", InvalidArgument):
        # A trial on a copy, which shares the optimizer so that no weight is copied.
        optimizer = getattr(scheduler, "optimizer", None)
        copy.deepcopy(scheduler, {id(optimizer): optimizer}).load_state_dict(copy.deepcopy(saved))


def _restore_random_state(by_rank: list[Any], header: dict[str, Any], state: MeshState) -> None:
    mesh = state.mesh
    tp, pp, dp = header["tp"], header.get("pp", 1), header["dp"]
    is_same = (tp, pp, dp) == (mesh.tp, mesh.pp, mesh.dp)
    of_torch, *others = by_rank[mesh.rank if is_same else tp * pp * mesh.dp_rank * (dp == mesh.dp)]
    is_same_device = header["device"] == torch.device(state.device).type
    state.rng.set_all_states(of_torch if is_same_device else of_torch[:1], *others)
