"""A vision-language model without its text model. Its own forward then tells what that would have been given."""

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.adapters import adapt
from shardwise.autoshard.modules.checkpoint_layout import ADDED_BIASES
from shardwise.autoshard.modules.skeleton import InCaller, Skeleton
from shardwise.autoshard.modules.weight_map import bind, bind_random
from shardwise.checkpoint.meta_model import build_skeleton
from shardwise.checkpoint.names import refuse_added_biases
from shardwise.checkpoint.wrapped import TowerSource, is_of_tower
from shardwise.protocol.images import ImageFeatures
from shardwise.tensors.dtypes import Array
from shardwise.tensors.module_tree import named_tensors
from shardwise.tensors.sources import TensorSource


class _Recorded(Exception):
    """Has the keywords of the call."""


class _NoTable(nn.Module):
    """A token embedding of zeros that takes no memory."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self._shape, self.row = table.shape, nn.Buffer(torch.zeros(table.shape[1], dtype=table.dtype), persistent=False)

    @property
    def weight(self) -> Tensor:
        return self.row.expand(self._shape)

    def forward(self, ids: Tensor) -> Tensor:
        return self.row.repeat(*ids.shape, 1)


class _Recorder(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.embed_tokens = _NoTable(table)

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def get_per_layer_inputs(self, *_: Any, **__: Any) -> None:
        """Gemma 4's, which the decoder looks up itself."""

    def forward(self, **keywords: Any) -> NoReturn:
        raise _Recorded(keywords)


def tower_skeleton(tower: TowerSource) -> Skeleton:
    config = copy.copy(tower.config)
    vars(config).pop("quantization_config", None)
    model = build_skeleton(tower.source, config, "AutoModelForImageTextToText", tower.dtype)
    if tower.catalog is None:
        sources = bind_random(_without_text(model))
    elif tower.adapters:  # which PEFT can place only in the whole model
        sources = bind(model, tower.catalog, may_add_head=False)
        for adapter in tower.adapters:
            sources = adapt(model, sources, adapter)
        _without_text(model)
    else:
        sources = bind(_without_text(model), tower.tensors(), may_add_head=False)
    return Skeleton(model, {name: each for name, each in sources.items() if is_of_tower(name)})


def tower_tensors(tower: TowerSource) -> dict[str, TensorSource]:
    """With the adapters merged in, under the module's names."""
    skeleton = tower_skeleton(tower)
    refuse_added_biases(vars(skeleton.module).get(ADDED_BIASES, []))
    state = skeleton.module.state_dict()
    return {name: skeleton.sources.get(name) or InCaller(tuple(each.shape), each) for name, each in state.items()}


def _without_text(model: Any) -> Any:
    table, holder = model.get_input_embeddings().weight, getattr(model, "model", model)
    holder.language_model, model.lm_head = _Recorder(table), None
    assert all(is_of_tower(name) for name, each in named_tensors(model) if each.is_meta)
    return model


def encode_image(model: Any, ids: list[int], inputs: Mapping[str, Array], device: str) -> ImageFeatures:
    """`ids` and `inputs` are the processor's for a prompt of just the one image."""
    tensors = {
        name: torch.tensor(values, dtype=model.dtype if values.dtype.kind == "f" else None, device=device)
        for name, values in inputs.items()
    }
    try:
        model(input_ids=torch.tensor([ids], device=device), use_cache=False, **tensors)
    except _Recorded as recorded:
        [given] = recorded.args
    places = np.flatnonzero(np.array(ids) == model.config.image_token_id)
    parts = [given["inputs_embeds"][0, places], *(given.get("deepstack_visual_embeds") or ())]
    vectors = torch.cat([each.float() for each in parts], 1).cpu().numpy()
    positions = given.get("position_ids")
    if positions is None or positions.ndim < 3:
        return ImageFeatures(vectors, None, 0)
    coordinates = positions[-3:, 0].T.cpu().numpy()
    offsets = (coordinates[places] - places[:, None]).astype(np.int32)
    return ImageFeatures(vectors, offsets, int(coordinates.max()) + 1 - len(ids))
