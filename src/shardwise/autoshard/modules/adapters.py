"""An adapter on a transformers model."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from shardwise.autoshard.modules.checkpoint_layout import ADDED_BIASES
from shardwise.checkpoint.adapters.base_model import Adaptable, Kind
from shardwise.checkpoint.adapters.files import Adapter
from shardwise.checkpoint.adapters.merged import Zeros
from shardwise.checkpoint.adapters.overlay import changed_tensors
from shardwise.sharding.regions import join, owner_of
from shardwise.tensors.dtypes import dtype_name
from shardwise.tensors.module_tree import copy_structure, named_tensors, untie
from shardwise.tensors.sources import ListedTensor, TensorSource
from shardwise.tensors.views import Joined, Window

_KINDS: dict[type[nn.Module], Kind] = {nn.Linear: "linear", Conv1D: "transposed", nn.Embedding: "table"}
_CLASSES_BY_TASK = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LABELS_HEAD = re.compile(r"(score|classifier|classifier\.out_proj)\.weight")


def trained_class(adapter: Adapter) -> str | None:
    """The class that the adapter was trained on, if that may be another than the base model's."""
    named = (adapter.config.get("auto_mapping") or {}).get("base_model_class") or ""
    return _CLASSES_BY_TASK.get(adapter.config.get("task_type") or "", named if hasattr(transformers, named) else None)


def count_labels(adapter: Adapter) -> int | None:
    return next((each.shape[0] for name, each in adapter.replacements.items() if _LABELS_HEAD.fullmatch(name)), None)


def task_head(model: Any, adapters: Sequence[Adapter]) -> dict[str, ListedTensor]:
    """A classifier's head, say, which the base model's checkpoint lacks."""
    if model.base_model is model or model.get_output_embeddings() is not None:
        return {}
    head = {name for name in model.state_dict() if not name.startswith(f"{model.base_model_prefix}.")}
    return {name: each for adapter in adapters for name, each in adapter.replacements.items() if name in head}


def adapt(model: Any, sources: dict[str, TensorSource], adapter: Adapter) -> dict[str, TensorSource]:
    """The new sources. The model gets the adapter's tokens and biases, and tied tensors that now differ are untied."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    state = model.state_dict(keep_vars=True)

    def our_name(name: str) -> str:
        return name if name in state else rename_source_key(name, renamings, [], model.base_model_prefix, state)[0]

    kinds = {
        join(path, "weight"): kind
        for path, module in model.named_modules()
        for base, kind in _KINDS.items()
        if isinstance(module, base)
    }
    by_token, copy = [name for name in _by_token(model) if name in sources], partial(copy_structure, model, False)
    adaptable = Adaptable(sources, kinds, _ties(model, sources), our_name, by_token, copy, dtype_name(model.dtype))
    changed = changed_tensors(adapter, adaptable)
    for name in sorted(changed.keys() - sources.keys()):
        linear = model.get_submodule(owner_of(name))
        linear.bias = nn.Parameter(torch.empty(changed[name].shape, dtype=linear.weight.dtype, device="meta"))
        vars(model).setdefault(ADDED_BIASES, []).append(name)
    sources = {**sources, **changed}
    if by_token and (size := sources[by_token[0]].shape[0]) != adaptable.vocabulary:
        _resize(model, size)
        sources |= {name: _fitted(sources[name], each.shape) for name, each in named_tensors(model) if name in sources}
    for first, *others in _ties(model, sources):
        for name in others:
            if sources[name] is not sources[first]:
                untie(model, name)
    return sources


def _resize(model: Any, vocabulary: int) -> None:
    paths = dict(model.named_modules())
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    for path in paths.keys() - dict(model.named_modules()).keys():  # tied tables may have become one module
        model.set_submodule(path, copy_structure(model.get_submodule(path)))


def _by_token(model: Any) -> list[str]:
    layers = []
    with suppress(NotImplementedError):
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if not layers or not isinstance(layers[0], nn.Embedding):
        return []
    tensors = [tensor for layer in layers if layer is not None for tensor in layer.parameters(recurse=False)]
    return list(dict.fromkeys(name for tensor in tensors for name, each in named_tensors(model) if each is tensor))


def _ties(model: Any, sources: dict[str, TensorSource]) -> list[list[str]]:
    names_by_tensor = defaultdict(list)
    for name, tensor in named_tensors(model):
        if name in sources:
            names_by_tensor[id(tensor)].append(name)
    return [names for names in names_by_tensor.values() if len(names) > 1]


def _fitted(source: TensorSource, shape: Sequence[int]) -> TensorSource:
    """For what else follows the vocabulary, such as BART's final_logits_bias."""
    for axis, (size, wanted) in enumerate(zip(source.shape, shape, strict=True)):
        if size > wanted:
            return Window(source, axis, range(wanted))
        if size < wanted:
            return Joined((source, Zeros((*shape[:axis], wanted - size, *shape[axis + 1 :]))), axis)
    return source
