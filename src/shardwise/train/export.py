"""Writing an ordinary checkpoint or adapter. The first rank writes, and asks the others for a piece at a time."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardwise.autoshard.modules import save
from shardwise.checkpoint.source import ADAPTER_CONFIG
from shardwise.checkpoint.writer import save_folder
from shardwise.distributed.lockstep import barrier, on_first_rank
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.global_tensor import as_local
from shardwise.nn.mesh_state import MeshState, mesh_state_of
from shardwise.tensors.dtypes import READABLE, dtype_name
from shardwise.tensors.gather import GatheredTensor, Patch, Selection, patches
from shardwise.tensors.module_tree import copy_structure, like, replace_tensors
from shardwise.train.boxes import check_shapes, counted_boxes, stored_tensors, whole_tensors
from shardwise.train.lora import check_adapter_is_all
from shardwise.train.replicas import replicas_of

_Request = tuple[str, Selection]


@as_local()
def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *, timeout: float = 30) -> None:
    """Gathers the trained weights, and writes an ordinary checkpoint that transformers or `shardwise.LLM` can load.

    Of a model with LoRA, it writes only the adapter, in PEFT's format. To resume training later, use `save_checkpoint`.

    Args:
        model: A model from `shardwise.load` or `shardwise.parallelize` with `mesh=`.
        folder: Where to write. A former save there is replaced.
        timeout: How many seconds rank 0 waits for the other ranks to make the same call.
    """
    state = mesh_state_of(model)
    model, mesh = state.model, state.mesh
    barrier("save_pretrained", timeout)
    replicas_of(state).rest()
    check_shapes(model, state)
    check_adapter_is_all(state)
    tensors, whole = stored_tensors(model), whole_tensors(model, state)
    adapters = state.lora.configs if state.lora else ()
    # A module that was split in memory may have had its embeddings resized, and PEFT then saves those too.
    embeddings = "auto" if state.add_files is None and not (mesh.tp_rank or mesh.dp_rank) else False
    files = {each: mesh.pp_group.gather_merged(state.lora.file_names(each, embeddings)) for each in adapters}

    def exchange(request: _Request | None) -> list[Patch] | None:
        if (request := mesh.world.broadcast_object(request)) is None:
            return None
        name, wanted = request
        boxes = counted_boxes(name, tensors[name], state) if name in tensors else []
        own = [patch for box in boxes for patch in patches(box.selection, wanted, box.read)]
        return [patch for found in mesh.world.gather_objects(own) for patch in found]

    def write() -> None:
        try:
            if state.lora:
                _write_adapters(state, files, whole, folder, exchange)
            else:
                _write(model, state, whole, folder, exchange)
        finally:
            exchange(None)

    while mesh.rank and exchange(None) is not None:
        pass
    on_first_rank(write)


def _write(
    model: Any, state: MeshState, tensors: Mapping[str, Tensor], folder: Any, ask: Callable[[_Request], Any]
) -> None:
    sources, dtypes = _sources(ask, {name: name for name in tensors}, tensors)
    add_files = state.add_files or (lambda _: None)
    if state.outline is not None:
        save.save_pretrained(folder, _outline(model, state, tensors), sources, dtypes, add_files)
    else:  # only load_state_dict will read it
        save_folder(folder, sources, dtypes, add_files)


def _write_adapters(
    state: MeshState,
    files: Mapping[str, Mapping[str, str]],
    tensors: Mapping[str, Tensor],
    folder: Any,
    ask: Callable[[_Request], Any],
) -> None:
    """As PEFT does, it puts each further adapter in a subfolder."""
    main = "default" if "default" in files else next(iter(files))

    def write(adapter: str, target: Any) -> None:
        def add_files(new: Path) -> None:
            (new / ADAPTER_CONFIG).write_text(json.dumps(state.lora.settings(adapter), indent=2) + "\n")
            for other in files.keys() - {main} if adapter == main else ():
                write(other, new / other)
            if state.add_files and adapter == main:
                state.add_files(new)

        names = {f"base_model.model.{key}": name for key, name in files[adapter].items()}
        save_folder(target, *_sources(ask, names, tensors), add_files, "adapter_model.safetensors")

    write(main, folder)


def _sources(
    ask: Callable[[_Request], Any], names: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, GatheredTensor], dict[str, str]]:
    """With their dtypes. `names` has the model's name for each that is saved. Tied ones share a source."""
    first_names = {id(tensors[name]): name for name in reversed([*names.values()])}
    unique = {key: _gathered(ask, name, tensors[name]) for key, name in first_names.items()}
    sources = {key: unique[id(tensors[name])] for key, name in names.items()}
    return sources, {key: dtype_name(tensors[name].dtype) for key, name in names.items()}


def _gathered(ask: Callable[[_Request], Any], name: str, tensor: Tensor) -> GatheredTensor:
    def fetch(wanted: Selection) -> Any:
        if (dtype := dtype_name(tensor.dtype)) not in READABLE:
            raise ShardwiseError(f"{name} has the dtype {dtype}, which cannot be saved.")
        return ask((name, wanted))

    return GatheredTensor(name, tuple(tensor.shape), fetch)


def _outline(model: Any, state: MeshState, tensors: Mapping[str, Tensor]) -> Any:
    """The whole model on the meta device, with the dtypes and settings that it has now."""
    outline = copy_structure(state.outline)
    shapes = {name: tuple(each.shape) for name, each in stored_tensors(outline).items()}
    for name in shapes.keys() | tensors.keys():
        if name not in tensors or shapes.get(name) != tensors[name].shape:
            raise InvalidArgument(
                f"{name} was added, removed or resized after loading, so the config would not fit the saved weights. "
                "For another head, give model_class or config_overrides to shardwise.load."
            )
    outline.config = copy.copy(model.config)
    vars(outline.config).pop("quantization_config", None)  # the weights are saved dequantized
    if model.can_generate():
        outline.generation_config = model.generation_config
    was = dict(outline.named_parameters())
    if dtype := next((tensors[name].dtype for name, each in was.items() if tensors[name].dtype != each.dtype), None):
        replace_tensors(outline, lambda _, old: like(old, old.detach().to(dtype)) if old.is_floating_point() else old)
    return outline
